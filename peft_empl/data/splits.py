"""Opening a dataset as people keep it: a folder, a file, a Hub id, or rows in memory."""

import os
import warnings
from dataclasses import replace
from pathlib import Path
from typing import Any

import datasets
from datasets import Dataset

from ..messages import some
from .archives import ARCHIVE_SUFFIXES, unpack
from .columns import image_column_of
from .files import Folder, absolute
from .layouts import read_folder
from .layouts.lists import LIST_SUFFIXES, read_list
from .layouts.numbering import yolo_settings
from .layouts.reading import Splits, finder_for
from .layouts.saved import is_repository, is_saved, read_repository
from .layouts.tables import read_table
from .links import to_stored
from .options import ReadOptions
from .paths import Search, with_files
from .split_names import by_split, split_in
from .tables import TABLE_SUFFIXES

FILE_SUFFIXES = (*TABLE_SUFFIXES, *LIST_SUFFIXES, *ARCHIVE_SUFFIXES)


def load_splits(source: Any, options: ReadOptions | None = None) -> Splits:
    """From a folder, a file, a Hub id, or rows in memory. Data that is not divided counts as the split "train"."""
    options = options or ReadOptions()
    if options.image_dir and not (images := Path(options.image_dir).expanduser()).is_dir():
        if not (unpacked := images.is_file() and unpack(images)):
            given = os.fspath(options.image_dir)
            raise FileNotFoundError(f"`image_dir` is {given!r}, and there is no such folder or archive.")
        options = replace(options, image_dir=unpacked)
    if not isinstance(source, str | os.PathLike):
        return _loaded(source, options)
    path = Path(source).expanduser()
    if path.exists():
        return _local(absolute(path), options)
    if path.is_absolute() or len(path.parts) > 2 or path.suffix.lower() in FILE_SUFFIXES:
        raise FileNotFoundError(f"There is no file or folder {os.fspath(source)!r}.")
    try:
        loaded = datasets.load_dataset(os.fspath(source), options.dataset_config)
    except Exception as error:  # the Hub client, its HTTP library and `datasets` each raise their own kinds
        hint = " Choose with `--dataset_config`." if "config" in str(error).lower() else ""
        raise FileNotFoundError(
            f"{os.fspath(source)!r} is not a file or folder here, and it did not open as a Hub dataset: {error}{hint}"
        ) from error
    return _loaded(loaded, options)


def as_dataset(rows: Any) -> Dataset:
    """A `Dataset`, a streamed one, a data frame or any iterable of dictionaries."""
    if isinstance(rows, Dataset):
        return rows.with_format(None)
    if hasattr(rows, "to_records"):
        return Dataset.from_pandas(rows, preserve_index=False)
    if isinstance(rows, datasets.IterableDataset) and rows.features:
        return Dataset.from_list(list(rows.with_format(None).decode(False)), rows.features)
    records = [
        {name: to_stored(cell) if isinstance(cell, os.PathLike) else cell for name, cell in row.items()} for row in rows
    ]
    return Dataset.from_list(records)


def pick_split(splits: Splits, name: str) -> Dataset:
    for candidate in (name, split_in(name)):
        if candidate in splits:
            return splits[candidate]
    raise ValueError(f"The dataset has no split {name!r}; it has {some(splits)}.")


def training_split(splits: Splits) -> Dataset:
    return next(iter(splits.values())) if len(splits) == 1 else pick_split(splits, "train")


def _loaded(loaded: Any, options: ReadOptions) -> Splits:
    named = by_split(loaded) if isinstance(loaded, dict) else {"train": loaded}
    splits = {name: as_dataset(rows) for name, rows in named.items()}
    if not options.image_dir:
        return splits
    finder = finder_for(Path(), options, Search.TAILS)
    return {
        name: with_files(rows, image_column_of(rows, options.image_column), finder, name)
        for name, rows in splits.items()
    }


def _local(path: Path, options: ReadOptions) -> Splits:
    if path.is_file() and yolo_settings([path]):
        path = path.parent
    is_label_file = path.is_file() and path.suffix.lower() in (*TABLE_SUFFIXES, *LIST_SUFFIXES)
    folder = None if is_label_file else _unpacked(path) if path.is_file() else Folder.scan(path)
    if folder and is_repository(folder, options):
        return _loaded(read_repository(folder, options), options)
    if options.dataset_config:
        warnings.warn("`dataset_config` is ignored: only Hub datasets and their copies have one.", stacklevel=2)
    if folder is None:
        return (read_list if path.suffix.lower() in LIST_SUFFIXES else read_table)(path, options).splits
    if is_saved(folder):
        return _loaded(datasets.load_from_disk(str(folder.path)), options)
    return read_folder(folder, options)


def _unpacked(archive: Path) -> Folder:
    """Below the folders that only wrap its contents."""
    if (path := unpack(archive)) is None:
        raise ValueError(
            f"{str(archive)!r} is not a dataset: expected a folder, a zip, a tar or {', '.join(TABLE_SUFFIXES)}."
        )
    folder = Folder.scan(path)
    while not folder.files and len(folder.subfolders) == 1 and not _is_one_class(folder.subfolders[0]):
        folder = folder.subfolders[0]
    return folder


def _is_one_class(folder: Folder) -> bool:
    return not folder.subfolders and not any(path.suffix.lower() in TABLE_SUFFIXES for path in folder.files)
