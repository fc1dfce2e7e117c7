"""A folder as a dataset, by the order of evidence.

1. Label files that are named after a split give that split.
2. A `metadata` file labels the rest.
3. So does any other label file, where the folders only store the images. If they look like classes and disagree with
   it, there are two readings, and the run stops.
4. What no file labels is read from its folders: splits, and then classes.

A layout of label files is a function that gives a `Reading` for each file that it applies to.
"""

from collections.abc import Iterator
from pathlib import Path

from datasets import Dataset, concatenate_datasets

from ..columns import ReadOptions
from ..files import Folder, to_stored
from . import boxes, lists, tables
from .folders import class_folders, only_stores, read_classes, refuse_unread_labels, split_folders, wrapped
from .reading import Reading, Splits, files_of
from .weighing import of_named_splits, of_other_files


def read_folder(folder: Folder, options: ReadOptions) -> Splits:
    """Every file below the folder is either used or counted in a warning."""
    reading = _read(folder, options, None, set())
    labelled = {name for name, rows in reading.splits.items() if len(rows.column_names) > 1}
    if reading.error and "train" not in labelled:
        raise reading.error
    if not reading.files:
        refuse_unread_labels(folder, bool(labelled))
    reading = lists.divided_by_lists(reading, folder, options)
    folder.warn_of_unused([*reading.files, *_images_in(reading.splits, options)])
    return reading.splits


def _read(folder: Folder, options: ReadOptions, split: str | None, taken: set[Path]) -> Reading:
    """`split` is the split that the folder is, if any. Label files above it have `taken` some images."""
    own = split or "train"
    layouts = (tables.readings, lists.readings, boxes.readings, _batches)
    found = [reading for layout in layouts for reading in layout(folder, options, split)]
    whole = of_named_splits(found, folder, options)
    if own not in whole.splits:
        other = of_other_files(found, folder, options)
        _add(whole, other, _images_in(whole.splits, options), options)
    taken = taken | _images_in(whole.splits, options)

    if parts := split_folders(folder, own in whole.splits) if not split else {}:
        for name, part in parts.items():
            if name not in whole.splits and taken.isdisjoint(part.images):
                _add(whole, _read(part, options, name, taken), set(), options)
    elif own not in whole.splits:
        if inner := wrapped(folder):
            _add(whole, lists.divided_by_lists(_read(inner, options, split, taken), inner, options), set(), options)
        elif rows := read_classes(folder, options, taken):
            if whole.error and (len(class_folders(folder)) > 1 or only_stores(class_folders(folder)[0].name)):
                raise whole.error
            whole.splits[own] = rows
        if split and split not in whole.splits and folder.images:
            whole.splits[split] = Dataset.from_dict({"image": list(map(to_stored, folder.images))})
    return whole


def _batches(folder: Folder, options: ReadOptions, split: str | None) -> Iterator[Reading]:
    """Folders that each bring one table or list, as batches that were labelled one by one do."""
    if split_folders(folder) or len(batches := class_folders(folder)) < 2:
        return
    files: list[Path] = []
    parts: dict[str, list[Dataset]] = {}
    for batch in batches:
        try:
            found = [*tables.readings(batch, options, split), *lists.readings(batch, options, split)]
        except (ValueError, FileNotFoundError):  # the folder may be a class after all
            return
        if len(usable := [reading for reading in found if not reading.error]) != 1:
            return
        files += usable[0].files
        for name, rows in usable[0].splits.items():
            parts.setdefault(name, []).append(rows)
    features = [rows.features for of_split in parts.values() for rows in of_split]
    if all(one == features[0] for one in features):
        yield Reading({name: concatenate_datasets(of_split) for name, of_split in parts.items()}, files)


def _add(whole: Reading, part: Reading, taken: set[Path], options: ReadOptions) -> None:
    """The splits that are new, without the images that another split has."""
    for name, rows in part.splits.items():
        if name not in whole.splits:
            free = [row for row, file in enumerate(files_of(rows, options)) if file not in taken] if taken else None
            whole.splits[name] = rows.select(free, keep_in_memory=True) if free else rows
    whole.files += part.files
    whole.error = whole.error or part.error


def _images_in(splits: Splits, options: ReadOptions) -> set[Path]:
    return {file for rows in splits.values() for file in files_of(rows, options)}
