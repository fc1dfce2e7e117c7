"""Images that have no labels."""

import os
from collections.abc import Sequence, Set
from itertools import compress
from pathlib import Path

import datasets
import torch

from ..messages import counted, warn
from .columns import MissingDataError, ReadOptions, image_column_of, undecoded
from .decisions import read_decisions, without_dropped
from .features import FeatureSet, ImageEncoder
from .images import ImageSource, UnreadableImageError, all_causes, each_image
from .labelled import LabelledImages
from .splits import Rows, as_dataset, load_splits, training_split


def lacks_labels(rows: Rows, options: ReadOptions) -> bool:
    try:
        LabelledImages.of(rows, options)
    except MissingDataError:
        return options.label_column not in as_dataset(rows).column_names
    return False


def images_of(source: Rows, options: ReadOptions) -> Sequence[ImageSource]:
    rows = as_dataset(source)
    column = image_column_of(rows, options.image_column)
    return without_dropped(undecoded(rows, column), read_decisions(rows))[0][column]


def read_pool(source: object) -> Sequence[ImageSource]:
    """From a folder, a `Dataset`, or any images."""
    if isinstance(source, str | os.PathLike) and not Path(source).expanduser().is_dir():
        raise FileNotFoundError(f"There is no folder {os.fspath(source)!r} of unlabelled images.")
    return images_of(source, ReadOptions()) if isinstance(source, datasets.Dataset) else list(each_image(source))


def read_any_images(source: str, options: ReadOptions) -> Sequence[ImageSource]:
    """The training images of a dataset, or those of a folder that holds only images."""
    return images_of(training_split(load_splits(source, options, unlabelled=True)), options)


def encode_pool(
    encoder: ImageEncoder, images: Sequence[ImageSource], progress: bool = True, dropped: Set[int] = frozenset()
) -> tuple[list[ImageSource], FeatureSet]:
    """The images that can be read and are not `dropped`, and their features. The others get a warning."""
    unreadable: dict[int, UnreadableImageError] = {}
    encoded = encoder.encode_cached(images, progress, unreadable)
    if unreadable:
        errors = all_causes(images, unreadable)
        warn(f"Left out {counted(len(unreadable), 'unlabelled image')}. {errors}")
    ids = encoded.ids.tolist()
    if count := sum(one in dropped for one in ids):
        warn(f"Left out {counted(count, 'unlabelled image')} that the table drops.")
    stays = [row not in unreadable and one not in dropped for row, one in enumerate(ids)]
    return list(compress(images, stays)), encoded if all(stays) else encoded.select(torch.tensor(stays))
