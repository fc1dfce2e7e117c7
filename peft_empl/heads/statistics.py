"""Class statistics of image features. They add across adapters, and they are all that a head needs."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

#: The scatter keeps a direction for every few images, within these bounds.
RANKS, IMAGES_A_DIRECTION = (128, 384), 4
#: The usual squared distance of a unit feature from its class's mean. It counts as one image more in a draw's Σ.
USUAL_SPREAD = 0.2


@dataclass(frozen=True, eq=False)
class ClassStatistics:
    """The within-class scatter is `S = factorsᵀ factors + diag(residual)`. Computed in float64 on the CPU."""

    counts: Tensor  # (classes,); zero for a class without images, and fractional for soft labels
    means: Tensor  # (classes, size)
    factors: Tensor  # (rank, size)
    residual: Tensor  # (size,)

    @classmethod
    def empty(cls, num_classes: int, size: int) -> "ClassStatistics":
        zeros = torch.zeros(num_classes, size, dtype=torch.float64)
        return cls(zeros[:, 0], zeros, zeros[:0], zeros[0])

    @property
    def size(self) -> int:
        return self.means.shape[1]

    @property
    def degrees_of_freedom(self) -> float:
        return (self.counts - 1).clamp(min=0).sum().item()

    @property
    def presence(self) -> Tensor:
        """Every class counts alike, but for one whose soft labels add up to less than one image."""
        return self.counts.clamp(max=1)

    @property
    def centre(self) -> Tensor:
        """The mean of the class means."""
        return self.presence @ self.means / self.presence.sum().clamp(min=1e-12)

    @property
    def is_soft(self) -> bool:
        return bool((self.counts != self.counts.round()).any())

    @property
    def trace(self) -> float:
        return (self.factors.square().sum() + self.residual.sum()).item()

    def scatter(self) -> Tensor:
        return self.factors.T @ self.factors + self.residual.diag()

    def metric(self, ridge: float) -> tuple[Tensor, Tensor]:
        """`p` and `D` such that `(S + ridge · I)⁻¹ = diag(p) − DᵀD`, by Woodbury's identity."""
        rows = self.factors if len(self.factors) <= self.size else torch.linalg.qr(self.factors, mode="r").R
        precision = 1 / (self.residual + ridge)
        root = torch.linalg.cholesky(torch.eye(len(rows)) + rows * precision @ rows.T)
        return precision, torch.linalg.solve_triangular(root, rows * precision, upper=False)

    def solved(self, rows: Tensor, ridge: float) -> Tensor:
        """rows · (S + ridge · I)⁻¹"""
        precision, directions = self.metric(ridge)
        return rows * precision - rows @ directions.T @ directions

    def scaled(self, weight: float) -> "ClassStatistics":
        """As if each image counted for this much."""
        return ClassStatistics(self.counts * weight, self.means, self.factors * weight**0.5, self.residual * weight)

    def first(self, size: int) -> "ClassStatistics":
        """The statistics of the features' first dimensions."""
        return ClassStatistics(self.counts, self.means[:, :size], self.factors[:, :size], self.residual[:size])

    def regrouped(self, places: Tensor, num_classes: int) -> "ClassStatistics":
        """Each class moves to its place. Those with the same place merge, and those at −1 are dropped.

        A dropped class's share of the scatter cannot be taken out, so the scatter shrinks to the images that are left.
        """
        kept, sizes = places >= 0, self.counts if self.is_soft else (self.counts - 1).clamp(min=0)
        share = sizes[kept].sum() / sizes.sum().clamp(min=1e-12) if not kept.all() else torch.ones(())
        rest = ClassStatistics(self.counts[kept], self.means[kept], self.factors * share.sqrt(), self.residual * share)
        return merge([rest], [places[kept]], num_classes)


def measure(batches: Iterable[tuple[Tensor, Tensor]], num_classes: int) -> ClassStatistics:
    """Exact statistics of batches of features and labels. A label is an index, or a weight for each class."""
    counts, sums, moments = torch.zeros(num_classes, dtype=torch.float64), torch.zeros(()), None
    rows, row_labels = [], []
    for features, labels in batches:
        features, labels = features.double(), labels if labels.ndim == 1 else labels.double()
        if labels.ndim == 1:
            counts += torch.bincount(labels, minlength=num_classes)
            sums = sums + features.new_zeros(num_classes, features.shape[1]).index_add_(0, labels, features)
        else:
            counts, sums = counts + labels.sum(0), sums + labels.T @ features
            roots = labels.sum(1, keepdim=True).sqrt().clamp(min=1e-12)
            features, labels = features * roots, labels / roots
        rows.append(features)
        row_labels.append(labels)
        # While the images are fewer than their features, they are themselves the smaller form of the scatter.
        if moments is not None or sum(map(len, rows)) > features.shape[1]:
            moments, rows, row_labels = (
                sum((batch.T @ batch for batch in rows), 0 if moments is None else moments),
                [],
                [],
            )

    means = sums / counts.clamp(min=1e-12)[:, None]
    if moments is not None:
        factors = _root(moments - sums.T @ means)
    elif (labels := torch.cat(row_labels)).ndim == 1:
        factors = torch.cat(rows) - means[labels]
    else:
        factors = _root(torch.eye(len(labels)) - labels / counts.clamp(min=1e-12) @ labels.T) @ torch.cat(rows)
    return ClassStatistics(counts, means, factors, means.new_zeros(means.shape[1]))


def _root(matrix: Tensor) -> Tensor:
    """F, with FᵀF equal to the matrix."""
    values, vectors = torch.linalg.eigh(matrix)
    return values.clamp(min=0).sqrt()[:, None] * vectors.T


def merge(parts: Sequence[ClassStatistics], classes: Sequence[Tensor], num_classes: int) -> ClassStatistics:
    """The statistics of all the parts' images together. `classes` gives each part's classes their new indices."""
    index = torch.cat(list(classes))
    part_counts, part_means = torch.cat([part.counts for part in parts]), torch.cat([part.means for part in parts])
    counts = part_counts.new_zeros(num_classes).index_add_(0, index, part_counts)
    sums = part_means.new_zeros(num_classes, parts[0].size).index_add_(0, index, part_counts[:, None] * part_means)
    means = sums / counts.clamp(min=1e-12)[:, None]
    shared = (part_counts > 0) & (part_counts < counts[index])
    between_means = (part_counts.sqrt()[:, None] * (part_means - means[index]))[shared]
    factors = torch.cat([*(part.factors for part in parts), between_means])
    return ClassStatistics(counts, means, factors, torch.stack([part.residual for part in parts]).sum(0))


def subtract(whole: ClassStatistics, part: ClassStatistics, block_sizes: Sequence[int], rank: int) -> ClassStatistics:
    """Undo a `merge` with exact statistics of the same classes. It is exact unless `whole` was truncated since."""
    counts = whole.counts - part.counts
    sums = whole.counts[:, None] * whole.means - part.counts[:, None] * part.means
    means = sums / counts.clamp(min=1)[:, None] * (counts > 0)[:, None]
    between_means = (counts * part.counts / whole.counts.clamp(min=1)).sqrt()[:, None] * (means - part.means)
    removed = torch.cat([part.factors, between_means[part.counts > 0]])
    return truncate(replace(whole, counts=counts, means=means), block_sizes, rank, without=removed)


def truncate(
    statistics: ClassStatistics, block_sizes: Sequence[int], rank: int | None = None, without: Tensor | None = None
) -> ClassStatistics:
    """Keep the scatter's leading eigenvectors, and its trace within each block of features.

    The scatter of the rows of `without` is taken away first.
    """
    if rank is None:
        rank = min(max(int(statistics.degrees_of_freedom) // IMAGES_A_DIRECTION, RANKS[0]), RANKS[1])
    rows = statistics.factors if without is None else torch.cat([statistics.factors, without])
    signs = torch.where(torch.arange(len(rows)) < len(statistics.factors), 1.0, -1.0).double()
    basis, triangle = torch.linalg.qr(rows.T)
    values, vectors = torch.linalg.eigh(triangle * signs @ triangle.T)
    rank = min(rank, len(values) if statistics.is_soft else round(statistics.degrees_of_freedom), len(values))
    values, vectors = values.flip(0).clamp(min=0), vectors.flip(1)[:, :rank]
    level = values[rank:].sum() / max(statistics.size - rank, 1)
    factors = (values[:rank, None] - level).clamp(min=0).sqrt() * (basis @ vectors).T

    lost = statistics.residual + signs @ rows.square() - factors.square().sum(0)
    residual = torch.cat([block.mean().clamp(min=0).expand(len(block)) for block in lost.split(list(block_sizes))])
    return replace(statistics, factors=factors, residual=residual)


def draw_features(
    statistics: ClassStatistics, per_class: int | Tensor, generator: torch.Generator
) -> tuple[Tensor, Tensor]:
    """Draws from N(m_c, Σ) for every class, and their labels."""
    labels, size = torch.arange(len(statistics.means)).repeat_interleave(per_class), statistics.size
    along_factors = torch.randn(len(labels), len(statistics.factors), generator=generator) @ statistics.factors.float()
    elsewhere = torch.randn(len(labels), size, generator=generator) * (statistics.residual + USUAL_SPREAD / size).sqrt()
    noise = (along_factors + elsewhere.float()) / (statistics.degrees_of_freedom + 1) ** 0.5
    return statistics.means.float()[labels] + noise, labels
