"""From a dataset's label columns to class names and a tensor of labels."""

import re
import unicodedata
import warnings
from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch
from datasets import ClassLabel, Dataset
from torch import Tensor

from ..messages import some
from .columns import FLAGS

UNLABELLED = ("", "-1")
LIST_ITEM = re.compile(r"""'([^']*)'|"([^"]*)"|([^,\s][^,]*)""")


def read_labels(rows: Dataset, columns: Sequence[str], separator: str | None) -> tuple[list[str], Tensor]:
    """The classes, and for each row an index (-1 for none) or, for multi-label data, a boolean for each class."""
    if len(columns) > 1:
        flags = [[FLAGS.get(str(cell).strip().lower(), False) for cell in rows[name]] for name in columns]
        return [_tidy(name) for name in columns], _from_flags(torch.tensor(flags).T)

    (column,) = columns
    feature, cells = rows.features[column], list(rows[column])
    is_list = hasattr(feature, "feature")
    feature = feature.feature if is_list else feature
    declared = feature.names if isinstance(feature, ClassLabel) else None
    named = [[_name(value, declared, column) for value in (cell or [] if is_list else [cell])] for cell in cells]
    if declared is not None:
        return list(declared), _as_tensor(named, declared, is_list)

    if not is_list and all(re.fullmatch(r"(\[.*\])?", name) for (name,) in named):
        named, is_list = [_items_of_written_list(name) for (name,) in named], True
    elif separator:
        named, is_list = [[_tidy(tag) for name in names for tag in name.split(separator)] for names in named], True
    elif not is_list:
        _warn_of_tags({name for (name,) in named}, column)

    filled = [names for names in named if names]
    same_length = len({len(names) for names in filled}) == 1 and len(filled[0]) > 1
    if same_length and all(name.lower() in FLAGS for names in filled for name in names):
        flags = [[FLAGS[name.lower()] for name in names] or [False] * len(filled[0]) for names in named]
        return [str(place) for place in range(len(filled[0]))], _from_flags(torch.tensor(flags))

    spelling = _one_spelling([name for names in named for name in names if same_label(name) not in UNLABELLED])
    classes = sorted(set(spelling.values()), key=lambda name: (int(name) if name.isdecimal() else -1, name))
    return classes, _as_tensor([[spelling.get(name, "") for name in names] for names in named], classes, is_list)


def same_label(label: str) -> str:
    """Equal for labels that differ in letter case, width, spacing or a full stop alone, and for 1 and 1.0."""
    words = " ".join(unicodedata.normalize("NFKC", label).casefold().split())
    return re.sub(r"^(-?\d+)[.,]0+$", r"\1", re.sub(r"(?<=\w)\.$", "", words))


def _name(value: Any, declared: Sequence[str] | None, column: str) -> str:
    if value is None or value != value:  # NaN is how pandas leaves a number empty
        return ""
    if declared is not None and value != -1:
        if not 0 <= value < len(declared):
            raise ValueError(f"Label {value} is out of range: {column!r} has {len(declared)} classes.")
        return declared[value]
    if not isinstance(value, str | int | float):
        raise ValueError(f"The column {column!r} holds {type(value).__name__} values, not labels.")
    return _tidy(str(int(value) if isinstance(value, float) and value.is_integer() else value))


def _tidy(name: str) -> str:
    return unicodedata.normalize("NFC", re.sub("[\u200b\ufeff]", "", name).replace("\xa0", " ").strip())


def _items_of_written_list(text: str) -> list[str]:
    """Of `['a', 'b']`, `["a","b"]` and `[a, b]`, and of `['a' 'b']` and `[1 0]` as NumPy prints them."""
    inside = text[1:-1]
    if re.fullmatch(r"[\d.\s]*", inside):
        return [number.removesuffix(".") for number in inside.split()]
    unescaped = re.sub(r"\\u([0-9a-f]{4})", lambda code: chr(int(code[1], 16)), inside)
    return [_tidy("".join(groups)) for groups in LIST_ITEM.findall(unescaped)]


def _one_spelling(names: Sequence[str]) -> dict[str, str]:
    """Each spelling of a label, and the commonest one, which stands for them all."""
    groups: dict[str, list[str]] = {}
    for name, _ in Counter(names).most_common():
        groups.setdefault(same_label(name), []).append(name)
    # A whole number goes by its plain form, if anyone typed that.
    chosen = {key: key if key.isdecimal() and key in group else group[0] for key, group in groups.items()}
    if merged := [" = ".join(group) for group in groups.values() if len(group) > 1]:
        warnings.warn(f"Labels typed in several ways are taken as one class each: {some(merged)}.", stacklevel=2)
    return {name: chosen[key] for key, group in groups.items() for name in group}


def _warn_of_tags(names: set[str], column: str) -> None:
    for separator in "|;,/+ ":
        tags = Counter(tag.strip() for name in names for tag in name.split(separator))
        joined = sorted(name for name in names if separator in name)
        # The other separators are common inside names, so they count only if a few tags make up many labels.
        if joined and (separator in "|;" or len(tags) < len(names) or tags.keys() <= names):
            warnings.warn(
                f"Labels such as {joined[0]!r} in {column!r} are taken whole. If they are lists of tags, "
                f"pass `--label_separator {separator!r}`.",
                stacklevel=2,
            )
            return


def _from_flags(flags: Tensor) -> Tensor:
    if (flags.sum(1) > 1).any():
        return flags
    return torch.where(flags.any(1), flags.int().argmax(1), -1)


def _as_tensor(named: Sequence[Sequence[str]], classes: Sequence[str], multi_label: bool) -> Tensor:
    index = {name: position for position, name in enumerate(classes)}
    if not multi_label:
        return torch.tensor([index.get(name, -1) for (name,) in named])
    labels = torch.zeros(len(named), len(classes), dtype=torch.bool)
    for row, names in enumerate(named):
        labels[row, [index[name] for name in names if name in index]] = True
    return labels
