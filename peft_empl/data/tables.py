"""Table files, as spreadsheets and scripts save them. Every cell stays text, or `NA` and `007` would not survive."""

import csv
import glob
import io
import json
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import datasets
from datasets import Dataset
from python_calamine import CalamineError, CalamineWorkbook, SheetVisibleEnum

from ..messages import from_cell
from .columns import ID_COLUMNS, IMAGE_COLUMNS, LABEL_COLUMNS, TAG_COLUMNS, plain
from .documents import Records, read_json
from .files import names_an_image, read_text, scratch_folder
from .words import text_of

JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xls", ".ods")
BINARY_SUFFIXES = (".parquet", *WORKBOOK_SUFFIXES)
TABLE_SUFFIXES = (".csv", ".tsv", *JSON_SUFFIXES, *BINARY_SUFFIXES)
SEPARATORS = ",;\t|"
#: How far down a header may stand.
HEADER_ROWS = 50
USUAL_COLUMNS = (*IMAGE_COLUMNS, *ID_COLUMNS, *LABEL_COLUMNS, *TAG_COLUMNS)

Grid = list[list[str]]


def read_tables(path: Path, usual: Sequence[str] = USUAL_COLUMNS) -> tuple[dict[str, Dataset], bool]:
    """The table or each of a workbook's sheets, and whether it is an export, whose paths leave out their folder.

    The `usual` names of columns tell the header from a title.
    """
    suffix, is_export = path.suffix.lower(), False
    text = "" if suffix in BINARY_SUFFIXES else read_text(path)
    try:
        if suffix == ".parquet":
            sheets = {path.stem: Dataset.from_parquet(glob.escape(str(path)), cache_dir=str(scratch_folder()))}
        elif suffix in WORKBOOK_SUFFIXES:
            sheets = _read_workbook(path, usual)
        elif suffix in JSON_SUFFIXES:
            records, is_export = read_json(text)
            sheets = {path.stem: _from_records(records)}
        else:
            sheets = {path.stem: _from_grid(_split_cells(text, usual), usual)}
    except (ValueError, RecursionError, csv.Error, CalamineError, datasets.exceptions.DatasetsError) as error:
        raise ValueError(f"Cannot read the table {str(path)!r}: {error}") from error
    if not any(map(len, sheets.values())):
        raise ValueError(f"The table {str(path)!r} has no rows.")
    return sheets, is_export


def _read_workbook(path: Path, usual: Sequence[str]) -> dict[str, Dataset]:
    with CalamineWorkbook.from_path(str(path)) as book:
        visible = [sheet.name for sheet in book.sheets_metadata if sheet.visible == SheetVisibleEnum.Visible]
        sheets = {name: book.get_sheet_by_name(name).to_python() for name in visible}
    grids = {name: [[_text(cell) for cell in row] for row in rows] for name, rows in sheets.items() if rows}
    # A cover page or a sheet of notes is no table of images.
    with_images = {name: grid for name, grid in grids.items() if any(map(_names_an_image, grid))}
    return {name: _from_grid(grid, usual) for name, grid in (with_images or grids).items()}


def _split_cells(text: str, usual: Sequence[str]) -> Grid:
    """By the separator that sets file names apart, else the header's names, else gives the most rows of one width."""
    if "\0" in text:
        raise ValueError("it is not UTF-8 text; save it as UTF-8")

    def rows(text: str, separator: str) -> Grid:
        reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True)
        return [[from_cell(cell.strip()) for cell in row] for row in reader]

    def fit(separator: str) -> tuple[int, ...]:
        split = [row for row in rows(text[:50_000], separator) if len(row) > 1 and any(row)]
        widths = Counter(map(len, split)).most_common(1) or [(0, 0)]
        header = max((sum(plain(cell) in usual for cell in row) for row in split[:HEADER_ROWS]), default=0)
        return sum(map(_names_an_image, split)), header, widths[0][1], widths[0][0]

    return rows(text, max(SEPARATORS, key=fit))


def _from_grid(grid: Grid, usual: Sequence[str]) -> Dataset:
    numbered = [(number, row) for number, row in enumerate(grid, 1) if any(cell.strip(SEPARATORS) for cell in row)]
    if not numbered:
        raise ValueError("it is empty")
    start = _header_row([row for _, row in numbered[:HEADER_ROWS]], usual)
    header, body = numbered[start][1], numbered[start + 1 :]
    lists_images = any(_names_an_image(row) for _, row in body)  # then a row without one is a note
    for number, row in body:
        if any(row[len(header) :]) and (_names_an_image(row) or not lists_images):
            raise ValueError(f"Expected {len(header)} fields in row {number}, saw {len(row)}; quote or name the rest")

    columns: dict[str, list[str]] = {}
    for index, name in enumerate(header):
        cells = [row[index] if index < len(row) else "" for _, row in body if row != header]
        is_row_number = all(cell.isdecimal() for cell in cells if cell) and len(set(cells)) == len(cells)
        if name or (any(cells) and not (is_row_number and index == 0)):
            name = name or f"column {index + 1}"
            while name in columns:  # both then answer to the name, and the choice between them is asked for
                name += "_"
            columns[name] = cells
    return Dataset.from_dict(columns)


def _header_row(rows: Grid, usual: Sequence[str]) -> int:
    """Above the first file name, and below any title: the row with the most usual names, then with the most cells."""
    above = rows[: next((index for index, row in enumerate(rows) if _names_an_image(row)), len(rows))]
    if not above:
        raise ValueError("its first row must name the columns, such as `path,label`")
    scores = [(sum(plain(cell) in usual for cell in row), sum(map(bool, row))) for row in above]
    best = [index for index, score in enumerate(scores) if score == max(scores)]
    return best[-1] if len(above) < len(rows) else best[0]


def _from_records(records: Records) -> Dataset:
    names = dict.fromkeys(key for record in records for key in record)
    return Dataset.from_dict({str(name): _json_column([record.get(name) for record in records]) for name in names})


def _json_column(cells: Sequence[object]) -> list[str] | list[list[str] | None]:
    if not any(isinstance(cell, list) for cell in cells):
        return [_text(cell) for cell in cells]
    # Among lists, a null is a row that is not labelled yet, and so no empty list.
    lists = [cell if cell is None or isinstance(cell, list) else [cell] for cell in cells]
    return [cell if cell is None else [_text(item) for item in cell] for cell in lists]


def _text(cell: object) -> str:
    if isinstance(cell, dict):  # as `datasets` writes an image
        return _text(cell["path"]) if "path" in cell else json.dumps(cell)
    return text_of(cell)


def _names_an_image(row: Sequence[str]) -> bool:
    return any(map(names_an_image, row))
