"""Reading one image, in whatever form it is given."""

import copy
import io
import os
import statistics
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from transformers import BaseImageProcessor

from ..cache import digest
from .files import Folder, from_stored
from .pixels import as_displayed, has_more_pages, to_8_bits

#: A PIL image, a path, a file's bytes, or an undecoded cell of a `datasets` image column.
ImageSource = Image.Image | str | os.PathLike[str] | bytes | dict[str, Any]

# CLIP scales the shorter side to its own size, so a long strip would fill the memory.
MAX_ASPECT_RATIO = 1000

DECODING_ERRORS = (OSError, SyntaxError, ValueError, EOFError, RuntimeError, Image.DecompressionBombError)
#: How a HEIC file starts, after its first four bytes.
HEIC_BRANDS = (b"ftyphei", b"ftyphev", b"ftypmif1", b"ftypmsf1")
HEIC_HINT = 'HEIC files need an extra: run `pip install "peft-empl[heic]"`.'

try:  # an extra, since its wheels are under the GPL
    import pillow_heif
except ImportError:
    READS_HEIC = False
else:
    READS_HEIC = True
    pillow_heif.register_heif_opener()
MOST_AREA_LOST = 0.4
#: So many images are enough for the median.
SAMPLE = 64


class UnreadableImageError(OSError):
    cause = ""

    @classmethod
    def of(cls, source: ImageSource, cause: object) -> "UnreadableImageError":
        reason = str(cause).removesuffix(".")
        error = cls(f"Cannot read {describe_image(source)}: {reason}.")
        error.cause = reason
        return error


class Header(NamedTuple):
    """What is known of an image before it is decoded."""

    content_key: str
    cache_key: str
    has_more_pages: bool = False


def all_causes(images: Sequence[ImageSource], errors: Mapping[int, UnreadableImageError]) -> str:
    """One text that names each cause once, and every row's image. Files of equal content share one error."""
    by_cause: dict[str, dict[str, None]] = {}
    for row in sorted(errors):
        by_cause.setdefault(errors[row].cause, {})[describe_image(images[row])] = None
    return " ".join(f"Cannot read {', '.join(names)}: {cause}." for cause, names in by_cause.items())


def is_dataset(images: object) -> bool:
    return hasattr(images, "column_names")  # `datasets` is slow to import


def is_one_image(images: object) -> bool:
    if isinstance(images, str | os.PathLike):
        return not os.path.isdir(os.path.expanduser(images))
    if isinstance(images, np.ndarray | torch.Tensor):
        return images.ndim in (2, 3)
    return isinstance(images, Image.Image | bytes | bytearray | memoryview | dict) or hasattr(images, "read")


def each_image(images: Any) -> Iterator[ImageSource]:
    """One image, a folder, a dataset, pixels or any iterable of those, as sources that a worker thread can read."""
    if is_dataset(images):
        from .streams import Stream

        yield from (image for *_, some in Stream(images).chunks() for image in some)
    elif is_one_image(images):
        yield _as_source(images)
    elif isinstance(images, str | os.PathLike):
        yield from images_in(Path(images).expanduser())
    elif hasattr(images, "__iter__") or hasattr(images, "__getitem__"):
        for image in images:
            yield from each_image(image)
    else:
        raise TypeError(f"An image must be a path, a PIL image, bytes, a file or pixels, not {type(images).__name__}.")


def images_in(folder: Path) -> list[Path]:
    found = Folder.scan(folder)
    if not found.images:
        raise ValueError(f"The folder {str(folder)!r} holds no images.")
    found.warn_of_unused(found.images)
    return found.images


def content_key(source: ImageSource) -> str:
    """Equal for equal content, wherever it is stored. Files are not decoded for it."""
    if isinstance(source, Image.Image):
        image = open_image(source)
        return digest([str(image.size), image.tobytes()])
    return digest([bytes_of(source)])


def header_of(source: ImageSource) -> Header:
    content = b"" if isinstance(source, Image.Image) else bytes_of(source)
    key = digest([content]) if content else content_key(source)
    if content and not content.startswith(b"\xff\xd8"):  # a JPEG has neither transparency nor pages
        with suppress(*DECODING_ERRORS), Image.open(io.BytesIO(content)) as image:
            # The cache may hold the feature of a white shape that was laid on white.
            cache_key = digest([key, "background"]) if image.has_transparency_data else key
            return Header(key, cache_key, has_more_pages(image))
    return Header(key, key)


def open_image(source: ImageSource, enough: int | None = None) -> Image.Image:
    """The image as a viewer would show it. A large JPEG file is decoded smaller, down to sides of `enough` pixels."""
    content = b"" if isinstance(source, Image.Image) else bytes_of(source)
    try:
        image = source if isinstance(source, Image.Image) else Image.open(io.BytesIO(content))
        if max(image.size) > MAX_ASPECT_RATIO * min(image.size):
            raise ValueError(f"one side is over {MAX_ASPECT_RATIO:,} times the other ({image.width} by {image.height})")
        if enough and content:
            image.draft(None, (enough, enough))
        return as_displayed(image, content)
    except DECODING_ERRORS as error:
        cause = "it is not an image" if isinstance(error, Image.UnidentifiedImageError) else error
        lacks_extra = not READS_HEIC and content.startswith(HEIC_BRANDS, 4)
        raise UnreadableImageError.of(source, HEIC_HINT if lacks_extra else cause) from error


def path_of(source: ImageSource) -> str | None:
    path = source.get("path") if isinstance(source, dict) else getattr(source, "filename", source)
    return from_stored(os.fspath(path)) if isinstance(path, str | os.PathLike) and path else None


def _as_source(image: Any) -> ImageSource:
    if isinstance(image, Image.Image):  # it reads its file lazily, which is not safe in a worker
        return open_image(image)
    if isinstance(image, torch.Tensor):
        return _from_pixels((image.float() if image.is_floating_point() else image).numpy(force=True), True)
    if isinstance(image, np.ndarray):
        return _from_pixels(image, False)
    if isinstance(image, bytearray | memoryview):
        return bytes(image)
    if hasattr(image, "read"):
        if isinstance(image, io.TextIOBase):
            raise TypeError("An image file must be opened in binary mode, with 'rb'.")
        if getattr(image, "seekable", bool)():
            image.seek(0)
        return {"bytes": image.read(), "path": getattr(image, "name", None)}
    return image


def _from_pixels(pixels: np.ndarray, prefer_channels_first: bool) -> Image.Image:
    if pixels.ndim == 3:
        first, last = (size in (1, 3, 4) for size in (pixels.shape[0], pixels.shape[2]))
        if not (first or last):
            raise ValueError(f"Pixels of shape {pixels.shape} have no first or last axis of 1, 3 or 4 channels.")
        pixels = np.moveaxis(pixels, 0, 2) if first and (prefer_channels_first or not last) else pixels
        pixels = pixels[..., 0] if pixels.shape[2] == 1 else pixels
    if pixels.ndim == 3 and (pixels < -0.01).any():
        raise ValueError("The pixels are negative, as after a processor's normalising; pass the image itself.")
    if pixels.dtype.kind == "f" and pixels.ndim == 3 and pixels.max() < 1.01:  # resizing overshoots a little
        pixels = pixels.clip(0, 1)
    white = 1 if pixels.dtype == bool else 255
    return Image.fromarray(pixels if pixels.dtype == np.uint8 else to_8_bits(pixels, white))


def bytes_of(source: ImageSource | None) -> bytes:
    if isinstance(source, bytes):
        return source
    if source is None:
        raise ValueError("A labelled row has no image: its cell is empty.")
    if not isinstance(source, str | os.PathLike | dict):
        raise TypeError(f"A dataset's image must be a PIL image, a path or bytes, not {type(source).__name__}.")
    if isinstance(source, dict) and source.get("bytes") is not None:
        return source["bytes"]
    if isinstance(source, dict) and not source.get("path"):
        raise UnreadableImageError.of(source, "it has neither bytes nor a path")
    try:
        if not isinstance(source, dict):
            return Path(from_stored(os.fspath(source))).expanduser().read_bytes()
        from datasets.utils.file_utils import xopen  # slow to import, and only its own cells need it

        with xopen(source["path"], "rb") as file:  # it may point into an archive
            return file.read()
    except OSError as error:
        raise UnreadableImageError.of(source, error.strerror or error) from error


def describe_image(source: ImageSource) -> str:
    return repr(path) if (path := path_of(source)) else "an image without a file name"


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
