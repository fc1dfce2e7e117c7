"""From what a user names as a dataset to the rows that a run trains or tests on."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import combinations
from pathlib import Path

import numpy as np
import torch
from datasets import ClassLabel, Dataset, Features, Image
from PIL.Image import fromarray
from sklearn.datasets import load_digits

from ..messages import counted, some, warn
from .columns import MissingDataError, ReadOptions, group_names, plain
from .decisions import ids_of_dropped
from .labelled import LabelledImages
from .splits import Source, Splits, load_splits, pick_split, training_split

# Encoding a large test split would take longer than the training.
MAX_TEST_IMAGES = 2000
HELD_OUT_SPLITS = ("test", "validation")
DIGITS = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"]


@dataclass(frozen=True)
class TrainingData:
    name: str
    train: LabelledImages
    test: LabelledImages | None
    test_split: str | None

    @property
    def summary(self) -> str:
        return describe({"train": self.train, **({str(self.test_split): self.test} if self.test else {})})

    def holding_out(self, groups: torch.Tensor) -> "TrainingData":
        aside = torch.isin(self.train.groups, groups)
        train = self.train.select(~aside).without_empty_classes()
        return TrainingData(self.name, train, self.train.select(aside).keep(train.classes) or None, "holdout")

    def sampled(self, shots: int | None, seed: int) -> "TrainingData":
        data = replace(self, train=self.train if shots is None else self.train.sample(shots, seed))
        if not self.test or len(self.test) <= MAX_TEST_IMAGES:
            return data
        sample = self.test.test_sample(MAX_TEST_IMAGES, seed)
        return replace(data, test=sample, test_split=f"{self.test_split} (a sample)")


def digit_splits() -> Splits:
    """The demo's images, from scikit-learn: 16 of each digit to train on, and 10 from the other end to test on."""
    digits = load_digits()
    features = Features({"image": Image(), "label": ClassLabel(names=[f"digit {name}" for name in DIGITS])})
    splits = {}
    for split, part in {"train": slice(16), "test": slice(-10, None)}.items():
        rows = np.concatenate([np.flatnonzero(digits.target == digit)[part] for digit in range(10)])
        images = [fromarray((255 - digits.images[row] * 255 / 16).astype(np.uint8)) for row in rows]
        splits[split] = Dataset.from_dict({"image": images, "label": digits.target[rows]}, features)
    return splits


def describe(splits: dict[str, LabelledImages]) -> str:
    """The line with which a run says what it has read."""
    sizes = "; ".join(f"{name}: {_size_of(data)}" for name, data in splits.items())
    first = next(iter(splits.values()))
    names = f"{first.title}: {some(first.classes, 5) or 'none'}"
    return f"Read {sizes}. {names}. Columns: {some(first.columns, 5)}."


def _size_of(data: LabelledImages) -> str:
    dropped = sum(decision.is_dropped for decision in data.decisions.values())
    return data.size + (f" ({dropped:,} more dropped in review)" if dropped else "")


def read_training_rows(source: Source, options: ReadOptions, classes: Sequence[str] | None = None) -> LabelledImages:
    if isinstance(source, LabelledImages):
        return source.keep(classes) if classes else source
    return training_rows(load_splits(source, options), options, classes)


def training_rows(splits: Splits, options: ReadOptions, classes: Sequence[str] | None = None) -> LabelledImages:
    train, others = _training_and_others(splits, options, classes)
    _warn_of_unused(others)
    return train


def _training_and_others(
    splits: Splits, options: ReadOptions, classes: Sequence[str] | None
) -> tuple[LabelledImages, Splits]:
    train = LabelledImages.of(rows := training_split(splits), options)
    _warn_of_shared_items(splits, options.group_column or "")
    others = {name: other for name, other in splits.items() if other is not rows}
    dropped = train.dropped.union(*(ids_of_dropped(other, options.image_column) for other in others.values()))
    train = replace(train, dropped=dropped)
    return train.keep(classes) if classes else train, others


def read_test_rows(splits: Splits, options: ReadOptions, split: str | None = None) -> tuple[str, LabelledImages]:
    """The split asked for, else the first held-out one with labels, else the training rows."""
    splits = dict(splits)
    _warn_of_shared_items(splits, options.group_column or "")
    if split is not None:
        return split, LabelledImages.of(pick_split(splits, split), options)
    found = _held_out(splits, options) if len(splits) > 1 else None
    name = next(iter(splits)) if len(splits) == 1 else "train"
    return found or (name, LabelledImages.of(training_split(splits), options))


def read_training_data(
    source: Source | None, options: ReadOptions, classes: Sequence[str] | None = None, with_test: bool = True
) -> TrainingData:
    """Without a source, the demo's digits."""
    splits = digit_splits() if source is None else load_splits(source, options)
    train, others = _training_and_others(splits, options, classes)
    if classes and not train.counts.all():
        raise ValueError(f"The class {train.classes[int(train.counts.argmin())]!r} has no training images.")
    if empty := [name for name, count in zip(train.classes, train.counts.tolist(), strict=True) if not count]:
        warn(f"Classes with no training image are left out: {some(empty)}.")
    train = train.without_empty_classes()
    if not train.classes:
        raise ValueError(f"None of the {len(train)} training images has a tag.")

    test, test_split = None, None
    if with_test and (found := _held_out(others, replace(options, as_tags=train.multi_label))):
        test_split, test = found[0], _of_trained_classes(*found, train)
    _warn_of_unused({name: other for name, other in others.items() if name != test_split})
    return TrainingData(_name_of(source), train, test or None, test_split if test else None)


def _held_out(splits: Splits, options: ReadOptions) -> tuple[str, LabelledImages] | None:
    """Many public sets withhold their test labels. Such a split is reported, and taken out of `splits`."""
    for name in (name for name in HELD_OUT_SPLITS if name in splits):
        try:
            data = LabelledImages.of(splits[name], options)
            if not data.counts.any():
                raise MissingDataError("None of them has a tag.")
            return name, data
        except MissingDataError as error:
            size = counted(len(splits.pop(name)), "image")
            warn(f"The {name} split ({size}) is not used. {error}")
    return None


def _of_trained_classes(split: str, test: LabelledImages, train: LabelledImages) -> LabelledImages:
    wanted = set(test.find([*train.classes, *train.left_out]))
    if strangers := [index for index, count in enumerate(test.counts.tolist()) if count and index not in wanted]:
        rows, classes = test.pairs
        images = counted(len(rows[torch.isin(classes, torch.tensor(strangers))].unique()), "image")
        what, names = f"{images} of {test.title.lower()}", some(test.classes[index] for index in strangers)
        warn(f"The {split} split has {what} that are not trained, left out: {names}.")
    return test.keep(train.classes, allow_new=True)


def _warn_of_shared_items(splits: Splits, column: str) -> None:
    grouped = (rows for rows in splits.values() if plain(column) in map(plain, rows.column_names))
    items = [{name.casefold(): name for name in group_names(rows, column) if name} for rows in grouped]
    if shared := {one[key] for one, other in combinations(items, 2) for key in one.keys() & other.keys()}:
        found = f"{counted(len(shared), 'group')} of {column!r} in two splits"
        warn(f"Found {found}, which flatters the test: {some(sorted(shared))}.")


def _warn_of_unused(splits: Splits) -> None:
    if splits:
        sizes = ", ".join(f"{name!r} ({counted(len(rows), 'image')})" for name, rows in splits.items())
        warn(f"Splits that this run does not use: {sizes}.")


def _name_of(source: Source | None) -> str:
    """For the card. A local dataset goes by its last name, so that no path is published."""
    if not isinstance(source, str | os.PathLike):
        return "digits" if source is None else "dataset"
    path = Path(source).expanduser()
    return path.resolve().stem if path.exists() else os.fspath(source)
