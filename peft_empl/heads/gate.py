"""Fitting the gate, which weighs a trained class against a name without images."""

from dataclasses import replace

import torch
from torch import Tensor

from ..backbones.layers import Layers
from .classes import ClassHead, ClassModel
from .head import NameFeatures
from .logistic import fit_logistic
from .statistics import measure
from .weights import ClassWeights

ROUNDS, MAX_ROWS = 12, 512
#: How far the prior lets the weights of the names, the regression's output and the distance move.
SPREADS = (0.3, 3.0, 3.0)


def fit_gate(
    x: Tensor, labels: Tensor, groups: Tensor, texts: NameFeatures, layers: Layers, weights: ClassWeights
) -> ClassWeights:
    """Each round takes a third of the classes for names only, and holds out a fifth of the others' images."""
    num_classes, generator = len(texts.frozen), torch.Generator().manual_seed(0)
    signs, is_trained, num_named = [], [], max(num_classes // 3, 1)
    for _ in range(ROUNDS if num_classes > 2 else 0):
        rows = torch.randperm(len(x), generator=generator)[:MAX_ROWS]
        named = (torch.randperm(num_classes, generator=generator) < num_named)[labels[rows]]
        held_out = (torch.rand(len(x), generator=generator) < 0.2)[groups[rows]]
        known, asked = rows[~named & ~held_out], rows[named | held_out]
        if len(known) and len(asked):
            model = ClassModel(measure([(x[known], labels[known])], num_classes), layers, weights)
            head = ClassHead([""] * num_classes, texts, model, range(num_classes))
            by_name = head.logits_by(head.frozen, x[asked])
            signs.append(torch.stack(head.gate_signs(x[asked], by_name, head.outputs(x[asked])), 1))
            is_trained.append(model.counts[labels[asked]] > 0)
    if not signs or (targets := torch.cat(is_trained).double()[:, None]).std(correction=0) == 0:
        return weights

    # Each class counts alike, as in the names' own log-odds, and all the rounds together as much as the images do.
    share = num_named / num_classes
    row_weights = len(x) * ((1 - share) * targets / targets.sum() + share * (1 - targets) / (1 - targets).sum())
    usual = (weights.gate_name_weight, weights.gate_output_weight, weights.gate_distance_weight)
    fitted, bias = fit_logistic(
        torch.cat(signs).double()[:, None], targets, row_weights, x.new_zeros(()), usual, SPREADS
    )
    name, output, distance = (max(weight, 0.0) for weight in fitted)
    return replace(
        weights, gate_name_weight=name, gate_output_weight=output, gate_distance_weight=distance, gate_bias=bias.item()
    )
