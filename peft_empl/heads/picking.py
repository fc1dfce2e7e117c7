"""Which unlabelled images to label next."""

import torch
from torch import Tensor

#: Pairs are compared among this many images only, so that a pool of any size takes linear time.
MAX_CANDIDATES = 2048
#: How far one label's influence reaches, as a share of the median squared distance between two images.
REACH = 0.6


def pick(pool: Tensor, labelled: Tensor, probabilities: Tensor, count: int) -> list[int]:
    """Rows of `pool`, best first. Each is, in its turn, like the most doubtful images that no label is like yet."""
    best, second = probabilities.topk(2).values.T
    doubt = 1 - (best - second)
    rows = (doubt / torch.empty_like(doubt).exponential_(generator=torch.Generator().manual_seed(0))).argsort(
        descending=True
    )
    rows = rows[:MAX_CANDIDATES].sort().values
    squares = torch.cdist(pool[rows], pool[rows]).square()
    reach = (REACH * squares.median()).clamp(min=1e-9)
    likeness, covered = (-squares / reach).exp(), (-torch.cdist(pool[rows], labelled).square().amin(1) / reach).exp()
    picked: list[int] = []
    for _ in range(min(count, len(rows))):
        gains = (likeness - covered).clamp(min=0) @ doubt[rows]
        gains[picked] = -1
        picked.append(int(gains.argmax()))
        covered = covered.maximum(likeness[picked[-1]])
    return rows[picked].tolist()
