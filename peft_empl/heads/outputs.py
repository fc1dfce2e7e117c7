"""What class statistics say of an image: its whitened cosine with each class's mean, or a ridge regression's output."""

from dataclasses import replace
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
        """With `A = S + BETWEEN_WEIGHT · Σ_c (m_c − centre)(m_c − centre)ᵀ + ridge · I`."""
        presence = statistics.presence[:, None]
        offsets = (statistics.means - statistics.centre) * (presence > 0)
        rows = torch.cat([statistics.factors, (BETWEEN_WEIGHT * presence).sqrt() * offsets])
        precision, directions = replace(statistics, factors=rows).metric(ridge)
        solved = offsets * precision - offsets @ directions.T @ directions
        lengths = (solved * offsets).sum(1, keepdim=True).clamp(min=1e-12).sqrt()
        return cls(statistics.centre, precision, directions, presence * solved / lengths)

    def __call__(self, x: Tensor) -> Tensor:
        """(images, classes)"""
        offsets = x - self.centre
        squares = offsets.square() @ self.precision - (offsets @ self.directions.T).square().sum(1)
        return offsets @ self.axes.T / squares.clamp(min=1e-12).sqrt()[:, None]


def regress(statistics: ClassStatistics, ridge: float) -> tuple[Tensor, Tensor]:
    """The weights, (classes, size), and biases that best give one-hot labels, where every class counts alike."""
    shares, centre = statistics.presence / statistics.presence.sum().clamp(min=1e-12), statistics.centre
    roots = (statistics.counts.sum() * shares).sqrt()[:, None]
    offsets = roots * (statistics.means - centre)
    weight = roots * replace(statistics, factors=torch.cat([statistics.factors, offsets])).solved(offsets, ridge)
    return weight, shares - weight @ centre
