"""An adapter on a base model: from class names to a head, and from images to a step's loss."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import compress
from typing import Any

import torch
from torch import Tensor
from transformers import BaseImageProcessor

from ..backbones import Backbone, SpecialTokens, TokenIds
from ..backbones.identity import cached_response, responses_agree, revision_stamp
from ..backbones.layers import Layers
from ..backbones.loading import ZERO_SHOT_TEXT, find_tokenizer
from ..data.descriptions import read_descriptions, texts_by_label
from ..data.images import without_crop
from ..heads.head import Head, NameFeatures, ProductHead
from ..heads.tasks import task_of
from ..losses.energy import SampledLogits
from ..losses.step import Step, draw_step, unseen_candidates
from ..losses.terms import loss_terms
from ..messages import warn
from ..prompts.context import Context
from ..prompts.encoder import TextEncoder, mean_over_texts
from ..prompts.kinds import combine
from ..prompts.names import ClassName, check_distinct, read_alike, read_name, texts_of_negations
from ..settings import MAX_CLASSES, MAX_SAMPLES
from .adapter import Adapter
from .storage.records import Origin
from .views import pairs_of, split_pairs, view_of

#: Labels, or a mapping from each label to its text or texts.
Classes = Sequence[str] | Mapping[str, Any]

REMEMBERED_HEADS = 16
SCORES_AT_ONCE = 2**22


@dataclass(frozen=True)
class Scoring:
    """How to score."""

    prompt_only: bool = False
    #: None: as the adapter's settings say.
    samples: int | None = None
    view: str | None = None
    #: The images' features lack the earlier layers.
    pooled_only: bool = False
    #: Encode the tuned text anew, so that a gradient can reach the context.
    differentiable: bool = False

    def __post_init__(self) -> None:
        if self.samples is not None and (isinstance(self.samples, bool) or self.samples not in range(MAX_SAMPLES + 1)):
            raise ValueError(f"`samples` must be a whole number from 0 to {MAX_SAMPLES:,}, not {self.samples!r}.")


class AdaptedModel:
    def __init__(self, backbone: Backbone, adapter: Adapter) -> None:
        self._adapter = adapter
        self._prepare(backbone, adapter.base.special_tokens, adapter.origin)

    def _prepare(self, backbone: Backbone, special: SpecialTokens, origin: Origin) -> None:
        self.backbone = backbone
        self.text = TextEncoder(
            backbone, special, partial(find_tokenizer, origin.base_model_name_or_path, origin.revision)
        )
        #: Names that EMPL must not draw in this run. They are never saved.
        self.left_out: list[str] = []
        self._response: tuple[object, tuple[float, ...]] = (None, ())
        self._heads: dict[object, Head | ProductHead] = {}

    @property
    def adapter(self) -> Adapter:
        return self._adapter

    def store(self, adapter: Adapter) -> None:
        self._adapter, self._heads = adapter, {}

    def holding(self, adapter: Adapter) -> "AdaptedModel":
        """The same base model, and what it remembers of texts, under another adapter."""
        other = AdaptedModel(self.backbone, adapter)
        other.text, other._response = self.text, self._response
        return other

    def snapshot(self) -> Adapter:
        """A copy of the adapter that no later step can change."""
        base, adapter = type(self.backbone.model), self.adapter
        mapping = {"base_model_class": base.__name__, "parent_library": base.__module__}
        parts = tuple(
            replace(part, context=one.layout.context(one.as_saved(self.text).to("cpu", copy=True))) if one else part
            for part, one in zip(adapter.parts, self.contexts(), strict=True)
        )
        return replace(adapter, parts=parts, origin=replace(adapter.origin, auto_mapping=mapping))

    # The towers

    @property
    def layers(self) -> Layers:
        """The earlier layers that an image's raw feature includes."""
        return self.adapter.layers if self.adapter.layers.size else Layers.of_model(self.backbone.model.config)

    def image_processor(self, stock: BaseImageProcessor) -> BaseImageProcessor:
        """The one that makes pixels as the adapter was trained on them."""
        return without_crop(stock) if self.adapter.whole_images else stock

    def has_pooled_only(self, features: Tensor) -> bool:
        size = self.backbone.feature_size
        if features.ndim != 2 or features.shape[1] not in (size, size + self.layers.size):
            raise ValueError(f"Image features must have the shape (images, {size}), not {tuple(features.shape)}.")
        return features.shape[1] == size

    def response(self) -> tuple[float, ...]:
        if self._response[0] != (stamp := revision_stamp(self.backbone.vision_modules())):
            self._response = (stamp, cached_response(self.backbone))
        return self._response[1]

    def check_fresh(self) -> None:
        if not all(
            responses_agree(one, self.response()) for one in {images.response for images in self.adapter.images}
        ):
            raise ValueError(
                "The vision tower has changed since the adapter's class statistics were measured. "
                "Train a new adapter on it, or score with `prompt_only`."
            )

    # Names and texts

    def contexts(self) -> list[Context | None]:
        """Each part's."""
        return [part.context for part in self.adapter.parts]

    def context(self, view: str | None = None) -> Context:
        """Of all the parts together or, where the views are kept apart, of one view's."""
        adapter, view = self.adapter, view if self.adapter.separate_views else None
        weights = [part.weight * (view in (None, part.view)) for part in adapter.parts]
        opening = () if any(weights) else min((one.opening_ids for one in adapter.recipes.values()), default=None)
        return combine(self.contexts(), weights, self.zero_shot_opening() if opening is None else opening)

    def zero_shot_opening(self) -> TokenIds:
        return self.text.tokenize([ZERO_SHOT_TEXT], opening=True)[0]

    def frozen_opening(self, view: str) -> TokenIds:
        """The words that the context started from, unless some of it started at random."""
        context = self.context(view)
        return context.opening if context.started_from_words else self.zero_shot_opening()

    def class_names(self, classes: Classes, descriptions: Mapping[str, Sequence[str]] | None = None) -> list[ClassName]:
        """What the model reads for each label."""
        if isinstance(classes, Mapping):
            descriptions = read_descriptions(classes)
            classes = list(texts_by_label(classes))
        if isinstance(classes, str) or not all(isinstance(label, str) for label in classes):
            raise TypeError(f"The classes must be a list of names, not {classes!r:.60}.")
        if not 0 < len(classes) <= MAX_CLASSES:
            raise ValueError(f"There are over {MAX_CLASSES:,} classes." if classes else "The list of classes is empty.")
        if self.text.tokenizer is None:
            raise ValueError("Reading class names needs a tokenizer, and the base model has none.")
        max_tokens, views = self.text.max_tokens - self.context().length, self.adapter.views.values()
        negations = texts_of_negations(classes) | texts_of_negations(
            [*dict.fromkeys([*classes, *self.adapter.classes])]
        )

        def read(label: str) -> ClassName:
            texts = (descriptions or {}).get(label, ())
            # The label of a described class need not be readable.
            known = next((name for one in views if (name := one.labelled(label)) and name.descriptions), None)
            if known and not texts:
                return replace(known, label=label, descriptions=())
            name = read_name(self.text.tokenizer, label, texts, max_tokens)
            if texts or label not in negations or any(one.index(name) is not None for one in views):
                return name
            warn(
                f"The model cannot read a negation, so it reads {label!r} as {negations[label]!r}. "
                "`--descriptions` can say what those images do show."
            )
            return read_name(self.text.tokenizer, label, [negations[label]], max_tokens)

        names: dict[object, ClassName] = {}
        for name in map(read, classes):
            if (earlier := names.setdefault(name.identity, name)) is not name:
                raise read_alike(earlier, name)
        return list(names.values())

    def frozen_features(self, names: Sequence[ClassName], opening: TokenIds, own: bool = False) -> Tensor:
        """(names, size): the base model's, with these words before each text. `own` ones are about to be classes."""
        return mean_over_texts(
            names, lambda texts: self.text.frozen(opening, texts, set(texts) if own else self._own_texts())
        )

    def tuned_features(self, names: Sequence[ClassName], context: Context, differentiable: bool = False) -> Tensor:
        """(names, size): the mean over the prompts. It is remembered, unless it is to have a gradient."""

        def compute(texts: Sequence[TokenIds]) -> Tensor:
            return context.encode(self.text, texts).mean(1)

        if differentiable:
            return mean_over_texts(names, compute)
        return mean_over_texts(
            names, lambda texts: self.text.remembered(context.key, texts, compute, self._own_texts())
        )

    def _own_texts(self) -> set[TokenIds]:
        return {tokens for classes in self.adapter.views.values() for tokens in classes.by_tokens}

    # Scoring

    def labels(self, view: str | None = None) -> list[str]:
        """The adapter's own; for a product of views, every pair."""
        adapter = self.adapter
        if view is None and len(adapter.views) > 1:
            return list(pairs_of(adapter))
        return [name.label for name in adapter.views[adapter.parts_of(view or min(adapter.views))[0].view].names]

    def head_for(self, classes: Classes | None = None, scoring: Scoring | None = None) -> Head | ProductHead:
        """Among these classes, or the adapter's own. It is kept until what it was built from changes."""
        scoring, adapter = scoring or Scoring(), self.adapter
        if isinstance(classes, str):
            raise TypeError(f"`classes` must be a list of names, not the one string {classes!r}.")
        classes = self.labels(scoring.view) if classes is None else classes
        if not (classes := classes if isinstance(classes, Mapping) else list(classes)):
            raise ValueError("There are no classes to choose among: pass `classes`.")
        towers = revision_stamp([*self.backbone.text_modules(), *self.backbone.vision_modules()])
        key = (repr(classes), scoring, adapter, tuple(one.key for one in self.contexts() if one), towers)
        if (head := self._heads.get(key)) is None:
            with torch.inference_mode(False), torch.no_grad():
                head = self.head(self.class_names(classes), scoring)
            self.text.release_passes()  # also those whose features came from the cache
            self._heads = dict([*self._heads.items(), (key, head)][-REMEMBERED_HEADS:])
        return head

    def logits(self, features: Tensor, classes: Classes | None = None, **options: Any) -> Tensor:
        """(images, classes), from raw image features. The options are those of `Scoring`."""
        return self.run(
            self.head_for(classes, Scoring(**options, pooled_only=self.has_pooled_only(features))), features
        )

    def zero_shot_logits(self, features: Tensor, classes: Classes, view: str | None = None) -> Tensor:
        """The base model's, for "a photo of a NAME"."""
        names = self.class_names(classes)
        texts = self.frozen_features(self.described(names, view)[0], self.zero_shot_opening())
        return self.run(Head(list(classes), self.name_features(texts, texts)), features)

    @torch.no_grad()
    def run(self, head: Head | ProductHead, features: Tensor) -> Tensor:
        """The head's logits on the CPU, for any number of rows."""
        chunks = features.split(min(max(SCORES_AT_ONCE // len(head.names), 1), 4096))
        return torch.cat([head(chunk.to(self.backbone.device)).cpu() for chunk in chunks])

    def described(self, names: Sequence[ClassName], view: str | None) -> tuple[list[ClassName], str | None]:
        """The names with the texts of their classes, and their view where that is given or can be told."""
        adapter = self.adapter
        view = view_of(adapter, names) if view is None else adapter.parts_of(view)[0].view
        return adapter.views[view or min(adapter.views)].described(names), view

    def name_features(self, tuned: Tensor, frozen: Tensor) -> NameFeatures:
        return NameFeatures(tuned, frozen, self.backbone.logit_scale, self.backbone.logit_bias)

    def head(self, names: Sequence[ClassName], scoring: Scoring, tuned: Tensor | None = None) -> Head | ProductHead:
        """`tuned`, (names, size), spares the text pass where the caller has made it."""
        adapter = self.adapter
        if scoring.view is not None or not (pairs := split_pairs(adapter, names)):
            return self.view_head(names, scoring, tuned)
        heads = [self.view_head(known.names, replace(scoring, view=view)) for view, known in adapter.views.items()]
        by_name = self.view_head(names, scoring, tuned) if len(pairs) < len(names) else None
        return ProductHead([name.label for name in names], heads, pairs, by_name)

    def view_head(self, names: Sequence[ClassName], scoring: Scoring, tuned: Tensor | None = None) -> Head:
        adapter, (names, own_view) = self.adapter, self.described(names, scoring.view)
        view, context = own_view or min(adapter.views), self.context(own_view)
        samples = adapter.settings.prediction_samples if scoring.samples is None else scoring.samples

        model: Any = None if scoring.prompt_only else adapter.model_of(view, scoring.pooled_only)
        rows, counts = adapter.views[view].find(names), model.counts.tolist() if model else []
        with_images = [bool(counts and row is not None and counts[row]) for row in rows]
        check_distinct(names, with_images)
        if any(with_images):
            self.check_fresh()
        if model and samples and model.weights.tuned_share_of_new < 1:  # sampling is of the prompt, for every name
            model = replace(model, weights=model.weights.for_bare_prompt())

        weights = model.weights if model else None
        frozen = self.frozen_features(names, weights.opening_ids) if weights and weights.reads_frozen_text else None
        if tuned is None and weights and frozen is not None and not scoring.differentiable:
            counts_for_nothing = not (any(with_images) or weights.tuned_share_of_new)
            tuned = frozen if counts_for_nothing or context.is_plain_text(self.text, weights.opening_ids) else None
        tuned = self.tuned_features(names, context, scoring.differentiable) if tuned is None else tuned

        texts = self.name_features(tuned, tuned if frozen is None else frozen)
        if weights and weights.reads_mean_of_trained:
            trained = list(compress(adapter.views[view].names, counts)) or adapter.views[view].names
            texts = replace(texts, mean_of_trained=self.frozen_features(trained, weights.opening_ids).mean(0))
        head = adapter.task.head([name.label for name in names], texts, model, rows, adapter.label_threshold or 0.0)
        if samples:
            as_coop = adapter.settings.learner == "coop" and not adapter.multi_label
            unseen = adapter.sampling_ids
            head.sampled = SampledLogits(self.text, adapter.settings, context, names, unseen, samples, as_coop)
        return head

    # Training

    def unseen_candidates(self, names: Sequence[ClassName]) -> list[TokenIds]:
        known = [one.text for part in self.adapter.parts for name in part.classes for one in name.wordings]
        texts = [text for name in names for text in name.texts]
        return unseen_candidates(self.text, self.adapter.settings, texts, [*self.left_out, *known])

    def draw_step(self, context: Context, images: Tensor, names: Sequence[ClassName], labels: Tensor) -> Step:
        settings = self.adapter.settings
        candidates = self.unseen_candidates(names) if settings.num_unseen else []
        return draw_step(self.text, settings, context, images, names, labels, candidates)


def step_loss(step: Step) -> tuple[Tensor, dict[str, Tensor]]:
    """The loss, and each term before its weight."""
    terms = loss_terms(step, task_of(step.labels).loss)
    values = {term.name: term.compute(step) for term in terms}
    return torch.stack([term.weight * values[term.name] for term in terms]).sum(), values
