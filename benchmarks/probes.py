"""Other few-shot classifiers on frozen features. Each takes unit features and gives a function from such to scores."""

from collections.abc import Callable
from itertools import product
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from sklearn.linear_model import LogisticRegression
from torch import Tensor

Scores = Callable[[Tensor], Tensor]
TEXT_SCALE = 100


def logistic_regression(x: Tensor, labels: Tensor, texts: Tensor, c: float) -> Scores:
    probe = LogisticRegression(C=c, max_iter=1000).fit(x, labels)
    return lambda queries: torch.tensor(probe.predict_proba(queries))


def tip_adapter(x: Tensor, labels: Tensor, texts: Tensor, alpha: float, beta: float, epochs: int = 0) -> Scores:
    """Zhang et al. 2022: the text's logit, plus the training images' labels weighted by their affinity.

    With epochs it is Tip-Adapter-F, which tunes the keys.
    """
    keys, values = x.clone().requires_grad_(), F.one_hot(labels, len(texts)).float()

    def scores(queries: Tensor) -> Tensor:
        return TEXT_SCALE * queries @ texts.T + alpha * (-beta * (1 - queries @ keys.T)).exp() @ values

    generator = torch.Generator().manual_seed(0)
    batches = [rows for _ in range(epochs) for rows in torch.randperm(len(x), generator=generator).split(256)]
    optimizer = torch.optim.AdamW([keys], lr=1e-3, eps=1e-4)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, max(len(batches), 1))
    for rows in batches:
        optimizer.zero_grad()
        F.cross_entropy(scores(x[rows]), labels[rows]).backward()
        optimizer.step()
        schedule.step()
    return scores


def lp_plus_plus(x: Tensor, labels: Tensor, texts: Tensor, updates: int) -> Scores:
    """Huang et al. 2024: a linear probe with weights `w_k + α_k t_k`, by block descent at Lipschitz step sizes."""
    targets, cosines = F.one_hot(labels, len(texts)).float(), x @ texts.T
    weights, alphas = targets.T @ x, 250 * (targets * cosines).sum(0) / targets.sum(0)
    weight_step = 4 * len(x) / torch.linalg.matrix_norm(x, 2).square()
    alpha_step = len(x) / (4 * cosines.square().sum(0).max())
    for update in range(1, updates + 1):
        errors = ((x @ weights.T + alphas * cosines).softmax(1) - targets) / len(x)
        weights = weights - weight_step * errors.T @ x
        if update % 10 == 0:
            alphas = alphas - alpha_step * (errors * cosines).sum(0)
    return lambda queries: queries @ (weights + alphas[:, None] * texts).T


def gaussian_discriminant(x: Tensor, labels: Tensor, texts: Tensor, alpha: float) -> Scores:
    """GDA, Wang et al. 2024: the text's logit, plus a linear discriminant whose shared covariance is shrunk."""
    means = F.normalize(F.one_hot(labels, len(texts)).float(), p=1, dim=0).T @ x
    scatter = (x - means[labels]).T @ (x - means[labels])
    # With one image a class the scatter is zero, and the floor leaves the nearest mean.
    shrunk = scatter + (scatter.trace() / (len(x) - 1)).clamp(min=0.1) * torch.eye(x.shape[1])
    weights = x.shape[1] * torch.linalg.solve(shrunk, means.T)
    biases = -(means * weights.T).sum(1) / 2
    return lambda queries: TEXT_SCALE * queries @ texts.T + alpha * (queries @ weights + biases)


class Probe(NamedTuple):
    fit: Callable[..., Scores]
    #: The constants to choose among.
    grid: list[tuple[Any, ...]]
    #: Whether it reads our feature, with the earlier layers, or the pooled one alone.
    all_layers: bool = False


STRENGTHS = [(10.0**power,) for power in range(5)]
AFFINITIES = list(product((1, 3, 10, 30, 100, 300, 1000), (1, 3, 10, 30, 100)))
PROBES = {
    "logistic regression": Probe(logistic_regression, STRENGTHS),
    "logistic regression, our feature": Probe(logistic_regression, STRENGTHS, all_layers=True),
    "Tip-Adapter": Probe(tip_adapter, AFFINITIES),
    "Tip-Adapter-F": Probe(tip_adapter, [(*pair, 20) for pair in AFFINITIES]),
    "LP++": Probe(lp_plus_plus, [(10,), (30,), (100,), (300,), (1000,), (3000,)]),
    "GDA": Probe(gaussian_discriminant, [(10 ** (power / 2),) for power in range(-7, 3)]),
}
