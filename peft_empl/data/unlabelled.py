"""Images that have no labels."""

import os
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import datasets
import torch

from ..messages import counted
from .columns import image_column_of
from .features import FeatureSet, ImageEncoder
from .files import Folder
from .images import ImageSource, UnreadableImageError, all_causes, each_image
from .labelled import LabelledImages
from .splits import ReadOptions, as_dataset, load_splits, training_split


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


def read_any_images(source: Any, options: ReadOptions) -> Sequence[ImageSource]:
    """The training images of a dataset, or those of a folder that holds only images."""
    if (path := Path(source).expanduser()).is_dir():
        folder = Folder.scan(path)
        if not folder.subfolders and folder.files == folder.images:
            return list(each_image(path))
    return images_of(training_split(load_splits(source, options)), options)


def encode_pool(
    encoder: ImageEncoder, images: Sequence[ImageSource], progress: bool = True
) -> tuple[list[ImageSource], FeatureSet]:
    """The images that can be read, and their features. A pile is seldom clean, so the others get a warning."""
    unreadable: dict[int, UnreadableImageError] = {}
    encoded = encoder.encode_cached(images, progress, unreadable)
    if unreadable:
        errors = all_causes(images, unreadable)
        warnings.warn(f"Left out {counted(len(unreadable), 'unlabelled image')}. {errors}", stacklevel=2)
        encoded = encoded.select(torch.tensor([row not in unreadable for row in range(len(images))]))
    return [image for row, image in enumerate(images) if row not in unreadable], encoded
