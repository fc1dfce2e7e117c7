"""Fitting a head's weights on its training images, each scored by statistics that it has no part in."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from ..backbones import TokenIds
from ..backbones.layers import Layers
from .classes import ClassHead, ClassModel
from .folds import NEVER_HELD_OUT, Fold, even_sample, fold_without, held_out_rows, joined_groups
from .head import NameFeatures
from .logistic import fit_logistic, fit_softmax
from .weights import ClassWeights, Novelty

FOLDS = 4
RIDGES = (0.02, 0.08, 0.32)
#: The prior on the weights of the text's logit, of the same for a centred image, and of the statistics: its mean
#: and its standard deviation.
PRIOR_WEIGHTS, PRIOR_SPREADS = (0.3, 0.3, 18.0), (0.3, 0.3, 8.0)
#: With no image to hold out, the statistics' weight is this over the square of the text's, within these bounds. The
#: surer the names are, the less one image should count.
ONE_SHOT_WEIGHT, ONE_SHOT_BOUNDS = 7.0, (6.0, 18.0)
ONE_SHOT_TUNED_SHARE = 0.1
#: The number of classes at which the prior's weights hold.
PRIOR_CLASSES = 10
FALSE_ALARMS = 0.12
#: The weights of distance, output and name in the novelty score, each in units of its own spread.
NOVELTY_WEIGHTS = (1.0, 1.0, 0.5)
NAME_FLOOR_QUANTILE = 0.05
#: A few weights need no more images and classes than these.
MAX_ROWS, MAX_CLASSES = 3072, 256
#: How far the prior lets the weights of the names, the statistics' output and the distance move.
GATE_SPREADS = (0.3, 3.0, 3.0)


def prior_weights(opening_ids: TokenIds, shots: float, num_classes: int, names_are_numbers: bool) -> ClassWeights:
    """Before any image has been held out."""
    return ClassWeights(
        opening_ids=opening_ids,
        prompt_weight=0.0 if names_are_numbers else ClassWeights.prompt_weight,
        statistics_weight=PRIOR_WEIGHTS[2],
        usual_output=0.5 * shots / (shots + 1.5),
        usual_output_among=num_classes if num_classes > 1 else PRIOR_CLASSES,
        fitted=num_classes > 1,
    )


def fit_class_weights(
    features: Tensor,
    labels: Tensor,
    texts: NameFeatures,
    layers: Layers,
    opening_ids: TokenIds,
    names_are_numbers: bool = False,
    groups: Tensor | None = None,
) -> ClassWeights:
    """From raw features. The frozen text stands in for the tuned, which has seen these images."""
    counts = labels.unique(return_counts=True)[1].double()
    shots = 1 / (1 / counts).mean().item()  # the harmonic mean: the smallest classes hold the most error
    weights = prior_weights(opening_ids, shots, len(counts), names_are_numbers)
    if len(counts) == 1:  # nothing can be fitted without a rival
        return weights

    rows, pooled_size = _sample(labels), texts.frozen.shape[1]
    x = layers.scaled(features[rows], pooled_size).double()
    present, labels = labels[rows].unique(return_inverse=True)
    frozen = texts.frozen.cpu()[present].double()
    texts = replace(texts, tuned=frozen, frozen=frozen)
    groups = joined_groups(x, labels, rows if groups is None else groups[rows])
    folds = [
        fold_without(held_out, x, labels, len(present), layers.block_sizes(pooled_size))
        for held_out in held_out_rows(labels, groups, FOLDS)
    ]
    if not folds:
        return weights if NEVER_HELD_OUT in groups else _fit_one_shot(x, labels, texts, weights)
    weights = _fit_logits(x, labels, folds, texts, layers, weights)
    if sum(len(fold.rows) for fold in folds) >= 4:
        weights = replace(weights, novelty=_fit_novelty(x, folds, texts, layers, weights))
        weights = _fit_gate(x, labels, folds, texts, layers, weights)
    return weights


def _sample(labels: Tensor) -> Tensor:
    """Rows of at most `MAX_CLASSES` classes. Those that have an image to hold out come first."""
    counts = labels.bincount()
    shuffled = torch.randperm(len(counts), generator=torch.Generator().manual_seed(0))
    classes = shuffled[counts[shuffled].clamp(max=2).argsort(descending=True, stable=True)][:MAX_CLASSES]
    rows = torch.isin(labels, classes).nonzero()[:, 0]
    return rows[even_sample(labels[rows], MAX_ROWS)]


def text_terms(x: Tensor, centre: Tensor, texts: NameFeatures) -> Tensor:
    """(images, classes, 2): the text's logits for the images as they are, and less the centre."""
    size = texts.frozen.shape[1]
    return torch.stack([texts.scale * images[:, :size] @ texts.frozen.T for images in (x, x - centre)], -1)


def with_fitted_logits(
    weights: ClassWeights, text: Tensor, outputs: Tensor, labels: Tensor
) -> tuple[ClassWeights, float]:
    """The weights among trained classes at the lowest cross-entropy, and that loss. Numbers as names get none."""
    terms = torch.cat([text * bool(weights.prompt_weight), outputs[..., None]], -1)
    (plain, centred, of_statistics), loss = fit_softmax(terms, labels, PRIOR_WEIGHTS, PRIOR_SPREADS)
    fitted = replace(
        weights,
        prompt_weight=(plain + centred) * bool(weights.prompt_weight),
        centring=centred / max(plain + centred, 1e-9),
        statistics_weight=of_statistics,
        usual_output=outputs.gather(1, labels[:, None]).mean().clamp(0.01, 0.99).item(),
        usual_output_among=outputs.shape[1],
    )
    return fitted, loss


def _fit_one_shot(x: Tensor, labels: Tensor, texts: NameFeatures, weights: ClassWeights) -> ClassWeights:
    """Only the text can be judged, so the rest stays near it."""
    text = text_terms(x, x.mean(0), texts)
    fitted, _ = with_fitted_logits(weights, text, torch.zeros_like(text[..., 0]), labels)
    of_statistics = ONE_SHOT_WEIGHT / max(fitted.prompt_weight, 1e-3) ** 2
    return replace(
        weights,
        prompt_weight=fitted.prompt_weight,
        centring=fitted.centring,
        statistics_weight=min(max(of_statistics, ONE_SHOT_BOUNDS[0]), ONE_SHOT_BOUNDS[1]),
        tuned_share=ONE_SHOT_TUNED_SHARE,
        gate_name_weight=1.0,
        gate_output_share=1.0,
        gate_distance_weight=0.0,  # one image shows no spread to compare a distance with
    )


def _fit_logits(
    x: Tensor, labels: Tensor, folds: Sequence[Fold], texts: NameFeatures, layers: Layers, weights: ClassWeights
) -> ClassWeights:
    labels = torch.cat([labels[fold.rows] for fold in folds])
    text = torch.cat([text_terms(x[fold.rows], fold.statistics.centre, texts) for fold in folds])
    fits = []
    for trial in (replace(weights, ridge=ridge) for ridge in RIDGES):
        outputs = torch.cat([_head(fold, texts, layers, trial).outputs(x[fold.rows]) for fold in folds])
        fits.append(with_fitted_logits(trial, text, outputs, labels))
    return min(fits, key=lambda fit: fit[1])[0]


def _head(fold: Fold, texts: NameFeatures, layers: Layers, weights: ClassWeights) -> ClassHead:
    return ClassHead.among_all(texts, ClassModel(fold.statistics, layers, weights))


def _fit_novelty(
    x: Tensor, folds: Sequence[Fold], texts: NameFeatures, layers: Layers, weights: ClassWeights
) -> Novelty:
    terms = torch.cat([_head(fold, texts, layers, weights).novelty_terms(x[fold.rows]) for fold in folds])
    scales = torch.tensor(NOVELTY_WEIGHTS) / terms.std(0).clamp(min=0.02)
    scales[2] *= bool(weights.prompt_weight)
    # A new image exceeds the k-th of n scores with probability 1 − k / (n + 1).
    rank = min(((1 - FALSE_ALARMS) * (len(terms) + 1) - 1) / (len(terms) - 1), 1)
    distance_weight, output_weight, name_weight = scales.tolist()
    return Novelty(
        distance_weight,
        output_weight,
        name_weight,
        threshold=(terms @ scales).quantile(rank).item(),
        name_floor=-terms[:, 2].quantile(1 - NAME_FLOOR_QUANTILE).item(),
    )


def _fit_gate(
    x: Tensor, labels: Tensor, folds: Sequence[Fold], texts: NameFeatures, layers: Layers, weights: ClassWeights
) -> ClassWeights:
    """On each fold's held-out images, with each third of the classes in turn taken for names only."""
    num_classes, generator = len(texts.frozen), torch.Generator().manual_seed(0)
    if num_classes < 3:
        return weights
    terms, is_trained = [], []
    for rows, statistics in folds:
        for named in torch.randperm(num_classes, generator=generator).tensor_split(3):
            places = torch.arange(num_classes).index_fill(0, named, -1)
            head = ClassHead.among_all(texts, ClassModel(statistics.regrouped(places, num_classes), layers, weights))
            by_name = head.logits_by(head.frozen, x[rows])
            terms.append(torch.stack(head.gate_terms(x[rows], by_name, head.outputs(x[rows])), 1))
            is_trained.append(places[labels[rows]] >= 0)

    targets = torch.cat(is_trained).double()[:, None]
    row_weights = torch.full_like(targets, 1 / 3)  # an image is in three rounds
    prior = (weights.gate_name_weight, weights.gate_output_weight, weights.gate_distance_weight)
    fitted, bias = fit_logistic(torch.cat(terms)[:, None], targets, row_weights, x.new_zeros(()), prior, GATE_SPREADS)
    name, output, distance = (max(weight, 0.0) for weight in fitted)
    return replace(
        weights, gate_name_weight=name, gate_output_weight=output, gate_distance_weight=distance, gate_bias=bias.item()
    )
