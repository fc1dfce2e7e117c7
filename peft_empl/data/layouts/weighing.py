"""Which reading holds where a folder has several. Where two remain, the run stops and names both."""

import warnings
from collections.abc import Sequence
from pathlib import Path

from ...messages import some
from ..columns import holds_categories, image_column_of
from ..files import Folder
from ..labels import read_labels, same_label
from ..options import ReadOptions
from ..split_names import SPLIT_NAMES, by_split
from ..words import read_as_words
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
    errors = [reading.error for reading in others if reading.error]
    if not errors:
        return Reading()
    if not has_classes or all(map(only_stores, names)):
        return Reading(error=errors[0])
    # Beside folders that are classes, it is a stray file; all the more if it names none of their images.
    for error in (error for error in errors if not isinstance(error, FileNotFoundError)):
        warnings.warn(
            f"The classes are taken from the folders, and a file beside them is not used. {error}", stacklevel=2
        )
    return Reading()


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
    columns = [name for name in first.column_names if name != image_column and holds_categories(first, name)]
    by_column = (_labels(reading, ReadOptions(name, options.image_column)) for name in columns)
    return list(filter(None, by_column))


def _labels(reading: Reading, options: ReadOptions) -> Labels:
    found: Labels = {}
    for rows in reading.splits.values():
        try:
            with warnings.catch_warnings(action="ignore"):  # they come again if this reading is chosen
                labels = read_labels(rows, image_column_of(rows, options.image_column), options)
        except ValueError:
            continue
        spellings = list(map(_spelling, labels.classes))
        for file, indices in zip(files_of(rows, options), labels.by_row, strict=False):
            if indices is not None:
                found[file] = frozenset(spellings[index] for index in indices)
    return found


def _spelling(label: str) -> str:
    return same_label(read_as_words(label))
