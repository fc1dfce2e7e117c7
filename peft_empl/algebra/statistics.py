"""Class statistics of unit image features: they add across adapters, and give a linear discriminant."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

SCATTER_RANK = 32
# About one new image in ten lies this far from its own class's mean, in squared distances of the usual size.
FAR = 1.4


@dataclass
class ClassStatistics:
    """The within-class scatter is `S = factorsᵀ factors + residual · I`. Computed in float64 on the CPU."""

    counts: Tensor  # (classes,); zero for a class without images
    means: Tensor  # (classes, size)
    factors: Tensor  # (rank, size)
    residual: float

    @property
    def degrees_of_freedom(self) -> int:
        return int(self.counts.sum() - (self.counts > 0).sum())

    @property
    def trace(self) -> float:
        return self.factors.square().sum().item() + self.residual * self.means.shape[1]

    def scatter(self) -> Tensor:
        return self.factors.T @ self.factors + self.residual * torch.eye(self.means.shape[1], dtype=torch.float64)


def measure(features: Tensor, labels: Tensor, num_classes: int, rows: Tensor | None = None) -> ClassStatistics:
    """Exact statistics of raw features, or of some of their rows. They are read in chunks, never copied whole."""
    size, rows = features.shape[1], torch.arange(len(features)) if rows is None else rows
    counts = torch.bincount(labels[rows], minlength=num_classes).double()
    sums = torch.zeros(num_classes, size, dtype=torch.float64)
    moments = torch.zeros(size, size, dtype=torch.float64)
    for chunk in rows.split(2048):
        units = torch.nn.functional.normalize(features[chunk].double(), dim=-1)
        sums.index_add_(0, labels[chunk], units)
        moments += units.T @ units
    means = sums / counts.clamp(min=1)[:, None]
    return ClassStatistics(counts, means, *_factorise(moments - sums.T @ means, size))


def merge(parts: Sequence[ClassStatistics], classes: Sequence[Tensor], num_classes: int) -> ClassStatistics:
    """The statistics of all the parts' images together. `classes` gives each part's classes their new indices."""
    index = torch.cat(list(classes))
    part_counts, part_means = torch.cat([part.counts for part in parts]), torch.cat([part.means for part in parts])
    counts = part_counts.new_zeros(num_classes).index_add_(0, index, part_counts)
    sums = part_means.new_zeros(num_classes, part_means.shape[1]).index_add_(
        0, index, part_counts[:, None] * part_means
    )
    means = sums / counts.clamp(min=1)[:, None]
    between_means = part_counts.sqrt()[:, None] * (part_means - means[index])  # zero unless a class is shared
    factors = torch.cat([*(part.factors for part in parts), between_means])
    return ClassStatistics(counts, means, factors, sum(part.residual for part in parts))


def truncate(statistics: ClassStatistics, rank: int = SCATTER_RANK) -> ClassStatistics:
    """Keep the scatter's leading eigenvectors and its trace."""
    rank = min(rank, statistics.degrees_of_freedom)
    return ClassStatistics(statistics.counts, statistics.means, *_factorise(statistics.scatter(), rank))


def far_from_all(statistics: ClassStatistics, classes: Tensor, images: Tensor) -> Tensor:
    """Whether each unit feature lies further from every one of these classes than their own images do."""
    if not statistics.degrees_of_freedom:
        raise ValueError('The answer "none of these" needs a class that was trained on two images or more.')
    # A new image misses the measured mean by its own spread and by the mean's error.
    usual = statistics.trace / statistics.degrees_of_freedom * (1 + 1 / statistics.counts[classes])
    return (torch.cdist(images.cpu().double(), statistics.means[classes]).square() > FAR * usual).all(1)


def _factorise(scatter: Tensor, rank: int) -> tuple[Tensor, float]:
    values, vectors = torch.linalg.eigh(scatter)
    values, vectors = values.flip(0).clamp(min=0), vectors.flip(1)
    residual = values[rank:].mean().item() if rank < len(values) else 0.0
    return (values[:rank, None] - residual).clamp(min=0).sqrt() * vectors.T[:rank], residual
