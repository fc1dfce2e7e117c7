"""Images that several parts of a view have counted."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ..cache import digest
from ..heads.tasks import TAGS, task_of
from .parts import CountedImages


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
