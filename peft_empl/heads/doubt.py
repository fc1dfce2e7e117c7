"""What deserves a person's look: labels that are likely wrong, and the unlabelled images that would teach most.

A head errs on hard images too, so a doubt is a posterior under a fitted rate of wrong labels.
"""

from collections.abc import Callable
from itertools import product

import torch
from torch import Tensor

#: Of wrong labels. The lowest stands for none, and still lets a label be doubted that the head finds absurd.
RATES = (0.001, 0.003, 0.01, 0.02, 0.04, 0.07, 0.1, 0.14, 0.2, 0.27, 0.35)
#: Of the logits. Wrong labels made the head's weights too timid for the true classes.
SHARPNESSES = (0.25, 0.5, 0.7, 0.85, 1.0, 1.15, 1.3, 1.5, 1.75, 2.0, 2.5, 3.0)
#: Tags that were given wrongly, for each that was forgotten.
WRONG_PER_MISSING = (0.25, 1.0, 2.5)
#: Pairs are compared among this many images only, so that a pool of any size takes linear time.
MAX_CANDIDATES = 2048
#: How far one label's influence reaches, as a share of the median squared distance between two images.
REACH = 0.6


def doubts_of_labels(logits: Tensor, labels: Tensor) -> Tensor:
    """(images,), from held-out logits. A wrong label is any of the other classes alike."""
    others = logits.shape[1] - 1

    def log_odds(sharpness: float) -> Tensor:
        scaled = sharpness * logits.double()
        return scaled.gather(1, labels[:, None])[:, 0] - scaled.scatter(1, labels[:, None], -torch.inf).logsumexp(1)

    return _posterior(log_odds, [(torch.tensor(1.0), torch.tensor(1 / others))])


def doubts_of_tags(log_odds: Tensor, present: Tensor) -> Tensor:
    """(images, tags), from held-out log-odds. A tag can be wrong on any image, but missing only where it belongs."""
    invented = [ratio * present.double().mean(0) for ratio in WRONG_PER_MISSING]
    of_given = log_odds.where(present, -log_odds).double()
    return _posterior(of_given.mul, [(one.where(~present, 1), one.where(present, 1)) for one in invented])


def _posterior(log_odds: Callable[[float], Tensor], noises: list[tuple[Tensor, Tensor]]) -> Tensor:
    """At the sharpness, rate and noise that make the given answers likeliest. `log_odds` are that each is true.

    Under a noise, a true answer turns into another at `rate · leaving`, and another into it at `rate · arriving`.
    """
    best, doubts = -torch.inf, torch.empty(0)
    for odds, rate, (leaving, arriving) in product(map(log_odds, SHARPNESSES), RATES, noises):
        right, wrong = (1 - rate * leaving) * odds.sigmoid(), rate * arriving * (-odds).sigmoid()
        if (likelihood := (right + wrong).log().sum().item()) > best:
            best, doubts = likelihood, wrong / (right + wrong)
    return doubts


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
