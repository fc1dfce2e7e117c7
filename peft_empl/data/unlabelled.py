"""Images that have no labels."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import datasets

from .columns import image_column_of
from .images import ImageSource, each_image
from .labelled import LabelledImages
from .splits import ReadOptions, as_dataset


def lacks_labels(rows: Any, options: ReadOptions) -> bool:
    try:
        LabelledImages.of(rows, options)
    except ValueError:
        return options.label_column not in as_dataset(rows).column_names
    return False


def images_of(rows: Any, options: ReadOptions) -> Sequence[ImageSource]:
    rows = as_dataset(rows)
    column = image_column_of(rows, options.image_column)
    is_decoded = isinstance(rows.features[column], datasets.Image)
    return (rows.cast_column(column, datasets.Image(decode=False)) if is_decoded else rows)[column]


def read_pool(source: Any) -> Sequence[ImageSource]:
    """From a folder, a `Dataset`, or any images."""
    if isinstance(source, str | os.PathLike) and not Path(source).expanduser().is_dir():
        raise FileNotFoundError(f"There is no folder {os.fspath(source)!r} of unlabelled images.")
    return images_of(source, ReadOptions()) if isinstance(source, datasets.Dataset) else list(each_image(source))
