"""The review page of `check`: one HTML file that needs no server and no network."""

import base64
import io
import math
import os
import time
from collections import defaultdict
from collections.abc import Mapping, Sequence, Set
from concurrent.futures import ThreadPoolExecutor
from importlib.resources import files
from typing import Any

import jinja2
import torch

from ..cache import digest
from ..data.columns import REVIEW_COLUMN
from ..data.features import FeatureSet
from ..data.images import ImageSource, UnreadableImageError, open_image, path_of
from ..heads.tasks import task_of
from ..messages import printable
from ..numerics import unit
from ..outputs import Output
from .findings import DOUBTFUL, Findings
from .table import Row, Table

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
MAX_CLASSES_IN_MATRIX = 40
#: They are inlined in this order, and share one scope.
SCRIPTS = ("choices.js", "offers.js", "saving.js", "cards.js", "panel.js", "page.js")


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


def write_page(
    output: Output,
    table: Table,
    found: Sequence[Findings],
    pile: Sequence[ImageSource],
    pool: FeatureSet | None,
    commands: Mapping[str, Any],
) -> None:
    """`pool` holds the features of `pile`."""
    # All of the pile is listed: a choice about an image must not be lost when it is no longer among the picks.
    pile_rows = table.add_pile(pile, pool.ids.tolist() if pool else [])
    questions = [questions_of(findings, pile_rows) for findings in found]
    suspects = [
        {"row": row, "view": view}
        for view, own in enumerate(questions)
        for row, question in own.items()
        if question.get("doubt", 0) > DOUBTFUL
    ]
    suspects.sort(key=lambda one: -questions[one["view"]][one["row"]]["doubt"])
    picks = [{"row": pile_rows[row], "view": view} for view, one in enumerate(found) for row, _ in one.picks]
    picks = [one for one in picks if table.rows[one["row"]].labels[one["view"]] is None]  # `classes` may hide a label
    duplicates = _duplicates(found)
    asked = [*(one["row"] for one in (*suspects, *picks)), *(row for group in duplicates for row in group)]
    pictures = pictures_of(table.rows, asked)

    data = {
        "datasetId": _dataset_id(commands["dataset"], found),
        "isReviewed": table.is_reviewed,
        "canBeSaved": table.can_be_saved,
        "columns": {
            "image": table.image_column,
            "others": table.other_columns,
            "split": table.split_column,
            "review": REVIEW_COLUMN,
        },
        "views": [
            {
                "column": table.label_columns[view],
                "hasTags": table.are_tags[view],
                "classes": findings.data.classes,
                "questions": questions[view],
                "examples": nearest_examples(findings, questions[view], pool, pile_rows, pictures.keys()),
            }
            for view, findings in enumerate(found)
        ],
        "rows": [_row(row, place, table) for place, row in enumerate(table.rows)],
        "pictures": pictures,
        "suspects": suspects,
        "duplicates": duplicates,
        "picks": picks,
        "commands": commands,
    }
    environment = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
    environment.filters |= {"text": printable, "percent": lambda share: "-" if share is None else f"{share:.0%}"}
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    page = environment.from_string(_read("page.html.jinja")).render(
        data=data,
        figures=[findings.figures for findings in found],
        labelled=len({place for findings in found for place in findings.rows.positions.tolist()}),
        max_classes_in_matrix=MAX_CLASSES_IN_MATRIX,
        style=_read("page.css"),
        script="\n".join(map(_read, SCRIPTS)),
    )
    output.write(page.encode())


def _dataset_id(name: str, found: Sequence[Findings]) -> str:
    """The browser keeps choices under it. A folder may grow; a file that is edited counts as another dataset."""
    version = 0 if os.path.isdir(name) else os.path.getmtime(name) if os.path.isfile(name) else time.time()
    return digest([ascii((name, version, [findings.data.classes for findings in found]))])[:16]


def _duplicates(found: Sequence[Findings]) -> list[list[int]]:
    """Columns find much the same groups; one that lies within an earlier one is left out."""
    groups, group_of = list[list[int]](), dict[int, int]()
    for findings in found:
        for rows in findings.duplicates:
            group = findings.rows.positions[rows].tolist()
            if group[0] not in group_of or len({group_of.get(place) for place in group}) > 1:
                group_of |= dict.fromkeys(group, len(groups))
                groups.append(group)
    return groups


def _row(row: Row, place: int, table: Table) -> dict[str, Any]:
    """Without what is empty or false, since a pile may have 100,000 rows."""
    decision, path = row.decision, row.path
    # Those of columns that this run does not check go back into the table as they came.
    confirmed = decision.confirmed - {""} | set(filter(decision.confirms, table.label_columns))
    image_id = row.id or decision.image_id
    fields = {
        "id": image_id and f"{image_id:015x}",
        "path": path,
        "name": not path and (path_of(row.image) or f"row {place}"),
        "labels": row.labels,
        "split": row.split != "train" and row.split,
        "cells": row.cells and [row.cells.get(name, "") for name in table.other_columns],
        "dropped": decision.is_dropped,
        "kept": decision.is_kept_duplicate,
        "confirmed": sorted(confirmed),
        "isFromPile": row.is_from_pile,
    }
    return {name: value for name, value in fields.items() if value}


def _read(name: str) -> str:
    return files(__package__).joinpath(name).read_text(encoding="utf-8")
