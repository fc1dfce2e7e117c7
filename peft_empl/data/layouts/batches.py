"""Folders that each bring their own table or list, as batches that were labelled one by one do."""

from collections.abc import Iterator

from datasets import Dataset, concatenate_datasets

from ..files import Folder
from ..options import ReadOptions
from . import lists, tables
from .folders import class_folders, split_folders
from .reading import Reading


def readings(folder: Folder, options: ReadOptions, split: str | None) -> Iterator[Reading]:
    batches = [] if split_folders(folder) or len(class_folders(folder)) < 2 else class_folders(folder)
    found = [reading for batch in batches for reading in _readings_of(batch, options, split)]
    parts: dict[str, list[Dataset]] = {}
    for reading in found:
        for name, rows in reading.splits.items():
            parts.setdefault(name, []).append(rows)
    features = [rows.features for of_split in parts.values() for rows in of_split]
    if len(found) == len(batches) > 0 and all(one == features[0] for one in features):
        splits = {name: concatenate_datasets(of_split) for name, of_split in parts.items()}
        yield Reading(splits, [path for reading in found for path in reading.files])


def _readings_of(batch: Folder, options: ReadOptions, split: str | None) -> list[Reading]:
    """Its one label file that can be read. The folder may be a class after all, so no error stops the run."""
    try:
        found = [*tables.readings(batch, options, split), *lists.readings(batch, options, split)]
    except (ValueError, FileNotFoundError):
        return []
    usable = [reading for reading in found if not reading.error]
    return usable if len(usable) == 1 else []
