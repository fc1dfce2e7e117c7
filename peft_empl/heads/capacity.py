"""With many images, the scatter's rank and the ridge follow the data.

A truncated scatter has no closed form for leaving one image out, so here a fifth of the images is left out in turn.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from .regression import regress
from .statistics import SCATTER_RANK, measure, truncate

FOLDS = 5
RANKS, RIDGES = (SCATTER_RANK, 64, 128, 256, 384), (0.01, 0.04, 0.16, 0.64)
#: A direction of the scatter is kept only if about so many images stand behind it.
IMAGES_A_DIRECTION = 4
#: Up to so many images beyond one a class, and above so many classes, the usual rank and ridge serve.
FEW_IMAGES, MANY_CLASSES = 512, 256


def ranks_for(counts: Tensor) -> list[int]:
    """Those worth trying."""
    freedom = (counts - 1).clamp(min=0).sum()
    has_many = freedom > FEW_IMAGES and (counts > 0).sum() <= MANY_CLASSES
    return [rank for rank in RANKS if rank <= freedom / IMAGES_A_DIRECTION] if has_many else [SCATTER_RANK]


def cross_validate(
    x: Tensor, labels: Tensor, groups: Tensor, block_sizes: Sequence[int], ranks: Sequence[int], ridges: Sequence[float]
) -> tuple[int, float, Tensor]:
    """The rank and the ridge of the lowest squared error, and their held-out outputs, (images, classes)."""
    num_classes, order = int(labels.max()) + 1, torch.randperm(len(x), generator=torch.Generator().manual_seed(0))
    by_class = order[labels[order].argsort(stable=True)]
    folds = (by_class.argsort() % FOLDS)[groups]  # near copies stay together
    outputs = {(rank, ridge): x.new_zeros(len(x), num_classes).double() for rank in ranks for ridge in ridges}
    for fold in folds.unique() if len(folds.unique()) > 1 else ():
        held_out = folds == fold
        widest = truncate(measure([(x[~held_out], labels[~held_out])], num_classes), block_sizes, max(ranks))
        for rank in ranks:
            statistics = truncate(widest, block_sizes, rank)
            for ridge in ridges:
                weight, offset = regress(statistics, ridge)
                outputs[rank, ridge][held_out] = x[held_out].double() @ weight.T + offset

    targets, balance = torch.nn.functional.one_hot(labels, num_classes), 1 / labels.bincount()[labels].double()
    best = min(outputs, key=lambda choice: (balance @ (outputs[choice] - targets).square().sum(1)).item())
    return *best, outputs[best]
