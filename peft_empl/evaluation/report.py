"""An adapter's figures on labelled images, beside the base model's."""

import warnings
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
from ..data.features import FeatureSet
from ..heads.tags import best_threshold
from ..losses.terms import ranking_loss
from ..numerics import unit
from ..prompts.names import ClassList
from .metrics import Classification, consistency_rate, jackknife, multi_label_metrics, tag_metrics, wilson


@dataclass(frozen=True)
class Scores(ABC):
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

    @abstractmethod
    def metrics(self) -> dict[str, Any]: ...

    @abstractmethod
    def headlines(self) -> dict[str, Figure]: ...

    @abstractmethod
    def loss(self) -> float: ...

    @abstractmethod
    def mistakes(self) -> dict[int, str | list[str]]:
        """The rows whose answer is wrong, each with that answer."""


class ClassScores(Scores):
    def metrics(self) -> dict[str, Any]:
        metrics = Classification().compute(predictions=self.logits.softmax(-1), references=self.data.labels)
        confusion = metrics["confusion"].tolist()
        recalls = [row[index] / sum(row) if any(row) else None for index, row in enumerate(confusion)]
        return {**metrics, "confusion": confusion, "per_class": dict(zip(self.data.classes, recalls, strict=True))}

    def headlines(self) -> dict[str, Figure]:
        return {"accuracy": wilson((self.logits.argmax(1) == self.data.labels).float().mean().item(), len(self.data))}

    def loss(self) -> float:
        return F.cross_entropy(self.logits, self.data.labels).item()

    def mistakes(self) -> dict[int, str | list[str]]:
        chosen = self.logits.argmax(1)
        return {
            row: self.data.classes[int(chosen[row])] for row in (chosen != self.data.labels).nonzero()[:, 0].tolist()
        }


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
        ranking = multi_label_metrics(scores, present)
        ranking["consistency_rate"] = consistency_rate(scores, present, self.similarity.numpy())
        decisions = tag_metrics(self.answered.numpy(), present)
        each = zip(self.data.classes, decisions.pop("per_tag"), ranking.pop("average_precisions"), strict=True)
        return {**decisions, **ranking, "per_class": {tag: {**own, "average_precision": ap} for tag, own, ap in each}}

    def headlines(self) -> dict[str, Figure]:
        scores, answered, present = (one.numpy() for one in (self.logits, self.answered, self.data.labels))

        def measure(rows: np.ndarray) -> dict[str, Any]:
            return tag_metrics(answered[rows], present[rows]) | multi_label_metrics(scores[rows], present[rows])

        return jackknife(measure, ["f1", "map"], len(scores))

    def loss(self) -> float:
        return ranking_loss(self.logits, self.data.labels).item()

    def mistakes(self) -> dict[int, str | list[str]]:
        wrong = (self.answered != self.data.labels).any(1).nonzero()[:, 0].tolist()
        return {row: [self.data.classes[tag] for tag in self.answered[row].nonzero()[:, 0]] for row in wrong}


def score(model: AdaptedModel, data: FeatureSet, **options: Any) -> Scores:
    """Among the data's classes. The options are those of `Scoring`."""
    if len(data.classes) < 2 and not data.multi_label:
        raise ValueError(f"Evaluation needs two classes or more; the data has only {data.classes[0]!r}.")
    if not data.counts.any():
        raise ValueError("The data has no image of these classes.")
    head = model.head_for(data.classes, Scoring(**options, pooled_only=model.has_pooled_only(data.features)))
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


def unseen_rows(data: FeatureSet, trained_ids: Tensor) -> Tensor:
    """Which images make a fair test."""
    unseen = ~torch.isin(data.ids, trained_ids)
    if not unseen.all():
        outcome = "and are left out of the test" if unseen.any() else "so this is no fair test"
        warnings.warn(f"{int((~unseen).sum())} of the {len(data)} images are training images, {outcome}.", stacklevel=2)
    return unseen


def _name_similarity(model: AdaptedModel, labels: Sequence[str]) -> Tensor:
    table = model.backbone.token_table.weight.detach()
    names, _ = model.described(model.class_names(labels), None)
    embeddings = unit(torch.stack([table[list(name.texts[0])].float().mean(0) for name in names])).cpu()
    return embeddings @ embeddings.T
