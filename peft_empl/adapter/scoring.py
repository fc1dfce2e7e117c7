"""The one scoring path: image features and class names in, logits out."""

from collections.abc import Callable, Sequence
from functools import cached_property

import torch
from torch import Tensor

from ..algebra.discriminant import share_out
from ..algebra.statistics import far_from_all
from ..backbones import TokenIds
from ..backbones.encoder import TextState
from ..objectives.learners import class_logits, unit
from .prompts import Adapter
from .sampling import IMAGES_AT_ONCE, sampled_features, sampling_state
from .statistics import known_classes
from .views import names_by_view, split_pairs, view_of

#: As `Adapter.features`. A caller may pass one that remembers its results.
Encode = Callable[[Sequence[TokenIds], Tensor], Tensor]


class Scorer:
    """Scores any number of batches against one list of names, whose text pass it makes once."""

    def __init__(
        self,
        adapter: Adapter,
        names: Sequence[TokenIds],
        samples: int | None = None,
        encode: Encode | None = None,
        view: str | None = None,
    ) -> None:
        self.adapter = adapter
        self.names = names
        self.samples = adapter.config.prediction_samples if samples is None else samples
        self.encode = encode or adapter.features
        self.view = view or view_of(adapter.config, names)

        known, pairs = names_by_view(adapter.config), None if view else split_pairs(adapter.config, names)
        self.factors = [
            (Scorer(adapter, known[factor], samples, encode, factor), index) for factor, index in (pairs or {}).items()
        ]

    @cached_property
    def features(self) -> Tensor:
        """(names, prompts, size)"""
        return self.encode(self.names, self.adapter.context(self.view))

    def __call__(self, images: Tensor, prompt_only: bool = False) -> Tensor:
        """(images, names), from raw image features."""
        if self.factors:  # a pair's log-probability is the sum of its views'
            terms = [scorer(images, prompt_only).log_softmax(-1)[:, index] for scorer, index in self.factors]
            return torch.stack(terms).sum(0)

        backbone = self.adapter.backbone
        if self.samples:
            logits = torch.cat([self._sampled_logits(batch) for batch in images.split(IMAGES_AT_ONCE)])
        else:
            logits = class_logits(images, self.features, backbone.logit_scale)
        logits = logits + backbone.logit_bias

        if not prompt_only and (known := known_classes(self.adapter, self.names, self.view)):
            logits = share_out(logits, known.columns, known.discriminant, unit(images))
        return logits

    def fits_none(self, images: Tensor) -> Tensor:
        """Whether each image is unlike every trained class among the names. A new name that wins is left to stand."""
        if self.factors:
            return torch.stack([scorer.fits_none(images) for scorer, _ in self.factors]).any(0)
        if not (known := known_classes(self.adapter, self.names, self.view)):
            raise ValueError('The answer "none of these" needs class statistics, and none of these classes has any.')
        trained_class_wins = torch.isin(self(images).argmax(1).cpu(), known.columns)
        return trained_class_wins & far_from_all(known.statistics, known.rows, unit(images))

    @cached_property
    def _sampling_state(self) -> tuple[TextState, int]:
        return sampling_state(self.adapter, self.names, self.adapter.context(self.view))

    def _sampled_logits(self, images: Tensor) -> Tensor:
        config = self.adapter.config
        texts = sampled_features(self.adapter, images, *self._sampling_state, self.samples)
        logits = self.adapter.backbone.logit_scale * (unit(images)[:, None, None] * texts).sum(-1)
        if config.learner == "proda" or config.multi_label:
            return logits.mean(1)
        # The mean of the samples' probabilities, at the level of their logits.
        level = logits.logsumexp(-1, keepdim=True)
        return (logits - level).logsumexp(1) - logits.new_tensor(self.samples).log() + level.mean(1)
