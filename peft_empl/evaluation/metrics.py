"""Metrics, their 95% intervals, and a `min_score` that promises an error rate."""

import math
import tempfile
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import datasets
import evaluate
import numpy as np
from scipy.stats import beta, binom
from sklearn.metrics import average_precision_score

from ..adapter.storage.card import Figure

CALIBRATION_BINS = 15
TOP = 3
Z = 1.96
FOLDS, T_OF_TEN_FOLDS = 10, 2.26
#: The chance that the promise is broken.
RISK = 0.1
#: From 0.9999 down to 0, and closest near 1, where most scores lie.
MIN_SCORES = np.unique((1 - np.geomspace(1e-4, 1, 300)).round(4))[::-1]
MOST_IMAGES, SIZES_TRIED = 10**6, 1000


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


def wilson(share: float, groups: np.ndarray) -> Figure:
    """For a share of the images, given each one's group. It stays honest near 0 and 1."""
    count = len(np.unique(groups))
    centre, scale = share + Z**2 / (2 * count), 1 + Z**2 / count
    margin = Z * math.sqrt(share * (1 - share) / count + (Z / (2 * count)) ** 2)
    return Figure(share, max(min((centre - margin) / scale, share), 0), min(max((centre + margin) / scale, share), 1))


def paired_gain(before: np.ndarray, after: np.ndarray, groups: np.ndarray) -> Figure:
    """Of the share of images that are right. Bonett and Price's interval, which adds one image won and one lost."""
    count = len(np.unique(groups))
    won, lost = ((count * changed.mean() + 1) / (count + 2) for changed in (after & ~before, before & ~after))
    margin = Z * math.sqrt((won + lost - (won - lost) ** 2) / (count + 2))
    return Figure(after.mean() - before.mean(), max(won - lost - margin, -1), min(won - lost + margin, 1))


def jackknife(
    measure: Callable[[np.ndarray], dict[str, Any]], names: Sequence[str], groups: np.ndarray, least: float = 0
) -> dict[str, Figure]:
    """For any metrics of a mask of rows, up to 1, from how they move when a tenth of the groups is left out."""
    whole = measure(np.ones(len(groups), dtype=bool))
    distinct, group_of = np.unique_inverse(groups)
    if len(distinct) < FOLDS:
        return {name: Figure(whole[name], least, 1) for name in names}
    folds = np.random.default_rng(0).permutation(len(distinct))[group_of] % FOLDS
    partial = [measure(folds != fold) for fold in range(FOLDS)]
    margins = {name: T_OF_TEN_FOLDS * math.sqrt((FOLDS - 1) * np.var([one[name] for one in partial])) for name in names}
    return {
        name: Figure(whole[name], max(whole[name] - margins[name], least), min(whole[name] + margins[name], 1))
        for name in names
    }


def _ratio(part: int, whole: int) -> float:
    return float(part / whole) if whole else 0.0


def _mean(values: np.ndarray | list[float]) -> float:
    return float(np.mean(values)) if len(values) else 0.0


def _top(scores: np.ndarray) -> np.ndarray:
    return np.argsort(np.argsort(-scores, 1, kind="stable"), 1) < TOP


def promise(scores: np.ndarray, wrong: np.ndarray, groups: np.ndarray, max_error: float) -> dict[str, float | None]:
    """The lowest `min_score` and the share `answered`, by Learn then Test (Angelopoulos et al. 2021).

    Where there is none, `images_needed` says how many images like these would do.
    """
    answered = scores >= MIN_SCORES[:, None]
    _, group_of, group_sizes = np.unique(groups, return_inverse=True, return_counts=True)
    weights, mistakes = 1 / group_sizes[group_of], answered & wrong
    counts = (answered @ weights).round(6)
    # The test is of groups. Large ones must not hide behind that, so the images' own rate counts if it is worse.
    rates = np.maximum(mistakes @ weights / counts.clip(min=1e-6), mistakes.sum(1) / answered.sum(1).clip(min=1))
    if (place := _last_to_pass(counts, rates, max_error)) is not None:
        return {"min_score": MIN_SCORES[place].item(), "answered": answered[place].mean().item(), "images_needed": None}
    sizes = np.geomspace(len(scores), max(MOST_IMAGES, len(scores)), SIZES_TRIED).round().astype(int).tolist()
    enough = (size for size in sizes if _last_to_pass(counts * size / len(scores), rates, max_error) is not None)
    return {"min_score": None, "answered": None, "images_needed": next(enough, None)}


def _last_to_pass(counts: np.ndarray, rates: np.ndarray, max_error: float) -> int | None:
    """Binomial tests in a fixed sequence, each of which hands its level on if it passes (Wiens's fallback procedure).

    The first has half of the risk. The rest is spread over all, so that an early mistake does not end the sequence.
    """
    # The last is tested, and each that may hold one more mistake than any before. No label has a say in that choice.
    allowed = np.maximum.accumulate(binom.ppf(RISK / 2, counts.astype(int), max_error))
    places = np.union1d(np.flatnonzero(np.diff(allowed, prepend=0)), [len(counts) - 1])
    # The binomial tail, for counts that need not be whole.
    p_values = beta.cdf(1 - max_error, counts * (1 - rates), counts * rates + 1)
    level, last = RISK / 2, None
    for place in places.tolist():
        level += RISK / 2 / len(places)
        if p_values[place] <= level:
            last = place
        else:
            level = 0
    return last
