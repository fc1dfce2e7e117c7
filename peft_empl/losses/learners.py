"""The base learners' losses. Text features are unit length and shaped (classes, prompts, size)."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ..numerics import unit


def class_logits(images: Tensor, texts: Tensor, scale: float) -> Tensor:
    """(images, classes), from raw image features and each class's mean over its prompts."""
    with torch.autocast(images.device.type, enabled=False):
        return scale * unit(images).to(texts.dtype) @ texts.mean(1).T


def proda_logits(images: Tensor, texts: Tensor, labels: Tensor, scale: float) -> Tensor:
    """Their cross-entropy is ProDA's upper bound on the expected one under each class's distribution of prompts."""
    deviations = texts - texts.mean(1, keepdim=True)
    squares = unit(images).to(texts.dtype).square()
    with torch.autocast(images.device.type, enabled=False):
        # Σ_k (δ_kc − δ_ky)², expanded, so that no (images, classes, prompts, size) tensor is formed.
        own = squares @ deviations.square().sum(1).T
        cross = (squares[:, None] * deviations.index_select(0, labels)).flatten(1) @ deviations.flatten(1).T
        spread = (own + own.gather(1, labels[:, None]) - 2 * cross) / (texts.shape[1] + 1)
    return class_logits(images, texts, scale) + scale**2 / 2 * spread


def orthogonality(prompts: Tensor) -> Tensor:
    """The mean absolute cosine between different rows of (prompts, size) unit features."""
    cosines = (prompts[:, None] * prompts).sum(-1).abs()
    return (cosines.sum() - cosines.trace()) / max(len(prompts) * (len(prompts) - 1), 1)


def ranking_loss(scores: Tensor, present: Tensor) -> Tensor:
    """The hinge over each row's pairs of a present and an absent column, averaged over all such pairs."""
    row, column = present.nonzero(as_tuple=True)
    rows = scores.index_select(0, row)
    absent = ~present[row]
    hinges = F.relu(1 + rows - rows.gather(1, column[:, None]))
    return (hinges * absent).sum() / absent.sum().clamp(min=1)
