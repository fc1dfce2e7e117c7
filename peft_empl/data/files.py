"""The files below a folder or in an archive, and an account of those that were not used."""

import atexit
import os
import shutil
import tarfile
import tempfile
import warnings
import zipfile
from collections.abc import Iterator, Set
from pathlib import Path

from ..messages import counted, some

IMAGE_SUFFIXES = {
    *(".avif", ".bmp", ".gif", ".heic", ".heif", ".jfif", ".jp2", ".jpe", ".jpeg", ".jpg"),
    *(".pbm", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp"),
}
SCRATCH_PREFIX = "peft-empl-"
SYSTEM_FILES = {".ds_store", "__macosx", "thumbs.db", "desktop.ini", ".ipynb_checkpoints", ".git", ".gitattributes"}


def is_image_name(name: str) -> bool:
    return os.path.splitext(name)[1].lower() in IMAGE_SUFFIXES


def entries(folder: Path) -> list[Path]:
    """What a folder shows: neither hidden files nor those that a system leaves behind."""
    return [path for path in _own_entries(folder) if not path.name.startswith(".")]


def walk(folder: Path, above: Set[Path] = frozenset()) -> Iterator[Path]:
    """Every file at any depth, in a fixed order. A hidden or an empty folder stands for itself."""
    if (real := folder.resolve()) in above:  # a link back to a folder that holds it
        return
    for path in _own_entries(folder):
        if path.is_dir() and not path.name.startswith(".") and _own_entries(path):
            yield from walk(path, above | {real})
        else:
            yield path


def find_images(folder: Path) -> list[Path]:
    return [path for path in walk(folder) if is_image_name(path.name) and path.name[0] != "." and not path.is_dir()]


def warn_of_unused(folder: Path, used: Set[Path]) -> None:
    """Name what lies below the folder and was not read. Each subfolder that holds such files is named."""
    used = {Path(os.path.abspath(path)) for path in used}
    groups: dict[Path, list[Path]] = {}
    for path in walk(folder):
        if Path(os.path.abspath(path)) not in used:
            groups.setdefault(path.parent, []).append(path.relative_to(folder))
    if not groups:
        return
    shown = [
        name
        for paths in groups.values()
        for name in (paths if len(paths) <= 3 else [f"{paths[0]} and {len(paths) - 1:,} beside it"])
    ]
    count = counted(sum(map(len, groups.values())), "file")
    warnings.warn(f"Passed over {count} in {str(folder)!r}: {some(shown, 20)}.", stacklevel=2)


def scratch_folder() -> Path:
    """A new folder that lasts as long as the process."""
    folder = tempfile.mkdtemp(prefix=SCRATCH_PREFIX)
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return Path(folder)


def is_unpacked(path: Path) -> bool:
    """Whether the file lies in a scratch folder."""
    return any(
        folder.name.startswith(SCRATCH_PREFIX) and folder.parent == Path(tempfile.gettempdir())
        for folder in path.parents
    )


def is_archive(path: Path) -> bool:
    return tarfile.is_tarfile(path) or zipfile.is_zipfile(path)


def unpack(archive: Path) -> Path:
    """Unpacked anew for each run, so that a replaced archive never gives its old contents."""
    folder = scratch_folder() / archive.name
    folder.mkdir()
    try:
        if tarfile.is_tarfile(archive):
            with tarfile.open(archive) as tar:
                tar.extractall(folder, filter="data")
        else:
            with _open_zip(archive) as zipped:
                for member in zipped.infolist():
                    member.filename = member.filename.replace("\\", "/")  # as PowerShell writes them
                    zipped.extract(member, folder)
    except (tarfile.TarError, zipfile.BadZipFile, EOFError, RuntimeError) as error:
        raise ValueError(f"Cannot unpack {str(archive)!r}: {error}") from error
    return folder


def _open_zip(archive: Path) -> zipfile.ZipFile:
    try:  # macOS writes names in UTF-8 and does not say so
        return zipfile.ZipFile(archive, metadata_encoding="utf-8")
    except UnicodeDecodeError:
        return zipfile.ZipFile(archive)


def _own_entries(folder: Path) -> list[Path]:
    paths = sorted(folder.iterdir())
    return [path for path in paths if path.name.lower() not in SYSTEM_FILES and not path.name.startswith(("._", "~$"))]
