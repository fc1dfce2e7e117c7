"""From the cells of a table's image column to files."""

import os
import posixpath
import re
import unicodedata
from collections.abc import Iterator, Sequence
from enum import IntEnum
from functools import cached_property
from pathlib import Path

from datasets import Dataset

from ..messages import counted, some, warn
from .columns import holds_paths
from .files import Folder, absolute, names_an_image, path_in, to_stored
from .words import split_in

#: What Label Studio puts before the name of an uploaded file.
UPLOAD_PREFIX = re.compile(r"^[0-9a-f]{8}-")


class Search(IntEnum):
    """How freely a path may be matched to a file."""

    #: It counts from the folder, or from the subfolder of its split.
    EXACT = 0
    #: It counts from any subfolder.
    BELOW = 1
    #: Its start may be another machine's: the longest tail that any file has decides.
    TAILS = 2


class Finder:
    """Finds the files that paths name, as Windows and macOS would: in any letter case. The suffix may be missing."""

    def __init__(self, root: Path, search: Search, images: Sequence[Path] | None = None) -> None:
        self.root, self.search, self.images = absolute(root), search, images

    def find_all(self, cells: Sequence[str], split: str) -> list[Path | None]:
        found = {cell: self._find(cell, split) for cell in dict.fromkeys(cells) if cell}
        # A file that is missing must not borrow a namesake from another folder.
        claims: dict[Path, tuple[str, bool]] = {}
        for cell, (path, is_whole) in found.items():
            other, other_is_whole = claims.setdefault(path, (cell, is_whole)) if path else (cell, is_whole)
            if not (is_whole and other_is_whole) and _key(path_in(other)) != _key(path_in(cell)):
                raise ValueError(f"The images {other!r} and {cell!r} both lead to {str(path)!r}; one is missing.")
        return [found[cell][0] if cell else None for cell in cells]

    def _find(self, cell: str, split: str) -> tuple[Path | None, bool]:
        """The file, and whether the whole cell was needed to find it."""
        written = path_in(cell)
        for spelling in (cell, written):
            if os.path.isfile(path := self.root / os.path.expanduser(spelling)):
                return path, True
        for place, (tail, may_be_deeper) in enumerate(self._tails(written)):
            matches = self._index.get(tail, {})
            fitting = (
                [path for path, above in matches.items() if not above]
                or [path for path, above in matches.items() if len(above) == 1 and _is_split(above, split)]
                or [path for path, above in matches.items() if may_be_deeper and _is_split(above, split)]
                or [path for path, above in matches.items() if may_be_deeper and not self._is_namesake(above)]
            )
            if len(fitting) > 1:
                raise ValueError(f"The image {cell!r} could be any of {some(fitting)}; give its whole path.")
            if fitting:
                return fitting[0], place == 0
        return None, True

    def _is_namesake(self, folders: Sequence[str]) -> bool:
        """Where each split numbers its images anew, a file of another split is another image."""
        return any(map(split_in, folders)) and self._splits_share_names

    @cached_property
    def _splits_share_names(self) -> bool:
        repeated = (matches.values() for matches in self._index.values() if len(matches) > 1)
        return any(len({split_in(name) for above in found for name in above} - {None}) > 1 for found in repeated)

    def _tails(self, written: str) -> Iterator[tuple[str, bool]]:
        """Longest first, each with whether it may count from a subfolder."""
        parts = _key(written).split("/")
        yield "/".join(parts), self.search >= Search.BELOW
        for start in range(1, len(parts)):
            if self.search == Search.TAILS or parts[start - 1] == _key(self.root.name):
                yield "/".join(parts[start:]), self.search == Search.TAILS
        if self.search == Search.TAILS and UPLOAD_PREFIX.match(parts[-1]):
            yield UPLOAD_PREFIX.sub("", parts[-1]), True
            yield _as_uploaded(UPLOAD_PREFIX.sub("", parts[-1])), True

    @cached_property
    def _index(self) -> dict[str, dict[Path, tuple[str, ...]]]:
        """For each tail of a path, the files that have it, with the folders above the tail."""
        index: dict[str, dict[Path, tuple[str, ...]]] = {}
        for path in Folder.scan(self.root).images if self.images is None else self.images:
            parts = path.relative_to(self.root).parts
            for start in range(len(parts)):
                tail = _key("/".join(parts[start:]))
                for spelling in (tail, posixpath.splitext(tail)[0]):
                    index.setdefault(spelling, {})[path] = parts[:start]
            index.setdefault(_as_uploaded(_key(path.name)), {})[path] = parts[:-1]
        return index


def with_files(rows: Dataset, column: str, finder: Finder, split: str) -> Dataset:
    """The rows with whole paths."""
    if getattr(rows.features[column], "dtype", "").removeprefix("large_")[:3] not in ("str", "int", "uin"):
        return rows  # the images are in the table itself
    cells = ["" if cell is None else str(cell).strip() for cell in rows[column]]
    paths = finder.find_all(cells, split)
    if not any(cells):
        raise ValueError(f"The column {column!r} has no image: its cells are empty.")
    if not any(paths):
        raise FileNotFoundError(
            f"No image of the column {column!r}, such as {next(filter(None, cells))!r}, is in {str(finder.root)!r}. "
            "Name their folder with `--image_dir`."
        )

    # Among file names, a cell that is none is a total or a note. A missing file stops the run when it is read.
    has_names = holds_paths(rows, column)
    kept = [
        bool(path or names_an_image(cell) or (cell and not has_names)) for cell, path in zip(cells, paths, strict=True)
    ]
    if not all(kept):
        others = [cell for cell, keep in zip(cells, kept, strict=True) if not keep]
        warn(f"Left out {counted(len(others), 'row')} with no image in {column!r}: {some(others)}.")
    whole = [to_stored(path or finder.root / path_in(cell)) for cell, path in zip(cells, paths, strict=True)]
    rows = rows.add_column(f"{column} found", whole).remove_columns(column).rename_column(f"{column} found", column)
    return rows if all(kept) else rows.select([row for row, keep in enumerate(kept) if keep], keep_in_memory=True)


def _is_split(folders: Sequence[str], split: str) -> bool:
    return any(split in (name, split_in(name)) for name in folders)


def _key(path: str) -> str:
    return unicodedata.normalize("NFC", posixpath.normpath(path)).casefold()


def _as_uploaded(name: str) -> str:
    """A key for the name as Label Studio stores it, without spaces or brackets. No path has such a key."""
    return "\0" + re.sub(r"[^-\w.]", "", name.replace(" ", "_"))
