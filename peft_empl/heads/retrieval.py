"""Scoring a pile of images against a text, examples and counter-examples. `docs/search.md` explains each step."""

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
ROWS_AT_ONCE = 1024


class Whitening:
    """Multiplies centred features by (Σ + ridge · I)^(−1/2), up to a constant, and makes them unit."""

    def __init__(self, sample: Tensor) -> None:
        self.mean = sample.mean(0)
        centred = sample - self.mean
        variances, self.directions = _leading_directions(centred)
        ridge = RIDGE * centred.square().sum().clamp(min=1e-12)
        self.shrinkage = 1 - (ridge / (ridge + variances)).sqrt()

    def __call__(self, x: Tensor) -> Tensor:
        centred = x - self.mean
        return unit(centred - centred @ self.directions.T * self.shrinkage @ self.directions)

    def cosines(self, x: Tensor, queries: Tensor) -> Tensor:
        """`self(x) @ queries.T`, in half the work."""
        centred = x - self.mean
        along = centred @ self.directions.T
        squares = centred.square().sum(1) - along.square() @ (1 - (1 - self.shrinkage).square())
        products = centred @ queries.T - along * self.shrinkage @ (self.directions @ queries.T)
        return products / squares.clamp(min=1e-12).sqrt()[:, None]


class Retrieval:
    """A pile's raw features, (images, size). They are never copied whole."""

    def __init__(self, features: Tensor, layers: Layers, pooled_size: int) -> None:
        self.features, self.layers, self.pooled_size = features, layers, pooled_size

    def ranking(
        self, text: Tensor | None = None, like: Tensor | None = None, unlike: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """The rows, best first, and their scores, in standard deviations above the pile's mean.

        `text` is a unit feature. `like` and `unlike` are raw features, (images, size).
        """
        like, unlike = (self.features[:0] if one is None else one for one in (like, unlike))
        scores, verdicts = torch.zeros(len(self.features)), torch.zeros(len(self.features))
        if text is not None:
            cosines = torch.cat([unit(rows[:, : self.pooled_size]) @ text for rows in self._chunks()])
            scores = standardised(cosines) / max(len(like), 1) ** 0.5
        if len(like) or len(unlike):
            scores, verdicts = self._with_examples(scores, like, unlike)

        # The user has judged these images already, so they come first or last.
        scores = torch.where(verdicts > 0, scores.max(), torch.where(verdicts < 0, scores.min(), scores))
        order = scores.argsort(descending=True, stable=True)
        order = order[verdicts[order].argsort(descending=True, stable=True)]
        return order, standardised(scores)[order]

    def _with_examples(self, scores: Tensor, like: Tensor, unlike: Tensor) -> tuple[Tensor, Tensor]:
        """The new scores, and for each image 1 if it is an example, −1 if it is a counter-example, and else 0."""
        sample = torch.randperm(len(self.features), generator=torch.Generator().manual_seed(0))[:SAMPLE]
        whitening = Whitening(self._scaled(self.features[sample]))

        def compare(examples: Tensor) -> tuple[Tensor, Tensor]:
            """Each image's summed cosine with the examples, and whether it is one of them."""
            sums, found = torch.zeros(len(self.features)), torch.zeros(len(self.features), dtype=torch.bool)
            if len(examples):
                queries = whitening(self._scaled(examples))
                pieces = zip(self._chunks(), sums.split(ROWS_AT_ONCE), found.split(ROWS_AT_ONCE), strict=True)
                for rows, own_sums, own_found in pieces:
                    cosines = whitening.cosines(self._scaled(rows), queries)
                    own_sums[:], own_found[:] = cosines.sum(1), cosines.amax(1) > SAME_IMAGE
            return sums, found

        (near, is_like), (near_unlike, is_unlike) = compare(like), compare(unlike)
        scores, verdicts = scores - COUNTER_WEIGHT * standardised(near_unlike), is_like.float() - is_unlike.float()
        # In a small pile, the best few are too much of it to be taken on trust.
        if len(like) and (count := min(NEIGHBOURS, int((verdicts == 0).sum()) // 4)):
            best = (scores + standardised(near)).masked_fill(verdicts != 0, -torch.inf).topk(count).indices
            near = near + NEIGHBOUR_WEIGHT * compare(self.features[best])[0] / count
        return scores + standardised(near), verdicts

    def _scaled(self, features: Tensor) -> Tensor:
        return self.layers.scaled(features, self.pooled_size)

    def _chunks(self) -> tuple[Tensor, ...]:
        return self.features.split(ROWS_AT_ONCE)


def standardised(scores: Tensor) -> Tensor:
    """Zeros where all are equal, as in a pile of one."""
    spread = scores.std(correction=0)
    return (scores - scores.mean()) / spread if spread > 1e-6 else torch.zeros_like(scores)


def _leading_directions(centred: Tensor) -> tuple[Tensor, Tensor]:
    """The scatter's largest eigenvalues, and its eigenvectors as rows, by a randomised range finder."""
    basis = torch.randn(len(centred), min(RANK, *centred.shape), generator=torch.Generator().manual_seed(0))
    for _ in range(POWER_STEPS):
        basis = torch.linalg.qr(centred @ torch.linalg.qr(centred.T @ basis).Q).Q
    _, values, directions = torch.linalg.svd(basis.T @ centred, full_matrices=False)
    return values.square(), directions
