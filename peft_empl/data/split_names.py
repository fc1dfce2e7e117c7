"""The names that people give to splits."""

import re
from collections import Counter
from functools import lru_cache
from typing import TypeVar

from .words import read_as_words

Value = TypeVar("Value")

SPLIT_NAMES = {
    **dict.fromkeys(["train", "training", "trainset"], "train"),
    **dict.fromkeys(["validation", "val", "valid", "dev", "valset"], "validation"),
    **dict.fromkeys(["test", "testing", "testset"], "test"),
}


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
