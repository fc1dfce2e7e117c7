"""Small logistic regressions under a normal prior, for the few weights of a head."""

from collections.abc import Sequence

import torch
from torch import Tensor


def fit_logistic(
    terms: Tensor, targets: Tensor, row_weights: Tensor, base: Tensor, prior: Sequence[float], spreads: Sequence[float]
) -> tuple[list[float], Tensor]:
    """Weights `w` and an offset for each column, for the log-odds `base + terms · w + offset`.

    `terms` is (rows, columns, weights). The prior holds `w` within about `spreads` of `prior`, and an offset within 1
    of zero. Newton's method, with the offsets eliminated first, as each meets only its own column.
    """
    centre, precision = terms.new_tensor(prior), terms.new_tensor(spreads) ** -2
    weights, offsets = centre.clone(), terms.new_zeros(terms.shape[1])

    def loss(weights: Tensor, offsets: Tensor) -> Tensor:
        errors = torch.nn.functional.softplus((1 - 2 * targets) * (base + terms @ weights + offsets))
        return (row_weights * errors).sum() + (precision @ (weights - centre).square() + offsets.square().sum()) / 2

    for _ in range(50):
        probabilities = (base + terms @ weights + offsets).sigmoid()
        errors, curvature = row_weights * (probabilities - targets), row_weights * probabilities * (1 - probabilities)
        slope, offset_slope = torch.einsum("rc,rcw->w", errors, terms), errors.sum(0) + offsets
        cross, diagonal = torch.einsum("rc,rcw->cw", curvature, terms), curvature.sum(0) + 1
        hessian = (curvature[..., None] * terms).flatten(0, 1).T @ terms.flatten(0, 1) + precision.diag()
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


def fit_softmax(
    terms: Tensor, labels: Tensor, prior: Sequence[float], spreads: Sequence[float]
) -> tuple[list[float], float]:
    """Weights `w ≥ 0` for the logits `terms · w`, and their summed cross-entropy plus the prior's penalty.

    `terms` is (rows, classes, weights). Newton's method, on the weights that do not press against zero.
    """
    centre, precision = terms.new_tensor(prior), terms.new_tensor(spreads) ** -2
    own_terms = terms[torch.arange(len(labels)), labels].sum(0)

    def loss(weights: Tensor) -> float:
        penalty = precision @ (weights - centre).square() / 2
        return ((terms @ weights).logsumexp(1).sum() - own_terms @ weights + penalty).item()

    weights, best = centre, loss(centre)
    for _ in range(50):
        weighted = ((terms @ weights).softmax(1)[..., None] * terms).flatten(0, 1)
        expected = weighted.view_as(terms).sum(1)
        slope = expected.sum(0) - own_terms + precision * (weights - centre)
        hessian = weighted.T @ terms.flatten(0, 1) - expected.T @ expected + precision.diag()
        free, move = (weights > 0) | (slope < 0), torch.zeros_like(weights)
        move[free] = torch.linalg.solve(hessian[free][:, free], slope[free])
        trials = ((weights - move / 2**halvings).clamp(min=0) for halvings in range(20))
        if slope @ move < 1e-8 or (better := next((one for one in trials if loss(one) < best), None)) is None:
            break
        weights, best = better, loss(better)
    return weights.tolist(), best
