"""Fitting the gate, which weighs a trained class against a name without images."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from ..backbones.layers import Layers
from .classes import ClassHead, ClassModel
from .folds import Fold
from .head import NameFeatures
from .logistic import fit_logistic
from .weights import ClassWeights

#: How far the prior lets the weights of the names, the statistics' output and the distance move.
SPREADS = (0.3, 3.0, 3.0)


def fit_gate(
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
    fitted, bias = fit_logistic(torch.cat(terms)[:, None], targets, row_weights, x.new_zeros(()), prior, SPREADS)
    name, output, distance = (max(weight, 0.0) for weight in fitted)
    return replace(
        weights, gate_name_weight=name, gate_output_weight=output, gate_distance_weight=distance, gate_bias=bias.item()
    )
