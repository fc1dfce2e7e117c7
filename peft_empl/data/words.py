"""The words that a label or a file's name stands for, and the split that they name."""

import re
import unicodedata
from collections import Counter
from functools import lru_cache
from typing import TypeVar

Value = TypeVar("Value")

SPLIT_NAMES = {
    **dict.fromkeys(["train", "training", "trainset"], "train"),
    **dict.fromkeys(["validation", "val", "valid", "dev", "valset"], "validation"),
    **dict.fromkeys(["test", "testing", "testset"], "test"),
}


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
