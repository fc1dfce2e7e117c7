"""The head for tags: each has a ridge regression on the images that are known to have or to lack it."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ..backbones import TokenIds
from ..backbones.layers import Layers
from .folds import NEVER_HELD_OUT, joined_groups, left_out_tags
from .head import Head, NameFeatures
from .logistic import fit_logistic
from .statistics import ClassStatistics, measure, merge
from .weights import TagWeights

SCATTER_RANK = 128
MAX_ROWS = 4096
#: The prior's weights of the text, the image's level, the regression's output and the constant, and how far it
#: lets each move.
PRIOR_WEIGHTS, SPREADS = (0.7, -0.4, 5.0, -1.5), (0.3, 0.3, 3.0, 2.0)


@dataclass(frozen=True, eq=False)
class TagStatistics:
    """Of images that are each known to have or to lack every one of the tags."""

    counts: Tensor  # (tags,): the images that have each
    means: Tensor  # (tags, size): of those images
    #: All the images as one class, so that its scatter is the total one.
    whole: ClassStatistics
    #: (tags,): fitted, in log-odds.
    offsets: Tensor

    @classmethod
    def measure(cls, batches: Callable[[], Iterable[tuple[Tensor, Tensor]]]) -> "TagStatistics":
        """From what gives batches of features and of their tags."""
        counts = torch.stack([present.sum(0) for _, present in batches()]).sum(0).double()
        sums = sum(present.double().T @ x.double() for x, present in batches())
        whole = measure(((x, torch.zeros(len(x), dtype=torch.long)) for x, _ in batches()), 1)
        return cls(counts, sums / counts.clamp(min=1)[:, None], whole, torch.zeros_like(counts))

    @property
    def size(self) -> int:
        return self.whole.size

    @property
    def sums(self) -> Tensor:
        return self.counts[:, None] * self.means

    def first(self, size: int) -> "TagStatistics":
        return replace(self, means=self.means[:, :size], whole=self.whole.first(size))

    def changed_by(self, counts: Tensor, sums: Tensor) -> "TagStatistics":
        """With so many more images of each tag, whose features have these sums."""
        total = self.counts + counts
        return replace(
            self, counts=total, means=(self.sums + sums) / total.clamp(min=1)[:, None] * (total > 0)[:, None]
        )

    def regrouped(self, places: Tensor, num_classes: int) -> "TagStatistics":
        """As `ClassStatistics.regrouped`. An image that had two merged tags weighs twice in their mean."""
        kept = places >= 0

        def summed(values: Tensor) -> Tensor:
            return values.new_zeros(num_classes, *values.shape[1:]).index_add_(0, places[kept], values[kept])

        counts, offsets = summed(self.counts), summed(self.offsets) / summed(torch.ones_like(self.offsets)).clamp(min=1)
        return TagStatistics(counts, summed(self.sums) / counts.clamp(min=1)[:, None], self.whole, offsets)


@dataclass(frozen=True, eq=False)
class TagModel:
    """All that a view's parts have learned from images, with a row for each of its tags."""

    counts: Tensor
    rates: Tensor
    #: The mean of the images that are known to have or lack each tag, and after those the mean of all.
    centres: Tensor
    weight: Tensor
    offsets: Tensor
    layers: Layers
    weights: TagWeights

    @classmethod
    def of_parts(
        cls, parts: Sequence[TagStatistics], places: Sequence[Tensor], count: int, layers: Layers, weights: TagWeights
    ) -> "TagModel":
        """A part that never heard of a tag knows nothing of it, so each tag is regressed on its own parts' images."""
        spread = [part.regrouped(own, count) for part, own in zip(parts, places, strict=True)]
        knows = torch.stack([torch.zeros(count, dtype=torch.bool).index_fill_(0, own, True) for own in places], 1)
        counts, sums = (torch.stack([getattr(part, name) for part in spread]).sum(0) for name in ("counts", "sums"))
        images = knows * torch.cat([part.whole.counts for part in parts])
        offsets = (images * torch.stack([part.offsets for part in spread], 1)).sum(1) / images.sum(1).clamp(min=1)

        centres, weight = together(parts).means.repeat(count + 1, 1), torch.zeros_like(sums)
        for pattern in knows.unique(dim=0):
            if pattern.any():
                tags = (knows == pattern).all(1).nonzero()[:, 0]
                whole = together([part for part, known in zip(parts, pattern, strict=True) if known])
                centres[tags] = whole.means
                weight[tags] = whole.solved(sums[tags] - counts[tags, None] * whole.means, weights.ridge)
        return cls(counts, _rates(counts, images.sum(1)), centres, weight, offsets, layers, weights)


class TagHead(Head):
    """By the prompt alone: a tag is present above one logit for all."""

    def __init__(self, names: Sequence[str], texts: NameFeatures, threshold: float) -> None:
        super().__init__(names, texts)
        self.threshold = threshold

    def probabilities(self, logits: Tensor) -> Tensor:
        return (logits - self.threshold).sigmoid()


class TrainedTagHead(TagHead):
    """Its scores are log-odds. An image's level is its mean text logit over all the tags that have images."""

    level: Tensor
    level_weight: Tensor
    weight: Tensor
    offset: Tensor
    rates: Tensor
    tuned_share: Tensor
    text_weight: Tensor
    constant: Tensor

    def __init__(
        self,
        names: Sequence[str],
        texts: NameFeatures,
        model: TagModel,
        rows: Sequence[int | None],
        prompt_threshold: float,
    ) -> None:
        super().__init__(names, texts, 0.0)
        self.layers, self.output_weight, weights = model.layers, model.weights.statistics_weight, model.weights
        own = torch.tensor([row if row is not None and model.counts[row] else -1 for row in rows])
        trained, centres = own >= 0, model.centres[own]
        rates = model.rates[own].where(trained, model.rates[model.counts > 0].mean().nan_to_num(0.5))
        share = torch.where(trained, weights.tuned_share, weights.tuned_share_of_new).double()
        text_weight = torch.where(trained, weights.prompt_weight, weights.name_weight).double()

        frozen, tuned = (one.detach().cpu().double() for one in (texts.frozen, texts.tuned))
        mean_logits = texts.scale * (frozen.lerp(tuned, share[:, None]) * centres[:, : tuned.shape[1]]).sum(1)
        constant = (weights.bias + model.offsets[own]).where(trained, weights.name_bias) + rates.logit()
        constant -= text_weight * (mean_logits + texts.bias)
        assert texts.mean_of_trained is not None
        level = texts.scale * texts.mean_of_trained.cpu().double()
        level_weight = torch.where(trained, weights.level_weight, weights.name_level_weight).double()
        constant -= level_weight * (centres[:, : len(level)] @ level)
        if weights.tuned_share_of_new == 1:  # a bare prompt's tags keep its own threshold
            text_weight, constant = text_weight.where(trained, 1), constant.where(trained, -prompt_threshold)
            level_weight *= trained
        weight = model.weight[own] * trained[:, None]
        self.keep(weight=weight, offset=-(weight * centres).sum(1), rates=rates * trained)
        self.keep(tuned_share=share, text_weight=text_weight, constant=constant, level=level, level_weight=level_weight)

    def combine(self, features: Tensor, frozen: Tensor, tuned: Tensor) -> Tensor:
        x = self.layers.scaled(features, self.tuned.shape[1])
        text = frozen + self.tuned_share * (tuned - frozen)
        level = x[:, : len(self.level)] @ self.level[:, None]
        by_text = self.text_weight * text + self.level_weight * level
        return by_text + self.output_weight * self.above_rate(x) + self.constant

    def above_rate(self, x: Tensor) -> Tensor:
        """The regression's output, less each tag's rate."""
        return x @ self.weight.T + self.offset

    def held_out(self, x: Tensor, outputs: Tensor) -> Tensor:
        """The log-odds of training images, given the regression's outputs as they would be without them."""
        return self(x) + self.output_weight * (outputs.to(x) - self.rates - self.above_rate(x))


def fit_tag_weights(
    features: Tensor, present: Tensor, texts: NameFeatures, layers: Layers, opening_ids: TokenIds, groups: Tensor
) -> tuple[TagWeights, Tensor]:
    """The weights and each tag's offset at the lowest binary cross-entropy of left-out outputs."""
    rows, frozen = some_rows(len(features), MAX_ROWS), texts.frozen.cpu().double()
    x, targets = layers.scaled(features[rows], frozen.shape[1]), present[rows].double()
    rates = _rates(targets.sum(0), torch.tensor(len(x)))
    text, ones = texts.scale * x[:, : frozen.shape[1]].double() @ frozen.T, torch.ones_like(targets)
    groups = joined_groups(x, present[rows], groups[rows])
    text, outputs = text - text.mean(0), left_out_tags(x, present[rows], TagWeights.ridge, groups)
    terms = torch.stack([text, text.mean(1, keepdim=True) * ones, outputs - rates, ones], -1)
    held_out = ones * (groups != NEVER_HELD_OUT)[:, None]
    (a, level, b, c), offsets = fit_logistic(terms, targets, held_out, rates.logit(), PRIOR_WEIGHTS, SPREADS)

    # A new name has no output, and its rate is not known, so the mean rate stands in for it.
    used = [0, 1, 3]
    by_name = terms[..., used].flatten(0, 1)[:, None], targets.view(-1, 1), held_out.view(-1, 1), rates.mean().logit()
    prior = ([numbers[index] for index in used] for numbers in (PRIOR_WEIGHTS, SPREADS))
    (name_weight, name_level, name_bias), offset = fit_logistic(*by_name, *prior)
    fitted = max(a, 0.0), level, max(b, 0.0), c, max(name_weight, 0.0), name_level, name_bias + offset.item()
    return TagWeights(opening_ids, *fitted, fitted_tags=present.shape[1]), offsets


def best_threshold(logits: Tensor, present: Tensor) -> float:
    """The one logit above which "present" has the best F1."""
    ranked, order = logits.flatten().sort(descending=True)
    f1 = present.flatten()[order].cumsum(0) / (torch.arange(1, len(order) + 1) + present.sum())
    best = int(f1.argmax())
    return ranked[best : best + 2].mean().item()


def some_rows(count: int, most: int) -> Tensor:
    return torch.randperm(count, generator=torch.Generator().manual_seed(0))[:most].sort().values


def _rates(counts: Tensor, images: Tensor) -> Tensor:
    return (counts + 0.5) / (images + 1)


def together(parts: Sequence[TagStatistics]) -> ClassStatistics:
    return merge([part.whole for part in parts], [torch.zeros(1, dtype=torch.long)] * len(parts), 1)
