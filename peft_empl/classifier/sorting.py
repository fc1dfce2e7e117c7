"""Where answers go: a table for a spreadsheet, and a folder for each class."""

import csv
import io
import itertools
import os
import re
import shutil
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, TextIO

from ..cache import digest
from ..data.answers import NONE_OF_THESE, TAG_SEPARATOR, UNSURE, escaped
from ..messages import as_cell, some
from ..outputs import Output
from ..writing import DRAFT, AnyPath, drafting, locked, real_path

#: The classes of each view of a product. Empty for any other adapter.
Views = Mapping[str, Sequence[str]]

MAX_NAME_BYTES = 120


def labels_of(answer: dict[str, Any]) -> list[str]:
    """At least one."""
    if answer["label"] == UNSURE:
        return [UNSURE]
    return [label for label in answer.get("labels", [answer["label"]]) if label is not None] or [NONE_OF_THESE]


def ranked(answer: dict[str, Any]) -> list[tuple[str, float]]:
    return sorted(answer["scores"].items(), key=lambda entry: -entry[1])


def table_output(name: AnyPath) -> Output:
    return Output(name, "a table of answers", _is_answer_table)


@contextmanager
def keeping(
    output: AnyPath | None, folders: "Folders | None", top_k: int, multi_label: bool, views: Views
) -> Iterator[Callable[[dict[str, Any]], None]]:
    """A function that keeps an answer. The table replaces an earlier one only once the block has ended well."""
    places: list[AnswerTable | Folders] = []

    def keep(answer: dict[str, Any]) -> None:
        for place in places:
            place.add(answer)

    with ExitStack() as stack:
        if output is not None:
            places.append(stack.enter_context(_writing_table(table_output(output), top_k, multi_label, list(views))))
        if folders is not None:
            places.append(stack.enter_context(folders.filling()))
        yield keep


class AnswerTable:
    """The columns `image`, `label`, `score`, `label_2`, `score_2` and so on. Multi-label answers end with `labels`,
    and a product's with each view and its score."""

    def __init__(self, file: TextIO, top_k: int, multi_label: bool, views: Sequence[str] = ()) -> None:
        self.writer, self.top_k, self.multi_label, self.views = csv.writer(file), top_k, multi_label, views
        self.rows = 0
        others = [f"{column}_{rank}" for rank in range(2, top_k + 1) for column in ("label", "score")]
        header = ["image", "label", "score", *others, *(["labels"] if multi_label else [])]
        for column in views:
            while {column.casefold(), f"{column}_score".casefold()} & {"labels", *map(str.casefold, header)}:
                column = f"view_{column}"
            header += [column, f"{column}_score"]
        self.writer.writerow(map(as_cell, header))

    def add(self, answer: dict[str, Any]) -> None:
        present = [as_cell(TAG_SEPARATOR.join(answer["labels"]))] if self.multi_label else []
        by_view = [cell for view in self.views for cell in _cells(answer["views"][view], 1)]
        self.writer.writerow([as_cell(answer["image"]), *_cells(answer, self.top_k), *present, *by_view])
        self.rows += 1


def _cells(answer: dict[str, Any], top_k: int) -> list[str]:
    cells = [cell for label, score in ranked(answer)[:top_k] for cell in (as_cell(label), f"{score:.4f}")]
    return [as_cell(answer["label"] or NONE_OF_THESE), *cells[1:]]


class _NoAnswers(Exception):
    """Leaves the block that would replace the table."""


@contextmanager
def _writing_table(output: Output, top_k: int, multi_label: bool, views: Sequence[str]) -> Iterator[AnswerTable]:
    with suppress(_NoAnswers), output.open() as file:
        # The byte order mark tells a spreadsheet that this is UTF-8.
        text = io.TextIOWrapper(file, "utf-8-sig", "backslashreplace", newline="", write_through=True)
        yield (table := AnswerTable(text, top_k, multi_label, views))
        text.detach()
        if not table.rows and output.path.exists():
            warnings.warn(f"There are no answers, so {os.fspath(output.name)!r} stays as it was.", stacklevel=2)
            raise _NoAnswers


def _is_answer_table(content: bytes) -> bool:
    """Whether it has our header, and our scores in every row."""
    with suppress(UnicodeDecodeError, csv.Error):
        header, *rows = csv.reader(io.StringIO(content.decode(), newline=""))
        columns = "\ufeffimage\0label\0score(\0label_\\d+\0score_\\d+)*(\0labels)?(\0([^\0]+)\0\\4_score)*"
        return bool(re.fullmatch(columns, "\0".join(header))) and all(
            len(row) == len(header) and re.fullmatch(r"[01]\.\d{4}", row[2]) for row in rows
        )
    return False


class Folders:
    """Copies images into a folder for each class, and for a product a level for each view.

    Nothing is moved or overwritten, and nothing lands outside.
    """

    def __init__(self, root: AnyPath, classes: Sequence[str], views: Views | None = None) -> None:
        self.root, self.names = real_path(root), _folder_names(classes)
        self._views = {view: _folder_names(labels) for view, labels in (views or {}).items()}
        self._levels = [set(names.values()) for names in self._views.values()]
        self._class_folders = set(self.names.values())
        # By the name that an image had before it got a number: the files not yet read, and the others by content.
        self._unread: dict[str, list[Path]] = defaultdict(list)
        self._copies: dict[tuple[str, str], set[Path]] = defaultdict(set)
        self._numbers: dict[Path, Iterator[int]] = defaultdict(lambda: itertools.count(1))
        self._stale: set[Path] = set()

    def holds(self, file: str) -> bool:
        if not (folder := real_path(file).parent).is_relative_to(self.root):
            return False
        levels = folder.relative_to(self.root).parts
        if len(levels) == len(self._levels) > 0:
            return all(name in names for name, names in zip(levels, self._levels, strict=True))
        return len(levels) == 1 and levels[0] in self._class_folders

    @contextmanager
    def filling(self) -> Iterator["Folders"]:
        """At the end, a warning names the copies that an earlier run put under another class."""
        with locked(self.root):
            self._list_earlier_copies()
            yield self
        if stale := sorted(path.relative_to(self.root).as_posix() for path in self._stale):
            warnings.warn(
                f"These earlier copies in {str(self.root)!r} are of images that now have another answer, and were "
                f"not removed: {some(stale, len(stale))}.",
                stacklevel=2,
            )

    def add(self, answer: dict[str, Any]) -> None:
        source = Path(answer["image"]).expanduser()
        content, folders = source.read_bytes(), self._folders_for(answer)
        copies = self._copies_of(source.name, content)
        self._stale |= {copy for copy in copies if copy.parent not in folders and not copy.samefile(source)}
        for folder in folders - {copy.parent for copy in copies}:
            if not folder.resolve().is_relative_to(self.root):
                raise OSError(f"{str(folder)!r} is a link that leads out of {str(self.root)!r}.")
            with drafting(target := self._free_name(folder / source.name)) as draft:
                shutil.copy2(source, draft)
                draft.rename(target)
            copies.add(target)

    def _folders_for(self, answer: dict[str, Any]) -> set[Path]:
        levels = [(names, answer["views"][view]) for view, names in self._views.items()] or [(self.names, answer)]
        choices = [[names[label] for label in labels_of(of_level)] for names, of_level in levels]
        return {self.root.joinpath(*path) for path in itertools.product(*choices)}

    def _depths(self) -> range:
        """Where earlier copies may lie. One level more than we write: the last run may have had another view."""
        return range(1, max(len(self._views), 1) + 2)

    def _list_earlier_copies(self) -> None:
        for depth in self._depths():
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


class OneFolder(Folders):
    """Copies every image into the folder itself, under the same rules."""

    def __init__(self, root: AnyPath) -> None:
        super().__init__(root, [])
        self._is_root: dict[str, bool] = {}

    def holds(self, file: str) -> bool:
        if (folder := os.path.dirname(file)) not in self._is_root:  # a pile has many files, and few folders
            self._is_root[folder] = real_path(folder) == self.root
        return self._is_root[folder]

    def _folders_for(self, answer: dict[str, Any]) -> set[Path]:
        return {self.root}

    def _depths(self) -> range:
        return range(1)


def _folder_names(classes: Sequence[str]) -> dict[str, str]:
    names, taken = {}, set()
    for label in dict.fromkeys([*classes, UNSURE, NONE_OF_THESE]):
        name = escaped(label)
        if len(os.fsencode(name)) > MAX_NAME_BYTES or name.casefold() in taken:  # many disks ignore letter case
            name = f"{name[: MAX_NAME_BYTES // 4]}-{digest([label])[:8]}"
        taken.add(name.casefold())
        names[label] = name
    return names
