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
    features = features.float()
    lengths, groups = features.square().sum(1), torch.arange(len(features))
    near = (NEAR * _usual_distance(features, labels) / lengths.mean() / strictness).clamp(
        LIMITS[0], LIMITS[1] / strictness
    )
    for rows in groups.clone().split(ROWS_AT_ONCE):
        end = int(rows[-1]) + 1
        close = lengths[rows, None] - 2 * features[rows] @ features[:end].T + lengths[:end] < near * lengths.mean()
        for row in rows[close.sum(1) > 1].tolist():
            earlier = close[row - int(rows[0]), :row].nonzero()[:, 0]
            if len(leaders := earlier[groups[earlier] == earlier]):
                groups[row] = leaders[0]
    return groups


def _usual_distance(features: Tensor, labels: Tensor) -> float:
    """Between two images of a class. The median of random pairs, which a wrong label does not move."""
    shuffled = torch.randperm(len(labels), generator=torch.Generator().manual_seed(0))
    by_class = shuffled[labels[shuffled].argsort(stable=True)]
    pairs = torch.stack([by_class[:-1], by_class[1:]], 1)
    first, second = pairs[labels[pairs[:, 0]] == labels[pairs[:, 1]]][:ROWS_AT_ONCE].T
    return (features[first] - features[second]).square().sum(1).median().item() if len(first) else 0.0
