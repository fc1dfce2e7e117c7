"""What a layout makes of a folder, and what the layouts share."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from pathlib import Path

from datasets import Dataset

from ..columns import holds_paths, image_column_of
from ..files import Folder
from ..links import from_stored
from ..options import ReadOptions
from ..paths import Finder, Search
from ..split_names import SPLIT_NAMES, split_in

Splits = dict[str, Dataset]

#: Subfolders in which datasets keep their label files.
LABEL_FOLDERS = ("annotations", "annotation", "labels", "lists", "meta", "metadata", "splits", "imagesets")


class Rank(IntEnum):
    """How surely a file is meant as the dataset's labels. The lowest wins."""

    SPLIT = 0  # it is named after a split
    METADATA = 1
    OTHER = 2  # it may be a stray one

    @classmethod
    def of(cls, path: Path) -> "Rank":
        return cls.SPLIT if split_in(path.stem) else cls.METADATA if path.stem.lower() == "metadata" else cls.OTHER


@dataclass
class Reading:
    """One way to read a folder. A label file that cannot be read gives no splits, and its error."""

    splits: Splits = field(default_factory=dict)
    #: The label files behind it.
    files: list[Path] = field(default_factory=list)
    rank: Rank = Rank.OTHER
    error: Exception | None = None

    @classmethod
    def failed(cls, path: Path, error: Exception) -> "Reading":
        if must_be_read(path):
            raise error
        return cls(files=[path], error=error)


def must_be_read(path: Path) -> bool:
    """A file that is called `train` or `metadata` is read, or says why not. Any other may be a stray one."""
    return path.stem.lower() in (*SPLIT_NAMES, "metadata")


def label_files(folder: Folder, suffixes: Sequence[str]) -> list[Path]:
    """Those in the folder itself, and in a subfolder such as `annotations`."""
    places = [folder, *(inner for inner in folder.subfolders if inner.name.lower() in LABEL_FOLDERS)]
    return [path for place in places for path in place.files if path.suffix.lower() in suffixes]


def finder_for(root: Folder | Path, options: ReadOptions, search: Search) -> Finder:
    if options.image_dir:
        return Finder(Path(options.image_dir).expanduser(), Search.TAILS)
    return Finder(root.path, search, root.images) if isinstance(root, Folder) else Finder(root, search)


def files_of(rows: Dataset, options: ReadOptions) -> list[Path]:
    """Each row's image file, or none if the images are in the table itself."""
    column = image_column_of(rows, options.image_column if len(rows.column_names) > 1 else None)
    return [Path(os.path.normpath(from_stored(cell))) for cell in rows[column]] if holds_paths(rows, column) else []
