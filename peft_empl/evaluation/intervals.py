"""95% intervals."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ..adapter.storage.card import Figure

Z = 1.96
FOLDS, T_OF_TEN_FOLDS = 10, 2.26


def wilson(share: float, count: float) -> Figure:
    """For a share of independent images. It stays honest near 0 and 1."""
    centre, scale = share + Z**2 / (2 * count), 1 + Z**2 / count
    margin = Z * math.sqrt(share * (1 - share) / count + (Z / (2 * count)) ** 2)
    return Figure(share, max(min((centre - margin) / scale, share), 0), min(max((centre + margin) / scale, share), 1))


def jackknife(measure: Callable[[np.ndarray], dict[str, Any]], names: Sequence[str], count: int) -> dict[str, Figure]:
    """For any metrics of a mask of rows, from how they move when a tenth of the rows is left out."""
    whole = measure(np.ones(count, dtype=bool))
    if count < FOLDS:
        return {name: Figure(whole[name], 0, 1) for name in names}
    folds = np.random.default_rng(0).permutation(count) % FOLDS
    partial = [measure(folds != fold) for fold in range(FOLDS)]
    margins = {name: T_OF_TEN_FOLDS * math.sqrt((FOLDS - 1) * np.var([one[name] for one in partial])) for name in names}
    return {
        name: Figure(whole[name], max(whole[name] - margins[name], 0), min(whole[name] + margins[name], 1))
        for name in names
    }
