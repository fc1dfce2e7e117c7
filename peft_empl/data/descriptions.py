"""The texts that describe classes, apart from their labels."""

import json
import os
from collections.abc import Mapping, Sequence
from numbers import Integral
from pathlib import Path

from ..messages import some
from .files import read_text
from .words import text_of, tidy

COLUMNS = ("label", "text")
Descriptions = Mapping[str, str | Sequence[str]] | str | os.PathLike[str]


def read_descriptions(source: Descriptions) -> dict[str, list[str]]:
    """From a mapping of labels to a text or several, a JSON file of one, or a table with a row for each text."""
    return {label: texts for label, texts in texts_by_label(source).items() if texts}


def texts_by_label(source: Descriptions) -> dict[str, list[str]]:
    """With the labels whose text is blank, and which so have none."""
    if not isinstance(source, Mapping | str | os.PathLike):
        raise TypeError(f"Descriptions must be a mapping or a file's path, not {type(source).__name__}.")
    descriptions: dict[str, list[str]] = {}
    for key, value in source.items() if isinstance(source, Mapping) else _pairs_in(Path(source).expanduser()):
        if not isinstance(key, str | Integral) or not (label := tidy(str(key))):
            raise ValueError(f"The description {value!r} needs a label, as text or an integer; it has {key!r}.")
        texts = descriptions.setdefault(label, [])
        for text in value if isinstance(value, list | tuple) else [value]:
            if text_of(text) and not isinstance(text, str):
                raise ValueError(f"The description of {label!r} must be a text or a list of texts, not {value!r}.")
            if (text := tidy(text_of(text))) not in ("", *texts):
                texts.append(text)
    return descriptions


def _pairs_in(path: Path) -> list[tuple[object, object]]:
    if not path.is_file():
        raise FileNotFoundError(f"There is no file of descriptions {str(path)!r}.")
    if path.suffix.lower() == ".json" and (text := read_text(path).lstrip()).startswith("{"):
        try:
            return json.loads(text, object_pairs_hook=list)  # a label that stands twice keeps both texts
        except json.JSONDecodeError as error:
            raise ValueError(f"Cannot read the descriptions {str(path)!r}: {error}") from error

    from .columns import plain  # these import `datasets`, which is slow
    from .tables import TABLE_SUFFIXES, read_tables

    if path.suffix.lower() not in TABLE_SUFFIXES:
        raise ValueError(f"{str(path)!r} is not a table of descriptions: expected {', '.join(TABLE_SUFFIXES)}.")
    pairs, found = [], []
    for rows in read_tables(path, COLUMNS)[0].values():
        found += rows.column_names
        names = [name for column in COLUMNS for name in rows.column_names if plain(name) == column]
        if tuple(map(plain, names)) == COLUMNS:
            pairs += list(zip(rows[names[0]], rows[names[1]], strict=True))
    if not pairs:
        raise ValueError(f"{str(path)!r} needs one column 'label' and one 'text'; it has {some(found)}.")
    return pairs
