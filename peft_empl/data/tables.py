"""Tables of images and labels, and finding those two columns in any dataset."""

import json
import re
from collections.abc import Sequence
from pathlib import Path

import datasets
import pandas as pd
from datasets import ClassLabel, Dataset

from .images import SUFFIXES

TABLE_SUFFIXES = (".csv", ".tsv", ".jsonl", ".ndjson", ".parquet")
IMAGE_COLUMNS = ("image", "img", "path", "image_path", "file_name", "filename", "file", "filepath", "file_path")
LABEL_COLUMNS = ("label", "labels", "class", "classes", "class_name", "category", "target")


def read_table(path: Path) -> Dataset:
    """Paths in the table count from its own folder."""
    try:
        rows = _parse(path)
    except UnicodeDecodeError as error:
        raise ValueError(f"{str(path)!r} is not UTF-8 text; save it as UTF-8.") from error
    except (ValueError, TypeError, datasets.exceptions.DatasetsError) as error:
        raise ValueError(f"Cannot read the table {str(path)!r}: {error}") from error
    if not len(rows):
        raise ValueError(f"The table {str(path)!r} has no rows.")
    for column in [name for name in rows.column_names if _holds_paths(rows, name)]:
        cells = [(cell or "").strip().replace("\\", "/") for cell in rows[column]]
        paths = [str(path.parent.absolute() / Path(cell).expanduser()) if cell else None for cell in cells]
        rows = rows.remove_columns(column).add_column(column, paths)
    return rows


def image_column_of(rows: Dataset, wanted: str | None) -> str:
    typed = [name for name, feature in rows.features.items() if isinstance(feature, datasets.Image)]
    found = typed or [name for name in rows.column_names if _holds_paths(rows, name)]
    return _choose(rows, wanted, found or rows.column_names, IMAGE_COLUMNS, found, "image")


def label_column_of(rows: Dataset, wanted: str | None, image_column: str) -> str:
    others = [name for name in rows.column_names if name != image_column]
    typed = [name for name in others if isinstance(rows.features[name], ClassLabel)]
    return _choose(rows, wanted, others, LABEL_COLUMNS, typed or others, "label")


def _choose(
    rows: Dataset, wanted: str | None, among: Sequence[str], usual: Sequence[str], likely: Sequence[str], role: str
) -> str:
    """The column asked for, else the one with a usual name, else the only likely one."""
    if wanted in rows.column_names:
        return str(wanted)
    if wanted is not None:
        matches = [name for name in rows.column_names if _plain(name) == _plain(wanted)]
    else:
        named = ([name for name in among if _plain(name) == word] for word in usual)
        matches = next(filter(None, named), list(likely))
    if len(matches) == 1:
        return matches[0]
    problem = f"There is no column {wanted!r}" if wanted else f"Cannot tell which column holds the {role}s"
    raise ValueError(f"{problem}; set `{role}_column` to one of {', '.join(map(repr, rows.column_names))}.")


def _parse(path: Path) -> Dataset:
    if path.suffix.lower() == ".parquet":
        return Dataset.from_parquet(str(path))
    lines = [line for line in path.read_text(encoding="utf-8-sig").split("\n") if line.strip(" \t,;")]
    if path.suffix.lower() in (".jsonl", ".ndjson"):
        records = [json.loads(line) for line in lines]
        columns = dict.fromkeys(key for record in records for key in record)
        return Dataset.from_dict({column: [record.get(column) for record in records] for column in columns})

    separator = max(",;\t", key=re.sub(r'"[^"]*"', "", lines[0]).count) if lines else ","
    # Every cell stays text, or `NA` and `007` would not survive. With no header row, pandas refuses rows too long.
    table = pd.read_csv(
        path, sep=separator, header=None, dtype=str, keep_default_na=False, encoding="utf-8-sig", skipinitialspace=True
    )
    header, *body = [cells for row in table.fillna("").values if any(cells := [cell.strip() for cell in row])]
    if any(Path(name).suffix.lower() in SUFFIXES for name in header):
        raise ValueError("its first row must name the columns, such as `path,label`")
    if len(set(filter(None, header))) < len(list(filter(None, header))):
        raise ValueError("two columns have the same name")
    return Dataset.from_dict({name: [row[index] for row in body] for index, name in enumerate(header) if name})


def _holds_paths(rows: Dataset, column: str) -> bool:
    if getattr(rows.features[column], "dtype", None) not in ("string", "large_string"):
        return False
    first = next(filter(None, rows[column]), "")
    return _plain(column) in IMAGE_COLUMNS or Path(first.strip()).suffix.lower() in SUFFIXES


def _plain(column: str) -> str:
    return column.strip().lower().replace(" ", "_")
