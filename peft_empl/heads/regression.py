"""What class statistics give: a ridge regression onto the classes, and draws that stand in for images."""

import torch
from torch import Tensor

from .statistics import ClassStatistics

# The usual squared distance of a unit feature from its class's mean. It counts as one image more in Σ.
USUAL_SPREAD = 0.2


def regress(statistics: ClassStatistics, ridge: float) -> tuple[Tensor, Tensor]:
    """The weights, (classes, size), and biases that best give one-hot labels, where every class counts alike."""
    shares, centre = statistics.presence / statistics.presence.sum().clamp(min=1e-12), statistics.centre
    roots = (statistics.counts.sum() * shares).sqrt()[:, None]
    offsets = roots * (statistics.means - centre)
    # The total scatter is rowsᵀ rows + diag(diagonal). Solve in the smaller of the two spaces.
    rows, diagonal = torch.cat([statistics.factors, offsets]), statistics.residual + ridge
    if len(rows) < statistics.size:
        solved = torch.linalg.solve(torch.eye(len(rows)) + rows / diagonal @ rows.T, rows / diagonal)
        weight = roots * solved[len(statistics.factors) :]
    else:
        weight = roots * torch.linalg.solve(rows.T @ rows + diagonal.diag(), offsets.T).T
    return weight, shares - weight @ centre


def draw_features(
    statistics: ClassStatistics, per_class: int | Tensor, generator: torch.Generator
) -> tuple[Tensor, Tensor]:
    """Draws from N(m_c, Σ) for every class, and their labels."""
    labels, size = torch.arange(len(statistics.means)).repeat_interleave(per_class), statistics.size
    along_factors = torch.randn(len(labels), len(statistics.factors), generator=generator) @ statistics.factors.float()
    elsewhere = torch.randn(len(labels), size, generator=generator) * (statistics.residual + USUAL_SPREAD / size).sqrt()
    noise = (along_factors + elsewhere.float()) / (statistics.degrees_of_freedom + 1) ** 0.5
    return statistics.means.float()[labels] + noise, labels
