"""From a dataset's label columns to class names and each row's labels."""

import json
import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import compress
from pathlib import PurePath

import torch
from datasets import ClassLabel, Dataset
from torch import Tensor

from ..messages import some, warn
from .columns import FLAGS, LABEL_COLUMNS, ReadOptions, holds_flags, label_columns_of, plain, review_column_of
from .documents import labels_in
from .words import NOT_LABELLED, answers_as_labels, holds_answered_files, holds_answers, text_of, tidy, unescaped

LIST_ITEM = re.compile(r"""'([^']*)'|"([^"]*)"|([^,\s][^,]*)""")

#: Each row's names, or None if it is not labelled yet.
Named = list[list[str] | None]


@dataclass
class Labels:
    columns: list[str]
    classes: list[str]
    #: Only among tags may a row have no name, or several.
    named: Named
    are_tags: bool

    def __post_init__(self) -> None:
        if not self.are_tags:
            self.named = [names or None for names in self.named]

    def as_tensor(self) -> Tensor:
        """For each row an index (-1 for none) or, for tags, a boolean for each class."""
        index = {name: place for place, name in enumerate(self.classes)}
        if not self.are_tags:
            return torch.tensor([index[names[0]] if names else -1 for names in self.named])
        labels = torch.zeros(len(self.named), len(self.classes), dtype=torch.bool)
        pairs = [(row, index[name]) for row, names in enumerate(self.named) for name in names or []]
        labels[[row for row, _ in pairs], [place for _, place in pairs]] = True
        return labels


def read_labels(rows: Dataset, image_column: str, options: ReadOptions) -> Labels:
    has_answered_tags = holds_answers(rows) and "labels" in rows.column_names
    columns = label_columns_of(rows, options.label_column or ("labels" if has_answered_tags else None), image_column)
    column = columns[0]
    is_list = hasattr(feature := rows.features[column], "feature")
    feature = feature.feature if is_list else feature
    declared = feature.names if isinstance(feature, ClassLabel) else None

    if len(columns) > 1 or (options.as_tags and not declared and _is_one_tag(rows, column)):
        flags = zip(*([str(cell).strip().lower() for cell in rows[name]] for name in columns), strict=True)
        return _from_flags(columns, [tidy(name) for name in columns], [list(row) for row in flags], options.as_tags)

    cells = list(rows[column])
    if _is_answer(rows, column) and not declared and (column == "labels" or not is_list):
        cells = answers_as_labels(rows, column)
        is_list = column == "labels"
    lists = cells if is_list else [[cell] for cell in cells]
    named: Named = [values and [_name(value, declared, column) for value in values] for values in lists]
    if declared is not None:
        known = set(declared)
        named = [names and ([name for name in names if name in known] or None) for names in named]
        return Labels(columns, list(declared), named, is_list or options.as_tags)

    named, are_tags = _split_cells(named, is_list, options.label_separator)
    filled = [names for names in named if names]
    same_length = len({len(names) for names in filled}) == 1 and len(filled[0]) > 1
    if same_length and all(name.lower() in FLAGS for names in filled for name in names):
        return _from_flags(columns, [str(place) for place in range(len(filled[0]))], named, options.as_tags)

    spelling = _one_spelling([name for names in filled for name in names])
    are_whole = _is_answer(rows, column) and holds_answered_files(rows)
    if not (are_tags or are_whole) and options.label_separator is None:
        _check_for_tags(set(spelling), rows, column, image_column, options.as_tags)
    classes = sorted(set(spelling.values()), key=lambda name: (int(name) if name.isdecimal() else -1, name))
    named = [names and [spelling[name] for name in names] for names in named]
    return Labels(columns, classes, named, are_tags or options.as_tags)


def one_column(columns: Sequence[str]) -> str:
    """The name of the labels' column, or of the one that a saved review has in place of a column for each class."""
    return columns[0] if len(columns) == 1 else "label"


def same_label(label: str) -> str:
    """Equal for labels that differ in letter case, width, spacing or a full stop alone, and for 1 and 1.0."""
    words = " ".join(unicodedata.normalize("NFKC", label).casefold().split())
    return re.sub(r"^(-?\d+)[.,]0+$", r"\1", re.sub(r"(?<=\w)\.$", "", words))


def _is_one_tag(rows: Dataset, column: str) -> bool:
    """A column of 0 and 1 that is named after its tag."""
    is_filled = any(str(cell).strip().lower() in FLAGS for cell in rows[column])
    return plain(column) not in LABEL_COLUMNS and is_filled and holds_flags(rows, column)


def _is_answer(rows: Dataset, column: str) -> bool:
    """Whether `predict` wrote the column."""
    if column == "labels":
        return holds_answers(rows) and not review_column_of(rows)  # a review writes its tags as lists
    return holds_answers(rows) and (column == "label" or f"{column}_score" in rows.column_names)


def _split_cells(named: Named, is_list: bool, separator: str | None) -> tuple[Named, bool]:
    """Each row's names, out of the lists, objects and separators in its cells; and whether they are tags."""
    texts = {name for names in named for name in names or [] if name and not _is_blank(name)}
    objects = {text: found for text in texts if (found := _items_of_object(text)) is not None}
    are_tags = is_list or any(len(items) != 1 or text.startswith("[") for text, items in objects.items())
    others = texts - objects.keys()
    items = {}
    if not is_list and others and all(re.fullmatch(r"\[.*\]", text) for text in others):
        items = {text: _items_of_written_list(text) for text in others}
    elif separator:
        items = {text: list(map(tidy, text.split(separator))) for text in others}
    cells = items | objects
    split = [names and [item for name in names for item in cells.get(name, [name])] for names in named]
    return list(map(_labelled, split)), are_tags or bool(items or separator)


def _labelled(names: list[str] | None) -> list[str] | None:
    """Without the empty ones. None if a `?`, or -1 alone, says that the row is not labelled yet."""
    if names is None or NOT_LABELLED in names:
        return None
    kept = [name for name in names if name and not _is_blank(name)]
    return kept if kept or not any(names) else None


def _is_blank(name: str) -> bool:
    return name == NOT_LABELLED or same_label(name) == "-1"


def _name(value: object, declared: Sequence[str] | None, column: str) -> str:
    if declared is not None and isinstance(value, int) and value != -1:
        if not 0 <= value < len(declared):
            raise ValueError(f"Label {value} is out of range: {column!r} has {len(declared)} classes.")
        return declared[value]
    if not isinstance(value, str | int | float | None):
        raise ValueError(f"The column {column!r} holds {type(value).__name__} values, not labels.")
    return tidy(text_of(value))


def _items_of_object(text: str) -> list[str] | None:
    """Of a labelling tool's `{"choices": ["a", "b"]}`, or its list of boxes. None for any other text."""
    value = None
    if re.match(r"(\[\s*)?\{", text):
        with suppress(json.JSONDecodeError):
            value = json.loads(text)
        if value is None and re.search(r"\{\s*'\w+':", text):
            raise ValueError(f"The label {text[:80]!r} is an object as Python prints it; write it as JSON.")
    return None if value is None else list(map(tidy, labels_in(value)))


def _items_of_written_list(text: str) -> list[str]:
    """Of `['a', 'b']`, `["a","b"]` and `[a, b]`, and of `['a' 'b']` and `[1 0]` as NumPy prints them."""
    inside = text[1:-1]
    if re.fullmatch(r"[\d.\s]*", inside):
        return [number.removesuffix(".") for number in inside.split()]
    with suppress(json.JSONDecodeError):
        if all(isinstance(item, str) for item in json.loads(text)):
            return list(map(tidy, json.loads(text)))
    unescaped = re.sub(r"\\u([0-9a-f]{4})", lambda code: chr(int(code[1], 16)), inside)
    return [tidy("".join(groups)) for groups in LIST_ITEM.findall(unescaped)]


def _one_spelling(names: Sequence[str]) -> dict[str, str]:
    """Each spelling of a label, and the commonest one, which stands for them all."""
    groups: dict[str, list[str]] = {}
    for name, _ in Counter(names).most_common():
        groups.setdefault(same_label(name), []).append(name)
    # A whole number goes by its plain form, if anyone typed that.
    chosen = {key: key if key.isdecimal() and key in group else group[0] for key, group in groups.items()}
    if merged := [" = ".join(group) for group in groups.values() if len(group) > 1]:
        warn(f"Labels typed in several ways are taken as one class each: {some(merged)}.")
    return {name: chosen[key] for key, group in groups.items() for name in group}


def _check_for_tags(names: set[str], rows: Dataset, column: str, image_column: str, as_tags: bool) -> None:
    """Refuses labels that are lists of tags. A folder's name is always a whole label."""
    for separator in "|;,/+ ":
        tags = {tag.strip() for name in names for tag in name.split(separator)}
        joined = {name for name in names if separator in name}
        is_clear = separator in ("|;," if as_tags else "|;") or (separator != " " and tags <= names)
        # The other separators are common inside names, so they count only if a few tags make up many labels.
        if joined and (is_clear or len(tags) < len(names) or tags <= names):
            paths = (cell for cell in rows[image_column] if isinstance(cell, str))
            folders = {name for path in paths for name in PurePath(path).parent.parts}
            if not (joined := joined - {tidy(unescaped(name)) for name in folders}):
                continue
            doubt = (
                f"The label {min(joined)!r} in {column!r} may be several tags. If so, pass `--label_separator "
                f'{separator!r}`; to take every label whole, pass `--label_separator ""`.'
            )
            if is_clear or separator == ",":
                raise ValueError(doubt)
            warn(doubt)
            return


def _from_flags(columns: list[str], classes: list[str], flags: Named, as_tags: bool) -> Labels:
    """From a 0 or a 1 for each class. They are tags if a row has two."""
    named = [
        list(compress(classes, (FLAGS.get(flag.lower()) for flag in row))) if row and NOT_LABELLED not in row else None
        for row in flags
    ]
    return Labels(columns, classes, named, as_tags or any(len(names) > 1 for names in named if names))
