"""Opening a dataset as people keep it: a folder, a file, a Hub id, or rows in memory."""

import glob
import os
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path

import datasets
from datasets import Dataset

from ..messages import some, warn
from .columns import ReadOptions, image_column_of
from .files import ARCHIVE_SUFFIXES, Folder, absolute, scratch_folder, to_stored, unpack
from .layouts import read_folder
from .layouts.boxes import YAML_SUFFIXES, read_yolo
from .layouts.listings import LIST_SUFFIXES, read_list, read_table
from .layouts.reading import Splits, finder_for
from .paths import Search, with_files
from .tables import TABLE_SUFFIXES
from .words import by_split, split_in

FILE_SUFFIXES = (*TABLE_SUFFIXES, *LIST_SUFFIXES, *ARCHIVE_SUFFIXES)

#: A `Dataset`, a streamed one, a data frame or any iterable of dictionaries.
Rows = Iterable[Mapping[str, object]]
#: A folder, a file, a Hub id, or rows in memory, which may be divided into splits.
Source = str | os.PathLike[str] | Rows | dict[str, Rows]


def load_splits(source: Source, options: ReadOptions | None = None, unlabelled: bool = False) -> Splits:
    """Data that is not divided counts as the split "train". With `unlabelled`, so does a folder of images alone."""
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
        return _local(absolute(path), options, unlabelled)
    return _loaded(from_hub(source, options), options)


def from_hub(source: str | os.PathLike[str], options: ReadOptions, streaming: bool = False) -> datasets.DatasetDict:
    path = Path(source).expanduser()
    if path.is_absolute() or len(path.parts) > 2 or path.suffix.lower() in FILE_SUFFIXES:
        raise FileNotFoundError(f"There is no file or folder {os.fspath(source)!r}.")
    try:
        return datasets.load_dataset(os.fspath(source), options.dataset_config, streaming=streaming)
    except Exception as error:  # the Hub client, its HTTP library and `datasets` each raise their own kinds
        problem = f"{os.fspath(source)!r} is not a file or folder here, and it did not open as a Hub dataset"
        raise FileNotFoundError(f"{problem}: {_with_hint(error)}") from error


def as_dataset(rows: Rows) -> Dataset:
    if isinstance(rows, Dataset):
        return rows.with_format(None)
    if isinstance(rows, dict):
        raise ValueError(f"Pass one split of the dataset, such as dataset[{next(iter(rows), 'train')!r}].")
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


def _loaded(loaded: Rows | dict[str, Rows], options: ReadOptions) -> Splits:
    named = by_split(loaded) if isinstance(loaded, dict) else {"train": loaded}
    splits = {name: as_dataset(rows) for name, rows in named.items()}
    if not options.image_dir:
        return splits
    finder = finder_for(Path(), options, Search.TAILS)
    return {
        name: with_files(rows, image_column_of(rows, options.image_column), finder, name)
        for name, rows in splits.items()
    }


def _local(path: Path, options: ReadOptions, unlabelled: bool) -> Splits:
    is_label_file = path.is_file() and path.suffix.lower() in (*TABLE_SUFFIXES, *LIST_SUFFIXES, *YAML_SUFFIXES)
    folder = None if is_label_file else _unpacked(path) if path.is_file() else Folder.scan(path)
    if folder and _is_repository(folder, options):
        return _loaded(_read_repository(folder, options), options)
    if options.dataset_config:
        warn("`dataset_config` is ignored: only Hub datasets and their copies have one.")
    if folder is None:
        if path.suffix.lower() in YAML_SUFFIXES:
            return read_yolo(path)
        return (read_list if path.suffix.lower() in LIST_SUFFIXES else read_table)(path, options).splits
    if unlabelled and folder.files and folder.files == folder.all_files == folder.images:
        return {"train": Dataset.from_dict({"image": list(map(to_stored, folder.images))})}
    names = {file.name for file in folder.files}
    if "dataset_dict.json" in names or {"state.json", "dataset_info.json"} <= names:
        return _loaded(datasets.load_from_disk(str(folder.path)), options)
    return read_folder(folder, options)


def _is_repository(folder: Folder, options: ReadOptions) -> bool:
    """Whether it is a copy of a Hub dataset."""
    files = [path for path in folder.all_files if path.suffix == ".parquet"]
    loose = {split_in(path.stem) for path in files if path.parent == folder.path}
    return (len(files) > len(loose) or bool(files and options.dataset_config)) and not folder.images


def _read_repository(folder: Folder, options: ReadOptions) -> datasets.DatasetDict:
    scratch, root = scratch_folder(), folder.path
    # `datasets` would read such a path as a pattern, and the shards in a bin as data.
    if glob.has_magic(str(root)) or any(inner.leftovers for inner in folder.tree()):
        root = scratch / "dataset"
        for path in folder.all_files:
            link = root / path.relative_to(folder.path)
            link.parent.mkdir(parents=True, exist_ok=True)
            link.symlink_to(path)
    try:
        return datasets.load_dataset(str(root), options.dataset_config, cache_dir=str(scratch))
    except (ValueError, datasets.exceptions.DatasetsError) as error:
        raise ValueError(f"Cannot read the parquet files in {str(folder.path)!r}: {_with_hint(error)}") from error


def _with_hint(error: Exception) -> str:
    return f"{error} Choose with `--dataset_config`." if "config" in str(error).lower() else str(error)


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
