"""Single files that the user names: a table of answers, a review page, a plot."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import torch
from torch import Tensor

from .cache import TensorCache, digest
from .writing import AnyPath, check_replaceable, locked, real_path, remove_drafts, replacing


@dataclass(frozen=True)
class Output:
    """It replaces an earlier output of its kind, unless that has been edited.

    A corrected label leaves no trace in a table, so the cache keeps a checksum of what was last written to each path.
    Where it has none, the file's form decides.
    """

    name: AnyPath
    kind: str
    has_our_form: Callable[[bytes], object]

    @property
    def path(self) -> Path:
        return real_path(self.name)

    def check(self) -> None:
        """Call it before the work. `open` checks again."""
        written = TensorCache("outputs").get(self._key)
        is_ours = self.has_our_form if written is None else lambda content: _checksum(content).equal(written)
        check_replaceable(self.name, self.kind, is_ours)

    @contextmanager
    def open(self) -> Iterator[BinaryIO]:
        with locked(self.path):
            self.check()
            remove_drafts(self.path)
            with replacing(self.path) as file:
                yield file
                self.check()  # a long run leaves time for an edit
            TensorCache("outputs").put(self._key, _checksum(self.path.read_bytes()))

    def write(self, content: bytes) -> None:
        with self.open() as file:
            file.write(content)

    @property
    def _key(self) -> str:
        return digest([str(self.path)])


def page_output(name: AnyPath) -> Output:
    return Output(
        name, "a review page", lambda content: b"<title>Review of " in content and b"corrected.csv" in content
    )


def plot_output(name: AnyPath) -> Output:
    return Output(name if Path(name).suffix else f"{name}.png", "a plot", lambda content: b"Matplotlib" in content)


def save_plot(figure: Any, name: AnyPath) -> None:
    with (output := plot_output(name)).open() as file:
        figure.savefig(file, format=Path(output.name).suffix[1:].lower())


def _checksum(content: bytes) -> Tensor:
    return torch.tensor(list(bytes.fromhex(digest([content]))), dtype=torch.float32)
