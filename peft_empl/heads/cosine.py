"""The cosine of an image with each class's mean, where the spread within classes is the same in every direction."""

from typing import NamedTuple

import torch
from torch import Tensor

from .statistics import ClassStatistics

#: What a class's mean counts for in the whitening, beside one image's deviation from its own.
BETWEEN_WEIGHT = 0.25


class WhitenedCosine(NamedTuple):
    """Under the metric `A⁻¹ = diag(precision) − directionsᵀ directions`, about the mean of the class means."""

    centre: Tensor  # (size,)
    precision: Tensor  # (size,)
    directions: Tensor  # (rows, size)
    #: (classes, size): `A⁻¹ (m_c − centre)`, over that offset's whitened length. A mean of soft labels that add up
    #: to less than one image counts for less.
    axes: Tensor

    @classmethod
    def of(cls, statistics: ClassStatistics, ridge: float) -> "WhitenedCosine":
        """With `A = S + BETWEEN_WEIGHT · Σ_c (m_c − centre)(m_c − centre)ᵀ + ridge · I`, by Woodbury's identity."""
        presence = statistics.presence[:, None]
        offsets = (statistics.means - statistics.centre) * (presence > 0)
        rows = torch.cat([statistics.factors, (BETWEEN_WEIGHT * presence).sqrt() * offsets])
        if len(rows) > statistics.size:
            rows = torch.linalg.qr(rows, mode="r").R
        precision = 1 / (statistics.residual + ridge)
        root = torch.linalg.cholesky(torch.eye(len(rows)) + rows * precision @ rows.T)
        directions = torch.linalg.solve_triangular(root, rows * precision, upper=False)
        solved = offsets * precision - offsets @ directions.T @ directions
        lengths = (solved * offsets).sum(1, keepdim=True).clamp(min=1e-12).sqrt()
        return cls(statistics.centre, precision, directions, presence.sqrt() * solved / lengths)

    def __call__(self, x: Tensor) -> Tensor:
        """(images, classes)"""
        offsets = x - self.centre
        squares = offsets.square() @ self.precision - (offsets @ self.directions.T).square().sum(1)
        return offsets @ self.axes.T / squares.clamp(min=1e-12).sqrt()[:, None]
