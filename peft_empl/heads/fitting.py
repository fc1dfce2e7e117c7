"""Fitting a head's weights on its training images, each scored as if it had been left out."""

from dataclasses import replace

import torch
from torch import Tensor

from ..backbones import TokenIds
from ..backbones.layers import Layers
from .capacity import RIDGES, cross_validate, ranks_for
from .classes import ClassModel
from .copies import copy_groups
from .gate import fit_gate
from .head import NameFeatures
from .left_out import left_out_outputs
from .statistics import SCATTER_RANK, measure
from .weights import ClassWeights, Novelty

USUAL_PROMPT_WEIGHT, PROMPT_WEIGHTS, STATISTICS_WEIGHTS = 0.7, (0.02, 1.6), (2.0, 32.0)
#: How firmly the logarithm of each weight is held to its usual value, beside the summed cross-entropy.
PRIOR = 3.0
#: The number of classes at which the usual weights hold.
USUAL_CLASSES = 10
FALSE_ALARMS = 0.12
#: The weights of distance, output and name in "none of these", each in units of its own spread.
NOVELTY_WEIGHTS = (1.0, 1.0, 0.5)
NAME_FLOOR_QUANTILE = 0.05
# Two weights need no more images than these.
MAX_ROWS = 4096


def usual_weights(opening_ids: TokenIds, shots: float, num_classes: int, names_are_numbers: bool) -> ClassWeights:
    """Before any image has been left out."""
    return ClassWeights(
        opening_ids=opening_ids,
        prompt_weight=PROMPT_WEIGHTS[0] if names_are_numbers else USUAL_PROMPT_WEIGHT,
        statistics_weight=min(7 * shots**0.2, 16.0),
        usual_output=shots / (shots + 2.5),
        usual_output_among=num_classes,
        fitted=num_classes > 1,
    )


def fit_class_weights(
    features: Tensor,
    labels: Tensor,
    texts: NameFeatures,
    layers: Layers,
    opening_ids: TokenIds,
    names_are_numbers: bool = False,
    ridge: float | None = None,
) -> tuple[ClassWeights, int]:
    """The weights and the scatter's rank, from raw features. Unless it is given, the ridge may follow the data too.

    The frozen text stands in for the tuned, which has seen these images and scores too well.
    """
    rows, pooled_size = even_sample(labels, MAX_ROWS), texts.frozen.shape[1]
    x, (present, labels) = layers.scaled(features[rows], pooled_size), labels[rows].unique(return_inverse=True)
    frozen = texts.frozen.cpu()[present].to(x.dtype)
    counts, groups = torch.bincount(labels).double(), copy_groups(x, labels)
    shots = 1 / (1 / counts).mean().item()  # the harmonic mean: the smallest classes hold the most error
    weights = usual_weights(opening_ids, shots, len(present), names_are_numbers)

    rank, weights = SCATTER_RANK, replace(weights, ridge=ridge or weights.ridge)
    if len(present) == 1:  # nothing can be fitted without a rival, so a later class meets the usual weights
        return replace(weights, usual_output_among=USUAL_CLASSES), rank
    if ridge is None and len(ranks := ranks_for(counts)) > 1:
        rank, ridge, outputs = cross_validate(x, labels, groups, layers.block_sizes(pooled_size), ranks, RIDGES)
        weights = replace(weights, ridge=ridge)
    else:
        outputs = left_out_outputs(x, labels, len(present), weights.ridge, groups)

    by_name = texts.scale * x[:, :pooled_size].double() @ frozen.double().T + texts.bias
    text_bias, judged = (1 / counts[labels]) @ by_name / len(present), has_peers(labels, groups)
    terms = torch.stack([by_name - weights.centring * text_bias, outputs], -1)
    if judged.any():
        alpha, beta = _fit_weights(terms[judged], labels[judged], weights).tolist()
        usual_output = outputs[judged].gather(1, labels[judged, None]).mean().item()
    else:  # one image a class: only the names can be judged
        alpha, beta = _fit_weights(terms * torch.tensor([1.0, 0.0]), labels, weights).tolist()
        usual_output = weights.usual_output
    usual_output = min(max(usual_output, 0.01), 0.99)
    weights = replace(weights, prompt_weight=alpha, statistics_weight=beta, usual_output=usual_output)
    if judged.sum() >= 4:
        model = ClassModel(measure([(x, labels)], len(present)), layers, weights)
        distances = _left_out_distances(x.double(), labels, groups, model)
        signs = torch.stack([distances.log(), usual_output - outputs.amax(1), -by_name.amax(1)], 1)
        weights = replace(weights, novelty=_fit_novelty(signs[judged], names_are_numbers))
        weights = fit_gate(x, labels, groups, replace(texts, tuned=frozen, frozen=frozen), layers, weights)
    return weights, rank


def has_peers(labels: Tensor, groups: Tensor) -> Tensor:
    """Whether each row's class still has an image once the row's near copies are left out with it."""
    together = _together(labels, groups)
    return together.bincount()[together] < labels.bincount()[labels]


def _together(labels: Tensor, groups: Tensor) -> Tensor:
    return (groups * (labels.max() + 1) + labels).unique(return_inverse=True)[1]


def _fit_weights(terms: Tensor, labels: Tensor, usual: ClassWeights) -> Tensor:
    """α and β at the lowest cross-entropy plus prior, by Fisher scoring in their logarithms."""
    centre = torch.tensor([usual.prompt_weight, usual.statistics_weight], dtype=torch.float64).log()
    low, high = torch.tensor([PROMPT_WEIGHTS, STATISTICS_WEIGHTS], dtype=torch.float64).log().T
    logs = centre.clone()
    for step in range(40):
        weighted = terms * logs.exp()
        probabilities = weighted.sum(-1).softmax(1)[..., None]
        deviations = weighted - (probabilities * weighted).sum(1, keepdim=True)
        slope = 2 * PRIOR * (logs - centre) - deviations[torch.arange(len(labels)), labels].sum(0)
        information = (probabilities * deviations).flatten(0, 1).T @ deviations.flatten(0, 1) + 2 * PRIOR * torch.eye(2)
        free = ~((logs <= low) & (slope > 0) | (logs >= high) & (slope < 0))
        move = torch.zeros_like(logs)
        move[free] = torch.linalg.solve(information[free][:, free], slope[free])
        logs = (logs - move.clamp(-1, 1) * 0.9**step).clamp(low, high)  # shrinking steps cannot cycle
        if move.abs().max() < 1e-4:
            break
    return logs.exp()


def _left_out_distances(x: Tensor, labels: Tensor, groups: Tensor, model: ClassModel) -> Tensor:
    """d / d₀ of each row, with its class's mean taken without the row and its near copies."""
    statistics, together = model.statistics, _together(labels, groups)
    squares = torch.cdist(x, statistics.means).square()
    sums = x.new_zeros(len(x), x.shape[1]).index_add_(0, together, x)[together]
    counts, rest = statistics.counts[labels], (statistics.counts[labels] - together.bincount()[together]).clamp(min=1)
    own_means = (counts[:, None] * statistics.means[labels] - sums) / rest[:, None]
    # Scaled as if the mean had all its images, as it has for a new one.
    squares[torch.arange(len(x)), labels] = (x - own_means).square().sum(1) * (1 + 1 / counts) / (1 + 1 / rest)
    return (squares / model.usual_distances).amin(1).clamp(min=1e-2)


def _fit_novelty(signs: Tensor, names_are_numbers: bool) -> Novelty:
    weights = torch.tensor(NOVELTY_WEIGHTS) / signs.std(0).clamp(min=0.02)
    weights[2] *= not names_are_numbers
    # A new image exceeds the k-th of n scores with probability 1 − k / (n + 1).
    rank = min(((1 - FALSE_ALARMS) * (len(signs) + 1) - 1) / (len(signs) - 1), 1)
    floor = -signs[:, 2].quantile(1 - NAME_FLOOR_QUANTILE)
    return Novelty(*weights.tolist(), threshold=(signs @ weights).quantile(rank).item(), name_floor=floor.item())  # type: ignore[misc]


def even_sample(labels: Tensor, most: int) -> Tensor:
    """All the rows, or a seeded sample that is even over the classes and takes a class's images in pairs."""
    if len(labels) <= most:
        return torch.arange(len(labels))
    shuffled = torch.randperm(len(labels), generator=torch.Generator().manual_seed(0))
    by_class = shuffled[labels[shuffled].argsort(stable=True)]
    counts = torch.bincount(labels)
    places = torch.arange(len(labels)) - (counts.cumsum(0) - counts)[labels[by_class]]
    return by_class[(places // 2).argsort(stable=True)[:most]].sort().values
