"""The files below a folder, and an account of those that were not used."""

import atexit
import os
import re
import shutil
import tempfile
import warnings
from collections.abc import Iterable, Iterator, Set
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from ..messages import counted, some

IMAGE_SUFFIXES = {
    *(".avif", ".bmp", ".gif", ".heic", ".heif", ".hif", ".jfif", ".jp2", ".jpe", ".jpeg", ".jpg"),
    *(".pbm", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp"),
}
SCRATCH_PREFIX = "peft-empl-"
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
        folder, above = cls(path), above | {path.resolve()}
        for entry in _own_entries(path):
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
                    warnings.warn(f"Passed over the folder {str(entry)!r}: {error.strerror}.", stacklevel=2)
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

    def warn_of_unused(self, used: Iterable[Path]) -> None:
        """Name what was not read, in each subfolder that has any. A hidden or an empty folder counts as a file."""
        read = set(map(os.path.abspath, used))
        groups, leftovers = [], []
        for folder in self.tree():
            empty = [inner.path for inner in folder.subfolders if not (inner.files or inner.subfolders or inner.hidden)]
            unused = [path for path in (*folder.files, *folder.hidden, *empty) if os.path.abspath(path) not in read]
            groups += [sorted(path.relative_to(self.path) for path in unused)] if unused else []
            leftovers += [path.relative_to(self.path) for path in folder.leftovers]
        if groups:
            shown = [
                name
                for paths in sorted(groups)
                for name in (paths if len(paths) <= 3 else [f"{paths[0]} and {len(paths) - 1:,} beside it"])
            ]
            count = counted(sum(map(len, groups)), "file")
            warnings.warn(f"Passed over {count} in {str(self.path)!r}: {some(shown, 20)}.", stacklevel=2)
        if leftovers:
            warnings.warn(
                f"Passed over {counted(len(leftovers), 'folder')} that a drive or a system left in "
                f"{str(self.path)!r}: {some(leftovers)}.",
                stacklevel=2,
            )


def absolute(path: Path) -> Path:
    """Without `..`, so that one file has one path. A link keeps its name where it can."""
    return path.resolve() if ".." in path.parts else path.absolute()


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(f"{str(path)!r} is not UTF-8 text; save it as UTF-8.") from error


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


def _own_entries(folder: Path) -> list[Path]:
    names = sorted(os.listdir(folder), key=os.path.normcase)  # as paths sort, and many times as fast
    return [folder / name for name in names if not SYSTEM_FILES.fullmatch(name)]
