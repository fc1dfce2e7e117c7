"""Single files that the user names: a table of answers, a review page, a plot."""

import codecs
import csv
import hashlib
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import chain
from pathlib import Path
from typing import BinaryIO

import xxhash

from .writing import AnyPath, check_writable, locked, real_path, remove_drafts, replacing


class Output:
    """It replaces only what we wrote and nobody has edited, as a checksum in a hidden file beside it tells.

    It is checked when it is made, before the work, and again when it is written.
    """

    def __init__(self, name: AnyPath, overwrite: bool = False) -> None:
        self.name, self.overwrite = os.fspath(name), overwrite
        self.path = real_path(name)
        self._checksum_file = self.path.with_name(f".{self.path.name}.checksum")
        self.check()

    def check(self) -> None:
        check_writable(self.path.parent)
        if self.path.exists() and not self.path.is_file():
            raise FileExistsError(f"{self.name!r} is not a file; use another name.")
        if self.overwrite or not self.path.exists() or not self.path.stat().st_size:
            return
        if not self._checksum_file.exists() or self._checksum_file.read_bytes() != self._checksum():
            raise FileExistsError(f"{self.name!r} is not as we wrote it, so it stays; use another name or --overwrite.")

    def write(self, content: bytes) -> None:
        with self.writing() as file:
            file.write(content)

    @contextmanager
    def writing(self) -> Iterator[BinaryIO]:
        with locked(self.path):
            self.check()
            remove_drafts(self.path)
            remove_drafts(self._checksum_file)
            with replacing(self.path) as file:
                yield file
            with replacing(self._checksum_file) as file:
                file.write(self._checksum())

    def _checksum(self) -> bytes:
        with self.path.open("rb") as file:
            return hashlib.file_digest(file, xxhash.xxh3_64).hexdigest().encode()  # type: ignore[arg-type]


class TableOutput(Output):
    formats = "CSV"

    def __init__(self, name: AnyPath, overwrite: bool = False) -> None:
        self.suffix = Path(name).suffix.lower()
        if self.suffix[1:] not in self.formats.lower().split(" or "):
            raise ValueError(f"`output` is written as {self.formats}, and {os.fspath(name)!r} has another ending.")
        super().__init__(name, overwrite)

    def write_csv(self, header: Iterable[str], rows: Iterable[Iterable[str]]) -> None:
        with self.writing() as file:
            # The byte order mark tells a spreadsheet that this is UTF-8.
            csv.writer(codecs.getwriter("utf-8-sig")(file, "backslashreplace")).writerows(chain([header], rows))
