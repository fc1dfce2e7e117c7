"""Opening a dataset as people keep it: class folders, a table of paths, parquet files, a zip or a Hub id."""

import os
import unicodedata
from pathlib import Path
from typing import Any

import datasets
from datasets import ClassLabel, Dataset, Features, Value

from .images import find_images, is_hidden
from .tables import TABLE_SUFFIXES, read_table

SPLIT_NAMES = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["validation", "val", "valid", "dev"], "validation"),
    **dict.fromkeys(["test", "testing"], "test"),
}

Splits = dict[str, Dataset]


def load_splits(source: str | os.PathLike[str]) -> Splits:
    """Data that is not divided counts as the split "train"."""
    path = Path(source).expanduser()
    if path.is_dir():
        return _read_folder(path)
    if path.is_file():
        return _read_file(path)
    if path.is_absolute() or len(path.parts) > 2 or path.suffix.lower() in {*TABLE_SUFFIXES, ".zip"}:
        raise FileNotFoundError(f"There is no file or folder {os.fspath(source)!r}.")
    try:
        return _named(datasets.load_dataset(os.fspath(source)))
    except Exception as error:  # the Hub client, its HTTP library and `datasets` each raise their own kinds
        raise FileNotFoundError(
            f"{os.fspath(source)!r} is not a file or folder here, and it did not open as a Hub dataset: {error}"
        ) from error


def pick_split(splits: Splits, name: str) -> Dataset:
    for candidate in (name, SPLIT_NAMES.get(name.lower())):
        if candidate in splits:
            return splits[candidate]
    raise ValueError(f"The dataset has no split {name!r}; it has {', '.join(map(repr, splits))}.")


def training_split(splits: Splits) -> Dataset:
    return next(iter(splits.values())) if len(splits) == 1 else pick_split(splits, "train")


def held_out_split(splits: Splits) -> str | None:
    return next((name for name in ("test", "validation") if name in splits), None)


def _read_file(path: Path) -> Splits:
    if path.suffix.lower() == ".zip":
        folder = Path(datasets.DownloadManager().extract(str(path.resolve())))
        if not folder.is_dir():
            raise ValueError(f"{str(path)!r} is not a zip archive.")
        while len(entries := _entries(folder)) == 1 and entries[0].is_dir():
            folder = entries[0]
        return _read_folder(folder)
    if path.suffix.lower() not in TABLE_SUFFIXES:
        raise ValueError(f"{str(path)!r} is not a dataset: expected a folder, a zip or {', '.join(TABLE_SUFFIXES)}.")
    return {SPLIT_NAMES.get(path.stem.lower(), "train"): read_table(path)}


def _read_folder(folder: Path) -> Splits:
    if (folder / "dataset_dict.json").exists() or (folder / "state.json").exists():
        return _named(datasets.load_from_disk(str(folder)))
    if tables := {SPLIT_NAMES[stem]: path for stem, path in _tables(folder).items() if stem in SPLIT_NAMES}:
        return {split: read_table(path) for split, path in tables.items()}
    if not find_images(folder) and any(folder.rglob("*.parquet")):
        return _named(datasets.load_dataset(str(folder)))

    # A folder named "train" is a split if it holds classes, and a class if it holds the images itself.
    named = [entry for entry in _entries(folder) if entry.is_dir() and entry.name.lower() in SPLIT_NAMES]
    folders = {SPLIT_NAMES[entry.name.lower()]: entry for entry in named if _listing(entry) or _class_folders(entry)}
    if not folders or (len(_class_folders(folder)) > len(named) and all(len(_class_folders(f)) < 2 for f in named)):
        folders = {"train": folder}

    listings = {split: _listing(path) for split, path in folders.items()}
    images = {split: _class_folders(path) for split, path in folders.items() if not listings[split]}
    names = sorted({name for classes in images.values() for name in classes})
    if images and not names:
        raise ValueError(f"{str(folder)!r} holds neither a folder of images for each class nor a table of labels.")
    return {
        split: read_table(listing) if (listing := listings[split]) else _rows(images[split], names) for split in folders
    }


def _listing(folder: Path) -> Path | None:
    """The table that labels a folder's images. Beside class folders, only `metadata` is taken for one."""
    tables = _tables(folder)
    if "metadata" in tables:
        return tables["metadata"]
    return next(iter(tables.values())) if len(tables) == 1 and len(_class_folders(folder)) < 2 else None


def _rows(classes: dict[str, list[Path]], names: list[str]) -> Dataset:
    paths = [str(path.absolute()) for images in classes.values() for path in images]
    labels = [index for name, images in classes.items() for index in [names.index(name)] * len(images)]
    features = Features({"image": Value("string"), "label": ClassLabel(names=names)})
    return Dataset.from_dict({"image": paths, "label": labels}, features)


def _class_folders(folder: Path) -> dict[str, list[Path]]:
    found = {unicodedata.normalize("NFC", path.name): find_images(path) for path in _entries(folder) if path.is_dir()}
    return {name: images for name, images in sorted(found.items()) if images}


def _tables(folder: Path) -> dict[str, Path]:
    return {path.stem.lower(): path for path in _entries(folder) if path.suffix.lower() in TABLE_SUFFIXES}


def _entries(folder: Path) -> list[Path]:
    return sorted(path for path in folder.iterdir() if not is_hidden(path.name))


def _named(loaded: Any) -> Splits:
    if isinstance(loaded, Dataset):
        return {"train": loaded}
    return {SPLIT_NAMES.get(name.lower(), name): rows for name, rows in loaded.items()}
