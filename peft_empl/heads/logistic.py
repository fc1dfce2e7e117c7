"""A small logistic regression under a normal prior, for the few weights of a head."""

from collections.abc import Sequence

import torch
from torch import Tensor


def fit_logistic(
    signs: Tensor, targets: Tensor, row_weights: Tensor, base: Tensor, usual: Sequence[float], spreads: Sequence[float]
) -> tuple[list[float], Tensor]:
    """Weights `w` and an offset for each column, for the log-odds `base + signs · w + offset`.

    `signs` is (rows, columns, weights). The prior holds `w` within about `spreads` of `usual`, and an offset within 1
    of zero. Newton's method, with the offsets eliminated first, as each meets only its own column.
    """
    centre, precision = signs.new_tensor(usual), signs.new_tensor(spreads) ** -2
    weights, offsets = centre.clone(), signs.new_zeros(signs.shape[1])

    def loss(weights: Tensor, offsets: Tensor) -> Tensor:
        errors = torch.nn.functional.softplus((1 - 2 * targets) * (base + signs @ weights + offsets))
        return (row_weights * errors).sum() + (precision @ (weights - centre).square() + offsets.square().sum()) / 2

    for _ in range(50):
        probabilities = (base + signs @ weights + offsets).sigmoid()
        errors, curvature = row_weights * (probabilities - targets), row_weights * probabilities * (1 - probabilities)
        slope, offset_slope = torch.einsum("rc,rcw->w", errors, signs), errors.sum(0) + offsets
        cross, diagonal = torch.einsum("rc,rcw->cw", curvature, signs), curvature.sum(0) + 1
        hessian = (curvature[..., None] * signs).flatten(0, 1).T @ signs.flatten(0, 1) + precision.diag()
        move = torch.linalg.solve(
            hessian - cross.T / diagonal @ cross,
            slope + precision * (weights - centre) - offset_slope / diagonal @ cross,
        )
        offset_move, before = (offset_slope - cross @ move) / diagonal, loss(weights, offsets)
        step = next(
            (0.5**n for n in range(20) if loss(weights - move / 2**n, offsets - offset_move / 2**n) < before), 0
        )
        weights, offsets = weights - step * move, offsets - step * offset_move
        if before - loss(weights, offsets) < 1e-8:
            break
    return weights.tolist(), offsets
