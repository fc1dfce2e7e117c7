"""A table that lists the images: CSV, a workbook, parquet or JSON."""

import os
import re
from collections.abc import Iterator
from pathlib import Path

from datasets import Dataset

from ...messages import some
from ..answers import holds_answers
from ..columns import ReadOptions, image_column_of, label_columns_of, plain
from ..files import Folder
from ..paths import Search, with_files
from ..tables import TABLE_SUFFIXES, read_tables
from ..words import by_split, split_in
from .reading import LABEL_FOLDERS, Rank, Reading, by_column, by_folder, files_of, finder_for, label_files, must_be_read

BOX_COLUMNS = ({"xmin", "ymin", "xmax", "ymax"}, {"x1", "y1", "x2", "y2"}, {"x", "y", "w", "h"}, {"bbox"}, {"bboxx"})
#: COCO's download has these annotations of the same images beside `instances_train2017.json` and its like.
BESIDE_INSTANCES = re.compile(r"^(captions|person_keypoints|stuff|panoptic)(?=_.*\.json$)")


def readings(folder: Folder, options: ReadOptions, split: str | None) -> Iterator[Reading]:
    tables = [path for path in label_files(folder, TABLE_SUFFIXES) if "submission" not in path.stem.lower()]
    for path in tables:
        if BESIDE_INSTANCES.match(path.name) and path.with_name(BESIDE_INSTANCES.sub("instances", path.name)) in tables:
            continue
        try:
            yield read_table(path, options, folder, split)
        except (ValueError, FileNotFoundError) as error:
            yield Reading.failed(path, error)


def read_table(path: Path, options: ReadOptions, folder: Folder | None = None, split: str | None = None) -> Reading:
    """`folder` is the dataset that holds the table, and `split` the split that this folder is."""
    sheets, is_export = read_tables(path)
    if len(sheets) > 1 and not all(map(split_in, sheets)):
        raise ValueError(f"{str(path)!r} lists images on the sheets {some(sheets)}; name them as splits or keep one.")
    first = next(iter(sheets.values()))
    # Answers about a split, such as `test_results.csv`, are not its labels.
    rank = Rank.OTHER if holds_answers(first) and not must_be_read(path) else Rank.of(path)
    split = split_in(path.stem) if rank == Rank.SPLIT else split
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
    return Reading(splits, [path], rank)


def _from_where_it_was_written(rows: Dataset, column: str, table: Path) -> Dataset:
    """Paths count from the table's folder. Those in our own answers count from where `predict` ran."""
    if not (holds_answers(rows) or table.parent.name.lower() in LABEL_FOLDERS):
        return rows
    cells = list(rows[column])
    for start in (table.parent, *([Path.cwd(), *table.parents] if holds_answers(rows) else [])):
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
