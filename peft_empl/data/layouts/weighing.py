"""Which reading holds where a folder has several. Where two remain, the run stops and names both."""

import re
import warnings
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from ...messages import some
from ..columns import MissingDataError, ReadOptions, holds_categories, image_column_of
from ..files import Folder
from ..labels import read_labels, same_label
from ..tables import BINARY_SUFFIXES, read_tables
from ..words import SPLIT_NAMES, by_split, read_as_words
from .folders import class_folders, classes_by_folder, only_stores, split_folders
from .reading import Rank, Reading, files_of

Labels = dict[Path, frozenset[str]]


def of_named_splits(readings: Sequence[Reading], folder: Folder, options: ReadOptions) -> Reading:
    """The files that are named after splits, together."""
    alike: dict[str, list[Reading]] = {}
    for reading in (reading for reading in readings if reading.rank == Rank.SPLIT):
        alike.setdefault(reading.files[0].stem, []).append(reading)
    whole = Reading(rank=Rank.SPLIT)
    for name, same_stem in by_split(alike).items():
        reading = _the_one(same_stem, options)
        if reading.files[0].stem.lower() not in SPLIT_NAMES and len(class_folders(folder)) > 1:
            _refuse_other_labels(reading, folder, options)  # `train_old.csv` may be a stray one too
        whole.splits |= dict.fromkeys([name], *reading.splits.values()) if len(reading.splits) == 1 else reading.splits
        whole.files += reading.files
    return whole


def of_other_files(readings: Sequence[Reading], folder: Folder, options: ReadOptions) -> Reading:
    """The label file that holds against the class folders. If none does, an empty reading."""
    if metadata := [reading for reading in readings if reading.rank == Rank.METADATA]:
        return _the_one(metadata, options)
    others = [reading for reading in readings if reading.rank == Rank.OTHER]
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
    """Whether a file that failed is about an image of the folder, or its name or its error says so."""
    path = reading.files[0]
    if path.suffix.lower() in BINARY_SUFFIXES:
        text = str([rows.to_dict() for rows in read_tables(path).sheets.values()])
    else:
        text = path.read_bytes().replace(b"\0", b"").decode(errors="replace")  # it may be UTF-16
    words = set(re.findall(r"[\w.-]+", f"{path.stem} {text} {reading.error}".casefold()))
    # The last word of a name stands for it. A number or a class's name alone may be a row of a table of classes.
    names = {name for image in folder.images for name in (image.name, image.stem) if name != image.parent.name}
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


def _refuse_other_labels(reading: Reading, folder: Folder, options: ReadOptions) -> None:
    classes = classes_by_folder(folder)
    labellings = [labels for labels in _labellings(reading, options) if _uses(labels, set(classes.values()))]
    _refuse_clash(reading, labellings, classes, folder)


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
    numbers, folders = {tags for tags, _ in pairs}, {name for _, name in pairs}
    is_numbered = all(len(tags) == 1 and min(tags).isdecimal() for tags in numbers) and numbers.isdisjoint(folders)
    if is_numbered and len(pairs) == len(numbers) == len(folders):  # the same classes, by their numbers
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
