"""Where answers go: a table for a spreadsheet, and a folder for each class."""

import csv
import filecmp
import itertools
import os
import re
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any, TextIO

from ..cache import digest
from ..messages import as_cell

UNSURE, NONE_OF_THESE = "unsure", "none of these"
MAX_NAME_BYTES = 120
# What some file system reserves, and the escape character itself.
_RESERVED = re.compile(
    r'[\x00-\x1f\x7f/\\:*?"<>|%]|^[. ]|[. ]$|^(?=(?:con|prn|aux|nul|com\d|lpt\d)(?:\.|$)).', re.IGNORECASE
)


def labels_of(answer: dict[str, Any]) -> list[str]:
    """At least one."""
    if answer["label"] == UNSURE:
        return [UNSURE]
    return [label for label in answer.get("labels", [answer["label"]]) if label is not None] or [NONE_OF_THESE]


def ranked(answer: dict[str, Any]) -> list[tuple[str, float]]:
    return sorted(answer["scores"].items(), key=lambda entry: -entry[1])


class AnswerTable:
    """The columns `image`, `label`, `score`, `label_2`, `score_2` and so on. Multi-label answers end with `labels`."""

    def __init__(self, file: TextIO, top_k: int, multi_label: bool) -> None:
        self.writer, self.top_k, self.multi_label = csv.writer(file), top_k, multi_label
        others = [f"{column}_{rank}" for rank in range(2, top_k + 1) for column in ("label", "score")]
        self.writer.writerow(["image", "label", "score", *others, *(["labels"] if multi_label else [])])

    def add(self, answer: dict[str, Any]) -> None:
        cells = [cell for label, score in ranked(answer)[: self.top_k] for cell in (as_cell(label), f"{score:.4f}")]
        cells[0] = as_cell(answer["label"] or NONE_OF_THESE)
        present = [as_cell("|".join(answer["labels"]))] if self.multi_label else []
        self.writer.writerow([as_cell(answer["image"]), *cells, *present])


class Folders:
    """Copies images into a folder for each class. Nothing is moved or overwritten, and nothing lands outside."""

    def __init__(self, root: str | os.PathLike[str], classes: Sequence[str]) -> None:
        self.root, self.names, taken = Path(root).expanduser().resolve(), {}, set()
        for label in dict.fromkeys([*classes, UNSURE, NONE_OF_THESE]):
            name = _RESERVED.sub(lambda match: f"%{ord(match[0]):02X}", label)
            if len(os.fsencode(name)) > MAX_NAME_BYTES or name.casefold() in taken:  # many disks ignore letter case
                name = f"{name[: MAX_NAME_BYTES // 4]}-{digest([label])[:8]}"
            taken.add(name.casefold())
            self.names[label] = name

    def holds(self, file: str) -> bool:
        folder = Path(file).resolve().parent
        return folder.parent == self.root and folder.name in self.names.values()

    def add(self, answer: dict[str, Any]) -> None:
        source = Path(answer["image"]).expanduser()
        for folder in (self.root / self.names[label] for label in labels_of(answer)):
            if folder.resolve().parent != self.root:
                raise OSError(f"{str(folder)!r} is a link that leads out of {str(self.root)!r}.")
            folder.mkdir(parents=True, exist_ok=True)
            _copy_beside_others(source, folder)


def _copy_beside_others(source: Path, folder: Path) -> None:
    """Under the first free name, unless the same image is there already."""
    for number in itertools.count(1):
        target = folder / (source.name if number == 1 else f"{source.stem}-{number}{source.suffix}")
        try:
            target.open("xb").close()
        except FileExistsError:
            if target.is_file() and filecmp.cmp(source, target, shallow=False):
                return
        else:
            shutil.copy2(source, target)
            return
