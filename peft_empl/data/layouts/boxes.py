"""Detection exports with a file for each image: YOLO, Pascal VOC and LabelMe. The boxes' classes are its tags."""

import json
import math
import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree

import yaml
from datasets import Dataset

from ...messages import some, warn
from ..columns import ReadOptions
from ..documents import BACKGROUND, IGNORE
from ..files import Folder, read_text, to_stored
from ..paths import Finder, Search
from ..words import NOT_LABELLED, SPLIT_NAMES
from .listings import checked_names, listed_images, names_of
from .reading import Reading, Splits, by_folder, divided

YAML_SUFFIXES = (".yaml", ".yml")
#: An image and its annotation have the same path but for these words in their folders' names.
TWIN_WORDS = re.compile(
    r"((jpe?g|png)?images?|imgs?|photos|data|labels?|ann(ot|otation)?s?|xmls?|txts?|jsons?|yolo)", re.IGNORECASE
)
YOLO_LINE = re.compile(r"(\d+)(?:\.0*)?(?:\s+-?[\d.]+(?:e[-+]?\d+)?){4,}", re.IGNORECASE)


class YoloSettings(NamedTuple):
    """A `data.yaml`."""

    file: Path
    names: dict[int, str]
    #: What the places count from: its key `path`.
    root: str
    #: Each split's folders and lists of images.
    places: list[tuple[str, str]]


def readings(folder: Folder, options: ReadOptions, split: str | None) -> Iterator[Reading]:
    files = [path for path in folder.all_files if path.suffix.lower() in YAML_SUFFIXES]
    found = sorted(filter(None, map(_settings_in, files)), key=lambda settings: len(settings.file.parts))
    if rivals := [one.file for one in found if one.file.parent == found[0].file.parent and one[1:] != found[0][1:]]:
        names = some(path.name for path in (found[0].file, *rivals))
        raise ValueError(f"{str(rivals[0].parent)!r} has several settings files that differ; name one: {names}.")
    return _readings(folder, found[0] if found else None, split)


def read_yolo(path: Path) -> Splits:
    """The dataset that this `data.yaml` describes. A root that is not there is another machine's."""
    if not (settings := _settings_in(path)):
        raise ValueError(f"{str(path)!r} is not a dataset: it has no `names`, as YOLO's settings do.")
    root = Path(os.path.normpath(path.parent / os.path.expanduser(settings.root)))
    folder = Folder.scan(root if root.is_dir() else path.parent)
    reading = next(_readings(folder, settings, None), Reading())
    if not reading.splits:
        raise reading.error or ValueError(f"{str(folder.path)!r} holds no images with boxes for {str(path)!r}.")
    used = [Path(image) for rows in reading.splits.values() for image in rows["image"]]
    folder.warn_of_unused([*reading.files, *used])
    return reading.splits


def _readings(folder: Folder, settings: YoloSettings | None, split: str | None) -> Iterator[Reading]:
    for suffix, parse in ((".txt", _yolo), (".xml", _voc), (".json", _labelme)):
        annotations = {_twin(path, folder): path for path in folder.all_files if path.suffix.lower() == suffix}
        if not annotations:
            continue
        pairs = {image: annotations[key] for image in folder.images if (key := _twin(image, folder)) in annotations}
        try:
            if tags := _parsed(pairs, parse):
                files = list(pairs.values())
                if parse is _yolo:
                    tags, name_files = _with_yolo_conventions(tags, folder, settings)
                    files = [*name_files, *files]
                labels = [[tag for tag in row if tag not in (IGNORE, BACKGROUND)] for row in tags.values()]
                rows = Dataset.from_dict({"image": list(map(to_stored, tags)), "labels": labels})
                reading = Reading({split: rows}) if split else _divided(rows, list(tags), folder, settings)
                yield Reading(reading.splits, [*files, *reading.files])
        except ValueError as error:
            yield Reading(files=list(pairs.values()), error=error)


def _twin(path: Path, folder: Folder) -> tuple[str, ...]:
    words = re.findall(r"[^\W_]+", " ".join(path.relative_to(folder.path).parts[:-1]))
    return *(word for word in words if not TWIN_WORDS.fullmatch(word)), path.stem


def _parsed(pairs: dict[Path, Path], parse: Callable[[Path], list[str] | None]) -> dict[Path, list[str]]:
    """Each image's tags, or nothing if the files are of another kind, such as captions."""
    tags = {image: parse(path) for image, path in pairs.items()}
    if not any(tags.values()):
        return {}
    if odd := [pairs[image] for image, found in tags.items() if found is None]:
        raise ValueError(f"Cannot read the boxes in {str(odd[0])!r}, which is not like the other annotations.")
    return {image: found or [] for image, found in tags.items()}


def _yolo(path: Path) -> list[str] | None:
    matches = [YOLO_LINE.fullmatch(line.strip()) for line in read_text(path).splitlines() if line.strip()]
    return [match[1] for match in matches if match] if all(matches) else None


def _voc(path: Path) -> list[str] | None:
    try:
        root = ElementTree.parse(path).getroot()
    except ElementTree.ParseError:
        return None
    return [name.text or "" for name in root.findall("object/name")] if root.tag == "annotation" else None


def _labelme(path: Path) -> list[str] | None:
    try:
        document = json.loads(read_text(path))
        flags = [name for name, is_set in (document.get("flags") or {}).items() if is_set]
        return [NOT_LABELLED] if IGNORE in flags else [*flags, *(shape["label"] for shape in document["shapes"])]
    except (ValueError, KeyError, TypeError, AttributeError):
        return None


def _with_yolo_conventions(
    numbered: dict[Path, list[str]], folder: Folder, settings: YoloSettings | None
) -> tuple[dict[Path, list[str]], list[Path]]:
    """The numbers named. An image with no file, among some that have one, shows no object."""
    numbers = {int(number) for row in numbered.values() for number in row}
    if settings:
        names, files = checked_names(settings.names, numbers, settings.file), [settings.file]
    else:
        names, files = names_of(numbers, folder.all_files)
    annotated = {image.parent for image in numbered}
    images = [image for image in folder.images if image.parent in annotated]
    return {image: [names[int(number)] for number in numbered.get(image, [])] for image in images}, files


def _settings_in(path: Path) -> YoloSettings | None:
    try:
        # Every value stays text, or a class `no` would be False.
        document = yaml.load(read_text(path), yaml.BaseLoader)
    except (yaml.YAMLError, ValueError) as error:
        if b"names" not in path.read_bytes():  # some other program's
            return None
        raise ValueError(f"Cannot read {str(path)!r}: {error}") from error
    if not (isinstance(document, dict) and isinstance(names := document.get("names"), list | dict)):
        return None
    places = [
        (split, place)
        for key, split in SPLIT_NAMES.items()
        for place in (document[key] if isinstance(document.get(key), list) else [document.get(key)])
        if place and isinstance(place, str)
    ]
    numbered = dict(enumerate(names)) if isinstance(names, list) else {int(key): names[key] for key in names}
    return YoloSettings(path, numbered, root if isinstance(root := document.get("path"), str) else "", places)


def _divided(rows: Dataset, images: list[Path], folder: Folder, settings: YoloSettings | None) -> Reading:
    """The splits, and the lists that gave them. Where the settings name the training images, others are left out."""
    if not (settings and settings.places):
        return Reading(by_folder(rows, images, folder.path))
    found = [(split, path) for split, place in settings.places if (path := _located(place, settings, folder))]
    finder = Finder(folder.path, Search.TAILS, folder.images)
    splits: dict[Path, str] = {}
    # Lists and inner folders come first, so that `train: images` does not take `val: images/val`.
    for split, path in sorted(found, key=lambda entry: -len(entry[1].parts) if entry[1].is_dir() else -math.inf):
        inside = (image for image in images if image.is_relative_to(path))
        splits = dict.fromkeys(inside if path.is_dir() else listed_images(path, finder, split), split) | splits
    if "train" in map(splits.get, images):
        return Reading(divided(rows, list(map(splits.get, images))), [path for _, path in found])
    by_folders = by_folder(rows, images, folder.path)
    if len(by_folders) == 1 and len({place for _, place in settings.places}) > 1:
        raise ValueError(f"Cannot find the training images that {str(settings.file)!r} names; correct its `train`.")
    return Reading(by_folders)


def _located(place: str, settings: YoloSettings, folder: Folder) -> Path | None:
    """By its longest tail that lies in the folder, since its start may be another machine's."""
    written = os.path.join(os.path.expanduser(settings.root), os.path.expanduser(place))
    parts = written.replace("\\", "/").rstrip("/").split("/")
    for start in range(len(parts)):
        path = Path(os.path.normpath(settings.file.parent / "/".join(parts[start:])))
        if path.is_relative_to(folder.path) and os.path.exists(path):
            return path
    warn(f"{str(settings.file)!r} names {place!r}, which is not in {str(folder.path)!r}.")
    return None
