"""A dataset as a stream: its rows in order, some at a time, with or without labels."""

import glob
import os
import tarfile
from collections.abc import Iterator
from contextlib import suppress
from itertools import groupby, islice
from pathlib import Path
from typing import Any

import pyarrow as pa
from datasets import Dataset, Features, IterableDataset, load_dataset

from ..messages import some, warn
from .columns import FEATURE_COLUMN, ReadOptions, image_column_of
from .files import DAMAGE, Folder, path_in, path_inside, to_stored
from .images import ImageSource
from .layouts.reading import finder_for
from .paths import Finder, Search
from .splits import as_dataset, from_hub, load_splits, pick_split
from .tables import TABLE_SUFFIXES, read_tables
from .words import holds_answered_files

ROWS_A_CHUNK = 256
BUILDERS = {".parquet": "parquet", ".tar": "webdataset"}


class Stream:
    def __init__(self, rows: Dataset | IterableDataset, column: str | None = None, finder: Finder | None = None):
        """The `finder` is for a column of paths that are not whole."""
        sample = as_dataset(rows.take(20) if isinstance(rows, IterableDataset) else rows)
        self.features, self.column = sample.features, image_column_of(sample, column)
        if self.column == FEATURE_COLUMN:
            raise ValueError(f"Predicting needs images, and {FEATURE_COLUMN!r} holds their features.")
        #: One for a user's own stream, whose rows might change if it were sharded after `take` or `shuffle`.
        self.shards = 1
        self.finder, self.root = finder, finder and finder.root
        rows = rows.with_format(None).to_iterable_dataset() if isinstance(rows, Dataset) else rows.with_format(None)
        self.rows = rows.decode(False) if rows.features else rows

    def chunks(self, index: int = 0, count: int = 1) -> Iterator[tuple[tuple[int, int], pa.Table, list[ImageSource]]]:
        """The share of one of `count` processes: each chunk's shard and number, its rows, and their images."""
        shards = self.shards
        for shard in range(index, shards, count) if shards >= count else range(shards):
            source = self.rows.shard(shards, shard) if shards > 1 else self.rows
            try:
                for number, rows in enumerate(source.iter(ROWS_A_CHUNK)):
                    if shards >= count or (shard + number) % count == index:
                        yield (shard, number), *self._with_images(rows)
            except DAMAGE as error:
                raise ValueError(f"Cannot read shard {shard + 1} of {shards}: {error}") from error

    def schema_beside(self, ours: list[str]) -> pa.Schema:
        """With `given_` before the names that are ours. By its metadata, `datasets` knows images and classes again."""
        renamed = {}
        for column, feature in self.features.items():
            name = column
            while name in ours or name in renamed or (name != column and name in self.features):
                name = f"given_{name}"
            renamed[name] = feature
        return Features(renamed).arrow_schema

    def _with_images(self, columns: dict[str, list[Any]]) -> tuple[pa.Table, list[ImageSource]]:
        cells = [str(cell) if isinstance(cell, int | float) else cell for cell in columns[self.column]]
        if self.finder and any(isinstance(cell, str) for cell in cells):
            found = zip(cells, self.finder.find_all([cell or "" for cell in cells], "train"), strict=True)
            cells = [cell and to_stored(path or self.finder.root / path_in(cell)) for cell, path in found]
        elif any(isinstance(cell, str) for cell in columns[self.column]):  # an unpacked file has its archive's path
            columns[self.column] = [cell and (path_inside(Path(cell)) or cell) for cell in cells]
        return pa.Table.from_pydict(columns, self.features.arrow_schema), [cell or {} for cell in cells]


def open_stream(source: str, options: ReadOptions, split: str | None = None) -> Stream:
    """Shards and Hub datasets are never copied to the disk. Anything else is opened as for training."""
    path = Path(source).expanduser()
    is_divided = split is not None and path.suffix.lower() in TABLE_SUFFIXES
    splits = None if is_divided else _as_they_lie(path, source, options)
    finder = finder_for(path if path.is_dir() else path.parent, options, Search.EXACT) if splits else None
    splits = splits or load_splits(source, options, unlabelled=True)
    if split is None:
        split = next((name for name in ("test", "validation", "train") if name in splits), next(iter(splits), "train"))
        if len(splits) > 1:
            warn(f"Of the splits {some(splits)}, {split!r} is read; choose with `--split`.")
    rows = pick_split(splits, split)
    # Arrow reads ahead to the end of a shard, so each row group of a parquet file becomes one.
    stream = Stream(rows.reshard() if isinstance(rows, IterableDataset) else rows, options.image_column, finder)
    stream.shards = stream.rows.num_shards
    return stream


def _as_they_lie(path: Path, source: str, options: ReadOptions) -> dict[str, Dataset | IterableDataset] | None:
    """The splits with every row and column, or None for a layout that only `load_splits` knows."""
    folder = Folder.scan(path) if path.is_dir() else None
    if folder and folder.images:
        return None
    files = folder.all_files if folder else [path] if path.exists() else sorted(map(Path, glob.glob(str(path))))
    if shards := [file for file in files if file.suffix in BUILDERS]:
        if not all(_is_webdataset(shard) for shard in shards if shard.suffix == ".tar"):
            return None
        if folder and not glob.has_magic(str(path)) and not any(inner.leftovers for inner in folder.tree()):
            return load_dataset(str(path.absolute()), options.dataset_config, streaming=True)
        names = [glob.escape(os.path.abspath(shard)) for shard in shards]
        return None if folder else load_dataset(BUILDERS[shards[0].suffix], data_files=names, streaming=True)
    if path.is_file() and path.suffix.lower() in TABLE_SUFFIXES:
        sheets, is_export = read_tables(path)
        return None if is_export or len(sheets) > 1 or any(map(holds_answered_files, sheets.values())) else sheets
    return None if path.exists() else from_hub(source, options, streaming=True)


def _is_webdataset(tar: Path) -> bool:
    """There every sample has files of the same types. Images alone, in folders, are an archive of classes."""
    with tar.open("rb") as file:
        file.seek(max(tar.stat().st_size - tarfile.BLOCKSIZE, 0))
        if file.read() != bytes(tarfile.BLOCKSIZE):  # `datasets` may read such a shard as a shorter one
            raise ValueError(f"{str(tar)!r} is cut short, or no plain tar.")
    with suppress(*DAMAGE), tarfile.open(tar) as members:
        paths = (Path(member.name) for member in members if member.isfile())
        samples = groupby(paths, lambda path: path.parent / path.name.partition(".")[0])
        first = {key: frozenset(path.suffix for path in files) for key, files in islice(samples, 8)}
        kinds = set(first.values())
        return len(kinds) == 1 and (len(kinds.pop()) > 1 or all(len(key.parts) == 1 for key in first))
    return False
