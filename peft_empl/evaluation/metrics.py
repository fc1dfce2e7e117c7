"""Metrics, and their 95% intervals."""

import math
import tempfile
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import datasets
import evaluate
import numpy as np
from sklearn.metrics import average_precision_score

from ..adapter.storage.card import Figure

CALIBRATION_BINS = 15
TOP = 3
Z = 1.96
FOLDS, T_OF_TEN_FOLDS = 10, 2.26


class Classification(evaluate.Metric):
    """Accuracy, the confusion matrix and the expected calibration error, from probabilities and class indices."""

    def __init__(self) -> None:
        # Nothing is written, but `evaluate` makes a folder, by default under an HF_HOME that may be read-only.
        with tempfile.TemporaryDirectory() as folder:
            super().__init__(keep_in_memory=True, cache_dir=folder)

    def _info(self) -> evaluate.MetricInfo:
        columns = {"predictions": datasets.List(datasets.Value("float64")), "references": datasets.Value("int64")}
        return evaluate.MetricInfo(description=self.__doc__ or "", citation="", features=datasets.Features(columns))

    def _compute(self, predictions: Iterable[list[float]], references: Iterable[int]) -> dict[str, Any]:
        probabilities, labels = np.array(list(predictions)), np.array(list(references))
        chosen, confidence = probabilities.argmax(1), probabilities.max(1)
        confusion = np.zeros((probabilities.shape[1],) * 2, dtype=int)
        np.add.at(confusion, (labels, chosen), 1)
        bins = np.minimum((confidence * CALIBRATION_BINS).astype(int), CALIBRATION_BINS - 1)
        gaps = np.bincount(bins, weights=(chosen == labels) - confidence)
        return {
            "accuracy": float((chosen == labels).mean()),
            "calibration_error": float(np.abs(gaps).sum() / len(labels)),
            "confusion": confusion,
        }


def multi_label_metrics(scores: np.ndarray, present: np.ndarray) -> dict[str, Any]:
    """mAP, F1 at 3 and the share of images whose top label is right."""
    top = _top(scores)
    precisions = [
        float(average_precision_score(truth, score)) if truth.any() else None
        for truth, score in zip(present.T, scores.T, strict=True)
    ]
    return {
        "accuracy": _mean(present[np.arange(len(scores)), scores.argmax(1)][present.any(1)]),
        "map": _mean([precision for precision in precisions if precision is not None]),
        "f1_at_3": float(2 * (top & present).sum() / (top.sum() + present.sum())),
        "average_precisions": precisions,
    }


def tag_metrics(answered: np.ndarray, present: np.ndarray) -> dict[str, Any]:
    """Of the decisions. The macro F1 is over the tags that some image has."""
    hits, claimed, true = ((answered & present).sum(0), answered.sum(0), present.sum(0))
    per_tag = [
        {"precision": _ratio(hit, claim), "recall": _ratio(hit, count), "f1": _ratio(2 * hit, claim + count)}
        for hit, claim, count in zip(hits, claimed, true, strict=True)
    ]
    macro = _mean([one["f1"] for one, count in zip(per_tag, true, strict=True) if count])
    return {"f1": macro, "micro_f1": _ratio(2 * hits.sum(), claimed.sum() + true.sum()), "per_tag": per_tag}


def consistency_rate(scores: np.ndarray, present: np.ndarray, similarity: np.ndarray) -> float | None:
    """How often an image's top labels hold both one that it has and the nearest that only a similar image has."""
    confused = []
    for ranked, own in zip(_top(scores), present, strict=True):
        partners = (present & own).any(1) & (present & ~own).any(1) & (own & ~present).any(1)
        if partners.any():
            other = present[partners.argmax()]
            candidates = np.where(np.outer(own & ~other, other & ~own), similarity, -np.inf)
            has, lacks = np.unravel_index(candidates.argmax(), candidates.shape)
            confused.append(ranked[has] and ranked[lacks])
    return float(np.mean(confused)) if confused else None


def wilson(share: float, count: float) -> Figure:
    """For a share of independent images. It stays honest near 0 and 1."""
    centre, scale = share + Z**2 / (2 * count), 1 + Z**2 / count
    margin = Z * math.sqrt(share * (1 - share) / count + (Z / (2 * count)) ** 2)
    return Figure(share, max(min((centre - margin) / scale, share), 0), min(max((centre + margin) / scale, share), 1))


def jackknife(measure: Callable[[np.ndarray], dict[str, Any]], names: Sequence[str], count: int) -> dict[str, Figure]:
    """For any metrics of a mask of rows, from how they move when a tenth of the rows is left out."""
    whole = measure(np.ones(count, dtype=bool))
    if count < FOLDS:
        return {name: Figure(whole[name], 0, 1) for name in names}
    folds = np.random.default_rng(0).permutation(count) % FOLDS
    partial = [measure(folds != fold) for fold in range(FOLDS)]
    margins = {name: T_OF_TEN_FOLDS * math.sqrt((FOLDS - 1) * np.var([one[name] for one in partial])) for name in names}
    return {
        name: Figure(whole[name], max(whole[name] - margins[name], 0), min(whole[name] + margins[name], 1))
        for name in names
    }


def _ratio(part: int, whole: int) -> float:
    return float(part / whole) if whole else 0.0


def _mean(values: np.ndarray | list[float]) -> float:
    return float(np.mean(values)) if len(values) else 0.0


def _top(scores: np.ndarray) -> np.ndarray:
    return np.argsort(np.argsort(-scores, 1, kind="stable"), 1) < TOP
