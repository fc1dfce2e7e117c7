"""Scoring a pile of images against a text, examples and counter-examples. `docs/search.md` explains each step."""

from functools import cached_property

import torch
from torch import Tensor

from ..backbones.layers import Layers
from ..numerics import unit

#: The share of the covariance's trace that is added to its diagonal.
RIDGE = 0.03
#: Beside that ridge only the leading eigenvectors matter, and a sample of the pile is enough to find them.
RANK, SAMPLE, POWER_STEPS = 128, 4096, 2
COUNTER_WEIGHT = 0.25
#: Query expansion: so many of the best images join the examples, together with this weight.
NEIGHBOURS, NEIGHBOUR_WEIGHT = 3, 0.5
#: Above this whitened cosine, an image of the pile is the example itself.
SAME_IMAGE = 0.995
ROWS_AT_ONCE, EXAMPLES_AT_ONCE = 256, 128


class Whitening:
    """Multiplies centred features by (Σ + ridge · I)^(−1/2), up to a constant."""

    def __init__(self, centred: Tensor) -> None:
        variances, self.directions = leading_directions(centred, RANK)
        ridge = RIDGE * centred.square().sum().clamp(min=1e-12)
        self.shrinkage = 1 - (ridge / (ridge + variances)).sqrt()

    def __call__(self, centred: Tensor) -> Tensor:
        return centred - centred @ self.directions.T * self.shrinkage @ self.directions

    def lengths(self, centred: Tensor) -> Tensor:
        """Those of `self(centred)`, in half the work."""
        lost = (centred @ self.directions.T).square() @ (1 - (1 - self.shrinkage).square())
        return (centred.norm(dim=1).square() - lost).clamp(min=1e-12).sqrt()


class Retrieval:
    def __init__(self, features: Tensor, layers: Layers, pooled_size: int) -> None:
        """From a pile's raw features, (images, size). It changes them in place: a copy would double the memory."""
        self.layers, self.pooled_size, self.centred = layers, pooled_size, features
        for rows in features.split(ROWS_AT_ONCE):
            rows[:] = layers.scaled(rows, pooled_size)
        self.mean = features.mean(0)
        self.centred -= self.mean

    def ranking(
        self, text: Tensor | None = None, like: Tensor | None = None, unlike: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """The rows, best first, and their scores, in standard deviations above the pile's mean.

        `text` is a unit feature. `like` and `unlike` are raw features, (images, size).
        """
        like, unlike = (
            self.centred[:0] if one is None else self.layers.scaled(one, self.pooled_size) - self.mean
            for one in (like, unlike)
        )
        scores, verdicts = torch.zeros(len(self.centred)), torch.zeros(len(self.centred))
        if text is not None:
            scores = standardised(self.centred[:, : self.pooled_size] @ text) / max(len(like), 1) ** 0.5
        if len(like) or len(unlike):
            scores, verdicts = self._with_examples(scores, like, unlike)

        # The user has judged these images already, so they come first or last.
        scores = torch.where(verdicts > 0, scores.max(), torch.where(verdicts < 0, scores.min(), scores))
        order = scores.argsort(descending=True, stable=True)
        order = order[verdicts[order].argsort(descending=True, stable=True)]
        return order, standardised(scores)[order]

    def _with_examples(self, scores: Tensor, like: Tensor, unlike: Tensor) -> tuple[Tensor, Tensor]:
        """The new scores, and for each image 1 if it is an example, −1 if it is a counter-example, and else 0."""
        (near, is_like), (near_unlike, is_unlike) = self._compare(like), self._compare(unlike)
        scores, verdicts = scores - COUNTER_WEIGHT * standardised(near_unlike), is_like.float() - is_unlike.float()
        # In a small pile, the best few are too much of it to be taken on trust.
        if len(like) and (count := min(NEIGHBOURS, int((verdicts == 0).sum()) // 4)):
            best = (scores + standardised(near)).masked_fill(verdicts != 0, -torch.inf).topk(count).indices
            near = near + NEIGHBOUR_WEIGHT * self._compare(self.centred[best])[0] / count
        return scores + standardised(near), verdicts

    def _compare(self, examples: Tensor) -> tuple[Tensor, Tensor]:
        """Each image's summed whitened cosine with these centred examples, and whether it is one of them."""
        sums, found = torch.zeros(len(self.centred)), torch.zeros(len(self.centred), dtype=torch.bool)
        for start in range(0, len(examples), EXAMPLES_AT_ONCE):
            # The whitening is symmetric, so the examples can take the pile's turn too.
            queries = self._whitening(unit(self._whitening(examples[start : start + EXAMPLES_AT_ONCE])))
            cosines = self.centred @ queries.T / self._lengths[:, None]
            sums, found = sums + cosines.sum(1), found | (cosines.amax(1) > SAME_IMAGE)
        return sums, found

    @cached_property
    def _whitening(self) -> Whitening:
        sample = torch.randperm(len(self.centred), generator=torch.Generator().manual_seed(0))[:SAMPLE]
        return Whitening(self.centred[sample])

    @cached_property
    def _lengths(self) -> Tensor:
        return torch.cat([self._whitening.lengths(rows) for rows in self.centred.split(ROWS_AT_ONCE)])


def standardised(scores: Tensor) -> Tensor:
    """Zeros where all are equal, as in a pile of one."""
    spread = scores.std(correction=0)
    return (scores - scores.mean()) / spread if spread > 1e-6 else torch.zeros_like(scores)


def leading_directions(centred: Tensor, rank: int) -> tuple[Tensor, Tensor]:
    """The scatter's largest eigenvalues, and its eigenvectors as rows, by a randomised range finder."""
    basis = torch.randn(len(centred), min(rank, *centred.shape), generator=torch.Generator().manual_seed(0))
    for _ in range(POWER_STEPS):
        basis = torch.linalg.qr(centred @ torch.linalg.qr(centred.T @ basis).Q).Q
    _, values, directions = torch.linalg.svd(basis.T @ centred, full_matrices=False)
    return values.square(), directions
