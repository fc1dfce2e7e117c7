"""How everything is written: a file is replaced whole or not at all, and it keeps its mode."""

import os
import re
import shutil
import sys
import tempfile
import threading
import uuid
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

import xxhash
from filelock import FileLock, Timeout

from .messages import printable

AnyPath = str | os.PathLike[str]

#: A complete set of files waits here while they move into place, so that a kill in between loses nothing.
PENDING = ".pending"
#: It marks `PENDING` as ours, and lists the names to remove before the first file moves.
JOURNAL = ".journal"
DRAFT = re.compile(r"\.draft-[0-9a-f]{8}-[0-9a-f]{32}")
SECONDS_BEFORE_NOTICE = 5

#: One for each process, thread and path. Its owner may take it again while it holds it.
_locks: dict[tuple[int, int, str], FileLock] = {}


def checksum(content: bytes | str) -> str:
    return xxhash.xxh3_64_hexdigest(content.encode(errors="surrogatepass") if isinstance(content, str) else content)


def check_writable(folder: AnyPath) -> None:
    """Fail now, not after the work whose result goes there."""
    path = Path(folder).expanduser().absolute()
    existing = next((parent for parent in (path, *path.parents) if os.path.lexists(parent)), None)
    if existing is None:
        raise FileNotFoundError(f"Cannot save to {os.fspath(folder)!r}: there is no drive {path.anchor!r}.")
    if not existing.is_dir() or not os.access(existing, os.W_OK):
        raise OSError(f"Cannot save to {os.fspath(folder)!r}: {str(existing)!r} is not a writable folder.")


def real_path(path: AnyPath) -> Path:
    return Path(os.path.realpath(os.path.expanduser(path)))


@contextmanager
def locked(path: AnyPath) -> Iterator[None]:
    """One writer at a time on this machine. A change in place holds this from its read to its write; it may nest."""
    key = checksum(f"{os.path.normcase(real_path(path))} {Path.home()}")
    # The lock lies elsewhere, so that it is never uploaded with a folder.
    lock = FileLock(Path(tempfile.gettempdir(), f"peft-empl-{key}.lock"), thread_local=False)
    lock = _locks.setdefault((os.getpid(), threading.get_ident(), key), lock)
    try:
        lock.acquire(SECONDS_BEFORE_NOTICE)
    except Timeout:
        print(f"Waiting for another run that writes to {printable(os.fspath(path))}", file=sys.stderr, flush=True)
        lock.acquire()
    try:
        yield
    finally:
        lock.release()


@contextmanager
def drafting(path: Path) -> Iterator[Path]:
    """A free name beside `path`. Whatever still has it at the end is removed.

    Not `tempfile`'s: what it makes is its owner's alone, and on Windows stays so after a move.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(_draft_prefix(path) + uuid.uuid4().hex)
    try:
        yield draft
    finally:
        _remove(draft)


def remove_drafts(path: Path) -> None:
    """Those that a killed run left. The caller holds the lock."""
    for draft in path.parent.glob(_draft_prefix(path) + "*"):
        _remove(draft)


@contextmanager
def replacing(path: Path, durable: bool = True) -> Iterator[BinaryIO]:
    """A file that takes this name once the block has ended without an error. A `durable` one survives a power cut."""
    with drafting(path) as draft:
        with _new_file(draft, path, durable) as file:
            yield file
        draft.replace(path)


def write_together(folder: AnyPath, files: Mapping[str, bytes], remove: Collection[str] = ()) -> None:
    """Replace all the files or none, for a reader that asks `current`. Other files in the folder stay.

    The names in `remove` go before any new file comes, so no reader at all finds one of them beside a new file.
    """
    check_writable(folder)
    path = Path(folder).expanduser()
    with locked(path):
        _finish_pending(path)  # of a run that was killed
        remove_drafts(path / PENDING)
        with drafting(path / PENDING) as draft:
            for name, content in {**files, JOURNAL: "\n".join(remove).encode()}.items():
                (draft / name).parent.mkdir(parents=True, exist_ok=True)
                with _new_file(draft / name, path / name, durable=True) as file:
                    file.write(content)
            draft.rename(path / PENDING)
        _finish_pending(path)


def current(folder: Path, name: str) -> Path:
    """Where the last complete `write_together` has this file."""
    return waiting if (waiting := folder / PENDING / name).is_file() else folder / name


@contextmanager
def _new_file(path: Path, like: Path, durable: bool) -> Iterator[BinaryIO]:
    with open(path, "xb") as file:
        if like.is_file():  # before the content, which may be private
            if sys.platform != "win32":
                for owner in ((-1, like.stat().st_gid), (like.stat().st_uid, -1)):
                    with suppress(OSError):
                        os.chown(path, *owner)
            with suppress(OSError):  # a FAT drive or a share may have no modes
                shutil.copymode(like, path)
        yield file
        if durable:
            file.flush()
            os.fsync(file.fileno())


def _finish_pending(folder: Path) -> None:
    pending, journal = folder / PENDING, folder / PENDING / JOURNAL
    if not pending.exists():
        return
    if journal.exists():
        for path in (real_path(folder) / name for name in journal.read_text().splitlines()):
            if real_path(path.parent).is_relative_to(real_path(folder)):  # the journal may be a stranger's
                path.unlink(missing_ok=True)
                with suppress(OSError):  # unless it holds more
                    path.parent.rmdir()
        journal.write_text("")  # from here on, those names may be the new files
        waiting = [path.relative_to(pending) for path in pending.rglob("*") if path.is_file() and path != journal]
        # A config goes last, so that it can still be found here once the weights that it describes have moved.
        for file in sorted(waiting, key=lambda file: ("config" in file.name, -len(file.parts), file)):
            (folder / file).parent.mkdir(exist_ok=True)
            (pending / file).replace(folder / file)
        for emptied in set(pending.iterdir()) - {journal}:
            emptied.rmdir()
        journal.unlink()
    elif any(pending.iterdir()):
        raise FileExistsError(f"{str(pending)!r} is not ours, and saving needs that name; use another folder.")
    pending.rmdir()


def _draft_prefix(path: Path) -> str:
    return f".draft-{checksum(path.name)[:8]}-"


def _remove(draft: Path) -> None:
    with suppress(OSError):
        if draft.is_dir():
            shutil.rmtree(draft)
        else:
            draft.unlink()
