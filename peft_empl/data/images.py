"""Reading one image as a viewer would show it."""

import io
import os
from pathlib import Path
from typing import Any

import numpy as np
from datasets.utils.file_utils import xopen
from PIL import Image, ImageOps

from ..cache import digest

#: A PIL image, a path, or an undecoded cell of a `datasets` image column.
ImageSource = Image.Image | str | os.PathLike[str] | dict[str, Any]

SUFFIXES = {".avif", ".bmp", ".gif", ".jfif", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp"}


class UnreadableImageError(OSError):
    pass


def is_hidden(name: str) -> bool:
    return name.startswith(".") or name == "__MACOSX"


def find_images(folder: Path) -> list[Path]:
    """The image files at any depth below a folder, in a fixed order."""
    found = []
    for parent, folders, files in os.walk(folder, followlinks=True):
        folders[:] = [name for name in folders if not is_hidden(name)]
        found += [Path(parent, name) for name in files if not is_hidden(name) and Path(name).suffix.lower() in SUFFIXES]
    return sorted(found)


def content_key(source: ImageSource) -> str:
    """Equal for equal content, wherever it is stored. Files are not decoded for it."""
    if isinstance(source, Image.Image):
        image = open_image(source)
        return digest([str(image.size), image.tobytes()])
    return digest([_read(source)])


def open_image(source: ImageSource) -> Image.Image:
    """An upright 8-bit RGB image, with white behind any transparency."""
    content = None if isinstance(source, Image.Image) else _read(source)
    try:
        image = source if isinstance(source, Image.Image) else Image.open(io.BytesIO(content or b""))
        return _as_displayed(image)
    except Image.UnidentifiedImageError as error:
        raise UnreadableImageError(f"Cannot read {_describe(source)}: it is not an image.") from error
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        raise UnreadableImageError(f"Cannot read {_describe(source)}: {error}") from error


def _as_displayed(image: Image.Image) -> Image.Image:
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith("I"):  # 16 bits a pixel, which `convert` would clip instead of scaling
        image = Image.fromarray((np.asarray(image) / 257).round().clip(0, 255).astype(np.uint8))
    if image.mode == "F" and np.asarray(image).max() <= 1:  # floats whose white is 1
        image = Image.fromarray((np.asarray(image) * 255).round().clip(0, 255).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def _read(source: str | os.PathLike[str] | dict[str, Any]) -> bytes:
    if source is None:
        raise ValueError("A labelled row has no image: its cell is empty.")
    if not isinstance(source, str | os.PathLike | dict):
        raise TypeError(f"An image must be a PIL image or a path, not {type(source).__name__}.")
    try:
        if not isinstance(source, dict):
            return Path(source).expanduser().read_bytes()
        if source["bytes"] is not None:
            return source["bytes"]
        with xopen(source["path"], "rb") as file:  # `datasets` may point into an archive
            return file.read()
    except OSError as error:
        raise UnreadableImageError(f"Cannot read {_describe(source)}: {error.strerror or error}.") from error


def _describe(source: ImageSource) -> str:
    path = source.get("path") if isinstance(source, dict) else getattr(source, "filename", source)
    return repr(os.fspath(path)) if isinstance(path, str | os.PathLike) and path else "an image without a file name"
