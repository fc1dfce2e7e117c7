"""Near copies: images so alike that one gives the other's label away, such as frames of a video."""

import torch
from torch import Tensor

ROWS_AT_ONCE = 1024
#: The squared distance, over the mean squared length, below which two features are of near copies.
NEAR = 0.02


def copy_groups(features: Tensor, near: float = NEAR) -> Tensor:
    """For each row, the first row that it is a near copy of, or itself.

    Each member of a group is near its first row, so a chain of small steps does not join a whole class.
    """
    features = features.float()
    lengths, groups = features.square().sum(1), torch.arange(len(features))
    for rows in groups.clone().split(ROWS_AT_ONCE):
        end = int(rows[-1]) + 1
        close = lengths[rows, None] - 2 * features[rows] @ features[:end].T + lengths[:end] < near * lengths.mean()
        for row in rows[close.sum(1) > 1].tolist():
            earlier = close[row - int(rows[0]), :row].nonzero()[:, 0]
            if len(leaders := earlier[groups[earlier] == earlier]):
                groups[row] = leaders[0]
    return groups
