"""What the page asks of one column of labels, and the examples that help to answer. Rows are the table's."""

from collections import defaultdict
from collections.abc import Mapping, Sequence, Set
from typing import Any

import torch
from torch import Tensor

from ..data.features import FeatureSet
from ..numerics import unit
from .findings import DOUBTFUL, Findings

#: The page shows up to four, and passes over those that have since been dropped or moved.
EXAMPLES = 6

#: For a row: the labels that are `suggested`, and the `doubt` of its own.
Question = dict[str, Any]


def questions_of(findings: Findings, pile_rows: Sequence[int]) -> dict[int, Question]:
    """The most doubtful first, and then the picks."""
    questions: dict[int, Question] = {}
    for one in findings.suspects:
        place = int(findings.rows.positions[one.row])
        if not findings.data.multi_label:
            questions[place] = {"doubt": one.doubt, "suggested": [one.suggested]}
        elif one.doubt > DOUBTFUL:
            given = {"doubt": one.doubt, "suggested": findings.rows.label_of(one.row)}
            tags = questions.setdefault(place, given)["suggested"]
            (tags.append if one.suggested == "add" else tags.remove)(one.label)
    return questions | {pile_rows[row]: {"suggested": labels} for row, labels in findings.picks}


def nearest_examples(
    findings: Findings,
    questions: Mapping[int, Question],
    pool: FeatureSet | None,
    pile_rows: Sequence[int],
    shown: Set[int],
) -> dict[int, dict[int, list[int]]]:
    """For each row that is `shown`, and each class that it has or may have: the nearest rows that are not in doubt."""
    data, places = findings.data, findings.rows.positions
    has = data.labels if data.multi_label else torch.nn.functional.one_hot(data.labels, len(data.classes)).bool()
    index = {name: label for label, name in enumerate(data.classes)}
    trusted = has & torch.tensor([place in shown for place in places.tolist()])[:, None]
    for one in findings.suspects:
        if one.doubt > DOUBTFUL:
            trusted[one.row, index[one.label]] = False
    features: dict[int, Tensor] = {pile_rows[row]: pool.features[row] for row, _ in findings.picks if pool}
    askers = defaultdict[int, set[int]](set)  # by class
    for row, place in enumerate(places.tolist()):
        if place in shown:
            features[place] = data.features[row]
            for label in has[row].nonzero()[:, 0].tolist():
                askers[label].add(place)
    for place in features.keys() & questions.keys():
        for name in questions[place]["suggested"]:
            askers[index[name]].add(place)

    examples = defaultdict[int, dict[int, list[int]]](dict)
    for label, asking in askers.items():
        members = trusted[:, label].nonzero()[:, 0]
        cosines = unit(torch.stack([features[place] for place in asking])) @ unit(data.features[members]).T
        nearest = places[members][cosines.topk(min(EXAMPLES + 1, len(members))).indices].tolist()
        for place, others in zip(asking, nearest, strict=True):
            examples[place][label] = [other for other in others if other != place][:EXAMPLES]
    return dict(examples)
