"""What a viewer shows is what the model gets."""

import numpy as np
import pytest
from PIL import Image
from tiny import picture

from peft_empl.data.images import UnreadableImageError, open_image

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


def test_unreadable_files_are_named(tmp_path):
    picture("cat").save(tmp_path / "cut.png")
    (tmp_path / "cut.png").write_bytes((tmp_path / "cut.png").read_bytes()[:200])
    (tmp_path / "text.jpg").write_text("hello")
    Image.new("1", (20_000, 20_000)).save(tmp_path / "huge.png")
    for name in ("cut.png", "text.jpg", "huge.png", "missing.png"):
        with pytest.raises(UnreadableImageError, match=name):
            open_image(tmp_path / name)
