"""An adapter's figures on labelled images, beside the base model's."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ..adapter.model import AdaptedModel, Scoring
from ..adapter.storage.card import Figure, Result
from ..backbones.layers import POOLED
from ..data.features import FeatureSet
from ..heads.folds import have_copies, joined_groups
from ..heads.tags import best_threshold
from ..heads.tasks import task_of
from ..losses.terms import ranking_loss
from ..messages import warn
from ..numerics import unit
from ..prompts.names import ClassList
from . import metrics

THRESHOLDS = (0.5, 0.7, 0.9, 0.99)
CONFUSED_PAIRS = 5


@dataclass(frozen=True)
class Scores(ABC):
    """Intervals take the images of a group as one."""

    data: FeatureSet
    logits: Tensor
    zero_shot_logits: Tensor

    def figures(self) -> dict[str, Any]:
        """Each metric, and the same under `zero_shot_...`."""
        zero_shot = {f"zero_shot_{name}": value for name, value in self.zero_shot().metrics().items()}
        return {"images": len(self.data), **self.metrics(), **zero_shot}

    def results(self, dataset: str, split: str | None) -> list[Result]:
        """The headline figures, with their intervals."""
        tuned, zero_shot = self.headlines(), self.zero_shot().headlines()
        return [Result(dataset, split, name, len(self.data), tuned[name], zero_shot[name]) for name in tuned]

    def zero_shot(self) -> "Scores":
        return replace(self, logits=self.zero_shot_logits)

    def answers(self) -> list[str | list[str]]:
        names = np.array(self.data.classes)
        return [names[decision].tolist() for decision in self.decisions().numpy()]

    def right(self) -> np.ndarray:
        return (self.decisions() == self.data.labels).view(len(self.data), -1).all(1).numpy()

    def findings(self) -> dict[str, Any]:
        """What `check` shows."""
        return self.figures()

    @abstractmethod
    def metrics(self) -> dict[str, Any]: ...

    @abstractmethod
    def headlines(self) -> dict[str, Figure]: ...

    @abstractmethod
    def loss(self) -> float: ...

    @abstractmethod
    def decisions(self) -> Tensor:
        """The answers, in the form of the labels."""

    @abstractmethod
    def gain_over(self, before: Any) -> Figure:
        """In the first of the headlines, over scores of this kind on the same images."""


class ClassScores(Scores):
    def metrics(self) -> dict[str, Any]:
        found = metrics.Classification().compute(predictions=self.logits.softmax(-1), references=self.data.labels)
        confusion = found["confusion"].tolist()
        return {**found, "confusion": confusion, "per_class": self._recalls(confusion)}

    def _recalls(self, confusion: list[list[int]]) -> dict[str, float | None]:
        recalls = [row[index] / sum(row) if any(row) else None for index, row in enumerate(confusion)]
        return dict(zip(self.data.classes, recalls, strict=True))

    def headlines(self) -> dict[str, Figure]:
        return {"accuracy": metrics.wilson(self.right().mean().item(), self.data.groups.numpy())}

    def findings(self) -> dict[str, Any]:
        classes, labels, right = self.data.classes, self.data.labels, self.right()
        confusion = torch.bincount(labels * len(classes) + self.decisions(), minlength=len(classes) ** 2)
        confusion = confusion.view(len(classes), -1)
        mistakes = (confusion + confusion.T).triu(1).flatten().topk(min(CONFUSED_PAIRS, len(classes)))
        return {
            "images": len(right),
            "accuracy": right.mean().item(),
            "zero_shot_accuracy": self.zero_shot().right().mean().item(),
            "recall": self._recalls(confusion.tolist()),
            "confusion": confusion.tolist(),
            "confused": [
                {"classes": [classes[index] for index in divmod(place, len(classes))], "images": images}
                for images, place in zip(mistakes.values.tolist(), mistakes.indices.tolist(), strict=True)
                if images
            ],
            "thresholds": [self._above(min_score) for min_score in THRESHOLDS],
        }

    def _above(self, min_score: float) -> dict[str, Any]:
        if not (answered := self.best_scores() >= min_score).any():
            return {"min_score": min_score, "answered": 0.0, "accuracy": None, "interval": None}
        accuracy, *interval = metrics.wilson(self.right()[answered].mean().item(), self.data.groups.numpy()[answered])
        return {"min_score": min_score, "answered": answered.mean().item(), "accuracy": accuracy, "interval": interval}

    def best_scores(self) -> np.ndarray:
        return self.logits.softmax(1).amax(1).double().numpy()

    def loss(self) -> float:
        return F.cross_entropy(self.logits, self.data.labels).item()

    def decisions(self) -> Tensor:
        return self.logits.argmax(1)

    def gain_over(self, before: Scores) -> Figure:
        return metrics.paired_gain(before.right(), self.right(), self.data.groups.numpy())


@dataclass(frozen=True)
class TagScores(Scores):
    answered: Tensor  # (images, tags): whether each is answered as present
    similarity: Tensor  # the cosines between the names' mean word embeddings

    def zero_shot(self) -> "Scores":
        """The base model has no threshold, so it is given the one that suits these very images best."""
        logits = self.zero_shot_logits
        return replace(self, logits=logits, answered=logits > best_threshold(logits, self.data.labels))

    def metrics(self) -> dict[str, Any]:
        scores, present = self.logits.numpy(), self.data.labels.numpy()
        ranking = metrics.multi_label_metrics(scores, present)
        ranking["consistency_rate"] = metrics.consistency_rate(scores, present, self.similarity.numpy())
        decisions = metrics.tag_metrics(self.answered.numpy(), present)
        each = zip(self.data.classes, decisions.pop("per_tag"), ranking.pop("average_precisions"), strict=True)
        return {**decisions, **ranking, "per_class": {tag: {**own, "average_precision": ap} for tag, own, ap in each}}

    def headlines(self) -> dict[str, Figure]:
        return metrics.jackknife(self._of_rows, ["f1", "map"], self.data.groups.numpy())

    def _of_rows(self, rows: np.ndarray) -> dict[str, Any]:
        scores, answered, present = (one.numpy()[rows] for one in (self.logits, self.answered, self.data.labels))
        return metrics.tag_metrics(answered, present) | metrics.multi_label_metrics(scores, present)

    def loss(self) -> float:
        return ranking_loss(self.logits, self.data.labels).item()

    def decisions(self) -> Tensor:
        return self.answered

    def gain_over(self, before: "TagScores") -> Figure:
        def gain(rows: np.ndarray) -> dict[str, float]:
            return {"f1": self._of_rows(rows)["f1"] - before._of_rows(rows)["f1"]}

        return metrics.jackknife(gain, ["f1"], self.data.groups.numpy(), least=-1)["f1"]


def score(model: AdaptedModel, data: FeatureSet, **options: Any) -> Scores:
    """Among the data's classes. The options are those of `Scoring`."""
    if len(data.classes) < task_of(data.labels).fewest_classes:
        raise ValueError(f"Evaluation needs two classes or more; the data has only {data.classes[0]!r}.")
    if not data.counts.any():
        raise ValueError("The data has no image of these classes.")
    head = model.head_for(data.classes, replace(Scoring(**options), pooled_only=model.has_pooled_only(data.features)))
    logits = model.run(head, data.features)
    return scores_of(model, data, logits, head.probabilities(logits) >= 0.5, options.get("view"))


def scores_of(model: AdaptedModel, data: FeatureSet, logits: Tensor, answered: Tensor, view: str | None) -> Scores:
    zero_shot = model.zero_shot_logits(data.features, data.classes, view)
    if data.multi_label:
        return TagScores(data, logits, zero_shot, answered, _name_similarity(model, data.classes))
    return ClassScores(data, logits, zero_shot)


def among_all_classes(model: AdaptedModel, data: FeatureSet, view: str | None = None) -> FeatureSet:
    """If the adapter has all the data's classes, its others compete too: a missing class must not make a test easy.

    Data that never names a tag says nothing of it, so tags stay as they are.
    """
    names = model.class_names(data.classes)
    candidates = [classes for name, classes in model.adapter.views.items() if view in (None, name)]
    if len(candidates) > 1 and not any(None not in classes.find(names) for classes in candidates):
        candidates = [ClassList(model.class_names(model.labels()))]
    for classes in [] if data.multi_label else candidates:
        places = [place for place in classes.find(names) if place is not None]
        if len(set(places)) == len(names) < len(classes.names):
            typed = dict(zip(places, data.classes, strict=True))
            labels = [typed.get(place, name.label) for place, name in enumerate(classes.names)]
            return replace(data, classes=labels, labels=torch.tensor(places)[data.labels])
    return data


def scaled_features(model: AdaptedModel, data: FeatureSet) -> Tensor:
    layers = POOLED if model.has_pooled_only(data.features) else model.layers
    return layers.scaled(data.features, model.backbone.feature_size)


def with_copies_grouped(model: AdaptedModel, data: FeatureSet) -> FeatureSet:
    return replace(data, known_groups=joined_groups(scaled_features(model, data), data.labels, data.groups))


def copied_rows(model: AdaptedModel, data: FeatureSet, train: FeatureSet, or_near_copies: bool) -> Tensor:
    size = min(data.features.shape[1], train.features.shape[1])  # one of them may have only pooled features
    ours, theirs = (scaled_features(model, one)[:, :size] for one in (data, train))
    return torch.isin(data.ids, train.ids) | have_copies(ours, theirs, train.labels, or_near_copies)


def unseen_rows(seen: Tensor) -> Tensor:
    """Which images make a fair test."""
    if seen.any():
        outcome = "so this is no fair test" if seen.all() else "and are left out of the test"
        found = f"{int(seen.sum())} of the {len(seen)} images are training images or copies of them"
        warn(f"{found}, {outcome}.")
    return ~seen


def _name_similarity(model: AdaptedModel, labels: Sequence[str]) -> Tensor:
    table = model.backbone.token_table.weight.detach()
    names, _ = model.described(model.class_names(labels), None)
    embeddings = unit(torch.stack([table[list(name.texts[0])].float().mean(0) for name in names])).cpu()
    return embeddings @ embeddings.T
