"""A disk cache of float32 tensors that several runs can share."""

import os
import shutil
import stat
import uuid
import warnings
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import numpy as np
import torch
import xxhash
from huggingface_hub.constants import HF_HOME
from torch import Tensor

CHECKSUM_BYTES = 8
SECTIONS = ("images", "texts", "spectra", "towers", "responses")

_reported: set[Path] = set()


def cache_root() -> Path:
    return Path(os.environ.get("PEFT_EMPL_CACHE") or Path(HF_HOME) / "peft-empl").expanduser()


def cache_size() -> tuple[int, int]:
    """The number of entries, and the bytes that they and their folders take on the disk."""
    found = [path.stat() for name in SECTIONS for path in (cache_root() / name).rglob("*")]
    sizes = [512 * entry.st_blocks if hasattr(entry, "st_blocks") else entry.st_size for entry in found]
    return sum(stat.S_ISREG(entry.st_mode) for entry in found), sum(sizes)


def clear_cache() -> None:
    # Only our own folders: PEFT_EMPL_CACHE may name a folder that holds other things too.
    for name in SECTIONS:
        if (cache_root() / name).exists():
            shutil.rmtree(cache_root() / name)


def warn_of_no_cache(error: Exception) -> None:
    if (root := cache_root()) not in _reported:
        _reported.add(root)
        cause = getattr(error, "strerror", None) or type(error).__name__
        warnings.warn(f"Cannot write to the cache {str(root)!r} ({cause}); going on.", stacklevel=2)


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
        checksum, values = content[:CHECKSUM_BYTES], content[CHECKSUM_BYTES:]
        if checksum != xxhash.xxh3_64_digest(values):
            return None
        return torch.tensor(np.frombuffer(values, dtype="<f4"))

    def put(self, key: str, tensor: Tensor) -> None:
        values = tensor.detach().float().cpu().numpy().astype("<f4").tobytes()
        path = self._path(key)
        draft = path.with_name(f".{uuid.uuid4().hex}")
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            draft.write_bytes(xxhash.xxh3_64_digest(values) + values)
            draft.replace(path)
        except OSError as error:
            warn_of_no_cache(error)
        finally:
            with suppress(OSError):
                draft.unlink()

    def _path(self, key: str) -> Path:
        return self.folder / key[:2] / key
