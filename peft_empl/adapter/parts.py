"""A part: what one original adapter has learned of its classes. A composite lists all that went into it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ..backbones.layers import POOLED, Layers
from ..heads.recipe import Recipe
from ..heads.statistics import ClassStatistics, merge
from ..prompts.names import ClassList, ClassName

UNKNOWN_CLASS = -1


@dataclass(frozen=True, eq=False)
class Evidence:
    """What is kept of a part's images."""

    statistics: ClassStatistics  # a row for each class of the part
    layers: Layers
    #: None for statistics from format 1, whose weights follow from the counts.
    recipe: Recipe | None
    #: Sorted hashes, so that no image is counted twice, and each image's class, which format 1 did not record.
    image_ids: Tensor
    image_classes: Tensor
    #: The vision tower's answer to a fixed input, by which a changed tower is noticed.
    response: tuple[float, ...]
    #: Soft labels of unlabelled images. Their counts are fractions, and they have no ids.
    pool: bool = False

    @property
    def pooled_size(self) -> int:
        return self.statistics.size - self.layers.size

    def pooled(self) -> "Evidence":
        return replace(self, statistics=self.statistics.first(self.pooled_size), layers=POOLED)


@dataclass(frozen=True, eq=False)
class Part:
    name: str | None
    weight: float
    view: str
    classes: tuple[ClassName, ...] = ()
    #: None for a bare prompt.
    evidence: Evidence | None = None

    @property
    def is_pool(self) -> bool:
        return self.evidence is not None and self.evidence.pool

    @property
    def counts(self) -> Tensor:
        return torch.zeros(len(self.classes)).double() if self.evidence is None else self.evidence.statistics.counts

    def with_classes(self, names: Sequence[ClassName]) -> tuple["Part", Tensor]:
        """The part with these classes too, and the index of each in it."""
        known = ClassList(self.classes)
        classes = ClassList([*self.classes, *(name for name in names if known.index(name) is None)])
        indices = torch.tensor([classes.index(name) for name in names], dtype=torch.long)
        return self.regrouped(classes.names, torch.arange(len(self.classes))), indices

    def regrouped(self, classes: Sequence[ClassName], places: Tensor) -> "Part":
        """Each present class moves to its place among `classes`. Those with the same place merge."""
        if (evidence := self.evidence) is not None:
            image_classes = torch.cat([places, torch.tensor([UNKNOWN_CLASS])])[evidence.image_classes]
            statistics = merge([evidence.statistics], [places], len(classes))
            evidence = replace(evidence, statistics=statistics, image_classes=image_classes)
        return replace(self, classes=tuple(classes), evidence=evidence)


def one_class_for_equal_tokens(parts: Sequence[Part]) -> list[Part]:
    """Format 1 knew a class by its tokens alone."""
    texts: dict[tuple[str, tuple[int, ...]], str] = {}

    def respelled(name: ClassName, view: str) -> ClassName:
        return replace(name, text=texts.setdefault((view, name.token_ids), name.text))

    return [replace(part, classes=tuple(respelled(name, part.view) for name in part.classes)) for part in parts]
