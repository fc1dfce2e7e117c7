"""Single files that the user names: a table of answers, a review page, a plot."""

import csv
import io
import os
from collections.abc import Iterable
from pathlib import Path

from .writing import AnyPath, check_writable, checksum, locked, real_path, remove_drafts, replacing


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
        if self.overwrite or not self.path.exists() or not (content := self.path.read_bytes()):
            return
        if not self._checksum_file.exists() or self._checksum_file.read_bytes() != checksum(content).encode():
            raise FileExistsError(f"{self.name!r} is not as we wrote it, so it stays; use another name or --overwrite.")

    def write(self, content: bytes) -> None:
        with locked(self.path):
            self.check()
            for path, written in {self.path: content, self._checksum_file: checksum(content).encode()}.items():
                remove_drafts(path)
                with replacing(path) as file:
                    file.write(written)


class TableOutput(Output):
    def __init__(self, name: AnyPath, overwrite: bool = False) -> None:
        if Path(name).suffix.lower() != ".csv":
            raise ValueError(f"`output` is written as CSV, so {os.fspath(name)!r} must end in .csv.")
        super().__init__(name, overwrite)
        self._text = io.StringIO()

    def add(self, row: Iterable[str]) -> None:
        csv.writer(self._text).writerow(row)

    def save(self) -> None:
        # The byte order mark tells a spreadsheet that this is UTF-8.
        self.write(self._text.getvalue().encode("utf-8-sig", "backslashreplace"))
