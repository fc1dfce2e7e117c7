"""List files: a line for each image, with its path and then its label. A list of bare paths only names a split."""

import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path, PurePosixPath
from typing import Any

from datasets import Dataset

from ..files import IMAGE_SUFFIXES, Folder, read_text
from ..links import path_in
from ..options import ReadOptions
from ..paths import Finder, Search, with_files
from ..split_names import SPLIT_NAMES, split_in, words_in
from .dividing import by_folder, divided
from .folders import only_stores
from .numbering import names_of
from .reading import LABEL_FOLDERS, Rank, Reading, files_of, finder_for, label_files

LIST_SUFFIXES = (".txt", ".list")
LINE = re.compile(rf""""?(.+?(?:{"|".join(map(re.escape, IMAGE_SUFFIXES))}))"?(?:[\s,;]+(.*))?""", re.IGNORECASE)
#: In a list that is named after a split, the suffix may be missing.
LINE_WITH_ID = re.compile(r"(\S+)(?:\s+(-?\d+))?")
NUMBERS = re.compile(r"-?\d+([\s,]+\d+)*")
#: A box as Keras' YOLO lists have it: four edges and a class.
BOX = re.compile(r"(?:[\d.]+,){4}(\d+)")

Lines = list[tuple[str, str]]


def readings(folder: Folder, options: ReadOptions, split: str | None) -> Iterator[Reading]:
    image_names = {image.stem for image in folder.images}
    lists = {}
    for path in label_files(folder, LIST_SUFFIXES):
        try:
            lines = [] if path.stem in image_names else _lines_of(path)
            if any(label for _, label in lines):
                lists[path] = lines
        except ValueError as error:
            yield Reading.failed(path, error)
    finder = finder_for(folder, options, Search.TAILS)
    # A split's folder may share the names of the folder above it.
    beside = [*label_files(folder, (".txt", ".names")), *(folder.path.parent.glob("*.txt") if split else [])]
    for path, lines in lists.items():
        try:
            yield _reading(path, lines, lists.values(), beside, finder, options, split)
        except (ValueError, FileNotFoundError) as error:
            yield Reading.failed(path, error)


def read_list(path: Path, options: ReadOptions) -> Reading:
    if not (lines := _lines_of(path)):
        raise ValueError(f"{str(path)!r} is no list of images: expected lines such as `cat/1.jpg 0`.")
    root = path.parent.parent if path.parent.name.lower() in LABEL_FOLDERS else path.parent
    beside = [file for folder in {path.parent, root} for file in sorted(folder.iterdir())]
    return _reading(path, lines, [lines], beside, finder_for(root, options, Search.TAILS), options, None)


def divided_by_lists(reading: Reading, folder: Folder, options: ReadOptions) -> Reading:
    """An undivided reading, by lists of bare paths such as `train.txt` or VOC's `ImageSets/Main/val.txt`."""
    if list(reading.splits) != ["train"]:
        return reading
    of_voc = [path for inner in folder.tree() if inner.name == "Main" for path in inner.files]
    lists = {
        path: [image for image, _ in lines]
        for path in (*label_files(folder, LIST_SUFFIXES), *of_voc)
        if split_in(path.stem) and set(words_in(path.stem)) <= {*SPLIT_NAMES, "list", "images", "files", "split"}
        if (lines := _lines_of(path)) and not any(label for _, label in lines)
    }
    if not lists:
        return reading
    rows = reading.splits["train"]
    files = files_of(rows, options)
    finder = Finder(folder.path, Search.TAILS, [path for path in files if path.is_relative_to(folder.path)])
    splits: dict[Path, str] = {}
    for path, images in sorted(lists.items(), key=lambda entry: split_in(entry[0].stem) != "train"):
        split = str(split_in(path.stem))
        splits |= {image: split for image in finder.find_all(images, split) if image and image not in splits}
    if not splits:
        return reading
    rest = None if "train" in splits.values() else "train"
    return Reading(divided(rows, [splits.get(path, rest) for path in files]), [*reading.files, *lists], reading.rank)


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


def _numbers_in(lines: Lines) -> list[list[int]] | None:
    """Each line's class numbers, or None if the labels are text."""
    labels = [label for _, label in lines]
    if all(BOX.fullmatch(box) for label in labels for box in label.split()):
        return [[int(number) for number in BOX.findall(label)] for label in labels]
    if not all(NUMBERS.fullmatch(label) for label in labels if label not in ("", "?")):
        return None
    rows = [[int(number) for number in re.findall(r"-?\d+", label) if int(number) >= 0] for label in labels]
    if _are_columns(rows) and all(number <= 1 for row in rows for number in row):  # a 0 or a 1 for each class
        return [[place for place, flag in enumerate(row) if flag] for row in rows]
    return rows


def _are_columns(rows: Sequence[Sequence[object]]) -> bool:
    return len(rows) > 1 and len(set(map(len, rows))) == 1 and len(rows[0]) > 1


def _names(lists: Iterable[Lines], beside: Sequence[Path]) -> tuple[dict[int, str], list[Path]]:
    """For the numbers of all lists at once. With no file of names, a folder for each number names it."""
    pairs = {
        (number, PurePosixPath(path_in(image)).parent.name)
        for lines in lists
        for (image, _), row in zip(lines, _numbers_in(lines) or [], strict=False)
        for number in row
    }
    names, files = names_of({number for number, _ in pairs}, beside)
    pairs = {(number, folder) for number, folder in pairs if folder and not only_stores(folder)}
    is_one_to_one = len(pairs) == len(names) == len(dict(pairs)) == len({folder for _, folder in pairs}) > 1
    return (dict(pairs), []) if is_one_to_one and not files else (names, files)


def _reading(
    path: Path,
    lines: Lines,
    all_lists: Iterable[Lines],
    beside: Sequence[Path],
    finder: Finder,
    options: ReadOptions,
    split: str | None,
) -> Reading:
    images, texts = [image for image, _ in lines], [text for _, text in lines]
    labels: list[Any] = list(texts)
    name_files: list[Path] = []
    if by_line := _numbers_in(lines):
        has_boxes = any(map(BOX.match, texts))
        written = [re.findall(r"\d+", text) for text in texts]
        if not has_boxes and _are_columns(written) and any(int(word) > 1 for row in written for word in row):
            raise ValueError(f"Each line of {str(path)!r} has {len(written[0])} numbers; keep only the class's.")
        names, name_files = _names(all_lists, beside)
        tags = [[names[number] for number in row] for row in by_line]
        if has_boxes or any(len(row) > 1 for row in by_line):
            labels = [None if text in ("?", "-1") else row for text, row in zip(texts, tags, strict=True)]
        else:
            labels = [row[0] if row else "?" for row in tags]
    elif several := [
        text for text in texts if "\t" in text or len(re.findall(r"(?<![^\s,])[\d.]+(?![^\s,])", text)) > 1
    ]:
        raise ValueError(f"{str(path)!r} has several fields after a path, such as {several[0]!r}; keep only the label.")
    split = split_in(path.stem) or split
    rows = with_files(Dataset.from_dict({"image": images, "label": labels}), "image", finder, split or "train")
    splits = {split: rows} if split else by_folder(rows, files_of(rows, options), finder.root)
    return Reading(splits, [path, *name_files], Rank.of(path))
