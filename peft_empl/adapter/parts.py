"""A part: what was learned of some classes in one go. A composite lists all the parts that went into it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ..backbones.layers import POOLED, Layers
from ..cache import digest
from ..heads.statistics import ClassStatistics
from ..heads.tags import TagStatistics
from ..heads.tasks import TAGS, task_of
from ..heads.weights import ClassWeights, TagWeights
from ..prompts.context import Context
from ..prompts.names import ClassList, ClassName


@dataclass(frozen=True, eq=False)
class CountedImages:
    """What is kept of a part's images."""

    statistics: ClassStatistics | TagStatistics  # a row for each class of the part
    layers: Layers
    head_weights: ClassWeights | TagWeights
    #: Sorted hashes, so that no image is counted twice, and each image's class or its row of tags.
    ids: Tensor
    labels: Tensor
    #: The vision tower's answer to a fixed input, by which a changed tower is noticed.
    response: tuple[float, ...]
    #: For a pool of unlabelled images, which has no ids: a digest of what its pseudo-labels were made from.
    pseudo_labels_from: str | None = None
    #: Another part holds all these images, so here they do not count.
    redundant: bool = False

    @property
    def pooled_size(self) -> int:
        return self.statistics.size - self.layers.size

    @property
    def block_sizes(self) -> list[int]:
        return self.layers.block_sizes(self.pooled_size)

    def limited_to(self, layers: Layers) -> "CountedImages":
        """Without the earlier layers, unless `layers` has them too."""
        return self if layers.size else replace(self, statistics=self.statistics.first(self.pooled_size), layers=POOLED)

    def rows_of(self, ids: Tensor) -> Tensor:
        """The place of each of these counted images."""
        return torch.searchsorted(self.ids, ids)


@dataclass(frozen=True, eq=False)
class Part:
    #: None until it goes into a composite.
    name: str | None
    view: str
    classes: tuple[ClassName, ...] = ()
    #: None for what was added with no gradient step, and then the weight is 0.
    context: Context | None = None
    weight: float = 0.0
    images: CountedImages | None = None
    #: The column that its labels were read from.
    label_column: str | None = None

    @property
    def is_pool(self) -> bool:
        return self.images is not None and self.images.pseudo_labels_from is not None

    @property
    def is_bare_prompt(self) -> bool:
        """Whether all that it has learned is in its context."""
        return self.images is None and self.context is not None and not self.context.is_untrained

    @property
    def counts(self) -> Tensor:
        return torch.zeros(len(self.classes)).double() if self.images is None else self.images.statistics.counts

    def with_classes(self, names: Sequence[ClassName]) -> tuple["Part", Tensor]:
        """The part with these classes too, and the index of each in it."""
        known = ClassList(self.classes)
        classes = ClassList([*self.classes, *(name for name in names if known.index(name) is None)])
        indices = torch.tensor([classes.index(name) for name in names], dtype=torch.long)
        if len(classes.names) == len(self.classes):
            return self, indices
        return self.regrouped(classes.names, torch.arange(len(self.classes))), indices

    def regrouped(self, classes: Sequence[ClassName], places: Tensor) -> "Part":
        """Each present class moves to its place among `classes`. Those with the same place merge; −1 drops one."""
        if (images := self.images) is not None:
            statistics, labels, stay = task_of(images.labels).regrouped(
                images.statistics, images.labels, places, len(classes)
            )
            images = replace(images, statistics=statistics, ids=images.ids[stay], labels=labels)
        return replace(self, classes=tuple(classes), images=images if classes else None)


@dataclass(frozen=True, eq=False)
class Labelling:
    """A part's images, with its classes by their indices in the view."""

    images: CountedImages
    places: Tensor

    @property
    def pairs(self) -> Tensor:
        """(labels, 2): an image's id and a class that it has."""
        rows, classes = task_of(self.images.labels).pairs(self.images.labels).T
        return torch.stack([self.images.ids[rows], self.places[classes]], 1)

    @property
    def classes(self) -> Tensor:
        """Those that its images say something of. Images that lack a tag do."""
        return self.places[(self.images.statistics.counts > 0) | (task_of(self.images.labels) is TAGS)]

    def holds(self, other: "Labelling") -> bool:
        """Whether it has all of the other's images, under the same labels as far as both recorded them."""
        if not (torch.isin(other.images.ids, self.images.ids).all() and torch.isin(other.classes, self.classes).all()):
            return False
        ours, theirs = self.pairs, other.pairs
        if task_of(self.images.labels) is not TAGS and not (len(ours) and len(theirs)):
            return True
        ours = ours[torch.isin(ours[:, 0], other.images.ids) & torch.isin(ours[:, 1], other.classes)]
        return sorted(ours.tolist()) == sorted(theirs.tolist())


def find_redundant(parts: Sequence[Labelling]) -> set[Labelling]:
    """Those that another holds whole. Of two equal ones the choice is by content, so that their order cannot matter."""
    if not _repeated([part.images.ids for part in parts]).numel():
        return set()

    def size(part: Labelling) -> tuple[object, ...]:
        images = part.images
        content = digest([images.statistics.means.float(), str(images.head_weights)])
        return len(images.ids), len(part.classes), images.layers, content

    kept: list[Labelling] = []
    for part in sorted(parts, key=size, reverse=True):
        if not (len(part.images.ids) and any(other.holds(part) for other in kept)):
            kept.append(part)
    return set(parts) - set(kept)


def counted_twice(parts: Sequence[Labelling]) -> int:
    """How many images count in two parts. With tags, that takes a tag which both know."""
    if not parts or task_of(parts[0].images.labels) is not TAGS:
        return len(_repeated([part.images.ids for part in parts]))
    shared = _repeated([part.places for part in parts]).tolist()
    groups = {tuple(part for part in parts if tag in part.places) for tag in shared}
    twice = [_repeated([part.images.ids for part in group]) for group in groups]
    return len(torch.cat(twice).unique()) if twice else 0


def _repeated(lists: Sequence[Tensor]) -> Tensor:
    values, counts = torch.cat([torch.empty(0, dtype=torch.long), *lists]).unique(return_counts=True)
    return values[counts > 1]
