"""Zips and tars, unpacked into a scratch folder."""

import atexit
import lzma
import os
import shutil
import tarfile
import tempfile
import zipfile
import zlib
from pathlib import Path

SCRATCH_PREFIX = "peft-empl-"
ARCHIVE_SUFFIXES = (".zip", ".tar", ".tgz", ".gz", ".bz2", ".xz")
# Each compression has its own error, and a damaged index ends in a seek, a name or a method that makes no sense.
DAMAGE = (
    *(tarfile.TarError, zipfile.BadZipFile, zlib.error, lzma.LZMAError),
    *(EOFError, OSError, KeyError, ValueError, RuntimeError),
)


def scratch_folder() -> Path:
    """A new folder that lasts as long as the process."""
    folder = tempfile.mkdtemp(prefix=SCRATCH_PREFIX)
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return Path(folder)


def unpack(archive: Path) -> Path | None:
    """None if it is no archive. Unpacked anew for each run, so that a replaced one never gives its old contents."""
    folder = scratch_folder() / archive.name
    folder.mkdir()
    try:
        if tarfile.is_tarfile(archive):
            _unpack_tar(archive, folder)
        elif zipfile.is_zipfile(archive):
            _unpack_zip(archive, folder)
        elif archive.suffix.lower() in ARCHIVE_SUFFIXES:
            raise ValueError("it is cut short, or no zip or tar")
        else:
            return None
    except DAMAGE as error:
        raise ValueError(f"Cannot unpack {str(archive)!r}: {error}") from error
    return folder


def path_inside(path: Path) -> str | None:
    """An unpacked file's path in its archive. None for any other file."""
    for folder in path.parents:
        if folder.parent.name.startswith(SCRATCH_PREFIX) and folder.parent.parent == Path(tempfile.gettempdir()):
            return path.relative_to(folder).as_posix()
    return None


def _unpack_zip(archive: Path, folder: Path) -> None:
    try:  # macOS writes names in UTF-8 and does not say so
        zipped = zipfile.ZipFile(archive, metadata_encoding="utf-8")
    except UnicodeDecodeError:
        zipped = zipfile.ZipFile(archive)
    with zipped:
        for member in zipped.infolist():
            member.filename = member.filename.replace("\\", "/")  # as PowerShell writes them
            zipped.extract(member, folder)


def _unpack_tar(archive: Path, folder: Path) -> None:
    """Member by member: `extractall` is safe only with a filter, which Python has from 3.11.4 on."""

    def inside(name: str) -> Path:
        path = folder / name.lstrip("/")
        if not Path(os.path.realpath(path)).is_relative_to(os.path.realpath(folder)):
            raise ValueError(f"{name!r} leads out of the archive")
        return path

    links = []
    with tarfile.open(archive) as tar:
        for member in tar:
            target = inside(member.name)
            (target if member.isdir() else target.parent).mkdir(parents=True, exist_ok=True)
            if member.issym():
                links.append(member)
            elif content := tar.extractfile(member):
                with target.open("wb") as file:
                    shutil.copyfileobj(content, file)
        # A header that is cut short or garbled ends the loop as the closing block of zeros does.
        tar.fileobj.seek(tar.offset)
        if tar.fileobj.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
            raise ValueError("it is cut short or damaged")
        while tar.fileobj.read(2**20):  # gzip checks its sum at the end
            pass
    for link in links:  # last, so that no file is written through one
        inside(link.name).symlink_to(link.linkname)
    for link in links:
        inside(link.name)
