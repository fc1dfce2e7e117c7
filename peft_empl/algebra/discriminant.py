"""The Gaussian discriminant of class statistics, and how it joins the prompt's logits."""

from typing import NamedTuple

import torch
from torch import Tensor

from .statistics import ClassStatistics


class Discriminant(NamedTuple):
    weight: Tensor  # (classes, size)
    bias: Tensor  # (classes,)


def covariance(statistics: ClassStatistics) -> Tensor:
    scatter, size = statistics.scatter(), statistics.means.shape[1]
    count = statistics.counts.sum()
    shrinkage = size / (count + size)
    level = (scatter.trace() / count).clamp(min=0.05) / size
    return (1 - shrinkage) * scatter / count + shrinkage * level * torch.eye(size, dtype=scatter.dtype)


def fit_discriminant(statistics: ClassStatistics) -> Discriminant:
    weight = torch.linalg.solve(covariance(statistics), statistics.means.T).T
    return Discriminant(0.3 * weight, -0.3 * (weight * statistics.means).sum(-1) / 2)


def share_out(logits: Tensor, columns: Tensor, discriminant: Discriminant, images: Tensor) -> Tensor:
    """Divide anew the probability that the prompt gave to the known classes together. Other names keep theirs."""
    columns, known = columns.to(logits.device), logits[:, columns]
    with torch.autocast(logits.device.type, enabled=False):
        evidence = images.to(logits) @ discriminant.weight.to(logits).T + discriminant.bias.to(logits)
    return logits.index_copy(1, columns, (known + evidence).log_softmax(-1) + known.logsumexp(-1, keepdim=True))


def draw_features(statistics: ClassStatistics, per_class: int, generator: torch.Generator) -> tuple[Tensor, Tensor]:
    """Draws from N(m_c, Σ) for every class, and their labels."""
    labels = torch.arange(len(statistics.means)).repeat_interleave(per_class)
    noise = torch.randn(len(labels), statistics.means.shape[1], generator=generator)
    return statistics.means.float()[labels] + noise @ torch.linalg.cholesky(covariance(statistics)).float().T, labels
