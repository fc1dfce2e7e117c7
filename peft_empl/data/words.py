"""Labels as text: the words that they stand for, the names of splits, and how answers are written and read back."""

import json
import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache
from typing import TYPE_CHECKING, TypeVar

Value = TypeVar("Value")

SPLIT_NAMES = {
    **dict.fromkeys(["train", "training", "trainset"], "train"),
    **dict.fromkeys(["validation", "val", "valid", "dev", "valset"], "validation"),
    **dict.fromkeys(["test", "testing", "testset"], "test"),
}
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


def tidy(text: str) -> str:
    """Without the differences that cannot be seen."""
    return unicodedata.normalize("NFC", re.sub("[\u200b\ufeff]", "", text).replace("\xa0", " ").strip())


def text_of(cell: object) -> str:
    """A whole number has no `.0`."""
    if cell is None or cell != cell:  # NaN is how pandas leaves a cell empty
        return ""
    return str(int(cell) if isinstance(cell, float) and cell.is_integer() else cell).strip()


def read_as_words(label: str) -> str:
    """ "golden retriever" for `golden_retriever`, `GoldenRetriever` and `Golden Retriever`."""
    label = unicodedata.normalize("NFC", label)
    spaced = "".join(
        f" {letter}" if letter.isupper() and (before.islower() or (before.isupper() and after.islower())) else letter
        for before, letter, after in zip(f" {label}", label, f"{label[1:]} ", strict=False)
    )
    return " ".join(spaced.replace("_", " ").lower().split())


def words_in(name: str) -> list[str]:
    return re.findall(r"[^\W\d]+", read_as_words(name))


@lru_cache(maxsize=1024)
def split_in(name: str) -> str | None:
    """ "train" for `Training`, `seg_train` and `train2017`."""
    found = {SPLIT_NAMES[word] for word in words_in(name) if word in SPLIT_NAMES}
    return found.pop() if len(found) == 1 else None


def by_split(named: dict[str, Value]) -> dict[str, Value]:
    """Under the usual names of splits. Of two that could be the same one, each keeps its own name."""
    splits = [split_in(name) for name in named]
    counts = Counter(splits)
    return {
        split if split and (counts[split] == 1 or name.lower() == split) else name: value
        for (name, value), split in zip(named.items(), splits, strict=True)
    }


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
    return {"label", "score"} <= set(rows.column_names)


def holds_answered_files(rows: "Dataset") -> bool:
    """As `predict` writes them for files. With `--dataset`, the images' column keeps the user's name for it."""
    return holds_answers(rows) and "image" in rows.column_names


def answers_as_labels(rows: "Dataset", column: str) -> list[str] | list[list[str] | None]:
    """The cells of a column of answers. Those of `labels`, which a multi-label adapter writes, are lists of tags."""
    cells = ["" if cell is None else str(cell) for cell in rows[column]]
    # Only a real class can be a runner-up or a tag.
    classes = {cell for name in rows.column_names if re.fullmatch(r"label_\d+", name) for cell in rows[name]}
    if column == "labels":
        tags = list(rows[column] if hasattr(rows.features[column], "feature") else map(_split_tags, cells))
        is_class = UNSURE in classes.union(*filter(None, tags))
        return [None if top == UNSURE and not is_class else row for top, row in zip(rows["label"], tags, strict=True)]
    meant = {answer: cell for answer, cell in ((UNSURE, NOT_LABELLED), (NONE_OF_THESE, "")) if answer not in classes}
    return [meant.get(cell, cell) for cell in cells]
