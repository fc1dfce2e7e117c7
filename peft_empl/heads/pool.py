"""Pseudo-labels for a pool of unlabelled images. `docs/methods.md` explains each step."""

from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

from ..backbones.layers import Layers
from .left_out import LeftOut
from .statistics import ClassStatistics

ROUNDS, BALANCING_STEPS = 10, 10
FIRST_WEIGHT, OUTPUT_WEIGHT = 0.55, 9.0
#: What a pool's image counts for beside a labelled one, and the most that all of them may count for in the mean class.
ROW_WEIGHT, MAX_SOFT_COUNT = 0.133, 8.0
#: The pull toward even classes grows between these, as the share of the classes that the pool seems to use does.
PULLS, SHARES_IN_USE = (0.3, 4.0), (0.6, 0.85)
#: Trust in the pool grows from 0 to 1 between these, as its images predict each other's pseudo-labels.
TRUSTED_OUTPUTS = (0.32, 0.63)


@dataclass(frozen=True)
class SoftLabels:
    probabilities: Tensor  # (images, classes)
    row_weight: float
    #: The mean left-out output for an image's likeliest class.
    usual_output: float
    #: From 0 to 1. Where the classes form no clusters, the first probabilities are the better guide.
    trust: float


def soft_labels(
    batches: Iterable[Tensor],
    first_logits: Tensor,
    layers: Layers,
    pooled_size: int,
    labelled: ClassStatistics | None,
    ridge: float,
) -> SoftLabels:
    """From batches of raw features and a head's logits for them. Labelled images take part through class means."""
    count, num_classes = first_logits.shape
    counts = torch.zeros(num_classes) if labelled is None else labelled.counts.float()
    anchors, row_weight = counts.nonzero()[:, 0], min(ROW_WEIGHT, MAX_SOFT_COUNT * num_classes / count)
    x = torch.empty(count + len(anchors), pooled_size + layers.size, dtype=torch.float16)  # a pool may be large
    start = 0
    for batch in batches:
        x[start : start + len(batch)] = layers.scaled(batch, pooled_size)
        start += len(batch)
    if labelled is not None:
        x[count:] = labelled.means[anchors].half()
    left_out = LeftOut(x, torch.cat([torch.full((count,), row_weight), counts[anchors]]), ridge)
    anchor_labels, first = torch.nn.functional.one_hot(anchors, num_classes), first_logits.log_softmax(1)
    del x

    def spread(pull: float, trust: float) -> tuple[Tensor, float]:
        labels = _balanced(first, trust * pull)
        for _ in range(ROUNDS):
            outputs = left_out(torch.cat([labels, anchor_labels]))[:count].float()  # no image confirms itself
            logits = first.lerp(FIRST_WEIGHT * first + OUTPUT_WEIGHT * outputs, trust)
            labels = (labels + _balanced(logits, trust * pull)) / 2
        return labels, outputs.gather(1, labels.argmax(1, keepdim=True)).mean().item()

    trial, output = spread(1.0, 1.0)
    trust = _ramp((output - 1 / num_classes) / (1 - 1 / num_classes), *TRUSTED_OUTPUTS)
    evenness = _ramp(torch.special.entr(trial.mean(0)).sum().exp().item() / num_classes, *SHARES_IN_USE)
    labels, output = spread(PULLS[0] + (PULLS[1] - PULLS[0]) * evenness**2, trust)
    return SoftLabels(labels, row_weight, output, trust)


def _ramp(value: float, low: float, high: float) -> float:
    return min(max((value - low) / (high - low), 0), 1)


def _balanced(logits: Tensor, pull: float) -> Tensor:
    """Probabilities under a bias of −pull · log(a class's soft count over the mean count)."""
    bias = logits.new_zeros(logits.shape[1])
    for _ in range(BALANCING_STEPS):
        counts = (logits + bias).softmax(1).sum(0) + 1
        bias -= (bias + pull * (counts / counts.mean()).log()) / (1 + pull)
    return (logits + bias).softmax(1)
