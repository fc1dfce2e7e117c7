"""How `predict` writes its answers into tables and folder names, and how they are read back."""

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from typing import TYPE_CHECKING

if TYPE_CHECKING:  # `predict` writes its answers without importing it
    from datasets import Dataset

#: Answers that are no class.
UNSURE, NONE_OF_THESE = "unsure", "none of these"
#: The cell of a row that is not labelled yet.
NOT_LABELLED = "?"
TAG_SEPARATOR = "|"
# What some file system reserves, and the escape character itself.
RESERVED = re.compile(
    r'[\x00-\x1f\x7f/\\:*?"<>|%]|^[. ]|[. ]$|^(?=(?:con|prn|aux|nul|com\d|lpt\d)(?:\.|$)).', re.IGNORECASE
)


def escaped(label: str) -> str:
    """The label as a folder's name: `AC%2FDC` for `AC/DC`."""
    return RESERVED.sub(lambda match: f"%{ord(match[0]):02X}", label)


def unescaped(name: str) -> str:
    """The label that `escaped` writes so. Any other name, such as `100% cotton`, is its own label."""
    label = re.sub("%([0-9A-F]{2})", lambda match: chr(int(match[1], 16)), name)
    return label if escaped(label) == name else name


def joined_tags(tags: Sequence[str]) -> str:
    """The cell `cat|owl`, or a JSON list where that would not read back as these tags."""
    cell = TAG_SEPARATOR.join(tags)
    return cell if _split_tags(cell) == list(tags) else json.dumps(list(tags), ensure_ascii=False)


def _split_tags(cell: str) -> list[str]:
    if cell.startswith('["'):
        with suppress(json.JSONDecodeError):
            return json.loads(cell)
    return [tag for tag in cell.split(TAG_SEPARATOR) if tag]


def holds_answers(rows: "Dataset") -> bool:
    return {"image", "label", "score"} <= set(rows.column_names)


def answers_as_labels(rows: "Dataset", column: str) -> list[str] | list[list[str] | None]:
    """The cells of a column of answers. Those of `labels`, which a multi-label adapter writes, are lists of tags."""
    cells = ["" if cell is None else str(cell) for cell in rows[column]]
    # Only a real class can be a runner-up or a tag.
    classes = {cell for name in rows.column_names if re.fullmatch(r"label_\d+", name) for cell in rows[name]}
    if column == "labels":
        tags = list(map(_split_tags, cells))
        is_class = UNSURE in classes.union(*tags)
        return [None if top == UNSURE and not is_class else row for top, row in zip(rows["label"], tags, strict=True)]
    meant = {answer: cell for answer, cell in ((UNSURE, NOT_LABELLED), (NONE_OF_THESE, "")) if answer not in classes}
    return [meant.get(cell, cell) for cell in cells]
