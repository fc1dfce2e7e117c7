"""From a head's scores to answers."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import compress
from typing import Any

import torch
from torch import Tensor

from ..adapter.model import AdaptedModel, Classes, Scoring
from ..adapter.views import pair_name
from ..data.features import ImageEncoder
from ..data.images import ImageSource
from ..data.words import NONE_OF_THESE, UNSURE
from ..heads.classes import ClassHead, answering
from ..heads.fitting import FALSE_ALARMS
from ..heads.head import Head, ProductHead
from ..settings import MAX_CLASSES

#: `label`, `scores` and `novelty`; for tags `labels` too, for a product `views`, and for an unreadable image `error`.
Answer = dict[str, Any]


def check_top_k(top_k: int | None) -> None:
    if top_k is not None and top_k < 1:
        raise ValueError(f"`top_k` must be 1 or more, not {top_k}.")


class Answerer:
    """Answers among the classes, and for a product within each view too. The options are those of `sort_images`."""

    def __init__(
        self,
        model: AdaptedModel,
        classes: Classes | None,
        scoring: Scoring,
        allow_none: bool = False,
        top_k: int | None = None,
        min_score: float | None = None,
    ) -> None:
        check_top_k(top_k)
        if min_score is not None and not 0 <= min_score <= 1:
            raise ValueError(f"`min_score` must be from 0 to 1, not {min_score}.")
        self.model, self.allow_none, self.top_k = model, allow_none, top_k
        self.min_score = min_score or 0.0
        #: All that the answers depend on, beside the features.
        self.request = (model.adapter, classes, scoring, allow_none, top_k, self.min_score)
        is_product = classes is None and not scoring.view and len(model.adapter.views) > 1
        views = model.adapter.views if is_product else ()
        self.views = {view: model.head_for(None, replace(scoring, view=view)) for view in views}
        #: None for a product with too many combinations to list. Its views' answers are joined instead.
        self.head: Head | ProductHead | None = None
        if math.prod(len(head.names) for head in self.views.values()) <= MAX_CLASSES:
            self.head = answering(model.head_for(classes, scoring))
        self.names = self.head.names if self.head else []

    def check_names(self, is_written: bool) -> None:
        """Only where it is written down does "none of these" have a name."""
        answers_none = self.allow_none or (self.head and self.head.answers_none)
        for name, is_used in {UNSURE: self.min_score, NONE_OF_THESE: answers_none and is_written}.items():
            if is_used and name in self.names:
                raise ValueError(f"A class is named {name!r}, which is also the answer where none fits; rename it.")

    @property
    def false_alarms(self) -> float | None:
        """The share of images of the trained classes whose novelty is above 0, where that limit was fitted."""
        heads = list(self.views.values() or getattr(self.head, "views", [self.head]))
        is_fitted = all(isinstance(head, ClassHead) and (head.labelled or head).weights.novelty for head in heads)
        return 1 - (1 - FALSE_ALARMS) ** len(heads) if is_fitted else None

    def each(self, encoder: ImageEncoder, images: Iterable[ImageSource]) -> Iterator[Answer]:
        """For each image, in order, whether or not it can be read."""
        for batch in encoder.batches(images):
            found = dict(zip(batch.rows, self(batch.features) if batch.rows else (), strict=True))
            for row, error in batch.errors.items():
                found[row] = {"label": None, "scores": {}, "novelty": None, "error": str(error)}
            yield from (found[row] for row in sorted(found))

    def __call__(self, features: Tensor) -> list[Answer]:
        """For each raw image feature."""
        rows = zip(*(self._answers(head, features) for head in self.views.values()), strict=True)
        by_view = [dict(zip(self.views, row, strict=True)) for row in rows]
        answers = self._answers(self.head, features) if self.head else list(map(self._joined, by_view))
        for answer, views in zip(answers, by_view, strict=False):  # only a product has any
            answer["views"] = views
        return answers

    @torch.no_grad()
    def _answers(self, head: Head | ProductHead, features: Tensor) -> list[Answer]:
        task, device = self.model.adapter.task, self.model.backbone.device
        logits = self.model.run(head, features)
        answers = [task.answer(head.names, row, self.top_k, self.min_score) for row in head.probabilities(logits)]
        novelty = head.novelty(features.to(device))
        for answer, value in zip(answers, [None] * len(answers) if novelty is None else novelty.tolist(), strict=True):
            answer["novelty"] = value
        if (self.allow_none or head.answers_none) and task.answer_key == "label":  # no tag at all is an answer already
            for answer in compress(answers, head.fits_none(features.to(device), logits.to(device)).tolist()):
                answer["label"] = None
        return answers

    def _joined(self, views: dict[str, Answer]) -> Answer:
        """The likeliest combinations. Each has the product of its labels' probabilities."""
        best: list[tuple[float, dict[str, str]]] = [(1.0, {})]
        for view, answer in views.items():
            own = answer["scores"].items()
            longer = [(score * factor, {**labels, view: label}) for score, labels in best for label, factor in own]
            best = sorted(longer, key=lambda entry: -entry[0])[: self.top_k or 1]
        scores = {pair_name(self.model.adapter, labels): score for score, labels in best}
        label = next(iter(scores)) if max(scores.values()) >= self.min_score else UNSURE
        fits_none = any(answer["label"] is None for answer in views.values())
        every = [answer["novelty"] for answer in views.values()]
        novelty = None if None in every else max(every)
        return {"label": None if fits_none else label, "scores": scores, "novelty": novelty}
