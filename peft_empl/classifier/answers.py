"""From a head's scores to answers."""

import math
from dataclasses import replace
from itertools import compress
from typing import Any

import torch
from torch import Tensor

from ..adapter.model import AdaptedModel, Classes, Scoring
from ..adapter.views import pair_name
from ..data.answers import UNSURE
from ..heads.filter import answering
from ..heads.head import Head, ProductHead
from ..settings import MAX_CLASSES

#: `label` and `scores`; for tags `labels` too, and for a product `views`.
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
        is_product = classes is None and not scoring.view and len(model.adapter.views) > 1
        views = model.adapter.views if is_product else ()
        self.views = {view: model.head_for(None, replace(scoring, view=view)) for view in views}
        #: None for a product with too many combinations to list. Its views' answers are joined instead.
        self.head: Head | ProductHead | None = None
        if math.prod(len(head.names) for head in self.views.values()) <= MAX_CLASSES:
            self.head = answering(model.head_for(classes, scoring))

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
        if any(answer["label"] is None for answer in views.values()):
            return {"label": None, "scores": scores}
        return {"label": next(iter(scores)) if max(scores.values()) >= self.min_score else UNSURE, "scores": scores}
