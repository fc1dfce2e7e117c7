"""Fitting a head's weights on its training images, each scored as if it had been left out."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ..backbones import TokenIds
from ..backbones.layers import Layers
from .copies import copy_groups
from .head import Knowledge, NameFeatures
from .left_out import left_out_outputs
from .recipe import Novelty, Recipe, harmonic_mean
from .statistics import measure

USUAL_PROMPT_WEIGHT, PROMPT_WEIGHTS, STATISTICS_WEIGHTS = 0.7, (0.02, 1.6), (2.0, 32.0)
#: How firmly the logarithm of each weight is held to its usual value, beside the summed cross-entropy.
PRIOR = 3.0
FALSE_ALARMS = 0.12
#: The weights of distance, output and name in "none of these", each in units of its own spread.
NOVELTY_WEIGHTS = (1.0, 1.0, 0.5)
NAME_FLOOR_QUANTILE = 0.05
# Two weights need no more images than these.
MAX_ROWS = 4096


@dataclass(frozen=True)
class Fit:
    recipe: Recipe
    #: The rows that were used, and for each its left-out logits, (rows, classes), and its group of near copies.
    rows: Tensor
    logits: Tensor
    groups: Tensor
    #: Whether the row's class still has an image once the row's group is left out.
    has_peers: Tensor


def usual_recipe(opening_ids: TokenIds, shots: float, num_classes: int, names_are_codes: bool) -> Recipe:
    """Before any image has been left out."""
    return Recipe(
        opening_ids=opening_ids,
        prompt_weight=PROMPT_WEIGHTS[0] if names_are_codes else USUAL_PROMPT_WEIGHT,
        statistics_weight=min(7 * shots**0.2, 16.0),
        usual_output=shots / (shots + 2.5),
        usual_output_among=num_classes,
        novelty=None,
    )


def fit_head(
    features: Tensor,
    labels: Tensor,
    texts: NameFeatures,
    layers: Layers,
    opening_ids: TokenIds,
    names_are_codes: bool = False,
    max_rows: int = MAX_ROWS,
    ridge: float = Recipe.ridge,
) -> Fit:
    """From raw features. The frozen text stands in for the tuned, which has seen these images and scores too well."""
    num_classes, pooled_size = texts.frozen.shape
    rows = _some_rows(labels, max_rows)
    x, labels = layers.scaled(features[rows], pooled_size), labels[rows]
    if not (x.isfinite().all() and texts.frozen.isfinite().all()):
        raise FloatingPointError("The base model gives features that are not finite; load it in float32.")
    counts, groups = torch.bincount(labels, minlength=num_classes).double(), copy_groups(x, labels)
    present = counts > 0
    recipe = replace(usual_recipe(opening_ids, harmonic_mean(counts), int(present.sum()), names_are_codes), ridge=ridge)
    _, together, sizes = (groups * num_classes + labels).unique(return_inverse=True, return_counts=True)
    has_peers = sizes[together] < counts[labels]

    by_name = texts.scale * x[:, :pooled_size].double() @ texts.frozen.cpu().double().T + texts.bias
    lean = (1 / counts[labels]) @ by_name / present.sum()
    outputs = left_out_outputs(x, labels, num_classes, recipe.ridge, groups)
    terms = torch.stack([by_name - recipe.centring * lean, outputs], -1) * present[:, None]
    if has_peers.any():
        weights = _fit_weights(terms[has_peers], labels[has_peers], present, recipe)
        usual_output = outputs[has_peers].gather(1, labels[has_peers, None]).mean().item()
    else:  # one image a class: only the names can be judged
        weights = _fit_weights(terms * torch.tensor([1.0, 0.0]), labels, present, recipe)
        usual_output = recipe.usual_output
    recipe = replace(
        recipe,
        prompt_weight=weights[0].item(),
        statistics_weight=weights[1].item(),
        usual_output=min(max(usual_output, 0.01), 0.99),
    )
    if has_peers.sum() >= 4:
        knowledge = Knowledge(measure([(x, labels)], num_classes), layers, recipe)
        distances = _left_out_distances(x.double(), labels, together, knowledge)
        signs = [distances.log(), recipe.usual_output - outputs[:, present].amax(1), -by_name[:, present].amax(1)]
        recipe = replace(recipe, novelty=_fit_novelty(torch.stack(signs, 1)[has_peers], names_are_codes))
    return Fit(recipe, rows, (terms @ weights).masked_fill(~present, -torch.inf), groups, has_peers)


def _fit_weights(terms: Tensor, labels: Tensor, present: Tensor, usual: Recipe) -> Tensor:
    """α and β at the lowest cross-entropy plus prior, by Fisher scoring in their logarithms."""
    centre = torch.tensor([usual.prompt_weight, usual.statistics_weight], dtype=torch.float64).log()
    low, high = torch.tensor([PROMPT_WEIGHTS, STATISTICS_WEIGHTS], dtype=torch.float64).log().T
    logs = centre.clone()
    for step in range(40):
        weighted = terms * logs.exp()
        probabilities = weighted.sum(-1).masked_fill(~present, -torch.inf).softmax(1)[..., None]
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


def _left_out_distances(x: Tensor, labels: Tensor, together: Tensor, knowledge: Knowledge) -> Tensor:
    """d / d₀ of each row, with its class's mean taken over the rows that are not `together` with it."""
    statistics = knowledge.statistics
    squares = torch.cdist(x, statistics.means).square().masked_fill(statistics.counts == 0, torch.inf)
    sums = x.new_zeros(len(x), x.shape[1]).index_add_(0, together, x)[together]
    counts, rest = statistics.counts[labels], (statistics.counts[labels] - together.bincount()[together]).clamp(min=1)
    own_means = (counts[:, None] * statistics.means[labels] - sums) / rest[:, None]
    # Scaled as if the mean had all its images, as it has for a new one.
    squares[torch.arange(len(x)), labels] = (x - own_means).square().sum(1) * (1 + 1 / counts) / (1 + 1 / rest)
    return (squares / knowledge.usual_distances).amin(1).clamp(min=1e-2)


def _fit_novelty(signs: Tensor, names_are_codes: bool) -> Novelty:
    weights = torch.tensor(NOVELTY_WEIGHTS) / signs.std(0).clamp(min=0.02)
    weights[2] *= not names_are_codes
    # A new image exceeds the k-th of n scores with probability 1 − k / (n + 1).
    rank = min(((1 - FALSE_ALARMS) * (len(signs) + 1) - 1) / (len(signs) - 1), 1)
    floor = -signs[:, 2].quantile(1 - NAME_FLOOR_QUANTILE)
    return Novelty(*weights.tolist(), threshold=(signs @ weights).quantile(rank).item(), name_floor=floor.item())  # type: ignore[misc]


def _some_rows(labels: Tensor, most: int) -> Tensor:
    """All the rows, or a seeded sample that is even over the classes and takes a class's images in pairs."""
    if len(labels) <= most:
        return torch.arange(len(labels))
    shuffled = torch.randperm(len(labels), generator=torch.Generator().manual_seed(0))
    by_class = shuffled[labels[shuffled].argsort(stable=True)]
    counts = torch.bincount(labels)
    places = torch.arange(len(labels)) - (counts.cumsum(0) - counts)[labels[by_class]]
    return by_class[(places // 2).argsort(stable=True)[:most]].sort().values
