"""Where answers go: a table for a spreadsheet, and a folder for each class."""

import itertools
import json
import os
import re
import shutil
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from ..cache import digest
from ..data.words import NONE_OF_THESE, UNSURE, escaped, joined_tags
from ..messages import as_cell, counted, some, warn
from ..outputs import TableOutput
from ..writing import DRAFT, AnyPath, check_writable, drafting, locked, real_path
from .answers import Answer

MAX_NAME_BYTES = 120
ARROW_TYPES = {str: pa.string(), float: pa.float64(), list: pa.list_(pa.string())}


def labels_of(answer: Answer) -> list[str]:
    """At least one."""
    if answer["label"] == UNSURE:
        return [UNSURE]
    return [label for label in answer.get("labels", [answer["label"]]) if label is not None] or [NONE_OF_THESE]


def ranked(answer: Answer) -> list[tuple[str, float]]:
    return sorted(answer["scores"].items(), key=lambda entry: -entry[1])


class AnswerTable(TableOutput):
    """The given columns, then `label`, `score`, `label_2`, `score_2` and so on. Multi-label answers end with `labels`,
    and a product's with each view and its score."""

    formats = "CSV or parquet"

    def lay_out(self, example: Answer, top_k: int | None) -> None:
        self.top_k = top_k or 1
        self.schema = pa.schema({name: ARROW_TYPES[type(cell)] for name, cell in self._cells(example).items()})

    def save(self, pieces: Iterable[tuple[pa.Table, Iterable[Answer]]], given: pa.Schema) -> None:
        """From some rows at a time, with their answers."""
        schema = pa.schema([*given, *self.schema], given.metadata)
        tables = (pa.table(rows.columns + self._columns(answers), schema=schema) for rows, answers in pieces)
        if self.suffix == ".csv":
            lines = (list(row.values()) for table in tables for row in table.to_pylist())
            texts = ([*map(_text, line[: len(given)]), *map(_answer_text, line[len(given) :])] for line in lines)
            return self.write_csv(map(as_cell, schema.names), texts)
        with self.writing() as file, pq.ParquetWriter(file, schema) as writer:
            for table in tables:
                writer.write_table(table)

    def _columns(self, answers: Iterable[Answer]) -> list[pa.ChunkedArray]:
        rows = [{} if "error" in answer else self._cells(answer) for answer in answers]
        return pa.Table.from_pylist(rows, self.schema).columns

    def _cells(self, answer: Answer) -> dict[str, Any]:
        cells: dict[str, Any] = {}
        for rank, (label, score) in enumerate(ranked(answer)[: self.top_k], 1):
            ending = f"_{rank}" if rank > 1 else ""
            cells |= {f"label{ending}": label, f"score{ending}": score}
        cells["label"] = answer["label"] or NONE_OF_THESE
        if "labels" in answer:
            cells["labels"] = answer["labels"]
        if self.suffix == ".parquet" and answer["novelty"] is not None:
            cells["novelty"] = answer["novelty"]
        for column, of_view in answer.get("views", {}).items():
            while {column.casefold(), f"{column}_score".casefold()} & {"image", "labels", *map(str.casefold, cells)}:
                column = f"view_{column}"
            cells[column] = of_view["label"] or NONE_OF_THESE
            cells[f"{column}_score"] = max(of_view["scores"].values())
        return cells


def _answer_text(cell: str | float | list[str] | None) -> str:
    return f"{cell:.4f}" if isinstance(cell, float) else _text(joined_tags(cell) if isinstance(cell, list) else cell)


def _text(cell: object) -> str:
    """An image goes by its path, if it has one."""
    cell = cell.get("path") if isinstance(cell, dict) and "bytes" in cell else cell
    if isinstance(cell, dict | list):
        return json.dumps(cell, ensure_ascii=False, default=str)
    return "" if cell is None or isinstance(cell, bytes) else as_cell(cell) if isinstance(cell, str) else str(cell)


class Folders:
    """Copies images into a folder. Nothing is moved or overwritten, and nothing lands outside.

    `levels` has the classes of each level of subfolders: none for a search, and for a product one for each view.
    """

    def __init__(self, root: AnyPath, levels: Sequence[Sequence[str]] = ()) -> None:
        check_writable(root)
        self.root = real_path(root)
        self.levels = [_folder_names(classes) for classes in levels]
        # By the name that an image had before it got a number: the files not yet read, and the others by content.
        self._unread: dict[str, list[Path]] = defaultdict(list)
        self._copies: dict[tuple[str, str], set[Path]] = defaultdict(set)
        self._numbers: dict[Path, Iterator[int]] = defaultdict(lambda: itertools.count(1))
        self._stale: set[Path] = set()

    def without_copies(self, files: Collection[str]) -> list[str]:
        """The files that do not lie where we put copies."""
        ours = set(filter(self._gets_copies, set(map(os.path.dirname, files))))
        others = [file for file in files if os.path.dirname(file) not in ours]
        if copies := len(files) - len(others):
            if not others:
                raise ValueError(f"All these images are in {str(self.root)!r} already; name another folder for copies.")
            warn(f"Passed over {counted(copies, 'image')} already in {str(self.root)!r}.")
        return others

    def _gets_copies(self, folder: str) -> bool:
        if not (path := real_path(folder)).is_relative_to(self.root):
            return False
        parts = path.relative_to(self.root).parts
        is_class = (part in names.values() for part, names in zip(parts, self.levels, strict=True))
        return len(parts) == len(self.levels) and all(is_class)

    @contextmanager
    def filling(self) -> Iterator["Folders"]:
        """At the end, a warning names the copies that an earlier run put under another class."""
        with locked(self.root):
            self._list_earlier_copies()
            yield self
        if stale := sorted(path.relative_to(self.root).as_posix() for path in self._stale):
            warn(
                f"These earlier copies in {str(self.root)!r} are of images that now have another answer, and were "
                f"not removed: {some(stale, len(stale))}."
            )

    def add(self, answer: Answer) -> None:
        source = Path(answer["image"]).expanduser()
        content = source.read_bytes()
        by_level = zip(self.levels, answer["views"].values() if "views" in answer else [answer], strict=False)
        choices = [[names[label] for label in labels_of(of_level)] for names, of_level in by_level]
        folders = {self.root.joinpath(*path) for path in itertools.product(*choices)}
        copies = self._copies_of(source.name, content)
        self._stale |= {copy for copy in copies if copy.parent not in folders and not copy.samefile(source)}
        for folder in folders - {copy.parent for copy in copies}:
            if not folder.resolve().is_relative_to(self.root):
                raise OSError(f"{str(folder)!r} is a link that leads out of {str(self.root)!r}.")
            with drafting(target := self._free_name(folder / source.name)) as draft:
                draft.write_bytes(content)
                with suppress(OSError):  # a share may keep neither modes nor times
                    shutil.copystat(source, draft)
                draft.rename(target)
            copies.add(target)

    def _list_earlier_copies(self) -> None:
        # One level more than we write: the last run may have had another view.
        for depth in range(1, len(self.levels) + 2) if self.levels else [0]:
            for path in self.root.glob("*/" * depth + "*"):
                if DRAFT.fullmatch(path.name):  # of a run that was killed
                    with suppress(OSError):
                        path.unlink()
                    continue
                for name in {path.name, re.sub(r"-\d+$", "", path.stem) + path.suffix}:
                    self._unread[name].append(path)

    def _copies_of(self, name: str, content: bytes) -> set[Path]:
        """Each earlier file is read once, so the time is linear however many share a name."""
        for path in self._unread.pop(name, []):
            with suppress(OSError):
                self._copies[name, digest([path.read_bytes()])].add(path)
        return self._copies[name, digest([content])]

    def _free_name(self, path: Path) -> Path:
        names = (path if number == 1 else path.with_stem(f"{path.stem}-{number}") for number in self._numbers[path])
        return next(name for name in names if not os.path.lexists(name))


def _folder_names(classes: Sequence[str]) -> dict[str, str]:
    names = {}
    taken = set()
    for label in dict.fromkeys([*classes, UNSURE, NONE_OF_THESE]):
        name = escaped(label)
        if len(os.fsencode(name)) > MAX_NAME_BYTES or name.casefold() in taken:  # many disks ignore letter case
            name = f"{name[: MAX_NAME_BYTES // 4]}-{digest([label])[:8]}"
        taken.add(name.casefold())
        names[label] = name
    return names
