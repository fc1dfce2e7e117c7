"""Opening a dataset as people keep it. Every file under the source is either used or counted in a warning."""

import glob
import os
import re
import warnings
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import datasets
from datasets import Dataset, Features, Value

from ..messages import some
from .columns import holds_paths, image_column_of, plain
from .files import entries, find_images, is_archive, is_image_name, scratch_folder, unpack, walk, warn_of_unused
from .paths import with_files
from .tables import TABLE_SUFFIXES, read_tables
from .words import read_as_words

SPLIT_NAMES = {
    **dict.fromkeys(["train", "training", "trainset"], "train"),
    **dict.fromkeys(["validation", "val", "valid", "dev", "valset"], "validation"),
    **dict.fromkeys(["test", "testing", "testset"], "test"),
}
SPLIT_COLUMNS = ("split", "set", "subset", "partition")
#: Folders by these names hold a dataset's files, and are not a class of it.
CONTAINERS = ("images", "imgs", "data", "dataset")

Splits = dict[str, Dataset]


@dataclass(frozen=True)
class ReadOptions:
    """The flags that say how a dataset is read."""

    label_column: str | None = None
    image_column: str | None = None
    image_dir: str | os.PathLike[str] | None = None
    label_separator: str | None = None
    dataset_config: str | None = None


def load_splits(source: Any, options: ReadOptions | None = None) -> Splits:
    """From a folder, a file, a Hub id, or rows in memory. Data that is not divided counts as the split "train"."""
    options = options or ReadOptions()
    if options.image_dir and not Path(options.image_dir).expanduser().is_dir():
        raise FileNotFoundError(f"`image_dir` is {os.fspath(options.image_dir)!r}, and there is no such folder.")
    reader = _Reader(options)
    if not isinstance(source, str | os.PathLike):
        return reader.loaded(source)
    path = Path(source).expanduser()
    if path.exists():
        return reader.local(path)
    if path.is_absolute() or len(path.parts) > 2 or path.suffix.lower() in {*TABLE_SUFFIXES, ".zip", ".tar", ".gz"}:
        raise FileNotFoundError(f"There is no file or folder {os.fspath(source)!r}.")
    try:
        loaded = datasets.load_dataset(os.fspath(source), options.dataset_config)
    except Exception as error:  # the Hub client, its HTTP library and `datasets` each raise their own kinds
        hint = " Choose with `--dataset_config`." if "config" in str(error).lower() else ""
        raise FileNotFoundError(
            f"{os.fspath(source)!r} is not a file or folder here, and it did not open as a Hub dataset: {error}{hint}"
        ) from error
    return reader.loaded(loaded)


def as_dataset(rows: Any) -> Dataset:
    """A `Dataset`, a streamed one, a data frame or any iterable of dictionaries."""
    if isinstance(rows, Dataset):
        return rows.with_format(None)
    if hasattr(rows, "to_records"):
        return Dataset.from_pandas(rows, preserve_index=False)
    if isinstance(rows, datasets.IterableDataset) and rows.features:
        return Dataset.from_list(list(rows.with_format(None).decode(False)), rows.features)
    records = [
        {name: os.fspath(cell) if isinstance(cell, os.PathLike) else cell for name, cell in row.items()} for row in rows
    ]
    return Dataset.from_list(records)


def split_in(name: str) -> str | None:
    """ "train" for `Training`, `seg_train` and `train2017`."""
    found = {SPLIT_NAMES[word] for word in re.findall("[a-z]+", read_as_words(name)) if word in SPLIT_NAMES}
    return found.pop() if len(found) == 1 else None


def pick_split(splits: Splits, name: str) -> Dataset:
    for candidate in (name, split_in(name)):
        if candidate in splits:
            return splits[candidate]
    raise ValueError(f"The dataset has no split {name!r}; it has {some(splits)}.")


def training_split(splits: Splits) -> Dataset:
    return next(iter(splits.values())) if len(splits) == 1 else pick_split(splits, "train")


def _by_split(named: dict[str, Any]) -> dict[str, Any]:
    """Under the usual names of splits. Of two that could be the same one, each keeps its own name."""
    splits = [split_in(name) for name in named]
    return {
        split if split and (splits.count(split) == 1 or name.lower() == split) else name: value
        for (name, value), split in zip(named.items(), splits, strict=True)
    }


@dataclass
class _Reader:
    options: ReadOptions
    used: set[Path] = field(default_factory=set)

    def loaded(self, loaded: Any) -> Splits:
        splits = _by_split(loaded) if isinstance(loaded, dict) else {"train": loaded}
        splits = {name: as_dataset(rows) for name, rows in splits.items()}
        if not self.options.image_dir:
            return splits
        return {name: self.with_files(rows, Path(), name) for name, rows in splits.items()}

    def local(self, path: Path) -> Splits:
        if path.is_file() and path.suffix.lower() in TABLE_SUFFIXES:
            self.warn_of_config()
            return self.table(path, split_in(path.stem) or "train")
        if path.is_file():
            if not is_archive(path):
                raise ValueError(
                    f"{str(path)!r} is not a dataset: expected a folder, a zip, a tar or {', '.join(TABLE_SUFFIXES)}."
                )
            path = unpack(path)
            while len(inner := entries(path)) == 1 and inner[0].is_dir() and not _holds_only_images(inner[0]):
                path = inner[0]

        if (path / "dataset_dict.json").exists() or (path / "state.json").exists():
            self.warn_of_config()
            return self.loaded(datasets.load_from_disk(str(path)))
        if self.is_sharded(path):
            return self.shards(path)
        self.warn_of_config()
        splits = self.folder(_inside_wrappers(path))
        warn_of_unused(path, self.used)
        return splits

    def warn_of_config(self) -> None:
        if self.options.dataset_config:
            warnings.warn("`dataset_config` is ignored: only Hub datasets and their copies have one.", stacklevel=2)

    def is_sharded(self, folder: Path) -> bool:
        """Whether the folder is laid out as a Hub dataset's repository."""
        files = [path for path in walk(folder) if path.suffix == ".parquet"]
        loose = {split_in(path.stem) for path in files if path.parent == folder}
        return (len(files) > len(loose) or bool(files and self.options.dataset_config)) and not find_images(folder)

    def shards(self, folder: Path) -> Splits:
        link = scratch_folder() / "dataset"
        if glob.has_magic(str(folder.absolute())):  # `datasets` would read the path as a pattern
            folder = _mirrored(folder, link)
        try:
            loaded = datasets.load_dataset(str(folder), self.options.dataset_config, cache_dir=str(link.parent))
        except (ValueError, datasets.exceptions.DatasetsError) as error:
            hint = " Choose with `--dataset_config`." if "config" in str(error).lower() else ""
            raise ValueError(f"Cannot read the parquet files in {str(folder)!r}: {error}{hint}") from error
        return self.loaded(loaded)

    def folder(self, folder: Path) -> Splits:
        subfolders = {path.name: path for path in entries(folder) if path.is_dir() and _has_data(path)}
        tables = {path.stem: path for path in _tables(folder) if split_in(path.stem) and self.lists_images(path)}
        named = {name: _inside_wrappers(path) for name, path in subfolders.items() if split_in(name)}
        # A folder named "train" is a split if it holds classes, and a class if it holds the images itself.
        structured = [len(_class_folders(path)) + 2 * bool(self.listing(path)) for path in named.values()]
        all_named = len(named) == len(subfolders) and any(structured)
        has_train_table = "train" in _by_split(tables)
        folders = _by_split(named) if all_named or has_train_table or max(structured, default=0) > 1 else {}

        splits: Splits = {}
        for split, path in _by_split(tables).items():
            splits |= self.table(path, split)
        for split, path in folders.items():
            if split not in splits:
                splits |= self.one_split(path, split, labelled=False)
        if not folders and "train" not in splits and not (splits and self.holds_nothing_more(folder)):
            splits |= self.one_split(folder, "train", labelled=not splits)
        return splits

    def holds_nothing_more(self, folder: Path) -> bool:
        classes = [images for images in _class_folders(folder).values() if self.used.isdisjoint(images)]
        return len(classes) < 2 and not self.listing(folder)

    def one_split(self, folder: Path, split: str, labelled: bool) -> Splits:
        if listing := self.listing(folder):
            return self.table(listing, split)
        classes = {name: paths for name, paths in _class_folders(folder).items() if self.used.isdisjoint(paths)}
        if len(classes) == 1 and next(iter(classes)).lower() in CONTAINERS:
            classes = {}
        if not classes and labelled:
            raise ValueError(f"{str(folder)!r} holds neither a folder of images for each class nor a table of labels.")
        pairs = [(path, name) for name, paths in (classes or {"": find_images(folder)}).items() for path in paths]
        self.used |= {path for path, _ in pairs}
        columns = {"image": [str(path.absolute()) for path, _ in pairs], "label": [name for _, name in pairs]}
        return {split: Dataset.from_dict(columns, Features(dict.fromkeys(columns, Value("string"))))}

    def listing(self, folder: Path) -> Path | None:
        """The table that labels a folder's images. Beside class folders, only `metadata` is taken for one."""
        tables = [path for path in _tables(folder) if path not in self.used]
        if named := [path for path in tables if path.stem.lower() == "metadata"]:
            return named[0]
        if len(_class_folders(folder)) > 1 and not self.options.image_dir:
            return None
        if len(tables) > 1:
            tables = [path for path in tables if self.lists_images(path)]
        if len(tables) > 1:
            raise ValueError(f"{str(folder)!r} has several tables; name one: {some(path.name for path in tables)}.")
        return tables[0] if tables else None

    def lists_images(self, table: Path) -> bool:
        """Whether it is no stray file. One that is named as a split must be read, or say why not."""
        try:
            for rows in read_tables(table).values():
                image_column_of(rows, self.options.image_column)
        except ValueError:
            return table.stem.lower() in SPLIT_NAMES
        return True

    def table(self, path: Path, split: str) -> Splits:
        self.used.add(path)
        sheets = read_tables(path)
        if len(sheets) > 1 and not all(map(split_in, sheets)):
            raise ValueError(
                f"{str(path)!r} lists images on the sheets {some(sheets)}; name them as splits or keep one."
            )
        splits = _by_split(sheets) if len(sheets) > 1 else _divided(next(iter(sheets.values())), split)
        return {name: self.with_files(rows, path.parent, name) for name, rows in splits.items()}

    def with_files(self, rows: Dataset, folder: Path, split: str) -> Dataset:
        column, image_dir = image_column_of(rows, self.options.image_column), self.options.image_dir
        rows = with_files(rows, column, Path(image_dir).expanduser() if image_dir else folder, split, bool(image_dir))
        if holds_paths(rows, column):
            self.used |= set(map(Path, rows[column]))
        return rows


def _divided(rows: Dataset, split: str) -> Splits:
    """By the table's own column of splits, if it has one."""
    for column in (name for name in rows.column_names if plain(name) in SPLIT_COLUMNS):
        cells = [SPLIT_NAMES.get(str(cell).strip().lower()) for cell in rows[column]]
        if all(cells):
            members = {name: [row for row, cell in enumerate(cells) if cell == name] for name in dict.fromkeys(cells)}
            rows = rows.remove_columns(column)
            return {str(name): rows.select(indices, keep_in_memory=True) for name, indices in members.items()}
    return {split: rows}


def _inside_wrappers(folder: Path) -> Path:
    """Below `seg_train/seg_train/`, `data/images/`, or a single folder that holds the splits."""
    while len(inner := [path for path in entries(folder) if _has_data(path)]) == 1 and inner[0].is_dir():
        names = [path.name for path in entries(inner[0]) if _has_data(path)]
        is_wrapper = inner[0].name.lower() in (folder.name.lower(), *CONTAINERS) or "train" in map(split_in, names)
        if not is_wrapper or _holds_only_images(inner[0]):
            break
        folder = inner[0]
    return folder


def _holds_only_images(folder: Path) -> bool:
    return not _tables(folder) and not any(path.is_dir() for path in entries(folder))


def _has_data(path: Path) -> bool:
    files = walk(path) if path.is_dir() else [path]
    return any(is_image_name(file.name) or file.suffix.lower() in TABLE_SUFFIXES for file in files)


def _class_folders(folder: Path) -> dict[str, list[Path]]:
    found = {path.name: find_images(path.absolute()) for path in entries(folder) if path.is_dir()}
    return {name: images for name, images in found.items() if images}


def _tables(folder: Path) -> list[Path]:
    return [path for path in entries(folder) if path.suffix.lower() in TABLE_SUFFIXES and path.is_file()]


def _mirrored(folder: Path, mirror: Path) -> Path:
    for path in walk(folder):
        (link := mirror / path.relative_to(folder)).parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(path.absolute())
    return mirror
