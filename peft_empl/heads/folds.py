"""Cross-validation folds that hold out the same share of every class, and keep groups whole.

Leaving one image out would leave its class with an image fewer than every rival. Among many similar classes, that
makes the statistics look useless.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .statistics import ClassStatistics, measure, truncate


class Fold(NamedTuple):
    #: The rows that are held out, and the statistics of all the others.
    rows: Tensor
    statistics: ClassStatistics


def held_out_rows(labels: Tensor, groups: Tensor, most: int) -> list[Tensor]:
    """The rows of each of so many folds at most. A row is in none if its class would be left without an image."""
    group_of = groups.unique(return_inverse=True)[1]
    group_labels = labels.new_zeros(int(group_of.max()) + 1).scatter_reduce(0, group_of, labels, "amax")
    fold_of = (places_in_class(group_labels) % most)[group_of]
    folds = []
    for fold in fold_of.unique():
        has_others = torch.isin(labels, labels[fold_of != fold])
        folds.append(((fold_of == fold) & has_others).nonzero()[:, 0])
    return [rows for rows in folds if len(rows)]


def fold_without(rows: Tensor, x: Tensor, labels: Tensor, num_classes: int, block_sizes: Sequence[int]) -> Fold:
    rest = torch.ones(len(x), dtype=torch.bool).index_fill(0, rows, False)
    return Fold(rows, truncate(measure([(x[rest], labels[rest])], num_classes), block_sizes))


def places_in_class(labels: Tensor) -> Tensor:
    """Each row's place among the rows of its class, in a seeded order."""
    shuffled = torch.randperm(len(labels), generator=torch.Generator().manual_seed(0))
    by_class = shuffled[labels[shuffled].argsort(stable=True)]
    counts = labels.bincount()
    return by_class.argsort() - (counts.cumsum(0) - counts)[labels]


def even_sample(labels: Tensor, most: int) -> Tensor:
    """All the rows, or a seeded sample that is even over the classes and takes a class's images in pairs."""
    return (places_in_class(labels) // 2).argsort(stable=True)[:most].sort().values
