"""The review page of `check`: one HTML file that needs no server and no network."""

import base64
import io
import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from importlib.resources import files
from pathlib import Path
from typing import Any

import jinja2
from torch import Tensor

from ..cache import digest
from ..data.files import is_unpacked
from ..data.images import ImageSource, open_image, path_of
from ..data.labelled import LabelledImages
from ..messages import as_cell, printable
from ..outputs import page_output

THUMBNAIL = 176
MAX_SUSPECTS, MAX_DUPLICATES, MAX_CLASSES_IN_MATRIX = 600, 400, 40
#: Beyond the images whose label is likely wrong, the page shows the next most doubtful, up to this share of all.
SHOWN_SHARE = 0.15


def write_page(
    path: str | os.PathLike[str],
    findings: dict[str, Any],
    rows: LabelledImages,
    ids: Tensor,
    suspect_rows: Sequence[int],
    duplicates: Sequence[Sequence[int]],
    picks: Sequence[tuple[ImageSource, int]],
) -> None:
    """`picks` are the images to label next, each with its likeliest class."""
    images, suspects = [*rows.images, *(image for image, _ in picks)], findings["suspects"]
    count = max(sum(one["doubt"] > 0.5 for one in suspects), round(SHOWN_SHARE * len(rows)))
    shown_suspects = [
        {"row": row, "suggested": rows.classes.index(one["suggested"]), "doubt": round(one["doubt"], 2)}
        for row, one in zip(suspect_rows[: min(count, MAX_SUSPECTS)], suspects, strict=False)
    ]
    groups, room = [], MAX_DUPLICATES
    for group in duplicates:
        if room > 1:
            groups.append(list(group[:room]))
            room -= len(groups[-1])
    next_up = [{"row": len(rows) + place, "suggested": guess} for place, (_, guess) in enumerate(picks)]
    shown = sorted({one["row"] for one in (*shown_suspects, *next_up)} | {row for group in groups for row in group})
    with ThreadPoolExecutor() as pool:
        thumbnails = dict(zip(shown, pool.map(_thumbnail, [images[row] for row in shown]), strict=True))

    paths = [_lasting_path(image) for image in images]
    names = [*map(rows.name_of, range(len(rows))), *findings.get("label_next", [])]
    data = {
        # Choices are kept for these very images, names and labels.
        "key": digest([ids, rows.labels, *names, *rows.classes]),
        "classes": [{"name": printable(name), "cell": as_cell(name)} for name in rows.classes],
        "labels": rows.labels.tolist(),
        "paths": paths if all(paths) else None,
        "shown": {row: {"name": printable(names[row]), "thumbnail": thumbnails[row]} for row in shown},
        "suspects": shown_suspects,
        "duplicates": groups,
        "next": next_up,
    }
    environment = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
    environment.filters |= {"text": printable, "percent": lambda share: "-" if share is None else f"{share:.0%}"}
    template = environment.from_string(files(__package__).joinpath("page.html.jinja").read_text(encoding="utf-8"))
    page = template.render(
        findings=findings,
        data=data,
        classes=rows.classes,
        has_matrix=len(rows.classes) <= MAX_CLASSES_IN_MATRIX,
        hidden_suspects=max(count - MAX_SUSPECTS, 0),
        hidden_duplicates=sum(map(len, duplicates)) - sum(map(len, groups)),
    )
    page_output(path).write(page.encode())


def _thumbnail(source: ImageSource) -> str:
    image, buffer = open_image(source).copy(), io.BytesIO()
    image.thumbnail((THUMBNAIL, THUMBNAIL))
    image.save(buffer, "JPEG", quality=80)
    return "data:image/jpeg;base64," + base64.b64encode(buffer.getvalue()).decode()


def _lasting_path(image: ImageSource) -> str | None:
    """None for an image inside a table or an archive."""
    path = None if isinstance(image, dict) and image.get("bytes") else path_of(image)
    return os.path.abspath(path) if path and os.path.isfile(path) and not is_unpacked(Path(path)) else None
