"""Images with their classes, and the ways to take some of them."""

import warnings
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import torch
from datasets import Dataset
from torch import Tensor

from ..cache import digest
from ..messages import counted, some, warn
from ..numerics import first_occurrences
from .columns import FEATURE_COLUMN, MissingDataError, group_names, image_column_of, undecoded, without_groups
from .decisions import Decision, ids_of_dropped, read_decisions, without_dropped
from .features import FeatureSet, ImageEncoder, WithLabels, id_of
from .images import ImageSource, UnreadableImageError, all_causes, path_of
from .labels import one_column, read_labels, same_label
from .splits import ReadOptions, Rows, as_dataset
from .words import read_as_words


@dataclass(frozen=True)
class LabelledImages(WithLabels):
    rows: Dataset  # its column "image" is not decoded
    classes: list[str]
    labels: Tensor
    positions: Tensor  # (images,): each row's place in its source
    groups: Tensor  # (images,): equal for the rows of one item, whichever column of labels is read
    #: The source's names for the columns that were read.
    columns: tuple[str, ...] = ()
    #: Classes of the source that are not in `classes`. EMPL must not draw them as unseen names.
    left_out: list[str] = field(default_factory=list)
    #: What a review decided, by place in the source. Dropped rows are not in `rows`.
    decisions: Mapping[int, Decision] = field(default_factory=dict)
    #: The ids of the dropped images, in any split, which must stay out of a pool too.
    dropped: frozenset[int] = frozenset()
    noun, title = "class", "Classes"
    under_two_labels = "Training leaves them out."

    @classmethod
    def of(cls, source: "Rows | LabelledImages", options: ReadOptions | None = None) -> "LabelledImages":
        if isinstance(source, LabelledImages):
            return source
        if isinstance(source, dict):
            raise ValueError(f"Pass one split of the dataset, such as dataset[{next(iter(source), 'train')!r}].")
        options = options or ReadOptions()
        if not len(rows := as_dataset(source)):
            raise MissingDataError("The dataset has no rows.")
        image_column = image_column_of(rows, options.image_column)
        decisions = read_decisions(rows)
        dropped = ids_of_dropped(rows, image_column)
        rows, positions = without_dropped(undecoded(rows, image_column), decisions)
        labels = read_labels(without_groups(rows, options), image_column, options)
        firsts: dict[str | int, int] = {}
        named = zip(group_names(rows, options.group_column), positions, strict=True)
        groups = torch.tensor([firsts.setdefault(name.casefold() or place, place) for name, place in named])

        images = rows.select_columns(image_column).rename_columns({image_column: "image"})
        labelled = torch.tensor([names is not None for names in labels.named])
        if not (labelled.any() if options.as_tags else any(labels.named)):
            raise MissingDataError(f"None of the {len(rows)} images has a label in {some(labels.columns)}.")
        if not labelled.all():
            warn(f"Left out {int((~labelled).sum())} of {len(rows)} rows, which have no label.")
        columns = (image_column, *labels.columns)
        kind = TaggedImages if labels.are_tags else cls
        whole = kind(images, labels.classes, labels.as_tensor(), torch.tensor(positions), groups, columns)
        return replace(whole, decisions=decisions, dropped=dropped).select(labelled)

    def is_confirmed(self, row: int) -> bool:
        return self._decision(row).confirms(one_column(self.columns[1:]))

    def is_kept_duplicate(self, row: int) -> bool:
        return self._decision(row).is_kept_duplicate

    def _decision(self, row: int) -> Decision:
        return self.decisions.get(int(self.positions[row]), Decision())

    def name_of(self, row: int) -> str:
        """The image's path, or else its place in the source."""
        return path_of(self.images[row]) or f"row {int(self.positions[row])}"

    def label_of(self, row: int) -> str | list[str]:
        return np.array(self.classes)[self.labels[row].numpy()].tolist()

    @property
    def size(self) -> str:
        return f"{counted(len(self), 'image')} of {counted(int(self.counts.count_nonzero()), self.noun)}"

    @property
    def holds_features(self) -> bool:
        return self.columns[:1] == (FEATURE_COLUMN,)

    def encode(self, encoder: ImageEncoder, progress: bool = True) -> FeatureSet:
        if self.holds_features:
            features = self.rows.with_format("torch")[:]["image"].float()
            encoded = FeatureSet(features, torch.tensor([id_of(digest([row])) for row in features]))
        else:
            unreadable: dict[int, UnreadableImageError] = {}
            encoded = encoder.encode_cached(self.images, progress, unreadable)
            if unreadable:
                raise UnreadableImageError(all_causes(self.images, unreadable))
        self._warn_of_two_labels(encoded.ids)
        return replace(encoded, labels=self.labels, classes=self.classes, known_groups=self.groups)

    def _warn_of_two_labels(self, ids: Tensor) -> None:
        first_rows, places = np.unique(ids.numpy(), return_index=True, return_inverse=True)[1:]
        firsts = torch.from_numpy(first_rows[places])
        again = (firsts != torch.arange(len(self))).nonzero()[:, 0].tolist()
        differ = [row for row in again if not torch.equal(self.labels[row], self.labels[firsts[row]])]
        if differ:
            pairs = "; ".join(f"{self.name_of(int(firsts[row]))!r} and {self.name_of(row)!r}" for row in differ[:10])
            found = f"Found {counted(len(differ), 'image')} again under another label"
            warn(f"{found}: {pairs}. {self.under_two_labels}")

    def __len__(self) -> int:
        return len(self.labels)

    @property
    def images(self) -> Sequence[ImageSource]:
        return self.rows["image"]

    @property
    def untagged(self) -> Tensor:
        """(images,): which rows have no tag, and so are negatives of all."""
        return torch.bincount(self.pairs[0], minlength=len(self)) == 0

    def select(self, mask: Tensor) -> "LabelledImages":
        if mask.all():
            return self
        rows = self.rows.select(mask.nonzero()[:, 0].tolist(), keep_in_memory=True)
        positions, groups = self.positions[mask], self.groups[mask]
        return replace(self, rows=rows, labels=self.labels[mask], positions=positions, groups=groups)

    def find(self, names: Sequence[str]) -> list[int | None]:
        """For each name, the class of exactly that label, else the one that is only typed another way."""
        exact = {name: index for index, name in enumerate(self.classes)}
        taken = {exact[name] for name in names if name in exact}
        alike = {
            spelling: index
            for index, name in enumerate(self.classes)
            for spelling in (same_label(name), read_as_words(name))
            if index not in taken
        }
        return [exact.get(name, alike.get(read_as_words(name), alike.get(same_label(name)))) for name in names]

    def keep(self, classes: Sequence[str], allow_new: bool = False) -> "LabelledImages":
        """The rows of these classes, labelled in this order. With `allow_new`, a class may have no rows."""
        sources = self.find(classes)
        if None in sources and not allow_new:
            known = some(self.classes, 20)
            raise ValueError(f"The class {classes[sources.index(None)]!r} is not in the data, which has {known}.")
        if len(set(classes)) < len(classes):
            raise ValueError(f"The class {Counter(classes).most_common(1)[0][0]!r} is listed twice.")

        moves = {source: target for target, source in enumerate(sources) if source is not None}
        names = list(classes) if allow_new else [self.classes[source] for source in sources if source is not None]
        left_out = self.left_out + [name for index, name in enumerate(self.classes) if index not in moves]
        return replace(self._moved(moves, len(classes)), classes=names, left_out=left_out)

    def _moved(self, moves: Mapping[int, int], count: int) -> "LabelledImages":
        labels = torch.tensor([moves.get(index, -1) for index in range(len(self.classes))])[self.labels]
        return replace(self, labels=labels).select(labels >= 0)

    def without_empty_classes(self) -> "LabelledImages":
        return self.keep([name for name, count in zip(self.classes, self.counts.tolist(), strict=True) if count])

    def sample(self, shots: int, seed: int) -> "LabelledImages":
        """Up to `shots` images of each class. A class's choice does not depend on which others are present.

        Of the rows with no tag, it takes the same share as of those with one.
        """
        if shots < 1:
            raise ValueError(f"`shots` must be 1 or more, not {shots}.")
        chosen = torch.zeros(len(self), dtype=torch.bool)
        for rows in self._shuffled_by_class(seed):
            chosen[rows[:shots]] = True
        untagged = _shuffled(self.untagged.nonzero()[:, 0], seed)
        tagged = len(self) - len(untagged)
        chosen[untagged[: max(round(len(untagged) * int(chosen.sum()) / tagged), 1) if tagged else shots]] = True
        if short := [name for name, count in zip(self.classes, self.counts.tolist(), strict=True) if 0 < count < shots]:
            warn(f"Fewer than {shots} images, so all are used: {some(short)}.")
        return self.select(chosen)

    def test_sample(self, count: int, seed: int) -> "LabelledImages":
        with warnings.catch_warnings(action="ignore"):
            return self.sample(max(count // len(self.classes), 1), seed)

    def hold_out(self, fraction: float, seed: int) -> tuple["LabelledImages", "LabelledImages"]:
        """The rows to train on and those set aside. Groups stay whole, and every class keeps an image to train on."""
        aside = torch.zeros(len(self), dtype=torch.bool)
        by_class = [*self._shuffled_by_class(seed), _shuffled(self.untagged.nonzero()[:, 0], seed)]
        for rows in by_class:
            if len(free := self.groups[rows[~aside[rows]]].flip(0)):
                groups = free[first_occurrences(free)]
                sizes = free.bincount()[groups]
                wanted, taken = round(fraction * len(rows)), int(aside[rows].sum())
                missing = wanted - taken if taken else max(wanted, int(sizes.min()))
                fits = sizes < 2 * missing  # a group is taken if that brings the class nearer to its share
                aside |= torch.isin(self.groups, groups[fits & ((sizes * fits).cumsum(0) - sizes / 2 < missing)])
        for rows in by_class:
            if aside[rows].all():
                aside &= ~torch.isin(self.groups, self.groups[rows[:1]])
        if not aside.any():
            raise ValueError("`holdout` needs a class with two images that are neither near copies nor of one group.")
        return self.select(~aside), self.select(aside)

    def _shuffled_by_class(self, seed: int) -> list[Tensor]:
        rows, classes = self.pairs
        by_class = rows[classes.argsort(stable=True)].split(self.counts.tolist()) if self.classes else []
        return [_shuffled(of_class, seed) for of_class in by_class]


class TaggedImages(LabelledImages):
    noun, title = "tag", "Tags"
    under_two_labels = "Training gives each the tags of both."

    @property
    def size(self) -> str:
        return f"{super().size}, {int(self.untagged.sum()):,} with no tag"

    def _moved(self, moves: Mapping[int, int], count: int) -> LabelledImages:
        """Every row stays: one that has none of the tags is their negative."""
        tags = torch.zeros(len(self), count, dtype=torch.bool)
        tags[:, list(moves.values())] = self.labels[:, list(moves)]
        return replace(self, labels=tags)

    def test_sample(self, count: int, seed: int) -> LabelledImages:
        """A tag's precision depends on how rare it is, so all rows are equally likely."""
        return self.select(_shuffled(torch.arange(len(self)), seed) < count)


def _shuffled(rows: Tensor, seed: int) -> Tensor:
    return rows[torch.randperm(len(rows), generator=torch.Generator().manual_seed(seed))]
