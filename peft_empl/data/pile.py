"""A pile of image files and its features, kept so that the next search reads no image again."""

import os
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from tqdm.auto import tqdm

from ..cache import TensorCache, digest
from .features import ImageEncoder
from .images import UnreadableImageError, images_in

#: A folder's features are kept in so many entries, so that a changed file has only one of them written again.
SHARDS = 64
#: A row of an entry is a file's stamp, with a number for each of its bytes, and then its feature.
STAMP_SIZE = 16
#: Part of each entry's key: raise it whenever `header_of` gives some files another cache key.
VERSION = "2"


@dataclass(frozen=True, eq=False)
class Pile:
    files: list[str]
    features: Tensor  # (files, size): raw
    #: Of the files that were left out.
    errors: list[UnreadableImageError]


def list_pile(paths: Sequence[str]) -> dict[str, str]:
    """Each image file once, in the order given, with the name of the group that it is cached in."""
    groups: dict[str, str] = {}
    seen: set[str] = set()
    for path in map(os.path.expanduser, paths):
        if not os.path.lexists(path):
            raise FileNotFoundError(f"There is no file or folder {path!r}.")
        if os.path.isdir(path):
            files, group = list(map(str, images_in(Path(path)))), os.path.abspath(path)
        else:  # as from a shell's pattern
            files, group = [path], os.path.join(os.path.dirname(os.path.abspath(path)), "*")
        for file in files:
            if (absolute := os.path.abspath(file)) not in seen:
                seen.add(absolute)
                groups[file] = group
    return groups


def read_pile(encoder: ImageEncoder, groups: Mapping[str, str]) -> Pile:
    """From the result of `list_pile`. Only new and changed files are read."""
    files, cache, model = list(groups), TensorCache("piles"), encoder.cache().folder.name
    shards: dict[tuple[str, int], list[int]] = defaultdict(list)
    for row, file in enumerate(files):
        shards[groups[file], int(digest([os.path.basename(file)]), 16) % SHARDS].append(row)
    entries = {digest([VERSION, model, group, f"\0{shard}"]): rows for (group, shard), rows in shards.items()}

    # Before any file is read, so that a change in between is noticed next time.
    stamps = [_stamp(file) for file in files]
    features, is_known = torch.empty(len(files), encoder.size), torch.zeros(len(files), dtype=torch.bool)
    kept_rows = {}
    for key, rows in entries.items():
        kept_stamps, kept = _unpacked(cache.get(key), encoder.size)
        found = [row for row in rows if stamps[row] in kept_stamps]
        features[found], is_known[found] = kept[[kept_stamps[stamps[row]] for row in found]], True
        kept_rows[key] = found if len(found) == len(kept) else None

    errors = _encode(encoder, files, (~is_known).nonzero()[:, 0].tolist(), features)
    for key, rows in entries.items():
        if (readable := [row for row in rows if row not in errors]) != kept_rows[key]:
            cache.put(key, _packed([stamps[row] for row in readable], features[readable]))

    readable = [row for row in range(len(files)) if row not in errors]
    for start in range(0, len(readable) if errors else 0, 1024):  # in place: a copy would double the memory
        rows = readable[start : start + 1024]
        features[start : start + len(rows)] = features[rows]
    return Pile([files[row] for row in readable], features[: len(readable)], [errors[row] for row in sorted(errors)])


def _encode(
    encoder: ImageEncoder, files: Sequence[str], rows: list[int], features: Tensor
) -> dict[int, UnreadableImageError]:
    """Fill in these rows of `features`, and return the errors of those that cannot be read."""
    errors: dict[int, UnreadableImageError] = {}
    with tqdm(total=len(rows), desc="Encoding", unit="image", delay=1) as bar:
        for batch in encoder.batches((files[row] for row in rows), cache_all=True) if rows else ():
            # One such row would spoil the pile's mean, and with it every score.
            if not batch.features.isfinite().all():
                raise FloatingPointError("The base model gives features that are not finite; load it in float32.")
            features[[rows[place] for place in batch.rows]] = batch.features
            errors |= {rows[place]: error for place, error in batch.errors.items()}
            bar.update(len(batch.rows) + len(batch.errors))
    return errors


def _stamp(file: str) -> bytes:
    """The time of the last change of status counts too: files from one archive may share their size and their time."""
    try:
        stat = os.stat(file)
    except OSError:  # reading it will name the cause
        return os.urandom(STAMP_SIZE)
    return bytes.fromhex(digest([f"{os.path.abspath(file)}\0{stat.st_size} {stat.st_mtime_ns} {stat.st_ctime_ns}"]))


def _packed(stamps: Sequence[bytes], features: Tensor) -> Tensor:
    numbers = np.frombuffer(b"".join(stamps), dtype=np.uint8).reshape(-1, STAMP_SIZE)
    return torch.cat([torch.tensor(numbers).float(), features], 1)


def _unpacked(entry: Tensor | None, size: int) -> tuple[dict[bytes, int], Tensor]:
    """Each stamp's row, and the features."""
    rows = (torch.empty(0) if entry is None else entry).view(-1, STAMP_SIZE + size)
    stamps = rows[:, :STAMP_SIZE].to(torch.uint8).numpy()
    return {stamp.tobytes(): row for row, stamp in enumerate(stamps)}, rows[:, STAMP_SIZE:]
