"""The heads for one label an image: what the class statistics say beside the text, and one class alone as a filter."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from ..backbones.layers import Layers
from ..numerics import precise
from .head import Head, NameFeatures, ProductHead
from .outputs import WhitenedCosine, regress
from .statistics import ClassStatistics, merge
from .tags import TagHead
from .weights import ClassWeights

#: At so many images, the log-odds are half as steep as with very many.
HALF_SURE_AT = 1.5


@dataclass(frozen=True, eq=False)
class ClassModel:
    """All that a view's parts have learned from images, with a row for each of its classes."""

    statistics: ClassStatistics
    layers: Layers
    weights: ClassWeights
    #: Where the statistics include a pool's pseudo-labels: the same without them.
    labelled: "ClassModel | None" = None

    @classmethod
    def of_parts(
        cls,
        parts: Sequence[ClassStatistics],
        places: Sequence[Tensor],
        count: int,
        layers: Layers,
        weights: ClassWeights,
    ) -> "ClassModel":
        return cls(merge(parts, places, count), layers, weights)

    @property
    def counts(self) -> Tensor:
        return self.statistics.counts

    @cached_property
    def outputs(self) -> tuple[WhitenedCosine, tuple[Tensor, Tensor]]:
        """The cosine, and the regression's weights and offsets."""
        with torch.inference_mode(False):  # a later call may want gradients
            return WhitenedCosine.of(self.statistics, self.weights.ridge), regress(self.statistics, self.weights.ridge)

    @cached_property
    def usual_distances(self) -> Tensor:
        """d₀ for each class: a new image misses the measured mean by its own spread and by the mean's error."""
        statistics, labelled = self.statistics, (self.labelled or self).statistics
        prior = self.weights.spread_prior * (1 + len(self.layers.blocks) * self.layers.weight**2)
        soft_counts = statistics.counts - labelled.counts
        freedom = labelled.degrees_of_freedom + soft_counts.sum().item() + (prior > 0)
        images = labelled.counts + soft_counts / self.weights.pool_row_weight
        return ((statistics.trace + prior) / max(freedom, 1) * (1 + 1 / images.clamp(min=1))).clamp(min=1e-12)


class ClassHead(Head):
    """`columns` are the names that have statistics, and `others` those that have none."""

    columns: Tensor
    others: Tensor
    counts: Tensor
    prototypes: Tensor
    usual_distances: Tensor
    # The regression's
    weight: Tensor
    offset: Tensor
    # The whitened cosine's
    centre: Tensor
    precision: Tensor
    directions: Tensor
    axes: Tensor
    #: Each trained name's logit for the mean training image: the text's bias toward it, whatever the image shows.
    text_bias: Tensor

    def __init__(self, names: Sequence[str], texts: NameFeatures, model: ClassModel, rows: Sequence[int | None]):
        """`rows` gives each name's class in the model, or None."""
        super().__init__(names, texts)
        statistics, counts = model.statistics, model.counts.tolist()
        self.weights, self.layers = model.weights, model.layers
        self.knows_spread = statistics.degrees_of_freedom > 0
        self.chance = 1 / max(statistics.presence.sum().item(), 1)
        trained = {column: row for column, row in enumerate(rows) if row is not None and counts[row]}
        own = list(trained.values())
        cosine, (weight, offset) = model.outputs
        self.keep(
            columns=torch.tensor(list(trained), dtype=torch.long),
            others=torch.tensor([column for column in range(len(rows)) if column not in trained], dtype=torch.long),
            counts=statistics.counts[own],
            prototypes=statistics.means[own],
            usual_distances=model.usual_distances[own],
            weight=weight[own],
            offset=offset[own],
            **cosine._replace(axes=cosine.axes[own])._asdict(),
        )
        presence = self.counts.clamp(max=1)
        mean_image = presence @ self.prototypes[:, : texts.tuned.shape[1]] / presence.sum()
        self.keep(text_bias=texts.scale * (texts.mixed(self.weights.tuned_share)[self.columns] * mean_image).sum(1))
        #: A pool may hold images of no class, so "none of these" is answered without it.
        self.labelled = ClassHead(names, texts, model.labelled, rows) if model.labelled else None

    @classmethod
    def among_all(cls, texts: NameFeatures, model: ClassModel) -> "ClassHead":
        """With a nameless column for each class of the model."""
        return cls([""] * len(model.counts), texts, model, range(len(model.counts)))

    def combine(self, features: Tensor, frozen: Tensor, tuned: Tensor) -> Tensor:
        weights = self.weights
        by_name = frozen + weights.tuned_share_of_new * (tuned - frozen)
        if not len(self.columns):
            return by_name
        x = self.layers.scaled(features, self.tuned.shape[1])
        outputs = self.outputs(x)
        text = (frozen + weights.tuned_share * (tuned - frozen))[:, self.columns] - weights.centring * self.text_bias
        shares = (weights.prompt_weight * text + weights.statistics_weight * outputs).log_softmax(1)

        level = by_name[:, self.columns].logsumexp(1)
        if len(self.others):  # the gate: the log-odds that the image is of a trained class at all
            terms = self.gate_terms(x, frozen + weights.gate_tuned_share * (tuned - frozen), outputs)
            gate = (weights.gate_name_weight, weights.gate_output_weight, weights.gate_distance_weight)
            log_odds = weights.gate_bias + sum(weight * term for weight, term in zip(gate, terms, strict=True))
            level = by_name[:, self.others].logsumexp(1) + log_odds
        return by_name.index_copy(1, self.columns, shares + level[:, None])

    def outputs(self, x: Tensor) -> Tensor:
        """What the statistics say of each class: chance for the mean image, and toward 1 for one of the class."""
        cosines = WhitenedCosine(self.centre, self.precision, self.directions, self.axes)(x)
        share = self.weights.cosine_share
        return share * (self.chance + (1 - self.chance) * cosines) + (1 - share) * (x @ self.weight.T + self.offset)

    def gate_terms(self, x: Tensor, by_name: Tensor, outputs: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        return (
            by_name[:, self.columns].logsumexp(1) - by_name[:, self.others].logsumexp(1),
            outputs.amax(1) - self.weights.gate_output_share * self.weights.usual_output,
            -self.distance(x).log(),
        )

    def distance(self, x: Tensor) -> Tensor:
        """d / d₀: the squared distance to the nearest class prototype, over its usual value."""
        squares = x.square().sum(1, keepdim=True) - 2 * x @ self.prototypes.T + self.prototypes.square().sum(1)
        return (squares / self.usual_distances).amin(1).clamp(min=1e-2)

    def novelty_terms(self, x: Tensor) -> Tensor:
        """(images, 3): each is higher for an image of no class."""
        shortfall = self.weights.usual_output - self.outputs(x).amax(1)
        best_name = self.logits_by(self.frozen, x)[:, self.columns].amax(1)
        return torch.stack([self.distance(x).log(), shortfall, -best_name], 1)

    def novelty(self, features: Tensor) -> Tensor | None:
        if self.labelled is not None:
            return self.labelled.novelty(features)
        if not (len(self.columns) and self.knows_spread):
            return None
        x = self.layers.scaled(precise(features).to(self.tuned.dtype), self.tuned.shape[1])
        if (fitted := self.weights.novelty) is None:
            return (self.distance(x) / self.weights.far).log()
        scales = x.new_tensor([fitted.distance_weight, fitted.output_weight, fitted.name_weight])
        return self.novelty_terms(x) @ scales - fitted.threshold

    def fits_none(self, features: Tensor, logits: Tensor) -> Tensor:
        if self.labelled is not None:
            return self.labelled.fits_none(features, logits)
        if not len(self.columns):
            return super().fits_none(features, logits)
        if (novelty := self.novelty(features)) is None:
            raise ValueError('The answer "none of these" needs a class that was trained on two images or more.')
        is_unclaimed = (logits.argmax(1)[:, None] == self.columns).any(1)
        if self.weights.novelty is not None:
            by_name = self.logits_by(self.frozen, precise(features).to(self.tuned.dtype))
            is_unclaimed = is_unclaimed | (by_name.amax(1) < self.weights.novelty.name_floor)
        return (novelty > 0) & is_unclaimed


class FilterHead(Head):
    """One class has no rival, so an image is of that class or of none. See `docs/search.md`.

    Its one logit is the log-odds of the class. It reads the class's mean and spread, and its frozen text.
    """

    answers_none = True
    prototype: Tensor

    def __init__(self, among: ClassHead) -> None:
        """From the head of one class that has images."""
        super().__init__(among.names, NameFeatures(among.frozen, among.frozen, among.scale, among.bias))
        self.weights, self.layers, self.usual_distance = among.weights, among.layers, among.usual_distances.item()
        self.keep(prototype=among.prototypes[0])
        self.usual_logit = self.scale * (self.frozen[0] @ self.prototype[: self.frozen.shape[1]]).item() + self.bias
        self.slope = self.weights.filter_slope * (count := among.counts.item()) / (count + HALF_SURE_AT)

    def combine(self, features: Tensor, frozen: Tensor, tuned: Tensor) -> Tensor:
        offsets = self.layers.scaled(features, self.frozen.shape[1]) - self.prototype
        distance = (offsets.square().sum(1, keepdim=True) / self.usual_distance).clamp(min=1e-2)
        # The name can only count against an image, so one that says nothing lets no stranger in.
        shortfall = self.weights.filter_name_weight * (self.usual_logit - frozen).clamp(min=0)
        return self.slope * (math.log(self.weights.filter_limit) - distance.log() - shortfall)

    def probabilities(self, logits: Tensor) -> Tensor:
        return logits.sigmoid()

    def novelty(self, features: Tensor) -> Tensor:
        return -self(features)[:, 0]

    def fits_none(self, features: Tensor, logits: Tensor) -> Tensor:
        return logits[:, 0] < 0


def as_filter(head: Head | ProductHead) -> FilterHead | None:
    """The filter that this head stands for, if it is of one class with labelled images."""
    if not isinstance(head, ClassHead) or len(head.names) > 1 or not head.weights.filters:
        return None
    head = head.labelled or head  # a pool may hold images of no class
    return FilterHead(head) if len(head.columns) and (head.knows_spread or head.weights.spread_prior) else None


def answering(head: Head | ProductHead) -> Head | ProductHead:
    """The head whose answers a user gets. A softmax over one name would give 1 for every image."""
    if len(head.names) > 1 or isinstance(head, TagHead):
        return head
    if isinstance(head, ClassHead) and len(head.columns) and not head.weights.filters:
        return head
    if (found := as_filter(head)) is None:
        raise ValueError(
            f"The one name {head.names[0]!r} would be the answer for every image, as it has no class statistics of "
            "its own to filter by. Give two names or more, or rank the images by it with `search`."
        )
    return found
