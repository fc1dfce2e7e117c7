"""The files below a folder or in an archive, an account of those that were not used, and paths written as links."""

import atexit
import base64
import lzma
import os
import re
import shutil
import tarfile
import tempfile
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Set
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from urllib.parse import parse_qs, quote_from_bytes, unquote, unquote_to_bytes

from ..messages import counted, some, warn

IMAGE_SUFFIXES = {
    *(".avif", ".bmp", ".gif", ".heic", ".heif", ".hif", ".jfif", ".jp2", ".jpe", ".jpeg", ".jpg"),
    *(".pbm", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp"),
}
FILE_LINK = "file://"
#: An address with a scheme, or one on a Label Studio server.
LINK = re.compile(
    r"[a-z][\w+-]+://|/?data/(upload/|local-files/?\?)|/(tasks|projects|storage-data)/.*\?", re.IGNORECASE
)
#: These never hold anything of the user's, so no warning counts them.
SYSTEM_FILES = re.compile(
    r"\.ds_store|__macosx|(eh)?thumbs\.db|desktop\.ini|icon\r|\.ipynb_checkpoints|\.git|\.gitattributes"
    r"|(\._|~\$).*|.*:zone\.identifier",
    re.IGNORECASE,
)
#: Thumbnails, bins and snapshots. Plain words, such as `trash` and `recycled`, are somebody's classes.
SYSTEM_FOLDERS = re.compile(
    r"""[@#$~_]+(eadir|(syno)?recycle(\.bin)?|sharebin|trash|(recently-|share)?snapsho?ts?|thumb(nail)?s?|transcode|tmp)
    |@syno.* | \$av_\w+ | system\ volume\ information | lost\+found | lost\.dir | found\.\d{3} | (?-i:RECYCLER|THMBNL)
    |network\ trash\ folder | temporary\ items | thevolumesettingsfolder | backups\.backupdb | dfsrprivate
    |_gsdata_ | __pycache__ | paxheaders?(\.\w+)? | .*\.lrdata | \[originals\]""",
    re.IGNORECASE | re.VERBOSE,
)
SCRATCH_PREFIX = "peft-empl-"
ARCHIVE_SUFFIXES = (".zip", ".tar", ".tgz", ".gz", ".bz2", ".xz")
# Each compression has its own error, and a damaged index ends in a seek, a name or a method that makes no sense.
DAMAGE = (
    *(tarfile.TarError, zipfile.BadZipFile, zlib.error, lzma.LZMAError),
    *(EOFError, OSError, KeyError, ValueError, RuntimeError),
)


def is_image_name(name: str) -> bool:
    return os.path.splitext(name)[1].lower() in IMAGE_SUFFIXES


@dataclass(eq=False)
class Folder:
    """A folder's tree, listed once and in a fixed order."""

    path: Path
    files: list[Path] = field(default_factory=list)
    subfolders: list["Folder"] = field(default_factory=list)
    hidden: list[Path] = field(default_factory=list)
    leftovers: list[Path] = field(default_factory=list)

    @classmethod
    def scan(cls, path: Path, above: Set[Path] = frozenset()) -> "Folder":
        folder = cls(path)
        above = above | {path.resolve()}
        names = sorted(os.listdir(path), key=os.path.normcase)  # as paths sort, and many times as fast
        for entry in (path / name for name in names if not SYSTEM_FILES.fullmatch(name)):
            if entry.name.startswith("."):
                folder.hidden.append(entry)
            elif not os.path.isdir(entry):
                folder.files.append(entry)
            elif SYSTEM_FOLDERS.fullmatch(entry.name):
                folder.leftovers.append(entry)
            elif entry.resolve() not in above:  # else a link back to a folder that holds it
                try:
                    folder.subfolders.append(cls.scan(entry, above))
                except OSError as error:
                    warn(f"Passed over the folder {str(entry)!r}: {error.strerror}.")
        return folder

    @property
    def name(self) -> str:
        return self.path.name

    def tree(self) -> Iterator["Folder"]:
        yield self
        for subfolder in self.subfolders:
            yield from subfolder.tree()

    @cached_property
    def all_files(self) -> list[Path]:
        """At any depth."""
        return sorted(path for folder in self.tree() for path in folder.files)

    @cached_property
    def images(self) -> list[Path]:
        """At any depth."""
        return [path for path in self.all_files if is_image_name(path.name)]

    @cached_property
    def image_names(self) -> set[str]:
        """With and without their suffixes."""
        return {name for image in self.images for name in (image.name, image.stem)}

    def warn_of_unused(self, used: Iterable[Path]) -> None:
        """Name what was not read, in each subfolder that has any. A hidden or an empty folder counts as a file."""
        read = set(map(os.path.abspath, used))
        count, shown = 0, []
        for folder in self.tree():
            empty = [inner.path for inner in folder.subfolders if not (inner.files or inner.subfolders or inner.hidden)]
            unused = [path for path in (*folder.files, *folder.hidden, *empty) if os.path.abspath(path) not in read]
            names = sorted(str(path.relative_to(self.path)) for path in unused)
            shown += names if len(names) <= 3 else [f"{names[0]} and {len(names) - 1:,} beside it"]
            count += len(names)
        if count:
            listed = some(sorted(shown), 20)
            warn(f"Passed over {counted(count, 'file')} in {str(self.path)!r}: {listed}.")
        if leftovers := [path.relative_to(self.path) for folder in self.tree() for path in folder.leftovers]:
            warn(
                f"Passed over {counted(len(leftovers), 'folder')} that a drive or a system left in "
                f"{str(self.path)!r}: {some(leftovers)}."
            )


def absolute(path: Path) -> Path:
    """Without `..`, so that one file has one path. A link keeps its name where it can."""
    return path.resolve() if ".." in path.parts else path.absolute()


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(f"{str(path)!r} is not UTF-8 text; save it as UTF-8.") from error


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
