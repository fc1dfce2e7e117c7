"""The table that the page saves, with every split, row and column of the dataset; and the commands that take it."""

import json
import os
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import count
from pathlib import Path
from typing import Any

from datasets import ClassLabel, Dataset

from ..data.columns import image_column_of, plain, review_column_of, undecoded, without_groups
from ..data.decisions import Decision, read_decisions, readable_id
from ..data.files import path_inside, to_stored
from ..data.images import ImageSource, path_of
from ..data.labels import Named, one_column, read_labels, same_label
from ..data.layouts.reading import SPLIT_COLUMNS
from ..data.splits import ReadOptions, Splits, training_split
from ..messages import warn
from .findings import Findings


@dataclass
class Row:
    image: ImageSource
    #: For each column of labels, the row's names, or None if it is not labelled yet.
    labels: Named
    split: str = "train"
    #: The other columns.
    cells: dict[str, str] = field(default_factory=dict)
    decision: Decision = field(default_factory=Decision)
    #: Of the image's content. Rows of other splits are not reviewed, and have none.
    id: int | None = None
    #: An image of the pile joins the saved table only once something is decided about it.
    is_from_pile: bool = False

    @property
    def path(self) -> str | None:
        """One that outlasts this run: whole, or within its archive. None for an image that is no file."""
        path = None if isinstance(self.image, dict) and self.image.get("bytes") else path_of(self.image)
        if not path or (isinstance(self.image, dict) and not os.path.isfile(path)):
            return None
        whole = Path(os.path.abspath(os.path.expanduser(path)))
        return path_inside(whole) or to_stored(whole)


class Table:
    """The training rows come first, so a row's number is its place in its source."""

    def __init__(self, splits: Splits, options: Sequence[ReadOptions], found: Sequence[Findings]) -> None:
        self.image_column = found[0].rows.columns[0]
        self.label_columns = [one_column(findings.rows.columns[1:]) for findings in found]
        self.are_tags = [findings.rows.multi_label for findings in found]
        self._classes = [findings.rows.classes for findings in found]
        training = training_split(splits)
        self.is_reviewed = bool(review_column_of(training))
        self.rows = self._rows_of(training, "train", options)
        for findings in found:
            for position, image_id in zip(findings.rows.positions.tolist(), findings.data.ids.tolist(), strict=True):
                self.rows[position].id = image_id
        for row in self.rows:
            row.id = row.id or row.decision.image_id or readable_id(row.image)
        for split, rows in splits.items():
            if rows is not training and len(rows):
                self.rows += self._rows_of(rows, split, options)
        self.other_columns = list(dict.fromkeys(name for row in self.rows for name in row.cells))
        taken = {plain(name) for name in (self.image_column, *self.label_columns, *self.other_columns)}
        self.split_column = next(name for name in SPLIT_COLUMNS if name not in taken)
        self.can_be_saved = all(row.path for row in self.rows)

    def add_pile(self, images: Sequence[ImageSource], ids: Sequence[int]) -> list[int]:
        """Each image's row. One that the table has, under any name, gets no second."""
        places = {row.id: place for place, row in reversed(list(enumerate(self.rows)))}
        for image, image_id in zip(images, ids, strict=True):
            if places.setdefault(image_id, len(self.rows)) == len(self.rows):
                self.rows.append(Row(image, [None] * len(self.label_columns), id=image_id, is_from_pile=True))
        return [places[image_id] for image_id in ids]

    def _rows_of(self, rows: Dataset, split: str, options: Sequence[ReadOptions]) -> list[Row]:
        """Splits may name their columns differently; the table takes the names of the training rows."""
        image_column = image_column_of(rows, options[0].image_column if len(rows.column_names) > 1 else None)
        used, labels = {image_column, review_column_of(rows)}, []
        for one, are_tags, classes in zip(options, self.are_tags, self._classes, strict=True):
            reading = replace(one, as_tags=are_tags and split != "train")
            columns, named = _labels_of(rows, image_column, reading, must_have=split == "train")
            used.update(columns)
            labels.append(_spelled_as(classes, named))
        own = (self.image_column, *self.label_columns)
        others = {
            _free_name(name, own, rows.column_names): cells
            for name in rows.column_names
            if name not in used and (cells := _cells_of(rows, name))
        }
        decisions = read_decisions(rows)
        return [
            Row(
                image,
                [named[place] for named in labels],
                split,
                {name: cells[place] for name, cells in others.items()},
                decisions.get(place, Decision()),
            )
            for place, image in enumerate(undecoded(rows, image_column)[image_column])
        ]


def next_commands(
    table: Table, dataset: Any, options: ReadOptions, report: Any, paths: Mapping[str, Any], words: Mapping[str, Any]
) -> dict[str, Any]:
    """What the page needs to show the commands for its table. `paths` and `words` are this run's flags by name."""
    flags: dict[str, Any] = {name: _whole(path) for name, path in paths.items() if isinstance(path, str | os.PathLike)}
    flags |= {name: str(word).removeprefix("torch.") for name, word in words.items() if word}
    flags["image_column"] = options.image_column and table.image_column
    flags["group_column"] = options.group_column
    flags["label_column"] = table.label_columns if table.label_columns != ["label"] else None
    if options.label_separator == "":
        flags["label_separator"] = [""]
    if any(row.path and not os.path.isabs(row.path) and "://" not in row.path for row in table.rows):
        flags["image_dir"] = _whole(options.image_dir or dataset)  # an archive
    training = flags | {"unlabelled": None} if any(table.are_tags) else flags  # tags take no pseudo-labels
    return {
        "dataset": _whole(dataset) if isinstance(dataset, str | os.PathLike) else "a dataset in memory",
        "flags": {"train": training | {"output_dir": "adapter"}, "check": flags | {"report": _whole(report)}},
        "isWindows": os.name == "nt",
    }


def _whole(name: str | os.PathLike[str]) -> str:
    """So that the command runs in any folder. A Hub id stays as it is."""
    path = os.path.abspath(os.path.expanduser(name))
    return path if os.path.exists(path) or path.lower().endswith((".html", ".htm")) else os.fspath(name)


def _labels_of(rows: Dataset, image_column: str, options: ReadOptions, must_have: bool) -> tuple[list[str], Named]:
    """The columns that were read, and each row's names."""
    try:
        with warnings.catch_warnings(action="ignore"):  # they were given when the rows were read
            labels = read_labels(without_groups(rows, options), image_column, options)
    except ValueError:
        if must_have:
            raise
        return [], [None] * len(rows)  # many sets withhold their test labels
    return labels.columns, labels.named


def _spelled_as(classes: Sequence[str], named: Named) -> Named:
    """With the dropped rows, or in another split, another spelling of a class may be the commonest."""
    spelling = {same_label(name): name for name in classes} | {name: name for name in classes}
    return [names and [spelling.get(name) or spelling.get(same_label(name), name) for name in names] for names in named]


def _free_name(name: str, own: Sequence[str], others: Sequence[str]) -> str:
    numbered = (f"{name} {number}" for number in count(2))
    return name if name not in own else next(one for one in numbered if one not in others)


def _cells_of(rows: Dataset, column: str) -> list[str]:
    """As text. Empty for a column that a CSV file cannot hold."""
    feature = rows.features[column]
    feature = getattr(feature, "feature", feature)

    def named(value: Any) -> Any:
        if isinstance(value, list):
            return list(map(named, value))
        return feature.names[value] if isinstance(feature, ClassLabel) and value is not None and value >= 0 else value

    def text(value: Any) -> str:
        if isinstance(value, dict) and value.keys() == {"bytes", "path"}:  # a second image, such as a mask
            value = value["bytes"] or value["path"]
        if isinstance(value, list | dict | bytes):
            return json.dumps(value, ensure_ascii=False)
        return "" if value is None else str(value)

    try:
        return [text(named(value)) for value in undecoded(rows, column)[column]]
    except TypeError:
        warn(f"The page's table will lack the column {column!r}, which is not text.")
        return []
