"""Images with their classes, and the ways to take some of them."""

import unicodedata
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import datasets
import torch
from datasets import ClassLabel, Dataset
from torch import Tensor

from .images import ImageSource
from .names import read_as_words
from .splits import load_splits, training_split
from .tables import image_column_of, label_column_of

UNLABELLED = ("", "-1")


@dataclass(frozen=True)
class LabelledImages:
    rows: Dataset  # its column "image" is not decoded
    classes: list[str]
    labels: Tensor  # (images,) indices, or (images, classes) booleans for multi-label data
    #: Classes of the source that are not in `classes`. EMPL must not draw them as unseen names.
    left_out: list[str] = field(default_factory=list)

    @classmethod
    def of(cls, rows: Any, label_column: str | None = None, image_column: str | None = None) -> "LabelledImages":
        """From a `datasets.Dataset` or a list of dictionaries."""
        if isinstance(rows, cls):
            return rows
        if isinstance(rows, dict):
            raise ValueError(f"Pass one split of the dataset, such as dataset[{next(iter(rows), 'train')!r}].")
        rows = rows.with_format(None) if isinstance(rows, Dataset) else Dataset.from_list(list(rows))
        if not len(rows):
            raise ValueError("The dataset has no rows.")
        image_column = image_column_of(rows, image_column)
        label_column = label_column_of(rows, label_column, image_column)
        classes, labels = _read_labels(rows, label_column)

        images = rows.select_columns(image_column).rename_columns({image_column: "image"})
        if isinstance(images.features["image"], datasets.Image):
            images = images.cast_column("image", datasets.Image(decode=False))
        labelled = labels.any(1) if labels.ndim == 2 else labels >= 0
        if not labelled.any():
            raise ValueError(f"No row has a label in the column {label_column!r}.")
        if not labelled.all():
            warnings.warn(f"Left out {int((~labelled).sum())} of {len(rows)} rows, which have no label.", stacklevel=2)
        return cls(images, classes, labels).select(labelled)

    def __len__(self) -> int:
        return len(self.labels)

    @property
    def images(self) -> Sequence[ImageSource]:
        return self.rows["image"]

    @property
    def multi_label(self) -> bool:
        return self.labels.ndim == 2

    @property
    def counts(self) -> Tensor:
        return self.labels.sum(0) if self.multi_label else torch.bincount(self.labels, minlength=len(self.classes))

    def select(self, mask: Tensor) -> "LabelledImages":
        if mask.all():
            return self
        rows = self.rows.select(mask.nonzero()[:, 0].tolist(), keep_in_memory=True)
        return replace(self, rows=rows, labels=self.labels[mask])

    def keep(self, classes: Sequence[str], allow_new: bool = False) -> "LabelledImages":
        """The rows of these classes, labelled in this order. With `allow_new`, a class may have no rows here."""
        by_words = {read_as_words(name): index for index, name in enumerate(self.classes)}
        by_label = {name: index for index, name in enumerate(self.classes)}
        sources = [by_label.get(name, by_words.get(read_as_words(name))) for name in classes]
        if None in sources and not allow_new:
            known = ", ".join(map(repr, self.classes[:20])) + (", ..." if len(self.classes) > 20 else "")
            raise ValueError(f"The class {classes[sources.index(None)]!r} is not in the data, which has {known}.")
        if len(set(classes)) < len(classes):
            raise ValueError(f"The class {max(classes, key=list(classes).count)!r} is listed twice.")

        moves = {source: target for target, source in enumerate(sources) if source is not None}
        if self.multi_label:
            labels = torch.zeros(len(self), len(classes), dtype=torch.bool)
            labels[:, list(moves.values())] = self.labels[:, list(moves)]
        else:
            labels = torch.tensor([moves.get(index, -1) for index in range(len(self.classes))])[self.labels]
        names = [
            name if source is None else self.classes[source] for name, source in zip(classes, sources, strict=True)
        ]
        left_out = self.left_out + [name for index, name in enumerate(self.classes) if index not in moves]
        kept = LabelledImages(self.rows, names, labels, left_out)
        return kept.select(labels.any(1) if self.multi_label else labels >= 0)

    def without_empty_classes(self) -> "LabelledImages":
        return self.keep([name for name, count in zip(self.classes, self.counts.tolist(), strict=True) if count])

    def sample(self, shots: int, seed: int) -> "LabelledImages":
        """Up to `shots` images of each class. A class's choice does not depend on which others are present."""
        if shots < 1:
            raise ValueError(f"`shots` must be 1 or more, not {shots}.")
        chosen = torch.zeros(len(self), dtype=torch.bool)
        for rows in self._shuffled_by_class(seed):
            chosen[rows[:shots]] = True
        if short := [name for name, count in zip(self.classes, self.counts, strict=True) if 0 < count < shots]:
            warnings.warn(f"Fewer than {shots} images, so all are used: {', '.join(map(repr, short))}.", stacklevel=2)
        return self.select(chosen)

    def hold_out(self, fraction: float, seed: int) -> tuple["LabelledImages", "LabelledImages"]:
        """The rows to train on and those set aside. Every class keeps an image to train on."""
        if not 0 < fraction < 1:
            raise ValueError(f"`holdout` must be a fraction between 0 and 1, not {fraction}.")
        aside = torch.zeros(len(self), dtype=torch.bool)
        by_class = self._shuffled_by_class(seed)
        for rows in by_class:
            missing = max(round(fraction * len(rows)), 1) - int(aside[rows].sum())
            aside[rows[~aside[rows]].flip(0)[: max(missing, 0)]] = True
        for rows in by_class:
            aside[rows[:1]] = False
        if not aside.any():
            raise ValueError("`holdout` needs a class with two images or more.")
        return self.select(~aside), self.select(aside)

    def _shuffled_by_class(self, seed: int) -> list[Tensor]:
        masks = self.labels.T if self.multi_label else (self.labels == index for index in range(len(self.classes)))
        members = [mask.nonzero()[:, 0] for mask in masks]
        return [rows[torch.randperm(len(rows), generator=torch.Generator().manual_seed(seed))] for rows in members]


def _read_labels(rows: Dataset, column: str) -> tuple[list[str], Tensor]:
    feature = rows.features[column]
    multi_label = hasattr(feature, "feature")
    feature = feature.feature if multi_label else feature
    declared = feature.names if isinstance(feature, ClassLabel) else None

    def name_of(value: Any) -> str:
        if value is None or value != value:  # NaN is how pandas leaves a number empty
            return ""
        if declared is not None and value != -1:
            if not 0 <= value < len(declared):
                raise ValueError(f"Label {value} is out of range: {column!r} has {len(declared)} classes.")
            return declared[value]
        if not isinstance(value, str | int | float):
            raise ValueError(f"The column {column!r} holds {type(value).__name__} values, not labels.")
        whole = isinstance(value, float) and value.is_integer()
        return unicodedata.normalize("NFC", str(int(value) if whole else value).strip())

    named = [[name_of(value) for value in (cell or [] if multi_label else [cell])] for cell in rows[column]]
    found = {name for names in named for name in names} - set(UNLABELLED)
    classes = declared or sorted(found, key=lambda name: (int(name) if name.isdecimal() else -1, name))
    index = {name: position for position, name in enumerate(classes)}
    if not multi_label:
        return list(classes), torch.tensor([index.get(name, -1) for (name,) in named])
    labels = torch.zeros(len(named), len(classes), dtype=torch.bool)
    for row, names in enumerate(named):
        labels[row, [index[name] for name in names if name in index]] = True
    return list(classes), labels


def read_training_rows(
    source: str, label_column: str | None, image_column: str | None, classes: Sequence[str] | None
) -> LabelledImages:
    data = LabelledImages.of(training_split(load_splits(source)), label_column, image_column)
    return data.keep(classes) if classes else data
