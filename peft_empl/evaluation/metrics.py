"""Metrics as `evaluate` modules. They are defined here, not fetched, so they work offline."""

import tempfile
from typing import Any

import datasets
import evaluate
import numpy as np
from sklearn.metrics import average_precision_score

CALIBRATION_BINS = 15
TOP = 3

_SCORES = datasets.List(datasets.Value("float64"))


class _Metric(evaluate.Metric):
    references: Any = datasets.Value("int64")

    def __init__(self) -> None:
        # Nothing is written, but `evaluate` makes a folder, by default under an HF_HOME that may be read-only.
        with tempfile.TemporaryDirectory() as folder:
            super().__init__(keep_in_memory=True, cache_dir=folder)

    def _info(self) -> evaluate.MetricInfo:
        features = datasets.Features({"predictions": _SCORES, "references": self.references})
        return evaluate.MetricInfo(description=self.__doc__ or "", citation="", features=features)


class Classification(_Metric):
    """Accuracy, the confusion matrix and the expected calibration error, from probabilities and class indices."""

    def _compute(self, predictions: Any, references: Any) -> dict[str, Any]:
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


class MultiLabel(_Metric):
    """mAP, F1 at 3 and the share of images whose top label is right. With `similarity`, the consistency rate too."""

    references = datasets.List(datasets.Value("bool"))

    def _compute(self, predictions: Any, references: Any, similarity: Any = None) -> dict[str, Any]:
        scores, present = np.array(list(predictions)), np.array(list(references))
        metrics = multi_label_metrics(scores, present)
        if similarity is not None:
            metrics["consistency_rate"] = _consistency_rate(_top(scores), present, np.asarray(similarity))
        return metrics


def multi_label_metrics(scores: np.ndarray, present: np.ndarray) -> dict[str, Any]:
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


def _ratio(part: int, whole: int) -> float:
    return float(part / whole) if whole else 0.0


def _mean(values: Any) -> float:
    return float(np.mean(values)) if len(values) else 0.0


def _top(scores: np.ndarray) -> np.ndarray:
    return np.argsort(np.argsort(-scores, 1, kind="stable"), 1) < TOP


def _consistency_rate(top: np.ndarray, present: np.ndarray, similarity: np.ndarray) -> float | None:
    """How often an image's top labels hold both one that it has and the nearest that only a similar image has."""
    confused = []
    for ranked, own in zip(top, present, strict=True):
        partners = (present & own).any(1) & (present & ~own).any(1) & (own & ~present).any(1)
        if partners.any():
            other = present[partners.argmax()]
            candidates = np.where(np.outer(own & ~other, other & ~own), similarity, -np.inf)
            has, lacks = np.unravel_index(candidates.argmax(), candidates.shape)
            confused.append(ranked[has] and ranked[lacks])
    return float(np.mean(confused)) if confused else None


class Pairs(_Metric):
    """Closed-world metrics over attribute-object pairs. `seen` marks the candidate pairs that training had."""

    def _compute(self, predictions: Any, references: Any, seen: Any) -> dict[str, Any]:
        scores, labels, seen = np.array(list(predictions)), np.array(list(references)), np.asarray(seen)
        of_seen = seen[labels]
        if of_seen.all() or not of_seen.any():
            raise ValueError("Pair metrics need test images of both seen and unseen pairs.")

        # An unseen image can be right if its pair leads the unseen ones. The bias must then lift it past the seen.
        can_be_right = ~of_seen & (np.where(seen, -np.inf, scores).argmax(1) == labels)
        margins = np.sort((scores[:, seen].max(1) - scores[np.arange(len(labels)), labels])[can_be_right])
        biases = [*(margins[:: max(len(margins) // 20, 1)] - 1e-4), 1000]  # CSP stops just short of each margin

        right = np.array([(scores + bias * ~seen).argmax(1) == labels for bias in biases])
        seen_accuracy, unseen_accuracy = right[:, of_seen].mean(1), right[:, ~of_seen].mean(1)
        harmonic = 2 * seen_accuracy * unseen_accuracy / np.maximum(seen_accuracy + unseen_accuracy, 1e-12)
        return {
            "best_seen": float(seen_accuracy.max()),
            "best_unseen": float(unseen_accuracy.max()),
            "best_hm": float(harmonic.max()),
            "auc": float((np.diff(unseen_accuracy) * (seen_accuracy[1:] + seen_accuracy[:-1]) / 2).sum()),
        }
