"""Groups, and cross-validation that keeps them whole.

A group is the rows of one item, or near copies: images so alike that one gives the other's label away.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from torch import Tensor

from .statistics import ClassStatistics, measure, truncate

ROWS_AT_ONCE = 1024
#: The group of the images that the image tower was tuned on.
NEVER_HELD_OUT = -1
#: Near copies are closer than two images of a class usually are, by this factor of the squared distance.
NEAR = 0.4
#: The bounds of that limit, over the features' mean squared length. Two frames of one traffic sign lie within 0.12.
LIMITS = (1e-4, 0.12)
#: Duplicates are this many times closer than near copies.
DUPLICATE_STRICTNESS = 2.5
#: The distance from a copy to its original is at most this share of that to this neighbour.
NEARER, NEIGHBOUR = 0.55, 5


def joined_groups(features: Tensor, labels: Tensor, known: Tensor) -> Tensor:
    """Each row's group, numbered from 0. It is a `known` group, joined with others by near copies.

    One of several rows is joined only by a duplicate, or chance likenesses would chain a whole class together.
    """
    are_seen = known == NEVER_HELD_OUT
    _, known, sizes = known.unique(return_inverse=True, return_counts=True)
    copied = copy_groups(features, labels, torch.where(sizes[known] > 1, DUPLICATE_STRICTNESS, 1))
    links = coo_array((torch.ones(len(known)), (known, known[copied])), shape=[len(known)] * 2)
    groups = torch.from_numpy(connected_components(links, directed=False)[1]).long()[known]
    return groups.masked_fill(torch.isin(groups, groups[are_seen]), NEVER_HELD_OUT)


def copy_groups(features: Tensor, labels: Tensor, strictness: float | Tensor = 1.0) -> Tensor:
    """For each row, the first row that it is a near copy of, or itself. `strictness` divides the limit.

    Each member of a group is near its first row, so a chain of small steps does not join a whole class.
    """
    features, groups = features.float(), torch.arange(len(features))
    limits = _limit(features, labels, strictness).expand(len(features))
    for rows in groups.clone().split(ROWS_AT_ONCE):
        close = torch.cdist(features[rows], features[: int(rows[-1]) + 1]) < limits[rows, None]
        for row in rows[close.sum(1) > 1].tolist():
            earlier = close[row - int(rows[0]), :row].nonzero()[:, 0]
            if len(leaders := earlier[groups[earlier] == earlier]):
                groups[row] = leaders[0]
    return groups


def have_copies(features: Tensor, among: Tensor, labels: Tensor, or_near_copies: bool) -> Tensor:
    """Which rows are one of `among` saved again. Where many are alike, as of open sea, none is the original."""
    shots = len(among) // len(labels.unique(dim=0))
    count = min(max(shots - 1, 2), NEIGHBOUR, len(among))  # a neighbour of another class would say nothing
    distances = (torch.cdist(rows, among) for rows in features.split(ROWS_AT_ONCE))
    nearest = torch.cat([some.topk(count, largest=False).values for some in distances])
    if or_near_copies:
        return nearest[:, 0] < _limit(among, labels, 1)
    return nearest[:, 0] < (NEARER * nearest[:, -1]).clamp(max=_limit(among, labels, DUPLICATE_STRICTNESS))


def _limit(features: Tensor, labels: Tensor, strictness: float | Tensor) -> Tensor:
    """The distance below which two images like these are copies."""
    length = features.square().sum(1).mean().item()
    near = min(NEAR * _usual_distance(features, labels.unique(dim=0, return_inverse=True)[1]), LIMITS[1] * length)
    return (torch.tensor(near) / strictness).clamp(min=LIMITS[0] * length).sqrt()


def _usual_distance(features: Tensor, labels: Tensor) -> float:
    """Between two images of a class. The median of random pairs, which a wrong label does not move."""
    by_class = _shuffled_by_class(labels)
    pairs = torch.stack([by_class[:-1], by_class[1:]], 1)
    first, second = pairs[labels[pairs[:, 0]] == labels[pairs[:, 1]]][:ROWS_AT_ONCE].T
    return (features[first] - features[second]).square().sum(1).median().item() if len(first) else 0.0


class Fold(NamedTuple):
    #: The rows that are held out, and the statistics of all the others.
    rows: Tensor
    statistics: ClassStatistics


def held_out_rows(labels: Tensor, groups: Tensor, most: int) -> list[Tensor]:
    """The rows of each of so many folds at most, which hold out the same share of every class.

    Leaving one image out would put its class behind every rival. A row is in no fold if its class would be left empty.
    """
    group_of = groups.unique(return_inverse=True)[1]
    group_labels = labels.new_zeros(int(group_of.max()) + 1).scatter_reduce(0, group_of, labels, "amax")
    fold_of = (places_in_class(group_labels) % most)[group_of].masked_fill(groups == NEVER_HELD_OUT, most)
    folds = []
    for fold in range(most):
        has_others = torch.isin(labels, labels[fold_of != fold])
        folds.append(((fold_of == fold) & has_others).nonzero()[:, 0])
    return [rows for rows in folds if len(rows)]


def fold_without(rows: Tensor, x: Tensor, labels: Tensor, num_classes: int, block_sizes: Sequence[int]) -> Fold:
    rest = torch.ones(len(x), dtype=torch.bool).index_fill(0, rows, False)
    return Fold(rows, truncate(measure([(x[rest], labels[rest])], num_classes), block_sizes))


def left_out_tags(x: Tensor, present: Tensor, ridge: float, groups: Tensor) -> Tensor:
    """A ridge regression's output for each image, had its group been left out. Nothing is refitted."""
    design = torch.nn.functional.pad(x.double() - x.double().mean(0), (0, 1), value=1.0)
    if len(design) <= design.shape[1]:  # the same hat matrix from fewer columns
        design = torch.linalg.qr(design.T, mode="r").R.T
    root = torch.linalg.cholesky(design.T @ design + ridge * torch.eye(design.shape[1]))
    basis = torch.linalg.solve_triangular(root.T, design, upper=True, left=False)  # the hat matrix is basis · basisᵀ
    errors = present.double() - basis @ (basis.T @ present.double())
    left_out = errors / (1 - basis.square().sum(1, keepdim=True))
    for rows in groups.argsort(stable=True).split(groups.unique(return_counts=True)[1].tolist()):
        if len(rows) > 1 and groups[rows[0]] != NEVER_HELD_OUT:
            left_out[rows] = torch.linalg.solve(torch.eye(len(rows)) - basis[rows] @ basis[rows].T, errors[rows])
    return present.double() - left_out


def places_in_class(labels: Tensor) -> Tensor:
    """Each row's place among the rows of its class, in a seeded order."""
    counts = labels.bincount()
    return _shuffled_by_class(labels).argsort() - (counts.cumsum(0) - counts)[labels]


def even_sample(labels: Tensor, most: int) -> Tensor:
    """All the rows, or a seeded sample that is even over the classes and takes a class's images in pairs."""
    return (places_in_class(labels) // 2).argsort(stable=True)[:most].sort().values


def _shuffled_by_class(labels: Tensor) -> Tensor:
    shuffled = torch.randperm(len(labels), generator=torch.Generator().manual_seed(0))
    return shuffled[labels[shuffled].argsort(stable=True)]
