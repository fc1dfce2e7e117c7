"""What a viewer shows is what the model gets."""

import io
import runpy
import struct
import sys

import numpy as np
import pytest
from PIL import Image, ImageCms, PngImagePlugin
from tiny import picture

from peft_empl.data.images import UnreadableImageError, header_of, open_image

GREY = np.arange(0, 256, dtype=np.uint8).reshape(16, 16)


def reopened(image, path, **options):
    image.save(path, **options)
    return np.asarray(open_image(path))


def test_the_orientation_tag_is_applied(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    stored = picture("cat").transpose(Image.Transpose.ROTATE_90)
    assert (reopened(stored, tmp_path / "a.png", exif=exif) == np.asarray(picture("cat"))).all()
    assert (np.asarray(open_image(Image.open(tmp_path / "a.png"))) == np.asarray(picture("cat"))).all()


@pytest.mark.parametrize(
    ("stored", "name"),
    [
        (Image.fromarray(GREY), "grey.png"),
        (Image.fromarray(GREY).convert("P"), "palette.gif"),
        (Image.fromarray(GREY).convert("CMYK"), "print.tif"),
        (Image.fromarray(GREY.astype(np.uint16) * 257), "deep.png"),
        (Image.fromarray((GREY.astype(np.uint16) * 257).astype(">u2")), "deep.tif"),
        (Image.fromarray(GREY.astype(np.float32) / 255), "float.tif"),
        (Image.fromarray(GREY.astype(np.float32)), "float255.tif"),
    ],
)
def test_every_colour_mode_and_depth_gives_the_same_pixels(tmp_path, stored, name):
    assert (reopened(stored, tmp_path / name) == GREY[..., None]).all()


def test_transparency_shows_white(tmp_path):
    assert (reopened(Image.new("RGBA", (2, 2), (9, 9, 9, 0)), tmp_path / "a.png") == 255).all()
    assert (reopened(Image.new("LA", (2, 2), (0, 128)), tmp_path / "b.png") == 127).all()
    assert (reopened(Image.new("P", (2, 2), 0), tmp_path / "c.png", transparency=0) == 255).all()


@pytest.mark.parametrize(
    ("inks", "background"),
    [
        ([(255, 255, 255, 255)], 0),
        ([(245, 245, 240, 255), (255, 255, 255, 60)], 0),
        ([(255, 255, 255, 128)], 0),
        ([(255, 255, 255, 255), (128, 128, 128, 128)], 0),  # an edge after a plain resize
        ([(255, 255, 255, 255), (0, 0, 0, 255)], 255),  # an outline
        ([(255, 255, 255, 255), (0, 0, 0, 90)], 255),  # a shadow
        ([(255, 255, 0, 255)], 255),
        ([(200, 200, 200, 255)], 255),
        ([(0, 0, 0, 10)], 255),
        ([(255, 255, 255, 0)], 255),
    ],
)
@pytest.mark.parametrize("clear", [(0, 0, 0, 0), (255, 255, 255, 0)])
def test_white_shapes_and_no_others_are_laid_on_black(tmp_path, inks, background, clear):
    image = Image.fromarray(np.array([[clear, *inks]], np.uint8))
    expected = [[(value * alpha + background * (255 - alpha)) / 255 for value in rgb] for *rgb, alpha in [clear, *inks]]
    assert np.abs(reopened(image, tmp_path / "a.png")[0] - np.array(expected)).max() < 1


def test_white_shapes_in_grey_and_in_a_palette(tmp_path):
    grey = Image.fromarray(np.array([[(0, 0), (255, 255)]], np.uint8))
    palette = Image.fromarray(np.array([[7, 255]], np.uint8)).convert("P")
    assert reopened(grey, tmp_path / "a.png")[0, :, 0].tolist() == [0, 255]
    assert reopened(palette, tmp_path / "a.gif", transparency=7)[0, :, 0].tolist() == [0, 255]


def test_unreadable_files_are_named(tmp_path):
    picture("cat").save(tmp_path / "cut.png")
    (tmp_path / "cut.png").write_bytes((tmp_path / "cut.png").read_bytes()[:200])
    (tmp_path / "text.jpg").write_text("hello")
    Image.new("1", (20_000, 20_000)).save(tmp_path / "huge.png")
    for name in ("cut.png", "text.jpg", "huge.png", "missing.png"):
        with pytest.raises(UnreadableImageError, match=name):
            open_image(tmp_path / name)


@pytest.mark.parametrize(
    "values",
    [GREY / 255 * 4095, GREY.astype(np.int32), GREY.astype(np.float32) / 3 - 80, GREY.astype(np.float32) * 100],
    ids=["12 bits", "8 bits in 32", "decibels", "large floats"],
)
def test_values_on_an_undeclared_scale_get_a_warning(tmp_path, values):
    stored = values.round().astype(np.uint16) if values.dtype == np.float64 else values
    with pytest.warns(UserWarning, match="Some images"):
        assert (reopened(Image.fromarray(stored), tmp_path / "a.tif") == GREY[..., None]).all()


@pytest.mark.filterwarnings("error")
def test_a_dark_image_that_declares_its_depth_stays_dark(tmp_path):
    dark, bits = Image.fromarray(np.full((2, 2), 1023, np.uint16)), PngImagePlugin.PngInfo()
    bits.add(b"sBIT", bytes([12]))
    assert (reopened(dark, tmp_path / "a.png", pnginfo=bits) == 64).all()
    assert (reopened(dark, tmp_path / "a.tif", tiffinfo={281: 4095}) == 64).all()


def test_a_missing_value_is_black(tmp_path):
    stored = Image.fromarray(np.array([[np.nan, 1, 0.2]], np.float32))
    assert reopened(stored, tmp_path / "a.tif")[0, :, 0].tolist() == [0, 255, 51]


def test_a_phones_heic_is_read_upright(tmp_path):
    upright, exif = Image.linear_gradient("L").resize((64, 128)).convert("RGB"), Image.Exif()
    exif[0x0112] = 6
    found = reopened(upright.transpose(Image.Transpose.ROTATE_90), tmp_path / "a.heic", exif=exif.tobytes())
    assert (tmp_path / "a.heic").read_bytes()[4:12] == b"ftypheic"
    assert np.abs(found.astype(int) - np.asarray(upright)).max() < 8


def test_a_colour_profile_is_applied_once(tmp_path):
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    swapped = profile.replace(b"rXYZ", b"____").replace(b"bXYZ", b"rXYZ").replace(b"____", b"bXYZ")
    swapped = swapped.replace("sRGB".encode("utf-16-be"), "sBGR".encode("utf-16-be"))
    found = reopened(Image.new("RGB", (2, 2), (255, 0, 0)), tmp_path / "a.png", icc_profile=swapped)
    assert np.abs(found.astype(int) - [0, 0, 255]).max() < 3
    assert (np.asarray(open_image(open_image(tmp_path / "a.png"))) == found).all()


def test_a_mistyped_tag_does_not_stop_the_turn(tmp_path):
    tags = struct.pack("<HHI4s", 274, 3, 1, b"\6\0\0\0") + struct.pack("<HHI4s", 282, 2, 3, b"72\0\0")
    exif = b"Exif\0\0II*\0\x08\0\0\0\2\0" + tags + b"\0\0\0\0"
    assert reopened(Image.new("RGB", (4, 2)), tmp_path / "a.jpg", exif=exif).shape == (4, 2, 3)


def test_a_long_strip_is_refused():
    with pytest.raises(UnreadableImageError, match="5000000 by 1"):
        open_image(Image.new("1", (5_000_000, 1)))


def test_without_the_extra_a_heic_file_gets_the_install_command(tmp_path, monkeypatch):
    picture("cat").save(tmp_path / "a.heic")
    monkeypatch.setitem(sys.modules, "pillow_heif", None)
    monkeypatch.setattr(Image, "ID", [name for name in Image.ID if name != "HEIF"])
    without = runpy.run_module("peft_empl.data.images")
    with pytest.raises(OSError, match=r'a.heic.*pip install "peft-empl\[heic\]"'):
        without["open_image"](*without["images_in"](tmp_path))


def test_a_gif_cut_short_anywhere_has_a_header():
    Image.new("P", (2, 2)).save(file := io.BytesIO(), "GIF", save_all=True, append_images=[Image.new("L", (2, 2), 99)])
    found = [header_of(file.getvalue()[:length]).has_more_pages for length in range(file.tell() + 1)]
    assert (found[0], found[-1]) == (False, True)
