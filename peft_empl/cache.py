"""A disk cache of float32 tensors that several runs can share."""

import os
import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import numpy as np
import torch
import xxhash
from huggingface_hub.constants import HF_HOME
from torch import Tensor

from .messages import warn
from .writing import DRAFT, replacing

CHECKSUM_BYTES = 8
SECTIONS = ("images", "texts", "spectra", "towers", "responses", "piles")
# PEFT_EMPL_CACHE may name a folder that has the user's own `images/`, so a file is ours only by its whole path.
_KEY = "[0-9a-f]{32}"
_OUR_PATHS = re.compile(
    rf"(images/{_KEY}|(?!images/)\w+)/(?P<start>[0-9a-f]{{2}})/((?=(?P=start)){_KEY}|{DRAFT.pattern})"
    rf"|towers/({_KEY}|{DRAFT.pattern})/tower\.(xml|bin|onnx|onnx\.data)"
)


def cache_root() -> Path:
    return Path(os.environ.get("PEFT_EMPL_CACHE") or Path(HF_HOME) / "peft-empl").expanduser()


def cache_size() -> tuple[int, int]:
    """The number of entries, and the bytes that they and their folders take on the disk."""
    files, size = _entries(), 0
    for path in {*files, *(file.parent for file in files)}:
        with suppress(FileNotFoundError):  # another run's draft
            size += 512 * found.st_blocks if hasattr(found := path.stat(), "st_blocks") else found.st_size
    return len(files), size


def clear_cache() -> None:
    """Remove the entries, and the folders that this empties."""
    root = cache_root()
    for file in _entries():
        file.unlink(missing_ok=True)
        with suppress(OSError):
            for folder in file.relative_to(root).parents[:-1]:
                (root / folder).rmdir()


def _entries() -> list[Path]:
    root = cache_root()
    paths = (path for section in SECTIONS for path in (root / section).rglob("*"))
    return [path for path in paths if _OUR_PATHS.fullmatch(path.relative_to(root).as_posix()) and path.is_file()]


def warn_of_no_cache(error: Exception) -> None:
    cause = getattr(error, "strerror", None) or type(error).__name__
    warn(f"Cannot write to the cache {str(cache_root())!r} ({cause}); going on.")


def digest(pieces: Iterable[Tensor | bytes | str]) -> str:
    """A cache key that changes with any of the pieces."""
    state = xxhash.xxh3_128()
    for piece in pieces:
        if isinstance(piece, Tensor):
            state.update(f"{piece.dtype}{tuple(piece.shape)}".encode())
            state.update(piece.detach().cpu().contiguous().flatten().view(torch.uint8).numpy().data)
        else:
            state.update(piece.encode(errors="surrogatepass") if isinstance(piece, str) else piece)
    return state.hexdigest()


class TensorCache:
    """One file per flat tensor. A missing or damaged entry reads as None, and one that cannot be written is dropped."""

    def __init__(self, *folders: str) -> None:
        self.folder = cache_root().joinpath(*folders)

    def get(self, key: str) -> Tensor | None:
        try:
            content = self._path(key).read_bytes()
        except OSError:
            return None
        values = memoryview(content)[CHECKSUM_BYTES:]
        is_whole = content[:CHECKSUM_BYTES] == xxhash.xxh3_64_digest(values)
        return torch.tensor(np.frombuffer(values, dtype="<f4")) if is_whole else None

    def put(self, key: str, tensor: Tensor) -> None:
        values = tensor.detach().float().cpu().numpy().astype("<f4").tobytes()
        try:
            with replacing(self._path(key), durable=False) as file:
                file.write(xxhash.xxh3_64_digest(values) + values)
        except OSError as error:
            warn_of_no_cache(error)

    def _path(self, key: str) -> Path:
        return self.folder / key[:2] / key
