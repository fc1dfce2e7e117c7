"""What left-out scores say of a dataset."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..adapter.changing.learning import add_images, set_task
from ..adapter.model import AdaptedModel, Scoring
from ..data.features import FeatureSet
from ..data.labelled import LabelledImages
from ..evaluation.estimate import LeftOutScores, estimate, left_out_scores
from ..evaluation.report import scaled_features
from ..heads.doubt import doubts_of_labels, doubts_of_tags, pick
from ..heads.folds import DUPLICATE_STRICTNESS, copy_groups
from ..prompts.names import ClassName

VIEW = "label"
LEAST_TO_LABEL_NEXT = 20
#: Above this doubt, a label is more likely wrong than right.
DOUBTFUL = 0.5


@dataclass(frozen=True)
class Suspect:
    row: int
    label: str
    #: The likeliest other class, or for a tag "add" or "remove".
    suggested: str
    #: The probability that the data is wrong here.
    doubt: float


@dataclass(frozen=True)
class Findings:
    """Of one column of labels, without what a review has settled. Row numbers are those of `rows` and `data`."""

    rows: LabelledImages
    data: FeatureSet
    figures: dict[str, Any]
    suspects: list[Suspect]
    duplicates: list[list[int]]
    #: Rows of the pool, each with its likeliest labels.
    picks: list[tuple[int, list[str]]]


def examine(
    base: AdaptedModel, names: Sequence[ClassName], rows: LabelledImages, data: FeatureSet, pool: FeatureSet | None
) -> Findings:
    model = base.holding(base.adapter)  # it becomes what `train --max_steps 0` would save
    set_task(model, data.multi_label)
    add_images(model, VIEW, names, data)
    left_out = left_out_scores(model, VIEW, data, max_rows=len(data))
    suspects = [one for one in rank_suspects(left_out) if not rows.is_confirmed(one.row)]
    # A new copy opens its group again.
    duplicates = [group for group in find_duplicates(model, data) if not all(map(rows.is_kept_duplicate, group))]
    picks = label_next(model, data, pool, max(len(data.classes), LEAST_TO_LABEL_NEXT)) if pool else []
    return Findings(rows, data, trust(model, left_out), suspects, duplicates, picks)


def trust(model: AdaptedModel, left_out: LeftOutScores) -> dict[str, Any]:
    """Every figure is of images that were left out. They are None where no class has two unlike images."""
    if found := estimate(model, VIEW, left_out, ""):
        scores, results = found
        return {**scores.findings(), "interval": list(results[0].figure[1:])}
    lacking = dict.fromkeys(["accuracy", "zero_shot_accuracy", "interval"])
    empty = {"recall": dict.fromkeys(left_out.data.classes), "confusion": [], "confused": [], "thresholds": []}
    return {"images": 0, **lacking, **empty}


def rank_suspects(left_out: LeftOutScores) -> list[Suspect]:
    """The most doubtful first: every image that can be judged, or the tags likeliest to be missing or wrong."""
    if left_out.data.multi_label:
        return _doubtful_tags(left_out.data, left_out.logits)
    rows, classes = left_out.judged.nonzero()[:, 0], left_out.data.classes
    logits, labels = left_out.logits[rows], left_out.data.labels[rows]
    doubts = doubts_of_labels(logits, labels)
    suggested = logits.scatter(1, labels[:, None], -torch.inf).argmax(1)
    return [
        Suspect(int(rows[place]), classes[int(labels[place])], classes[int(suggested[place])], doubts[place].item())
        for place in doubts.argsort(descending=True, stable=True)
    ]


def _doubtful_tags(data: FeatureSet, log_odds: Tensor) -> list[Suspect]:
    """All that are more likely wrong than right, and at least as many as there are images."""
    doubts, places = doubts_of_tags(log_odds, data.labels).flatten().sort(descending=True, stable=True)
    count = max(int((doubts > DOUBTFUL).sum()), len(data))
    cells = (divmod(place, len(data.classes)) for place in places[:count].tolist())
    return [
        Suspect(row, data.classes[tag], "remove" if data.labels[row, tag] else "add", doubt)
        for (row, tag), doubt in zip(cells, doubts.tolist(), strict=False)
    ]


def find_duplicates(model: AdaptedModel, data: FeatureSet) -> list[list[int]]:
    """Groups of rows. Those whose labels disagree come first."""
    groups: dict[int, list[int]] = {}
    for row, first in enumerate(copy_groups(scaled_features(model, data), data.labels, DUPLICATE_STRICTNESS).tolist()):
        groups.setdefault(first, []).append(row)
    return sorted(
        (rows for rows in groups.values() if len(rows) > 1), key=lambda rows: -len(data.labels[rows].unique(dim=0))
    )


def label_next(model: AdaptedModel, data: FeatureSet, pool: FeatureSet, count: int) -> list[tuple[int, list[str]]]:
    """Rows of the pool, each with its likeliest class or its likely tags. The model has learned `data`."""
    if not len(rows := (~torch.isin(pool.ids, data.ids)).nonzero()[:, 0]):
        return []
    pool, task = pool.select(rows), model.adapter.task
    head = model.head_for(data.classes, Scoring(pooled_only=model.has_pooled_only(data.features)))
    probabilities = head.probabilities(model.run(head, pool.features))
    labelled = scaled_features(model, data)
    unlabelled = scaled_features(model, pool)[:, : labelled.shape[1]]
    picked = pick(unlabelled, labelled, task.closest_choice(probabilities), count)
    answers = {int(rows[row]): task.answer(data.classes, probabilities[row], 1, 0) for row in picked}
    return [(row, answer.get("labels", [answer["label"]])) for row, answer in answers.items()]
