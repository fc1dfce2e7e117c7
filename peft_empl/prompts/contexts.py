"""Weighted sums of contexts."""

import math
from collections.abc import Sequence

from torch import Tensor


def normalise(weights: Sequence[float]) -> list[float]:
    total = math.fsum(weights)
    return [weight / total for weight in weights]


def weighted_context(contexts: Tensor, weights: Sequence[float]) -> Tensor:
    """Σ θ_i v_i over the first dimension, with the weights scaled to sum to 1."""
    return (contexts.movedim(0, -1) * contexts.new_tensor(normalise(weights))).sum(-1)
