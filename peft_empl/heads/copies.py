"""Near copies: images so alike that one gives the other's label away, such as frames of a video."""

import torch
from torch import Tensor

ROWS_AT_ONCE = 1024
#: Near copies are closer than two images of a class usually are, by this factor of the squared distance.
NEAR = 0.4
#: The bounds of that limit, over the features' mean squared length. Two frames of one traffic sign lie within 0.12.
LIMITS = (1e-4, 0.12)


def copy_groups(features: Tensor, labels: Tensor, strictness: float = 1.0) -> Tensor:
    """For each row, the first row that it is a near copy of, or itself. `strictness` divides the limit.

    Each member of a group is near its first row, so a chain of small steps does not join a whole class.
    """
    features, counts = features.float(), labels.bincount()
    lengths, groups = features.square().sum(1), torch.arange(len(features))
    sums = features.new_zeros(len(counts), features.shape[1]).index_add_(0, labels, features)
    scatter = lengths.sum() - (sums.square().sum(1) / counts.clamp(min=1)).sum()
    usual = 2 * scatter / (counts - 1).clamp(min=0).sum().clamp(min=1) / lengths.mean()
    near = (NEAR * usual / strictness).clamp(LIMITS[0], LIMITS[1] / strictness)
    for rows in groups.clone().split(ROWS_AT_ONCE):
        end = int(rows[-1]) + 1
        close = lengths[rows, None] - 2 * features[rows] @ features[:end].T + lengths[:end] < near * lengths.mean()
        for row in rows[close.sum(1) > 1].tolist():
            earlier = close[row - int(rows[0]), :row].nonzero()[:, 0]
            if len(leaders := earlier[groups[earlier] == earlier]):
                groups[row] = leaders[0]
    return groups
