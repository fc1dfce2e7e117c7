"""An adapter's figures on labelled images, beside the base model's."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from ..adapter.card import METRIC_TITLES, Figure, Result
from ..adapter.naming import class_names
from ..classifier import PromptClassifier
from ..data.features import FeatureSet
from ..numerics import unit
from ..prompts.names import ClassList
from .intervals import jackknife, wilson
from .metrics import Classification, MultiLabel, multi_label_metrics


@dataclass(frozen=True)
class Scores:
    data: FeatureSet
    logits: Tensor
    zero_shot_logits: Tensor
    #: For multi-label data: the cosines between the names' mean word embeddings.
    similarity: Tensor | None

    def figures(self) -> dict[str, Any]:
        """Each metric, and the same under `zero_shot_...`."""
        zero_shot = {f"zero_shot_{name}": value for name, value in self._metrics(self.zero_shot_logits).items()}
        return {"images": len(self.data), **self._metrics(self.logits), **zero_shot}

    def results(self, dataset: str, split: str) -> list[Result]:
        """The headline figures, with their intervals."""
        tuned, zero_shot = self._headlines(self.logits), self._headlines(self.zero_shot_logits)
        return [Result(dataset, split, name, len(self.data), tuned[name], zero_shot[name]) for name in tuned]

    def wrong_rows(self) -> list[int]:
        """For multi-label data, those whose top label is wrong."""
        return (~self._is_right(self.logits)).nonzero()[:, 0].tolist()

    def _is_right(self, logits: Tensor) -> Tensor:
        chosen, labels = logits.argmax(1), self.data.labels
        return labels[torch.arange(len(labels)), chosen] if self.data.multi_label else chosen == labels

    def _headlines(self, logits: Tensor) -> dict[str, Figure]:
        figures = {"accuracy": wilson(self._is_right(logits).float().mean().item(), len(logits))}
        if self.data.multi_label:
            scores, present = logits.numpy(), self.data.labels.numpy()
            others = [name for name in METRIC_TITLES if name not in figures]
            figures |= jackknife(lambda rows: multi_label_metrics(scores[rows], present[rows]), others, len(logits))
        return figures

    def _metrics(self, logits: Tensor) -> dict[str, Any]:
        data = self.data
        if data.multi_label:
            metrics = MultiLabel().compute(predictions=logits, references=data.labels, similarity=self.similarity)
            per_class = metrics.pop("average_precisions")
        else:
            metrics = Classification().compute(predictions=logits.softmax(-1), references=data.labels)
            metrics["confusion"] = metrics["confusion"].tolist()
            per_class = [row[index] / sum(row) if any(row) else None for index, row in enumerate(metrics["confusion"])]
        return {**metrics, "per_class": dict(zip(data.classes, per_class, strict=True))}


def score(classifier: PromptClassifier, data: FeatureSet, **options: Any) -> Scores:
    """Among the data's classes. The options are those of `Scoring`."""
    if len(data.classes) < 2:
        raise ValueError(f"Evaluation needs two classes or more; the data has only {data.classes[0]!r}.")
    if not len(data):
        raise ValueError("The data has no image of these classes.")
    logits = classifier.logits(data.features, data.classes, **options)
    similarity = _name_similarity(classifier, data.classes) if data.multi_label else None
    return Scores(data, logits, classifier.zero_shot_logits(data.features, data.classes), similarity)


def with_rivals(classifier: PromptClassifier, data: FeatureSet, view: str | None = None) -> FeatureSet:
    """If the adapter has all the data's classes, its others compete too: a missing class must not make a test easy."""
    adapter, names = classifier.adapter, class_names(classifier.adapter, data.classes)
    candidates = [classes for name, classes in adapter.state.views.items() if view in (None, name)]
    if len(candidates) > 1 and not any(None not in classes.find(names) for classes in candidates):
        candidates = [ClassList(class_names(adapter, classifier.classes))]
    for classes in candidates:
        places = [place for place in classes.find(names) if place is not None]
        if len(set(places)) == len(names) < len(classes.names):
            typed = dict(zip(places, data.classes, strict=True))
            labels = [typed.get(place, name.label) for place, name in enumerate(classes.names)]
            if not data.multi_label:
                return replace(data, classes=labels, labels=torch.tensor(places)[data.labels])
            present = torch.zeros(len(data), len(labels), dtype=torch.bool)
            return replace(data, classes=labels, labels=present.index_copy(1, torch.tensor(places), data.labels))
    return data


def unseen_rows(data: FeatureSet, trained_ids: Tensor) -> Tensor:
    """Which images make a fair test."""
    unseen = ~torch.isin(data.ids, trained_ids)
    if not unseen.all():
        outcome = "and are left out of the test" if unseen.any() else "so this is no fair test"
        warnings.warn(f"{int((~unseen).sum())} of the {len(data)} images are training images, {outcome}.", stacklevel=2)
    return unseen


def _name_similarity(classifier: PromptClassifier, labels: Sequence[str]) -> Tensor:
    table = classifier.adapter.backbone.token_table.weight.detach()
    names = class_names(classifier.adapter, labels)
    embeddings = unit(torch.stack([table[list(name.token_ids)].float().mean(0) for name in names])).cpu()
    return embeddings @ embeddings.T
