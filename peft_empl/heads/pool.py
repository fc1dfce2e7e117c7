"""Pseudo-labels for a pool of unlabelled images. `docs/methods.md` explains each step."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from .classes import ClassModel
from .fitting import MAX_ROWS, text_terms, with_fitted_logits
from .head import NameFeatures
from .outputs import BETWEEN_WEIGHT
from .retrieval import leading_directions
from .statistics import ClassStatistics, measure, truncate
from .tags import some_rows
from .weights import ClassWeights

ROUNDS, BALANCING_STEPS = 8, 10
COSINE_WEIGHT = 10.0
#: What a pool's image counts for beside a labelled one, and the most that all of them may count for in the mean class.
ROW_WEIGHT, MAX_SOFT_COUNT = 0.133, 8.0
#: For an uneven pool and for an even one: the first logits' weight, the push toward even classes, and the power of a
#: small class's size by which its cosine fades.
FIRST_WEIGHTS, BALANCES, FADINGS = (0.7, 0.4), (0.0, 4.0), (0.5, 0.0)
#: A pool goes from uneven to even between these.
EVENNESSES = (0.9, 0.99)
#: Trust in the pool grows from 0 to 1 between these: the share of its pseudo-labels that the other images predict,
#: beyond chance, and the number of images in a class that it uses.
TRUSTED_AGREEMENTS, TRUSTED_SIZES = (0.45, 0.7), (1.0, 5.0)
#: The rounds run on the pool's leading principal components: two for each class, within these bounds.
COMPONENTS = (128, 512)
ROWS_AT_ONCE = 2048


class Clusters:
    """The whitened cosine of each image with each class's soft mean, less that image, so that none confirms itself."""

    def __init__(self, features: Tensor, rows: Tensor, model: ClassModel, row_weight: float) -> None:
        """The pool is these rows of the raw features. The model's labelled images take part by their statistics."""
        labelled, size = model.statistics, model.statistics.size - model.layers.size
        sample = model.layers.scaled(features[rows[some_rows(len(rows), MAX_ROWS)]], size).float()
        mean, rank = sample.mean(0), min(max(2 * len(labelled.counts), COMPONENTS[0]), COMPONENTS[1])
        directions = leading_directions(sample - mean, rank)[1]
        offsets = (model.layers.scaled(features[some], size).float() - mean for some in rows.split(ROWS_AT_ONCE))
        components, squares = zip(*((one @ directions.T, one.square().sum(1)) for one in offsets), strict=True)
        self.x = torch.cat(components)
        # What the components leave out is taken to be alike in all its directions.
        rest = (torch.cat(squares) - self.x.square().sum(1)).clamp(min=0)
        self.rest = rest / (row_weight * rest.sum() / max(labelled.size - len(directions), 1) + model.weights.ridge)

        means, factors = (labelled.means.float() - mean) @ directions.T, labelled.factors.float() @ directions.T
        self.row_weight, self.counts = row_weight, labelled.counts.float()
        self.sums = self.counts[:, None] * means
        self.moments = row_weight * self.x.T @ self.x + self.sums.T @ means + factors.T @ factors
        self.moments += model.weights.ridge * torch.eye(len(directions))

    def outputs(self, probabilities: Tensor, fading: float = 0.0) -> Tensor:
        """(images, classes), as `ClassHead.outputs`. With `fading`, a class that the pool hardly uses counts less."""
        shares = self.row_weight * probabilities
        counts, sums = (self.counts + shares.sum(0))[:, None], self.sums + shares.T @ self.x
        means, presence = sums / counts.clamp(min=1e-9), counts.clamp(max=1)
        centre = (presence * means).sum(0) / presence.sum()
        between = (presence * (means - centre)).T @ (means - centre)
        root = torch.linalg.cholesky((self.moments - sums.T @ means + BETWEEN_WEIGHT * between).double())
        whitening = root.inverse().T.float()
        images, classes = (self.x - centre) @ whitening, (sums - counts * centre) @ whitening

        products, squares = images @ classes.T, images.square().sum(1, keepdim=True)
        others_squares = classes.square().sum(1) - 2 * shares * products + shares.square() * squares
        lengths = (others_squares * (squares + self.rest[:, None])).clamp(min=1e-9).sqrt()
        cosines, chance = ((products - shares * squares) / lengths).clamp(-1, 1), 1 / len(classes)
        sizes = (shares.sum(0) / shares.sum(0).mean()).clamp(max=1)
        return chance + (1 - chance) * sizes**fading * cosines


@dataclass(frozen=True)
class PseudoLabels:
    probabilities: Tensor  # (images, classes)
    #: The clusters' outputs under those.
    outputs: Tensor

    @property
    def classes_in_use(self) -> float:
        return torch.special.entr(self.probabilities.mean(0)).sum().exp().item()

    @property
    def usual_output(self) -> float:
        return self.outputs.gather(1, self.probabilities.argmax(1, keepdim=True)).mean().item()


def pseudo_labels(clusters: Clusters, logits: Tensor) -> PseudoLabels:
    first, chance = logits.log_softmax(1), 1 / logits.shape[1]

    def spread(balance: float, evenness: float = 1.0, trust: float = 1.0) -> PseudoLabels:
        first_weight, fading = _between(FIRST_WEIGHTS, evenness), _between(FADINGS, evenness)
        probabilities = _balanced(first, trust * balance)
        for _ in range(ROUNDS):
            joint = first.lerp(first_weight * first + COSINE_WEIGHT * clusters.outputs(probabilities, fading), trust)
            probabilities = (probabilities + _balanced(joint, trust * balance)) / 2
        return PseudoLabels(probabilities, clusters.outputs(probabilities, fading))

    free, gentle, firm = spread(0.0), spread(1.0), spread(BALANCES[1])
    # An even pool uses every class under a gentle push, and a firm one does not loosen its clusters.
    tightening = (firm.usual_output - chance) / max(free.usual_output - chance, 1e-6)
    evenness = _ramp(gentle.classes_in_use * chance * tightening, *EVENNESSES)
    # Where the classes form no clusters, the first probabilities are the better guide.
    agreement = (free.outputs.argmax(1) == free.probabilities.argmax(1)).float().mean().item()
    trust = _ramp((agreement - chance) / (1 - chance), *TRUSTED_AGREEMENTS)
    trust *= _ramp(len(first) / gentle.classes_in_use, *TRUSTED_SIZES)
    return spread(_between(BALANCES, evenness**2), evenness, trust)


def learn_pool(
    features: Tensor, rows: Tensor, logits: Tensor, texts: NameFeatures, model: ClassModel
) -> tuple[ClassStatistics, ClassWeights]:
    """The soft statistics of these rows of the raw features, and the weights that best give their pseudo-labels."""
    num_classes, size = logits.shape[1], texts.frozen.shape[1]
    row_weight = min(ROW_WEIGHT, MAX_SOFT_COUNT * num_classes / len(rows))
    found = pseudo_labels(Clusters(features, rows, model, row_weight), logits)
    chunks = zip(rows.split(ROWS_AT_ONCE), found.probabilities.split(ROWS_AT_ONCE), strict=True)
    batches = ((model.layers.scaled(features[some], size), row_weight * labels) for some, labels in chunks)
    statistics = truncate(measure(batches, num_classes), model.layers.block_sizes(size))

    sample = some_rows(len(rows), MAX_ROWS)
    x = model.layers.scaled(features[rows[sample]], size).double()
    mixed = texts.mixed(model.weights.tuned_share).cpu().double()
    text = text_terms(x, statistics.centre, replace(texts, frozen=mixed))
    # Drawn, as the likeliest labels would make the head too sure.
    labels = found.probabilities[sample].multinomial(1, generator=torch.Generator().manual_seed(0))[:, 0]
    weights = replace(model.weights, cosine_share=1.0, novelty=None, pool_row_weight=row_weight)
    outputs = found.outputs[sample] * (statistics.counts + model.counts).clamp(max=1)
    return statistics, with_fitted_logits(weights, text, outputs, labels)[0]


def _between(ends: tuple[float, float], share: float) -> float:
    return ends[0] + share * (ends[1] - ends[0])


def _ramp(value: float, low: float, high: float) -> float:
    return min(max((value - low) / (high - low), 0), 1)


def _balanced(logits: Tensor, balance: float) -> Tensor:
    """Probabilities under a bias of −balance · log(a class's soft count over the mean count)."""
    bias = logits.new_zeros(logits.shape[1])
    for _ in range(BALANCING_STEPS):
        counts = (logits + bias).softmax(1).sum(0) + 1
        bias -= (bias + balance * (counts / counts.mean()).log()) / (1 + balance)
    return (logits + bias).softmax(1)
