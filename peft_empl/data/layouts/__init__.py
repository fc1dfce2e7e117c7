"""A folder as a dataset, by the order of evidence.

1. Label files that are named after a split give that split.
2. A `metadata` file labels the rest.
3. So does any other label file, where the folders only store the images. If they look like classes and disagree with
   it, there are two readings, and the run stops.
4. What no file labels is read from its folders: splits, and then classes.

A layout of label files is a function that gives a `Reading` for each file that it applies to.
"""

import re
import warnings
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from datasets import Dataset, concatenate_datasets

from ...messages import some
from ..columns import MissingDataError, ReadOptions, holds_categories, image_column_of
from ..files import Folder, to_stored
from ..labels import read_labels, same_label
from ..tables import BINARY_SUFFIXES, read_tables
from ..words import SPLIT_NAMES, by_split, read_as_words, split_in
from . import boxes, folders, listings
from .folders import class_folders, classes_by_folder, only_stores, split_folders
from .reading import Reading, Splits, files_of

Labels = dict[Path, frozenset[str]]


def read_folder(folder: Folder, options: ReadOptions) -> Splits:
    """Every file below the folder is either used or counted in a warning."""
    reading = _read(folder, options, None, set())
    labelled = {name for name, rows in reading.splits.items() if len(rows.column_names) > 1}
    if reading.error and "train" not in labelled:
        raise reading.error
    if not reading.files:
        folders.refuse_unread_labels(folder, bool(labelled))
    reading = listings.divided_by_lists(reading, folder, options)
    folder.warn_of_unused([*reading.files, *_images_in(reading.splits, options)])
    return reading.splits


def _read(folder: Folder, options: ReadOptions, split: str | None, taken: set[Path]) -> Reading:
    """`split` is the split that the folder is, if any. Label files above it have `taken` some images."""
    own = split or "train"
    layouts = (listings.readings, boxes.readings, _batches)
    found = [reading for layout in layouts for reading in layout(folder, options, split)]
    whole = _of_named_splits(found, folder, options)
    if own not in whole.splits:
        other = _of_other_files(found, folder, options)
        _add(whole, other, _images_in(whole.splits, options), options)
    taken = taken | _images_in(whole.splits, options)

    if parts := split_folders(folder, own in whole.splits) if not split else {}:
        for name, part in parts.items():
            if name not in whole.splits and taken.isdisjoint(part.images):
                _add(whole, _read(part, options, name, taken), set(), options)
    elif own not in whole.splits:
        if inner := folders.wrapped(folder):
            _add(whole, listings.divided_by_lists(_read(inner, options, split, taken), inner, options), set(), options)
        elif rows := folders.read_classes(folder, options, taken):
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
            (usable,) = (reading for reading in listings.readings(batch, options, split) if not reading.error)
        except (ValueError, FileNotFoundError):  # not just one usable file: the folder may be a class after all
            return
        files += usable.files
        for name, rows in usable.splits.items():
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


def _of_named_splits(readings: Sequence[Reading], folder: Folder, options: ReadOptions) -> Reading:
    """The files that are named after splits, together."""
    alike: dict[str, list[Reading]] = {}
    for reading in (reading for reading in readings if split_in(reading.title)):
        alike.setdefault(reading.title, []).append(reading)
    whole = Reading()
    for name, same_stem in by_split(alike).items():
        reading = _the_one(same_stem, options)
        if reading.title.lower() not in SPLIT_NAMES and len(class_folders(folder)) > 1:
            classes = classes_by_folder(folder)  # `train_old.csv` may be a stray one too
            rivals = [labels for labels in _labellings(reading, options) if _uses(labels, set(classes.values()))]
            _refuse_clash(reading, rivals, classes, folder)
        whole.splits |= dict.fromkeys([name], *reading.splits.values()) if len(reading.splits) == 1 else reading.splits
        whole.files += reading.files
    return whole


def _of_other_files(readings: Sequence[Reading], folder: Folder, options: ReadOptions) -> Reading:
    """The label file that holds against the class folders. If none does, an empty reading."""
    if metadata := [reading for reading in readings if reading.title.lower() == "metadata"]:
        return _the_one(metadata, options)
    others = [reading for reading in readings if not split_in(reading.title)]
    if not others:
        return Reading()
    classes = classes_by_folder(folder)
    names = set(classes.values())
    # Flags that only a table can answer choose it.
    is_asked_for = options.image_dir or options.image_column or (options.label_column or "label") != "label"
    has_classes = len(names) > 1 and not is_asked_for
    usable = [reading for reading in others if not reading.error]
    if has_classes:
        usable = [reading for reading in usable if _outranks_folders(reading, classes, folder, options)]
    if usable:
        return _the_one([reading for reading in usable if _labellings(reading, options)] or usable, options)
    failed = [reading for reading in others if reading.error]
    if failed and (not has_classes or all(map(only_stores, names))):
        return Reading(error=failed[0].error)
    for reading in failed:
        if _names_images_of(reading, folder):  # any other is a stray file
            raise ValueError(
                f"{str(reading.files[0])!r} may label the images beside it, but cannot be used. Mend it, or move it "
                f"out to take the classes from the folders. {reading.error}"
            )
    return Reading()


def _names_images_of(reading: Reading, folder: Folder) -> bool:
    """Whether a file that failed names an image of the folder, in its text, its own name or its error."""
    path = reading.files[0]
    if path.suffix.lower() in BINARY_SUFFIXES:
        text = str([rows.to_dict() for rows in read_tables(path)[0].values()])
    else:
        text = path.read_bytes().replace(b"\0", b"").decode(errors="replace")  # it may be UTF-16
    words = set(re.findall(r"[\w.-]+", f"{path.stem} {text} {reading.error}".casefold()))
    # The last word of a name stands for it. A number or a class's name alone may be a row of a table of classes.
    names = folder.image_names - {inner.name for inner in folder.tree()}
    last_words = (re.split(r"[^\w.-]", name.casefold())[-1] for name in names)
    return any(word in words for word in last_words if re.search(r"[^\W\d]", word))


def _outranks_folders(reading: Reading, classes: dict[Path, str], folder: Folder, options: ReadOptions) -> bool:
    of_splits = [
        {classes[file] for file in files_of(rows, options) if file in classes} for rows in reading.splits.values()
    ]
    if not (listed := set().union(*of_splits)):
        return False
    labellings = _labellings(reading, options)
    if not any(_uses(labels, listed) for labels in labellings):
        are_splits = len(of_splits) == len(listed) > 1 and all(len(names) == 1 for names in of_splits)
        if are_splits or all(map(only_stores, listed)):
            return True
        # Captions, addresses and sizes differ for every image.
        labellings = [labels for labels in labellings if len(set(labels.values())) < len(labels) or len(labels) < 4]
    _refuse_clash(reading, labellings, classes, folder)
    # They agree, so the file matters only if it alone knows the splits.
    return bool(labellings) and len(reading.splits) > 1 and not split_folders(folder)


def _uses(labels: Labels, names: set[str]) -> bool:
    return not frozenset().union(*labels.values()).isdisjoint(map(_spelling, names))


def _refuse_clash(reading: Reading, labellings: Sequence[Labels], classes: dict[Path, str], folder: Folder) -> None:
    clashes = [_clash(labels, classes) for labels in labellings]
    if clashes and all(clashes):
        raise ValueError(
            f"There are two readings of {str(folder.path)!r}: its class folders, and {str(reading.files[0])!r}. "
            f"{clashes[0]} For the folders, move that file out; for a table or a list, pass it as the dataset."
        )


def _clash(labels: Labels, classes: dict[Path, str]) -> str | None:
    """An image on which a file and the folders disagree."""
    spellings = {name: frozenset([_spelling(name)]) for name in set(classes.values())}
    shared = {image: tags for image, tags in labels.items() if image in classes and tags}
    pairs = {(tags, spellings[classes[image]]) for image, tags in shared.items()}
    numbers = {tags for tags, _ in pairs}
    names = {name for _, name in pairs}
    is_numbered = all(len(tags) == 1 and min(tags).isdecimal() for tags in numbers) and numbers.isdisjoint(names)
    if is_numbered and len(pairs) == len(numbers) == len(names):  # the same classes, by their numbers
        return None
    for image, tags in shared.items():
        if tags != spellings[classes[image]]:
            return f"{image.name!r} lies in {classes[image]!r}, and is listed as {some(sorted(tags))}."
    return None


def _the_one(readings: Sequence[Reading], options: ReadOptions) -> Reading:
    """Files that say the same, such as one export in two formats, are one reading."""
    first, *others = readings
    labels = _labellings(first, options) if others else []
    if any(not any(labels) or _labellings(other, options) != labels for other in others):
        names = some(reading.files[0].name for reading in readings)
        raise ValueError(f"{str(first.files[0].parent)!r} has several label files that differ; name one: {names}.")
    return first


def _labellings(reading: Reading, options: ReadOptions) -> list[Labels]:
    """Each image's labels. Where it is unclear which column has them, by each column that could."""
    first = next(iter(reading.splits.values()))
    if labels := _labels(reading, options):
        return [labels]
    image_column = image_column_of(first, options.image_column)
    labellings = []
    for name in first.column_names:
        if name != image_column and holds_categories(first, name):
            with suppress(ValueError):
                labellings.append(_labels(reading, replace(options, label_column=name)))
    return list(filter(None, labellings))


def _labels(reading: Reading, options: ReadOptions) -> Labels:
    # Warnings, and the question whether a cell holds tags, come again if this reading is chosen.
    options = replace(options, label_separator=options.label_separator or "")
    found: Labels = {}
    for rows in reading.splits.values():
        with suppress(MissingDataError), warnings.catch_warnings(action="ignore"):
            labels = read_labels(rows, image_column_of(rows, options.image_column), options)
            spellings = {name: _spelling(name) for name in labels.classes}
            for file, names in zip(files_of(rows, options), labels.named, strict=False):
                if names is not None:
                    found[file] = frozenset(spellings[name] for name in names)
    return found


def _spelling(label: str) -> str:
    return same_label(read_as_words(label))
