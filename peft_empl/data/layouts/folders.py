"""What folders' names say: which are splits, which are classes, and which only store images."""

import re
from collections.abc import Set
from pathlib import Path

from datasets import Dataset

from ...messages import counted, some, warn
from ..columns import ReadOptions, plain
from ..files import Folder, to_stored
from ..tables import TABLE_SUFFIXES
from ..words import NONE_OF_THESE, NOT_LABELLED, SPLIT_NAMES, UNSURE, by_split, split_in, unescaped, words_in

#: Folders by these names hold a dataset's files, and are not a class of it.
CONTAINERS = ("images", "imgs", "data", "dataset", "jpegimages")
STORAGE_WORDS = {
    *CONTAINERS,
    *SPLIT_NAMES,
    *("image", "img", "photos", "pictures", "files", "frames", "jpg", "jpeg", "png", "raw", "obj", "default", "dcim"),
    *("batch", "part", "chunk", "shard", "folder", "set", "seg", "upload", "uploads", "export"),
}
#: A numbered batch, a date, or a camera's `100CANON`.
BATCH = re.compile(
    r"(.*[\W_])?(batch|part|chunk|shard|day|week|session|shoot|roll|cam|camera|disk)[\W_]*\d+"
    r"|(19|20)\d\d([-_.]?[01]\d([-_.]?[0-3]\d)?)?|(?-i:[1-9]\d\d[A-Z_][A-Z_\d]{4})",
    re.IGNORECASE,
)
#: Where labelling tools and people put the images that have no label.
UNLABELLED_FOLDERS = ("nolabel", "nolabels", "unlabelled", "unlabeled", "untagged", "unannotated")
LIST_NAME = re.compile(r".*(annotation|label|list|train|val|test).*\.txt", re.IGNORECASE)
ANNOTATION_SUFFIXES = (*TABLE_SUFFIXES, ".txt", ".xml", ".yaml", ".yml", ".mat")


def only_stores(name: str) -> bool:
    words = words_in(name)
    return bool(BATCH.fullmatch(name)) or (bool(words) and set(words) <= STORAGE_WORDS)


def wrapped(folder: Folder) -> Folder | None:
    """The one subfolder that holds the dataset, as in `seg_train/seg_train`, `data/images` or `export/train`."""
    inner = _with_data(folder)
    if len(inner) != 1 or not (_tables_in(inner[0]) or inner[0].subfolders):
        return None
    names = [one.name for one in _with_data(inner[0])] + [path.stem for path in inner[0].files]
    is_wrapper = inner[0].name.lower() in (folder.name.lower(), *CONTAINERS) or "train" in map(split_in, names)
    return inner[0] if is_wrapper or any(name.lower() in (*CONTAINERS, "metadata") for name in names) else None


def split_folders(folder: Folder, has_training_rows: bool = False) -> dict[str, Folder]:
    """A folder named "train" is a split if it holds classes or a table, and a class if it holds only the images."""
    subfolders = _with_data(folder)
    named = {inner.name: inner for inner in subfolders if split_in(inner.name)}
    structure = [_structure(inner) for inner in named.values()]
    all_named = len(named) == len(subfolders) and any(structure)
    return by_split(named) if all_named or has_training_rows or max(structure, default=0) > 1 else {}


def class_folders(folder: Folder) -> list[Folder]:
    found = [inner for inner in folder.subfolders if inner.images]
    return [] if len(found) == 1 and found[0].name.lower() in CONTAINERS else found


def classes_by_folder(folder: Folder) -> dict[Path, str]:
    """Each image's class, if there were no label files."""
    if inner := list(split_folders(folder).values()) or list(filter(None, [wrapped(folder)])):
        return {image: name for one in inner for image, name in classes_by_folder(one).items()}
    return {image: unescaped(one.name) for one in class_folders(folder) for image in one.images}


def read_classes(folder: Folder, options: ReadOptions, taken: Set[Path]) -> Dataset | None:
    """A row for each image in a class's folder, but for those that a label file has `taken`."""
    classes = [inner for inner in class_folders(folder) if not taken >= set(inner.images)]
    if taken:
        classes = [inner for inner in classes if not split_in(inner.name) or taken.isdisjoint(inner.images)]
    if len(classes) < (2 if taken else 1):
        return None
    _check_names(folder, classes)
    _check_subfolders(classes)
    labels = {inner: _label_of(inner, options.as_tags) for inner in classes}
    pairs = [(image, labels[inner]) for inner in classes for image in inner.images if image not in taken]
    return Dataset.from_dict({"image": [to_stored(image) for image, _ in pairs], "label": [one for _, one in pairs]})


def _label_of(folder: Folder, as_tags: bool) -> str | list[str] | None:
    if to_stored(Path(folder.name)) != folder.name:
        raise ValueError(f"The name of the class folder {str(folder.path)!r} is not UTF-8; rename it.")
    if folder.name == NONE_OF_THESE and as_tags:
        return []
    if folder.name in (UNSURE, NONE_OF_THESE) or plain(folder.name) in UNLABELLED_FOLDERS:
        size = counted(len(folder.images), "image")
        warn(f"The folder {folder.name!r} ({size}) is no class; rename it if it is one.")
        return None if as_tags else NOT_LABELLED
    return [unescaped(folder.name)] if as_tags else unescaped(folder.name)


def _check_names(folder: Folder, classes: list[Folder]) -> None:
    names = [inner.name for inner in classes]
    all_store = all(map(only_stores, names))
    if all_store and (tables := [path for inner in classes for path in _tables_in(inner)]):
        raise ValueError(
            f"The folders {some(names, 3)} look like batches, but label files such as {str(tables[0])!r} do not join. "
            "Each batch needs one, with the same columns; pass one as the dataset to see how it reads."
        )
    if containers := [name for name in names if plain(name) in CONTAINERS]:
        raise ValueError(
            f"The folder {containers[0]!r} in {str(folder.path)!r} would be taken for a class. Pass the folder that "
            "holds the classes, or rename it if it is one."
        )
    if doubtful := [name for name in names if all_store or plain(name) == "unsorted"]:
        warn(f"These folders in {str(folder.path)!r} are taken for classes, which they may not be: {some(doubtful)}.")


def refuse_unread_labels(folder: Folder, has_classes: bool) -> None:
    """For a folder in which no label file was read. `train` and `val` beside annotations are not two classes."""
    unread = some((path.relative_to(folder.path) for path in folder.all_files if _may_annotate(path)), 3)
    hint = f" These files are in no layout that can be read: {unread}. List the labels in a table." if unread else ""
    if not has_classes:
        raise ValueError(
            f"{str(folder.path)!r} holds neither a folder of images for each class nor a table of labels.{hint}"
        )
    names = set(classes_by_folder(folder).values()) if unread else set()
    if len(names) > 1 and all(split_in(name) and only_stores(name) for name in names):
        raise ValueError(f"The folders {some(sorted(names))} in {str(folder.path)!r} look like splits.{hint}")


def _check_subfolders(classes: list[Folder]) -> None:
    """Subfolders look like the real classes where every class has its images in them, and they are not batches."""
    for one in classes:
        splits = [inner.name for inner in class_folders(one) if split_in(inner.name) and only_stores(inner.name)]
        if len(splits) > 1 and "train" in map(split_in, splits):
            raise ValueError(
                f"The class {one.name!r} holds the splits {some(splits)}, and all would be trained on. Put the classes "
                f"inside the splits, as in `train/{one.name}`."
            )
    if not all(sum(len(inner.images) for inner in one.subfolders) > len(one.images) / 2 for one in classes):
        return
    merged = [
        f"{one.name}/{inner.name}"
        for one in classes
        if len(inside := class_folders(one)) > 1
        for inner in inside
        if words_in(inner.name) and not only_stores(inner.name)
    ]
    if merged:
        warn(f"Subfolders count as the class above them: {some(merged)}. If they are the classes, move them up.")


def _structure(folder: Folder) -> int:
    """How many classes a folder shows. A table counts as two."""
    while inner := wrapped(folder):
        folder = inner
    return sum(bool(one.images) for one in folder.subfolders) + 2 * bool(_tables_in(folder))


def _with_data(folder: Folder) -> list[Folder]:
    """The subfolders that hold images or, with none of those, tables; and any split that holds either."""
    return [
        inner
        for inner in folder.subfolders
        if inner.images or ((split_in(inner.name) or not folder.images) and any(map(_tables_in, inner.tree())))
    ]


def _tables_in(folder: Folder) -> list[Path]:
    """With list files, and without the files that are about one image."""
    files = [path for path in folder.files if path.suffix.lower() in TABLE_SUFFIXES or LIST_NAME.fullmatch(path.name)]
    return [path for path in files if path.stem not in folder.image_names]


def _may_annotate(path: Path) -> bool:
    is_prose = path.name.lower().startswith(("readme", "licen", "notes", "source", "credits"))
    return path.suffix.lower() in ANNOTATION_SUFFIXES and not is_prose
