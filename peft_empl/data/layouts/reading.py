"""What a layout makes of a folder, and what the layouts share: finding the images, and dividing the rows."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from datasets import Dataset

from ..columns import ReadOptions, holds_paths, image_column_of, plain
from ..files import Folder, from_stored
from ..paths import Finder, Search
from ..words import SPLIT_NAMES, split_in

Splits = dict[str, Dataset]

SPLIT_COLUMNS = ("split", "set", "subset", "partition", "dataset")


@dataclass
class Reading:
    """One way to read a folder. A label file that cannot be read gives no splits, and its error."""

    splits: Splits = field(default_factory=dict)
    #: The label files behind it.
    files: list[Path] = field(default_factory=list)
    #: The label file's name. That of a split, or `metadata`, says that it is meant as the labels and is no stray one.
    title: str = ""
    error: Exception | None = None


def finder_for(root: Folder | Path, options: ReadOptions, search: Search) -> Finder:
    if options.image_dir:
        return Finder(Path(options.image_dir).expanduser(), Search.TAILS)
    return Finder(root.path, search, root.images) if isinstance(root, Folder) else Finder(root, search)


def files_of(rows: Dataset, options: ReadOptions) -> list[Path]:
    """Each row's image file, or none if the images are in the table itself."""
    column = image_column_of(rows, options.image_column if len(rows.column_names) > 1 else None)
    return [Path(os.path.normpath(from_stored(cell))) for cell in rows[column]] if holds_paths(rows, column) else []


def divided(rows: Dataset, splits: Sequence[str | None]) -> Splits:
    """Rows whose split is None are left out."""
    members: dict[str, list[int]] = {}
    for row, split in enumerate(splits):
        if split is not None:
            members.setdefault(split, []).append(row)
    return {split: rows.select(indices, keep_in_memory=True) for split, indices in members.items()}


def by_column(rows: Dataset) -> Splits | None:
    """By the table's own column of splits, if it has one. Any other name in it is a split too, and not training."""
    for column in (name for name in rows.column_names if plain(name) in SPLIT_COLUMNS):
        cells = [str(cell or "").strip().lower() for cell in rows[column]]
        known = {SPLIT_NAMES[cell] for cell in cells if cell in SPLIT_NAMES}
        if set(cells) <= SPLIT_NAMES.keys() or len(known) > 1 or (known and plain(column) == "split"):
            blank = "no split" if "train" in known else "train"
            return divided(rows.remove_columns(column), [SPLIT_NAMES.get(cell, cell) or blank for cell in cells])
    return None


def by_folder(rows: Dataset, files: Sequence[Path], root: Path) -> Splits:
    """By the folders that the images lie in, such as `train` and `images/val`. Any others are for training."""
    folders = [
        next(filter(split_in, path.relative_to(root).parts[:-1]), None) if path.is_relative_to(root) else None
        for path in files
    ]
    if not any(folders):
        return {"train": rows}
    # A folder is a class where it has the name or the images of one label, or where it is a `test tube` among others.
    names = {name for name in folders if name and (all(folders) or name.lower() in SPLIT_NAMES)}
    for cells in (list(map(str, rows[column])) for column in rows.column_names):
        for name in list(names):
            inside = [cell for cell, folder in zip(cells, folders, strict=True) if folder == name]
            is_numbered = not all(folders) and len(inside) > 1 and cells.count(inside[0]) == len(inside)
            if len(set(inside)) == 1 and (plain(inside[0]) == plain(name) or is_numbered):
                names.remove(name)
    return divided(rows, [split_in(name) if name in names else "train" for name in folders])
