"""The pictures inside the page. They are rationed, so that a large dataset still gives a page that opens."""

import base64
import io
import math
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from ..data.images import ImageSource, UnreadableImageError, open_image
from .table import Row

LARGE, SMALL = 640, 144
#: Beyond so many, an image is shown from its own file.
MAX_PICTURES = 3000
#: The images that are asked about may take up as many pixels as so many large ones, and so may the others.
LARGE_PICTURES = 200


def pictures_of(rows: Sequence[Row], asked: Sequence[int]) -> dict[int, str]:
    """By row: of those that are `asked` about, and then of other training rows, spread over the dataset."""
    first = dict.fromkeys(list(dict.fromkeys(asked))[:MAX_PICTURES])
    others = [place for place, row in enumerate(rows) if row.id and not row.is_from_pile and place not in first]
    room = min(MAX_PICTURES - len(first), len(others))
    others = [others[number * len(others) // room] for number in range(room)]
    sides = {place: _side(len(group)) for group in (first, others) for place in group}
    with ThreadPoolExecutor() as pool:
        pictures = pool.map(lambda place: _picture(rows[place].image, sides[place]), sides)
        return {place: picture for place, picture in zip(sides, pictures, strict=True) if picture}


def _side(count: int) -> int:
    return min(max(round(LARGE * math.sqrt(LARGE_PICTURES / count)), SMALL), LARGE)


def _picture(source: ImageSource, side: int) -> str | None:
    try:
        image, buffer = open_image(source, side).copy(), io.BytesIO()
    except UnreadableImageError:  # a row that is dropped or not labelled has not been read before
        return None
    image.thumbnail((side, side))
    image.save(buffer, "JPEG", quality=75)
    return "data:image/jpeg;base64," + base64.b64encode(buffer.getvalue()).decode()
