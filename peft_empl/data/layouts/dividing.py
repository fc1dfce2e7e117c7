"""Which split each row of a label file belongs to."""

from collections.abc import Sequence
from pathlib import Path

from datasets import Dataset

from ..columns import plain
from ..split_names import SPLIT_NAMES, split_in
from .reading import Splits

SPLIT_COLUMNS = ("split", "set", "subset", "partition", "dataset")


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
