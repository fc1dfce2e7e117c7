"""A task is the kind of answer that an image has: one label, or any number of tags."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, ClassVar

import torch
from torch import Tensor

from ..data.words import UNSURE
from ..losses.step import Step
from ..losses.terms import cross_entropy, ranking
from .classes import ClassHead, ClassModel
from .head import Head, NameFeatures
from .tags import TagHead, TagModel, TrainedTagHead

#: In place of an image's class, where that was not recorded.
UNKNOWN_CLASS = -1

Model = ClassModel | TagModel


class Task(ABC):
    #: The key of an answer that `predict` returns.
    answer_key: ClassVar[str]
    #: That make a question.
    fewest_classes: ClassVar[int] = 2
    loss: Callable[[Step], Tensor]
    #: Its `of_parts` puts the parts' statistics together.
    model: type[Any]

    @abstractmethod
    def head(
        self, names: Sequence[str], texts: NameFeatures, model: Any, rows: Sequence[int | None], threshold: float
    ) -> Head:
        """`rows` gives each name's class in the model, or None. Without a model, the head is the prompt alone."""

    @abstractmethod
    def regrouped(self, statistics: Any, labels: Tensor, places: Tensor, count: int) -> tuple[Any, Tensor, Tensor]:
        """After each class has moved to its place, or to −1: the statistics, the labels, and which images stay."""

    @abstractmethod
    def pairs(self, labels: Tensor) -> Tensor:
        """(labels, 2): an image's row and a class that it has."""

    def check_one_label(self, refusal: str) -> None:  # noqa: B027 (optional)
        """For what has no meaning with tags."""

    def labels_of_copies(self, labels: Tensor, ids: Tensor, rows: Tensor) -> Tensor:
        """For these rows, each of which stands for all that have its id."""
        return labels[rows]

    def closest_choice(self, probabilities: Tensor) -> Tensor:
        """(images, options): the probabilities of each image's least certain decision."""
        return probabilities

    def answer(self, names: Sequence[str], scores: Tensor, top_k: int | None, min_score: float) -> dict[str, Any]:
        """From one image's probabilities."""
        values, ranked = scores.tolist(), scores.argsort(descending=True, stable=True).tolist()
        shown = range(len(values)) if top_k is None else ranked[:top_k]
        label = UNSURE if values[ranked[0]] < min_score else names[ranked[0]]
        return {"label": label, "scores": {names[index]: values[index] for index in shown}}


class SingleLabel(Task):
    answer_key = "label"
    loss = staticmethod(cross_entropy)
    model = ClassModel

    def head(
        self, names: Sequence[str], texts: NameFeatures, model: Any, rows: Sequence[int | None], threshold: float
    ) -> Head:
        return Head(names, texts) if model is None else ClassHead(names, texts, model, rows)

    def regrouped(self, statistics: Any, labels: Tensor, places: Tensor, count: int) -> tuple[Any, Tensor, Tensor]:
        moved = torch.cat([places, torch.tensor([UNKNOWN_CLASS])])[labels]
        stays = (moved >= 0) | (labels == UNKNOWN_CLASS)
        return statistics.regrouped(places, count), moved[stays], stays

    def pairs(self, labels: Tensor) -> Tensor:
        return torch.stack([torch.arange(len(labels)), labels], 1)[labels != UNKNOWN_CLASS]


class Tags(Task):
    answer_key = "labels"
    fewest_classes = 1
    loss = staticmethod(ranking)
    model = TagModel

    def head(
        self, names: Sequence[str], texts: NameFeatures, model: Any, rows: Sequence[int | None], threshold: float
    ) -> Head:
        if model is None:
            return TagHead(names, texts, threshold)
        return TrainedTagHead(names, texts, model, rows, threshold)

    def regrouped(self, statistics: Any, labels: Tensor, places: Tensor, count: int) -> tuple[Any, Tensor, Tensor]:
        moved = torch.zeros(len(labels), count).index_add_(1, places[places >= 0], labels[:, places >= 0].float()) > 0
        statistics = replace(statistics.regrouped(places, count), counts=moved.sum(0).double())
        return statistics, moved, torch.ones(len(labels), dtype=torch.bool)

    def pairs(self, labels: Tensor) -> Tensor:
        return labels.nonzero()

    def check_one_label(self, refusal: str) -> None:
        raise ValueError(refusal)

    def labels_of_copies(self, labels: Tensor, ids: Tensor, rows: Tensor) -> Tensor:
        """An image that is given twice, as in two folders, has the tags of both."""
        places = ids.unique(return_inverse=True)[1]
        return torch.zeros(labels.shape).index_add_(0, places, labels.float())[places[rows]] > 0

    def closest_choice(self, probabilities: Tensor) -> Tensor:
        closest = probabilities.gather(1, (probabilities - 0.5).abs().argmin(1, keepdim=True))
        return torch.cat([closest, 1 - closest], 1)

    def answer(self, names: Sequence[str], scores: Tensor, top_k: int | None, min_score: float) -> dict[str, Any]:
        present = scores.argsort(descending=True, stable=True)[: int((scores >= max(min_score, 0.5)).sum())].tolist()
        best = super().answer(names, scores, top_k and max(top_k, len(present)), min_score)
        return {"label": best["label"], "labels": [names[index] for index in present], "scores": best["scores"]}


SINGLE_LABEL, TAGS = SingleLabel(), Tags()


def task_of(labels: Tensor) -> Task:
    return TAGS if labels.ndim == 2 else SINGLE_LABEL
