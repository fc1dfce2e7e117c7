"""Which columns of a dataset hold its images and its labels: as the user says, or by their names and types."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice

import datasets
from datasets import ClassLabel, Dataset

from ..messages import some
from .files import names_an_image
from .words import NOT_LABELLED

IMAGE_COLUMNS = (
    *("image", "img", "path", "imagepath", "imgpath", "filename", "file", "filepath", "imagefile", "imagename"),
)
#: Raw image features, in place of images.
FEATURE_COLUMN = "image_embeds"
ID_COLUMNS = ("imageid", "imgid", "id")
LABEL_COLUMNS = ("label", "labels", "class", "classes", "classname", "category", "target", "choice")
#: These give way to any of the above, and to a `ClassLabel`.
TAG_COLUMNS = ("tags", "tag")
#: What Label Studio adds to each row.
BOOKKEEPING_COLUMNS = ("annotationid", "annotator", "createdat", "updatedat", "leadtime", "agreement")
#: Where the review page records its decisions. The name is one that no other tool's table has.
REVIEW_COLUMN = "empl_review"
FLAGS = {"0": False, "0.0": False, "false": False, "1": True, "1.0": True, "true": True}


@dataclass(frozen=True)
class ReadOptions:
    """The flags that say how a dataset is read."""

    label_column: str | None = None
    image_column: str | None = None
    image_dir: str | os.PathLike[str] | None = None
    #: Empty if every label is to be taken whole.
    label_separator: str | None = None
    dataset_config: str | None = None
    group_column: str | None = None
    #: Not a flag, but set for a multi-label adapter: the labels are tags, even if no row has two.
    as_tags: bool = False


class MissingDataError(ValueError):
    """There are no images or no labels to be found, as in a stray table or a test split. Other errors always stop."""


def plain(column: str) -> str:
    return re.sub(r"[\s_-]", "", column.casefold())


def image_column_of(rows: Dataset, wanted: str | None) -> str:
    typed = [name for name, feature in rows.features.items() if _is_image_type(feature)]
    found = typed or [name for name in rows.column_names if holds_paths(rows, name)]
    found = found or [name for name in rows.column_names if name == FEATURE_COLUMN]
    usual = IMAGE_COLUMNS if found else IMAGE_COLUMNS + ID_COLUMNS
    return _choose(rows, wanted, found or rows.column_names, usual, found, "image")


def label_columns_of(rows: Dataset, wanted: str | None, image_column: str) -> list[str]:
    """One column of labels, or a column of zeros and ones for each class."""
    others = [name for name in rows.column_names if name != image_column and plain(name) not in ID_COLUMNS]
    others = [name for name in others if plain(name) not in (*BOOKKEEPING_COLUMNS, plain(REVIEW_COLUMN))]
    if not others and wanted is None:
        raise MissingDataError(f"There is no column of labels beside {image_column!r}.")
    typed = [name for name in others if isinstance(rows.features[name], ClassLabel)]
    if wanted is None and not typed and not any(plain(name) in LABEL_COLUMNS for name in others):
        flags = [name for name in others if holds_flags(rows, name)]
        if len(flags) > 1 and flags == others:
            return flags
    # A lone column of prices or sizes is no column of labels.
    likely = typed or [name for name in others if len(others) > 1 or not _holds_fractions(rows, name)]
    usual = LABEL_COLUMNS if typed else LABEL_COLUMNS + TAG_COLUMNS
    return [_choose(rows, wanted, others, usual, likely, "label")]


def review_column_of(rows: Dataset) -> str | None:
    return next((name for name in rows.column_names if plain(name) == plain(REVIEW_COLUMN)), None)


def without_groups(rows: Dataset, options: ReadOptions) -> Dataset:
    """So that the column of groups is never taken for that of labels."""
    others = {plain(options.group_column or "")} - {plain(options.label_column or "")}
    return rows.remove_columns([name for name in rows.column_names if plain(name) in others])


def group_names(rows: Dataset, wanted: str | None) -> list[str]:
    """Empty for a row of no group. A spreadsheet may have turned `7` into `7.0`."""
    cells = rows[_choose(rows, wanted, [], [], [], "group")] if wanted else [None] * len(rows)
    return ["" if cell is None or cell != cell else str(cell).strip().removesuffix(".0") for cell in cells]


def undecoded(rows: Dataset, column: str) -> Dataset:
    is_decoded = isinstance(rows.features[column], datasets.Image)
    return rows.cast_column(column, datasets.Image(decode=False)) if is_decoded else rows


def holds_paths(rows: Dataset, column: str) -> bool:
    if getattr(rows.features[column], "dtype", None) not in ("string", "large_string"):
        return False
    return any(names_an_image(cell.strip()) for cell in islice(filter(None, rows[column]), 20))


def holds_flags(rows: Dataset, column: str) -> bool:
    return all(cell is None or str(cell).strip().lower() in ("", NOT_LABELLED, *FLAGS) for cell in rows[column])


def holds_categories(rows: Dataset, column: str) -> bool:
    """Whether its cells are a few words that repeat."""
    cells = {str(cell) for cell in rows[column] if cell}
    return 1 < len(cells) <= len(rows) / 2 and all(re.search(r"[^\W\d]", cell) for cell in cells)


def _is_image_type(feature: object) -> bool:
    if isinstance(feature, dict):
        return "bytes" in feature
    return isinstance(feature, datasets.Image) or getattr(feature, "dtype", None) in ("binary", "large_binary")


def _holds_fractions(rows: Dataset, column: str) -> bool:
    return any(re.fullmatch(r"-?\d+[.,]\d*[1-9]\d*", str(cell)) for cell in islice(rows[column], 100))


def _choose(
    rows: Dataset, wanted: str | None, among: Sequence[str], usual: Sequence[str], likely: Sequence[str], role: str
) -> str:
    """The column asked for, else the one with a usual name, else the only likely one."""
    if wanted in rows.column_names:
        return str(wanted)
    if wanted is not None:
        matches = [name for name in rows.column_names if plain(name) == plain(wanted)]
    else:
        named = ([name for name in among if plain(name) == word] for word in usual)
        matches = next(filter(None, named), list(likely))
    if len(matches) == 1:
        return matches[0]
    problem = f"There is no column {wanted!r}" if wanted else f"Cannot tell which column holds the {role}s"
    raise MissingDataError(f"{problem}; set `{role}_column` to one of {some(rows.column_names, 30)}.")
