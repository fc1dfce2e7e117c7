"""What is wrong with a dataset, and how good a classifier it will give: the steps behind `peft-empl check`."""

import os
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..adapter.learning import add_images
from ..adapter.naming import class_names
from ..backbones.loading import DEFAULT_MODEL, load_base_model
from ..classifier import PromptClassifier
from ..data.features import FeatureSet
from ..data.images import path_of
from ..data.sources import describe, read_training_rows
from ..data.splits import ReadOptions
from ..data.unlabelled import encode_pool, read_pool
from ..evaluation.estimate import estimate, left_out_fit
from ..heads.copies import copy_groups
from ..heads.picking import pick
from ..outputs import page_output
from .page import write_page

THRESHOLDS = (0.5, 0.7, 0.9, 0.99)
CONFUSED_PAIRS = 5
#: The ridge for suspects, over the features' variance: firmer than a head's, so that wrong labels cannot vouch for
#: each other. It comes to about 0.2 on photographs.
SUSPECT_RIDGE = 0.35
#: Duplicates are this many times closer than images that are merely left out together.
DUPLICATE_STRICTNESS = 2.5
LEAST_TO_LABEL_NEXT = 20


@dataclass(frozen=True)
class Suspect:
    row: int
    #: The likeliest other class, and the probability that the label is not right.
    suggested: int
    doubt: float


def check(
    dataset: Any,
    *,
    model: str | os.PathLike[str] | None = None,
    unlabelled: Any = None,
    report: str | os.PathLike[str] | None = None,
    classes: Sequence[str] | None = None,
    device: Any = None,
    dtype: Any = None,
    backend: str | None = None,
    **reading: Any,
) -> dict[str, Any]:
    """Estimate accuracy, and find doubtful labels, duplicates and the images to label next. It needs no adapter.

    Returns what `peft-empl check --json` prints. `report` names an HTML page to write.
    """
    if report is not None:
        if not os.fspath(report).lower().endswith((".html", ".htm")):
            raise ValueError(f"`report` is written as a page, so {os.fspath(report)!r} must end in .html.")
        page_output(report).check()
    rows = read_training_rows(dataset, ReadOptions(**reading), classes).without_empty_classes()
    if rows.multi_label or len(rows.classes) < 2:
        raise ValueError("`check` needs two classes or more, and one label an image.")
    pool_images = [] if unlabelled is None else read_pool(unlabelled)
    classifier = PromptClassifier(*load_base_model(os.fspath(model or DEFAULT_MODEL), device, dtype))
    classifier.opened_by_name(dtype, backend)
    class_names(classifier.adapter, rows.classes)  # a bad name stops us before encoding
    print(describe({"train": rows}), file=sys.stderr)

    data = rows.encode(classifier.encoder)
    suspects, duplicates = rank_suspects(classifier, data), find_duplicates(classifier, data)
    findings = {
        **trust(classifier, data),
        "suspects": [
            {
                "image": rows.name_of(one.row),
                "label": rows.label_of(one.row),
                "suggested": rows.classes[one.suggested],
                "doubt": one.doubt,
            }
            for one in suspects
        ],
        "duplicates": [[rows.name_of(row) for row in group] for group in duplicates],
    }
    picks = []
    if pool_images:
        pool_images, pool = encode_pool(classifier.encoder, pool_images)
        picked = label_next(classifier, data, pool, max(len(rows.classes), LEAST_TO_LABEL_NEXT))
        findings["label_next"] = [path_of(pool_images[row]) or f"unlabelled image {row}" for row, _ in picked]
        picks = [(pool_images[row], guess) for row, guess in picked]
    if report is not None:
        write_page(report, findings, rows, data.ids, [one.row for one in suspects], duplicates, picks)
    return findings


def trust(classifier: PromptClassifier, data: FeatureSet) -> dict[str, Any]:
    """Every figure is of images that were left out. They are None where no class has two unlike images."""
    fit = left_out_fit(classifier, data, max_rows=len(data))
    result, count = estimate(classifier, data, fit, ""), len(data.classes)
    labels, (confidence, chosen) = data.labels[fit.has_peers], fit.logits[fit.has_peers].softmax(1).max(1)
    confusion = torch.bincount(labels * count + chosen, minlength=count**2).view(count, count)
    mistakes = (confusion + confusion.T).triu(1).flatten().topk(min(CONFUSED_PAIRS, count))

    def share(mask: Tensor) -> float | None:
        return mask.double().mean().item() if len(mask) else None

    return {
        "images": len(labels),
        "accuracy": result and result.figure.value,
        "interval": result and [result.figure.low, result.figure.high],
        "zero_shot_accuracy": result and result.zero_shot.value,
        "recall": {name: share(chosen[labels == index] == index) for index, name in enumerate(data.classes)},
        "confusion": confusion.tolist(),
        "confused": [
            {"classes": [data.classes[index] for index in divmod(place, count)], "images": images}
            for images, place in zip(mistakes.values.tolist(), mistakes.indices.tolist(), strict=True)
            if images
        ],
        "thresholds": [
            {
                "min_score": least,
                "answered": share(confidence >= least),
                "accuracy": share((chosen == labels)[confidence >= least]),
            }
            for least in THRESHOLDS
        ],
    }


def rank_suspects(classifier: PromptClassifier, data: FeatureSet) -> list[Suspect]:
    """Every image that can be judged, by the cross-entropy of its left-out scores."""
    ridge = max(SUSPECT_RIDGE * _scaled(classifier, data).var(0).sum().item(), 1e-3)
    fit = left_out_fit(classifier, data, max_rows=len(data), ridge=ridge)
    own = fit.logits.log_softmax(1).gather(1, data.labels[:, None])[:, 0]
    suggested = fit.logits.scatter(1, data.labels[:, None], -torch.inf).argmax(1)
    ranked = [row for row in own.argsort(stable=True).tolist() if fit.has_peers[row]]
    return [Suspect(row, int(suggested[row]), 1 - own[row].exp().item()) for row in ranked]


def find_duplicates(classifier: PromptClassifier, data: FeatureSet) -> list[list[int]]:
    """Groups of rows. Those whose labels disagree come first."""
    groups: dict[int, list[int]] = {}
    for row, first in enumerate(copy_groups(_scaled(classifier, data), data.labels, DUPLICATE_STRICTNESS).tolist()):
        groups.setdefault(first, []).append(row)
    return sorted(
        (rows for rows in groups.values() if len(rows) > 1), key=lambda rows: -len(data.labels[rows].unique())
    )


def label_next(classifier: PromptClassifier, data: FeatureSet, pool: FeatureSet, count: int) -> list[tuple[int, int]]:
    """Rows of the pool, each with its likeliest class. The classifier learns the labelled images on the way."""
    adapter, rows = classifier.adapter, (~torch.isin(pool.ids, data.ids)).nonzero()[:, 0]
    if not len(rows):
        return []
    add_images(adapter, adapter.settings.view, class_names(adapter, data.classes), data.features, data.labels, data.ids)
    pool = pool.select(rows)
    probabilities = classifier.logits(pool.features, data.classes).softmax(1)
    picked = pick(_scaled(classifier, pool), _scaled(classifier, data), probabilities, count)
    return [(int(rows[row]), int(probabilities[row].argmax())) for row in picked]


def _scaled(classifier: PromptClassifier, data: FeatureSet) -> Tensor:
    return classifier.adapter.layers.scaled(data.features, classifier.adapter.backbone.feature_size)
