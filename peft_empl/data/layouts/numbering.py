"""The names of numbered classes: `classes.txt` and its kin, or YOLO's `data.yaml`."""

import re
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Any

import yaml

from ..files import read_text
from ..links import names_an_image

NAME_FILES = re.compile(
    r"_?(classes|class_?names|class_?list|labels|label_?names|names|categories|synsets|synset_words)\.txt"
    r"|.*\.names|_darknet\.labels",
    re.IGNORECASE,
)


def yolo_settings(files: Iterable[Path]) -> tuple[Path, dict[str, Any]] | None:
    for path in (path for path in files if path.suffix.lower() in (".yaml", ".yml")):
        try:
            # Every value stays text, or a class `no` would be False.
            settings = yaml.load(read_text(path), yaml.BaseLoader)
        except yaml.YAMLError as error:
            raise ValueError(f"Cannot read {str(path)!r}: {error}") from error
        if isinstance(settings, dict) and isinstance(settings.get("names"), list | dict):
            return path, settings
    return None


def names_of(numbers: Collection[int], files: Iterable[Path]) -> tuple[dict[int, str], list[Path]]:
    """Each number's name, and the file that has the names. Without one, a number is its own name."""
    files = sorted(files, key=lambda path: len(path.parts))
    found = _from_yaml(files) or _from_lines(files, numbers) if numbers else None
    if not found:
        return {number: str(number) for number in numbers}, []
    path, names = found
    if unnamed := sorted(set(numbers) - names.keys()):
        raise ValueError(f"The labels have a class {unnamed[0]}, and {str(path)!r} has no name for it.")
    return names, [path]


def _from_yaml(files: Iterable[Path]) -> tuple[Path, dict[int, str]] | None:
    if not (found := yolo_settings(files)):
        return None
    path, names = found[0], found[1]["names"]
    return path, dict(enumerate(names)) if isinstance(names, list) else {int(key): names[key] for key in names}


def _from_lines(files: Iterable[Path], numbers: Collection[int]) -> tuple[Path, dict[int, str]] | None:
    for path in (path for path in files if NAME_FILES.fullmatch(path.name)):
        lines = [line.strip() for line in read_text(path).splitlines() if line.strip()]
        if lines and not any(names_an_image(word) for line in lines for word in re.split(r"[\s,;]", line)):
            # They count from 0, unless only a count from 1 fits.
            first = int(min(numbers) > 0 and max(numbers) == len(lines))
            return path, _numbered(lines) or dict(enumerate(lines, first))
    return None


def _numbered(lines: list[str]) -> dict[int, str] | None:
    """Lines that give their own numbers, as `1 cat` or `cat 1`. A run from 0 or 1 tells them from `10 euros`."""
    for pattern in (r"(?P<number>\d+)[\s:,]+(?P<name>.+)", r"(?P<name>.+?)[\s:,]+(?P<number>\d+)"):
        matches = filter(None, (re.fullmatch(pattern, line) for line in lines))
        names = {int(match["number"]): match["name"] for match in matches}
        is_run = sorted(names) in (list(range(len(lines))), list(range(1, len(lines) + 1)))
        if is_run and len(set(names.values())) == len(lines):
            return names
    return None
