"""The linear discriminant of class statistics, and how it joins the prompt's logits."""

from typing import NamedTuple

import torch
from torch import Tensor

from .statistics import ClassStatistics

# Chosen on held-out training rows; `benchmarks/tune_statistics.py` compares them with other values.
RIDGE, ONE_SHOT_WEIGHT, FULL_WEIGHT, LEAST_PROMPT_WEIGHT = 0.04, 3.0, 12.0, 0.5
# The usual squared distance of a unit feature from its class's mean. It counts as one image more in Σ.
USUAL_SPREAD = 0.2


class Discriminant(NamedTuple):
    weight: Tensor  # (classes, size)
    bias: Tensor  # (classes,)
    prompt_weight: float  # α, by which the prompt's logits count beside it

    def among(self, classes: Tensor) -> "Discriminant":
        return self._replace(weight=self.weight[classes], bias=self.bias[classes])


def fit_discriminant(statistics: ClassStatistics, meaningful_names: bool = True) -> Discriminant:
    """β times the ridge regression of one-hot labels on the features, with every class counted alike."""
    present, size = statistics.counts > 0, statistics.means.shape[1]
    counts, centre = statistics.counts[present], statistics.means[present].mean(0)
    offsets = (statistics.means - centre) * present[:, None]
    total_scatter = statistics.scatter() + counts.mean() * offsets.T @ offsets
    weight = torch.linalg.solve(total_scatter + RIDGE * torch.eye(size), counts.mean() * offsets.T).T

    shots = 1 / (1 / counts).mean().item()  # the harmonic mean, as the smallest classes hold the most error
    beta = min(ONE_SHOT_WEIGHT * shots ** (1 / 3), FULL_WEIGHT) if meaningful_names else FULL_WEIGHT
    alpha = min(max(2 / shots**0.5, LEAST_PROMPT_WEIGHT), 1.0)
    return Discriminant(beta * weight, -beta * weight @ centre, alpha)


def share_out(logits: Tensor, columns: Tensor, discriminant: Discriminant, images: Tensor) -> Tensor:
    """Divide anew the probability that the prompt gave to the known classes together. Other names keep theirs."""
    columns, known = columns.to(logits.device), logits[:, columns]
    with torch.autocast(logits.device.type, enabled=False):
        evidence = images.to(logits) @ discriminant.weight.to(logits).T + discriminant.bias.to(logits)
    shares = (discriminant.prompt_weight * known + evidence).log_softmax(-1)
    return logits.index_copy(1, columns, shares + known.logsumexp(-1, keepdim=True))


def draw_features(statistics: ClassStatistics, per_class: int, generator: torch.Generator) -> tuple[Tensor, Tensor]:
    """Draws from N(m_c, Σ) for every class, and their labels."""
    labels = torch.arange(len(statistics.means)).repeat_interleave(per_class)
    size = statistics.means.shape[1]
    covariance = (statistics.scatter() + USUAL_SPREAD / size * torch.eye(size)) / (statistics.degrees_of_freedom + 1)
    noise = torch.randn(len(labels), size, generator=generator) @ torch.linalg.cholesky(covariance).float().T
    return statistics.means.float()[labels] + noise, labels
