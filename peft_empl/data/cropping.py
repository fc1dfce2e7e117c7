"""CLIP's processor keeps the middle square, so the ends of a long image are never seen."""

import copy
import statistics
from collections.abc import Sequence
from contextlib import suppress

from transformers import BaseImageProcessor

from .images import ImageSource, UnreadableImageError, open_image

MOST_AREA_LOST = 0.4
#: So many images are enough for the median.
SAMPLE = 64


def loses_too_much(processor: BaseImageProcessor, images: Sequence[ImageSource]) -> bool:
    """Whether it would crop much of the median image away."""
    if not getattr(processor, "do_center_crop", False):
        return False
    kept = []
    for row in range(0, len(images), max(len(images) // SAMPLE, 1)):
        with suppress(UnreadableImageError):  # encoding will name it
            shorter, longer = sorted(open_image(images[row], enough=64).size)
            kept.append(shorter / longer)
    return bool(kept) and 1 - statistics.median(kept) > MOST_AREA_LOST


def without_crop(processor: BaseImageProcessor) -> BaseImageProcessor:
    """A copy that squeezes the whole image into the square, as SigLIP's does."""
    whole = copy.deepcopy(processor)
    whole.do_center_crop = False
    whole.size = whole.crop_size
    return whole
