"""Paths that are written as links."""

import base64
import os
import re
from contextlib import suppress
from urllib.parse import parse_qs, quote_from_bytes, unquote, unquote_to_bytes

from .files import is_image_name

FILE_LINK = "file://"
#: An address with a scheme, or one on a Label Studio server.
LINK = re.compile(
    r"[a-z][\w+-]+://|/?data/(upload/|local-files/?\?)|/(tasks|projects|storage-data)/.*\?", re.IGNORECASE
)


def path_in(cell: str) -> str:
    """The path that a cell names, with forward slashes and without a link's escapes and signature."""
    if LINK.match(cell):
        path, _, query = cell.partition("?")
        fields = {name: values[0] for name, values in parse_qs(query.replace("+", "%2B")).items()}
        if "fileuri" in fields:  # Label Studio's link to cloud storage
            with suppress(ValueError):
                return path_in(base64.urlsafe_b64decode(fields["fileuri"] + "==").decode())
        cell = fields.get("d") or fields.get("filepath") or unquote(path.removeprefix(FILE_LINK))
    return cell.replace("\\", "/")


def names_an_image(cell: str) -> bool:
    return is_image_name(cell) or is_image_name(path_in(cell))


def to_stored(path: os.PathLike[str]) -> str:
    """The path as a `Dataset` can hold it. Its text must be UTF-8, so any other name becomes a link."""
    text = os.fspath(path)
    return FILE_LINK + quote_from_bytes(os.fsencode(text)) if re.search("[\ud800-\udfff]", text) else text


def from_stored(text: str) -> str:
    return os.fsdecode(unquote_to_bytes(text.removeprefix(FILE_LINK))) if text.startswith(FILE_LINK) else text
