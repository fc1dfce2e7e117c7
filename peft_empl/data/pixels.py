"""From a decoded image to what a viewer would show: upright, 8-bit sRGB, with no transparency."""

import io
import struct
import warnings

import numpy as np
from PIL import ExifTags, Image, ImageCms, ImageOps

USUAL_DEPTHS = (8, 10, 12, 14, 16, 32)
#: How far below 255 a channel may lie in a colour that counts as white.
OFF_WHITE = 25


def as_displayed(image: Image.Image, content: bytes = b"") -> Image.Image:
    """`content` is the file, if there is one: Pillow does not report a PNG's significant bits."""
    image.load()
    orientation = _orientation(image)
    profile = image.info.get("icc_profile")
    if image.mode.startswith("I") or image.mode == "F":
        image = Image.fromarray(to_8_bits(np.asarray(image), _declared_white(image, content)))
    alpha = image.convert("RGBA").getchannel("A") if image.has_transparency_data else None
    image = _in_srgb(image, profile)
    if alpha is not None:
        background = "black" if _has_only_white_shapes(image, alpha) else "white"
        image.putalpha(alpha)
        image = Image.alpha_composite(Image.new("RGBA", image.size, background), image).convert("RGB")
    image.info = {}  # what it said is applied, and must not be applied again
    # Only this tag, as `exif_transpose` writes the others back, and fails on one of a wrong type.
    image.getexif()[ExifTags.Base.Orientation] = orientation
    ImageOps.exif_transpose(image, in_place=True)
    return image


def has_more_pages(image: Image.Image) -> bool:
    """A JPEG's further pictures are previews and depth maps."""
    try:
        return image.format != "MPO" and getattr(image, "is_animated", False)
    except (IndexError, struct.error):  # a GIF that is cut short after its first frame
        return True


def _has_only_white_shapes(colours: Image.Image, alpha: Image.Image) -> bool:
    """Whether it would be blank on white. A soft edge may fade to black as it fades out, as after a plain resize."""
    opacity = np.asarray(alpha, np.int16)
    if opacity.min() == opacity.max():
        return False
    darkest = np.minimum.reduce([np.asarray(channel) for channel in colours.split()])
    needed = np.where(opacity == opacity.max(), 255, opacity) - OFF_WHITE
    return bool((darkest >= needed).all())


def to_8_bits(values: np.ndarray, declared_white: int | None = None) -> np.ndarray:
    finite = values[np.isfinite(values)]
    low, high = (float(finite.min()), float(finite.max())) if finite.size else (0.0, 0.0)
    black, white = _range(low, high, values.dtype.kind == "f", declared_white)
    scaled = (values.astype(np.float64) - black) * (255 / (white - black or 1))
    return np.nan_to_num(scaled, nan=0).clip(0, 255).round().astype(np.uint8)


def _range(low: float, high: float, floats: bool, declared_white: int | None) -> tuple[float, float]:
    """The values that stand for black and white."""
    if low < 0 or (floats and high > 255) or high >= 2**32:
        warnings.warn("Some images have values on no known scale; each is scaled by its own range.", stacklevel=2)
        return low, high
    if floats:
        return 0, 1 if high <= 1 else 255
    if declared_white and high <= declared_white:
        return 0, declared_white
    depth = next(bits for bits in USUAL_DEPTHS if high < 2**bits)
    if depth < 16:
        warnings.warn(
            "Some images do not say how many of their bits count; each gets the smallest usual depth that holds it.",
            stacklevel=2,
        )
    return 0, 2**depth - 1


def _declared_white(image: Image.Image, content: bytes) -> int | None:
    if image.format == "PPM":  # Pillow has scaled it by the file's own maximum
        return 2**16 - 1
    if image.format == "PNG" and (start := content.find(b"\0\0\0\1sBIT", 0, content.find(b"IDAT"))) >= 0:
        return 2 ** content[start + 8] - 1
    tags = getattr(image, "tag_v2", {})
    if ExifTags.Base.MaxSampleValue in tags:
        return int(np.max(tags[ExifTags.Base.MaxSampleValue]))
    bits = int(np.max(tags.get(ExifTags.Base.BitsPerSample, 16)))
    return 2**bits - 1 if bits < 16 else None  # 16 and 32 are the sizes of the containers, whatever they hold


def _orientation(image: Image.Image) -> object:
    try:
        return image.getexif().get(ExifTags.Base.Orientation, 1)
    except (SyntaxError, ValueError, TypeError, OSError, struct.error):
        return 1


def _in_srgb(image: Image.Image, profile: bytes | None) -> Image.Image:
    colours = image.convert({"CMYK": "CMYK", "L": "L", "LA": "L"}.get(image.mode, "RGB"))
    if profile:
        try:
            source = ImageCms.ImageCmsProfile(io.BytesIO(profile))
            if not ImageCms.getProfileDescription(source).startswith("sRGB"):
                converted = ImageCms.profileToProfile(colours, source, ImageCms.createProfile("sRGB"), outputMode="RGB")
                return converted or colours
        except (ImageCms.PyCMSError, OSError):
            warnings.warn("Some images have a colour profile that does not fit them; it is ignored.", stacklevel=2)
    return colours.convert("RGB")
