"""What the page shows of a row of the table: its question, its picture, and the examples that help to answer."""

import base64
import io
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence, Set
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch

from ..data.features import FeatureSet
from ..data.images import ImageSource, UnreadableImageError, open_image
from ..heads.tasks import task_of
from ..numerics import unit
from .findings import DOUBTFUL, Findings
from .table import Row

LARGE = 640
SMALL = 144
#: Beyond so many, an image is shown from its own file, so that a large dataset still gives a page that opens.
MAX_PICTURES = 3000
#: The images that are asked about may take up as many pixels as so many large ones, and so may the others.
LARGE_PICTURES = 200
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
    data = findings.data
    places = findings.rows.positions.tolist()
    features = {place: data.features[row] for row, place in enumerate(places) if place in shown}
    features |= {pile_rows[row]: pool.features[row] for row, _ in findings.picks if pool}
    doubted = {(places[one.row], one.label) for one in findings.suspects if one.doubt > DOUBTFUL}
    pairs = task_of(data.labels).pairs(data.labels)
    examples = defaultdict[int, dict[int, list[int]]](dict)
    for label, name in enumerate(data.classes):
        members = [places[row] for row in pairs[pairs[:, 1] == label, 0].tolist() if places[row] in shown]
        asking = members + [place for place in features if place in questions and name in questions[place]["suggested"]]
        if trusted := [place for place in members if (place, name) not in doubted]:
            asked, offered = (unit(torch.stack([features[place] for place in some])) for some in (asking, trusted))
            nearest = (asked @ offered.T).topk(min(EXAMPLES + 1, len(trusted))).indices
            for place, others in zip(asking, torch.tensor(trusted)[nearest].tolist(), strict=True):
                examples[place][label] = [other for other in others if other != place][:EXAMPLES]
    return dict(examples)


def pictures_of(rows: Sequence[Row], asked: Sequence[int]) -> dict[int, str]:
    """By row: of those that are `asked` about, and then of other training rows, spread over the dataset."""
    first = dict.fromkeys(list(dict.fromkeys(asked))[:MAX_PICTURES])
    others = [place for place, row in enumerate(rows) if row.id and not row.is_from_pile and place not in first]
    room = min(MAX_PICTURES - len(first), len(others))
    others = [others[number * len(others) // room] for number in range(room)]
    sides = {place: _side(len(group)) for group in (first, others) for place in group}
    with ThreadPoolExecutor() as pool:
        pictures = pool.map(lambda place: _picture(rows[place].image, sides[place]), sides)
        return {place: picture for place, picture in zip(sides, pictures, strict=True) if picture}


def _side(count: int) -> int:
    return min(max(round(LARGE * math.sqrt(LARGE_PICTURES / count)), SMALL), LARGE)


def _picture(source: ImageSource, side: int) -> str | None:
    try:
        image = open_image(source, side).copy()
    except UnreadableImageError:  # a row that is dropped or not labelled has not been read before
        return None
    image.thumbnail((side, side))
    image.save(buffer := io.BytesIO(), "JPEG", quality=75)
    return "data:image/jpeg;base64," + base64.b64encode(buffer.getvalue()).decode()
