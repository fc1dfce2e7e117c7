"""From the cells of a table's image column to files."""

import os
import unicodedata
import warnings
from functools import cached_property
from pathlib import Path

from datasets import Dataset

from ..messages import counted, some
from .columns import holds_paths
from .files import find_images, is_image_name


def with_files(rows: Dataset, column: str, folder: Path, split: str, search: bool) -> Dataset:
    """The rows with whole paths, which count from `folder`. With `search`, a bare name or id may lie anywhere in it."""
    if getattr(rows.features[column], "dtype", "").removeprefix("large_")[:3] not in ("str", "int", "uin"):
        return rows  # the images are in the table itself
    finder = _Finder(folder.absolute(), split, search)
    cells = ["" if cell is None else str(cell).strip().replace("\\", "/") for cell in rows[column]]
    paths = [finder.find(cell) if cell else None for cell in cells]
    if not any(cells):
        raise ValueError(f"The column {column!r} has no image: its cells are empty.")
    if not any(paths):
        raise FileNotFoundError(
            f"No image of the column {column!r}, such as {next(filter(None, cells))!r}, is in {str(folder)!r}. "
            "Name their folder with `--image_dir`."
        )

    # Among file names, a cell that is none is a total or a note. A missing file stops the run when it is read.
    has_names = holds_paths(rows, column)
    kept = [
        bool(path or is_image_name(cell) or (cell and not has_names)) for cell, path in zip(cells, paths, strict=True)
    ]
    if not all(kept):
        others = [cell for cell, keep in zip(cells, kept, strict=True) if not keep]
        warnings.warn(
            f"Left out {counted(len(others), 'row')} with no image in {column!r}: {some(others)}.", stacklevel=2
        )
    whole = [str(path or finder.folder / cell) for cell, path in zip(cells, paths, strict=True)]
    rows = rows.add_column(f"{column} found", whole).remove_columns(column).rename_column(f"{column} found", column)
    return rows.select([row for row, keep in enumerate(kept) if keep], keep_in_memory=True)


class _Finder:
    def __init__(self, folder: Path, split: str, search: bool) -> None:
        self.folder, self.split, self.search = folder, split, search

    def find(self, cell: str) -> Path | None:
        if os.path.isfile(path := self.folder / os.path.expanduser(cell)):
            return path
        # As Windows and macOS would find it; else in the folder named after the table; else anywhere, if so asked.
        keys = [cell, f"{self.split}/{cell}", *([f"*/{cell}"] if self.search else [])]
        matches = next(filter(None, (self.index.get(_key(key)) for key in keys)), [])
        if len(matches) > 1:
            raise ValueError(f"The image {cell!r} could be any of {some(matches)}; give its whole path.")
        return matches[0] if matches else None

    @cached_property
    def index(self) -> dict[str, list[Path]]:
        found: dict[str, list[Path]] = {}
        for path in find_images(self.folder):
            for name in (path.relative_to(self.folder).as_posix(), f"*/{path.name}"):
                for spelling in (name, name.removesuffix(path.suffix)):
                    found.setdefault(_key(spelling), []).append(path)
        return found


def _key(path: str) -> str:
    return unicodedata.normalize("NFC", os.path.normpath(path)).casefold()
