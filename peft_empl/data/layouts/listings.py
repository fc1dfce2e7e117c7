"""Files that list the images: tables, and lists with a path and then its label on each line.

A list of bare paths only names a split.
"""

import os
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from datasets import Dataset

from ...messages import counted, some, warn
from ..columns import ReadOptions, image_column_of, label_columns_of, plain
from ..files import IMAGE_SUFFIXES, Folder, names_an_image, path_in, read_text
from ..paths import Finder, Search, with_files
from ..tables import TABLE_SUFFIXES, read_tables
from ..words import NOT_LABELLED, SPLIT_NAMES, by_split, holds_answered_files, split_in, words_in
from .folders import only_stores
from .reading import Reading, by_column, by_folder, divided, files_of, finder_for

#: Subfolders in which datasets keep their label files.
LABEL_FOLDERS = ("annotations", "annotation", "labels", "lists", "meta", "metadata", "splits", "imagesets")
BOX_COLUMNS = ({"xmin", "ymin", "xmax", "ymax"}, {"x1", "y1", "x2", "y2"}, {"x", "y", "w", "h"}, {"bbox"}, {"bboxx"})
#: COCO's download has these annotations of the same images beside `instances_train2017.json` and its like.
BESIDE_INSTANCES = re.compile(r"^(captions|person_keypoints|stuff|panoptic)(?=_.*\.json$)")
LIST_SUFFIXES = (".txt", ".list")
LINE = re.compile(rf""""?(.+?(?:{"|".join(map(re.escape, IMAGE_SUFFIXES))}))"?(?:[\s,;]+(.*))?""", re.IGNORECASE)
#: In a list that is named after a split, the suffix may be missing.
LINE_WITH_ID = re.compile(r"(\S+)(?:\s+(-?\d+))?")
#: Files with a line for each numbered class.
NAME_FILES = re.compile(
    r"_?(classes|class_?names|class_?list|labels|label_?names|names|categories|synsets|synset_words)\.txt"
    r"|.*\.names|_darknet\.labels",
    re.IGNORECASE,
)

Lines = list[tuple[str, str]]


def readings(folder: Folder, options: ReadOptions, split: str | None) -> Iterator[Reading]:
    tables = [path for path in _label_files(folder, TABLE_SUFFIXES) if "submission" not in path.stem.lower()]
    for path in (*tables, *_label_files(folder, LIST_SUFFIXES)):
        if BESIDE_INSTANCES.match(path.name) and path.with_name(BESIDE_INSTANCES.sub("instances", path.name)) in tables:
            continue
        try:
            if path.suffix.lower() in TABLE_SUFFIXES:
                yield read_table(path, options, folder, split)
            elif any(label for _, label in _lines_of(path)):
                yield read_list(path, options, folder, split)
        except (ValueError, FileNotFoundError) as error:
            if _must_be_read(path):
                raise
            yield Reading(files=[path], error=error)


def _must_be_read(path: Path) -> bool:
    """A file that is called `train` or `metadata` is read, or says why not. Any other may be a stray one."""
    return path.stem.lower() in (*SPLIT_NAMES, "metadata")


def _label_files(folder: Folder, suffixes: Sequence[str]) -> list[Path]:
    """Those in the folder itself and in a subfolder such as `annotations`, but for any that is about one image."""
    places = [folder, *(inner for inner in folder.subfolders if inner.name.lower() in LABEL_FOLDERS)]
    files = [path for place in places for path in place.files if path.suffix.lower() in suffixes]
    return [path for path in files if _must_be_read(path) or len(files) == 1 or path.stem not in folder.image_names]


def read_table(path: Path, options: ReadOptions, folder: Folder | None = None, split: str | None = None) -> Reading:
    """`folder` is the dataset that holds the table, and `split` the split that this folder is."""
    sheets, is_export = read_tables(path)
    if len(sheets) > 1 and not all(map(split_in, sheets)):
        raise ValueError(f"{str(path)!r} lists images on the sheets {some(sheets)}; name them as splits or keep one.")
    first = next(iter(sheets.values()))
    # Answers about a split, such as `test_results.csv`, are not its labels.
    title = "" if holds_answered_files(first) and not _must_be_read(path) else path.stem
    split = split_in(title) or split
    stated = by_split(sheets) if len(sheets) > 1 else by_column(first)

    root = path.parent.parent if is_export and path.parent.name.lower() in LABEL_FOLDERS else path.parent
    search = Search.TAILS if is_export else Search.BELOW if folder else Search.EXACT
    finder = finder_for(folder or root, options, search)
    splits = {}
    for name, rows in (stated or {split or "train": first}).items():
        column = image_column_of(rows, options.image_column)
        if not options.image_dir:
            rows = _from_where_it_was_written(rows, column, path)
        splits[name] = _a_row_an_image(with_files(rows, column, finder, name), column, options)
    if not (stated or split):
        splits = by_folder(splits["train"], files_of(splits["train"], options), finder.root)
    return Reading(splits, [path], title)


def _from_where_it_was_written(rows: Dataset, column: str, table: Path) -> Dataset:
    """Paths count from the table's folder. Those in our own answers count from where `predict` ran."""
    if not (holds_answered_files(rows) or table.parent.name.lower() in LABEL_FOLDERS):
        return rows
    cells = list(rows[column])
    for start in (table.parent, *([Path.cwd(), *table.parents] if holds_answered_files(rows) else [])):
        if any(isinstance(cell, str) and os.path.isfile(start / cell) for cell in cells):
            whole = [str(start / cell) if cell and os.path.isfile(start / cell) else cell for cell in cells]
            return rows.remove_columns(column).add_column(column, whole)
    return rows


def _a_row_an_image(rows: Dataset, column: str, options: ReadOptions) -> Dataset:
    """In a table with a row for each box, an image's tags are the labels of its boxes."""
    names = set(map(plain, rows.column_names))
    if not any(box <= names for box in BOX_COLUMNS) or len(set(files_of(rows, options))) in (0, len(rows)):
        return rows
    label_column = label_columns_of(rows, options.label_column, column)[0]
    tags: dict[str, list[str]] = {}
    for image, label in zip(rows[column], rows[label_column], strict=True):
        tags.setdefault(image, []).append("" if label is None else str(label))
    return Dataset.from_dict({column: list(tags), label_column: list(tags.values())})


def read_list(path: Path, options: ReadOptions, folder: Folder | None = None, split: str | None = None) -> Reading:
    if not (lines := _lines_of(path)):
        raise ValueError(f"{str(path)!r} is no list of images: expected lines such as `cat/1.jpg 0`.")
    images, labels = [image for image, _ in lines], [label for _, label in lines]
    for label in labels:
        if "\t" in label or len(re.findall(r"(?<![^\s,])[\d.]+(?![^\s,])", label)) > 1:
            raise ValueError(f"{str(path)!r} has several fields after a path, such as {label!r}; keep only the label.")
    root = path.parent.parent if path.parent.name.lower() in LABEL_FOLDERS else path.parent
    name_files: list[Path] = []
    if _are_numbered(lines):
        if folder:  # a split's folder may share the names of the folder above it
            beside = [*_label_files(folder, (".txt", ".names")), *(folder.path.parent.glob("*.txt") if split else [])]
        else:
            beside = [file for place in {path.parent, root} for file in sorted(place.iterdir())]
        names, name_files = _names(_label_files(folder, LIST_SUFFIXES) if folder else [path], beside)
        labels = [names[int(label)] if label.isdecimal() else NOT_LABELLED for label in labels]
    split = split_in(path.stem) or split
    finder = finder_for(folder or root, options, Search.TAILS)
    rows = with_files(Dataset.from_dict({"image": images, "label": labels}), "image", finder, split or "train")
    splits = {split: rows} if split else by_folder(rows, files_of(rows, options), finder.root)
    return Reading(splits, [path, *name_files], path.stem)


def divided_by_lists(reading: Reading, folder: Folder, options: ReadOptions) -> Reading:
    """An undivided reading, by lists of bare paths such as `train.txt` or VOC's `ImageSets/Main/val.txt`."""
    if list(reading.splits) != ["train"]:
        return reading
    of_voc = [path for inner in folder.tree() if inner.name == "Main" for path in inner.files]
    lists = [
        path
        for path in (*_label_files(folder, LIST_SUFFIXES), *of_voc)
        if split_in(path.stem) and set(words_in(path.stem)) <= {*SPLIT_NAMES, "list", "images", "files", "split"}
        if (lines := _lines_of(path)) and not any(label for _, label in lines)
    ]
    if not lists:
        return reading
    rows = reading.splits["train"]
    files = files_of(rows, options)
    finder = Finder(folder.path, Search.TAILS, [path for path in files if path.is_relative_to(folder.path)])
    splits: dict[Path, str] = {}
    for path in sorted(lists, key=lambda path: split_in(path.stem) != "train"):
        split = str(split_in(path.stem))
        splits = dict.fromkeys(listed_images(path, finder, split), split) | splits
    if not splits:
        return reading
    rest = None if "train" in splits.values() else "train"
    return Reading(divided(rows, [splits.get(path, rest) for path in files]), [*reading.files, *lists])


def listed_images(path: Path, finder: Finder, split: str) -> list[Path]:
    """The files of a list of bare paths, which may also count from the list's own folder."""
    cells = [image for image, _ in _lines_of(path)]
    cells = [os.path.normpath(path.parent / cell) if os.path.isfile(path.parent / cell) else cell for cell in cells]
    found = finder.find_all(cells, split)
    if missing := [cell for cell, file in zip(cells, found, strict=True) if not file]:
        warn(f"Cannot find {counted(len(missing), 'image')} of {str(path)!r}: {some(missing)}.")
    return list(filter(None, found))


def names_of(numbers: Collection[int], files: Iterable[Path]) -> tuple[dict[int, str], list[Path]]:
    """Each number's name, and the `classes.txt` or its like that has the names. Without one, a number is its name."""
    for path in sorted(files, key=lambda path: len(path.parts)):
        if not (numbers and NAME_FILES.fullmatch(path.name)):
            continue
        lines = [line.strip() for line in read_text(path).splitlines() if line.strip()]
        if lines and not any(names_an_image(word) for line in lines for word in re.split(r"[\s,;]", line)):
            # They count from 0, unless only a count from 1 fits.
            first = int(min(numbers) > 0 and max(numbers) == len(lines))
            return checked_names(_numbered(lines) or dict(enumerate(lines, first)), numbers, path), [path]
    return {number: str(number) for number in numbers}, []


def checked_names(names: dict[int, str], numbers: Collection[int], path: Path) -> dict[int, str]:
    if unnamed := set(numbers) - names.keys():
        raise ValueError(f"The labels have a class {min(unnamed)}, and {str(path)!r} has no name for it.")
    return names


def _numbered(lines: list[str]) -> dict[int, str] | None:
    """Lines that give their own numbers, as `1 cat` or `cat 1`. A run from 0 or 1 tells them from `10 euros`."""
    for pattern in (r"(?P<number>\d+)[\s:,]+(?P<name>.+)", r"(?P<name>.+?)[\s:,]+(?P<number>\d+)"):
        matches = filter(None, (re.fullmatch(pattern, line) for line in lines))
        names = {int(match["number"]): match["name"] for match in matches}
        is_run = sorted(names) in (list(range(len(lines))), list(range(1, len(lines) + 1)))
        if is_run and len(set(names.values())) == len(lines):
            return names
    return None


def _lines_of(path: Path) -> Lines:
    """Each line's path and the text after it. Empty if the file is no list."""
    lines = [line for line in map(str.strip, read_text(path).splitlines()) if line and not line.startswith("#")]
    matches = [LINE.fullmatch(line) for line in lines]
    if not any(matches) and path.stem.lower() in SPLIT_NAMES:
        matches = [LINE_WITH_ID.fullmatch(line) for line in lines]
    if 2 * sum(map(bool, matches)) <= len(lines):
        return []
    if odd := [line for line, match in zip(lines[1:], matches[1:], strict=True) if not match]:  # after any header
        raise ValueError(f"The line {odd[0]!r} of {str(path)!r} names no image.")
    return [(match[1], match[2] or "") for match in matches if match]


def _are_numbered(lines: Lines) -> bool:
    return all(re.fullmatch(r"-?\d+|\??", label) for _, label in lines)


def _names(lists: Iterable[Path], beside: Sequence[Path]) -> tuple[dict[int, str], list[Path]]:
    """For the numbers of all lists at once. With no file of names, a folder for each number names it."""
    pairs: set[tuple[int, str]] = set()
    for path in lists:
        with suppress(ValueError):  # its own reading reports that
            if _are_numbered(lines := _lines_of(path)):
                pairs |= {(int(label), Path(path_in(image)).parent.name) for image, label in lines if label.isdecimal()}
    names, files = names_of({number for number, _ in pairs}, beside)
    pairs = {(number, folder) for number, folder in pairs if folder and not only_stores(folder)}
    is_one_to_one = len(pairs) == len(names) == len(dict(pairs)) == len({folder for _, folder in pairs}) > 1
    return (dict(pairs), []) if is_one_to_one and not files else (names, files)
