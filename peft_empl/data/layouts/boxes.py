"""Detection exports with a file for each image: YOLO, Pascal VOC and LabelMe. The boxes' classes are its tags."""

import json
import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from xml.etree import ElementTree

from datasets import Dataset, Features, List, Value

from ..files import Folder, read_text
from ..links import to_stored
from ..options import ReadOptions
from ..split_names import SPLIT_NAMES
from .dividing import by_folder, divided
from .numbering import names_of, yolo_settings
from .reading import Reading, Splits

#: An image and its annotation have the same path but for these words in their folders' names.
TWIN_WORDS = re.compile(
    r"((jpe?g|png)?images?|imgs?|photos|data|labels?|ann(ot|otation)?s?|xmls?|txts?|jsons?|yolo)", re.IGNORECASE
)
YOLO_LINE = re.compile(r"(\d+)(?:\.0*)?(?:\s+-?[\d.]+(?:e[-+]?\d+)?){4,}", re.IGNORECASE)


def readings(folder: Folder, options: ReadOptions, split: str | None) -> Iterator[Reading]:
    for suffix, parse in ((".txt", _yolo), (".xml", _voc), (".json", _labelme)):
        annotations = {_twin(path, folder): path for path in folder.all_files if path.suffix.lower() == suffix}
        if not annotations:
            continue
        pairs = {image: annotations[key] for image in folder.images if (key := _twin(image, folder)) in annotations}
        try:
            if tags := _parsed(pairs, parse):
                files = list(pairs.values())
                if parse is _yolo:
                    tags, name_files = _with_yolo_conventions(tags, folder)
                    files = [*name_files, *files]
                yield Reading(_splits(tags, folder, split), files)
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
        return [*flags, *(shape["label"] for shape in document["shapes"])]
    except (ValueError, KeyError, TypeError, AttributeError):
        return None


def _with_yolo_conventions(numbered: dict[Path, list[str]], folder: Folder) -> tuple[dict[Path, list[str]], list[Path]]:
    """The numbers named. An image with no file, among some that have one, shows no object."""
    names, files = names_of({int(number) for row in numbered.values() for number in row}, folder.all_files)
    annotated = {image.parent for image in numbered}
    images = [image for image in folder.images if image.parent in annotated]
    return {image: [names[int(number)] for number in numbered.get(image, [])] for image in images}, files


def _splits(tags: dict[Path, list[str]], folder: Folder, split: str | None) -> Splits:
    features = Features({"image": Value("string"), "labels": List(Value("string"))})
    rows = Dataset.from_dict({"image": list(map(to_stored, tags)), "labels": list(tags.values())}, features)
    if split:
        return {split: rows}
    places = _places_in_settings(folder)
    splits = [next((name for name, place in places if image.is_relative_to(place)), None) for image in tags]
    return divided(rows, splits) if all(splits) else by_folder(rows, list(tags), folder.path)


def _places_in_settings(folder: Folder) -> list[tuple[str, Path]]:
    """The folder that `data.yaml` gives for each split, the deepest first."""
    settings = found[1] if (found := yolo_settings(folder.files)) else {}
    places = [
        (split, folder.path / os.path.normpath(re.sub(r"^(\.\./)+", "", place)))
        for key, split in SPLIT_NAMES.items()
        for place in (settings[key] if isinstance(settings.get(key), list) else [settings.get(key)])
        if place and isinstance(place, str)
    ]
    return sorted(places, key=lambda entry: -len(entry[1].parts))
