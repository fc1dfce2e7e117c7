"""The one scoring path: raw image features in, a logit for each name out."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor, nn

from ..backbones.layers import Layers
from ..numerics import precise, unit
from .recipe import Recipe
from .regression import regress
from .statistics import ClassStatistics


@dataclass(frozen=True, eq=False)
class Knowledge:
    """What an adapter has learned from the images of one view."""

    statistics: ClassStatistics
    layers: Layers
    recipe: Recipe
    #: Where the statistics include a pool's soft labels: the same without them.
    labelled: "Knowledge | None" = None

    @cached_property
    def regression(self) -> tuple[Tensor, Tensor]:
        with torch.inference_mode(False):  # a later call may want gradients
            return regress(self.statistics, self.recipe.ridge)

    @cached_property
    def usual_distances(self) -> Tensor:
        """d₀ for each class: a new image misses the measured mean by its own spread and by the mean's error."""
        statistics, prior = self.statistics, self.recipe.spread_prior
        prior *= 1 + len(self.layers.blocks) * self.layers.weight**2
        labelled = (self.labelled or self).statistics
        soft_counts = statistics.counts - labelled.counts
        spread = (statistics.trace + prior) / max(
            labelled.degrees_of_freedom + soft_counts.sum().item() + (prior > 0), 1
        )
        images = labelled.counts + soft_counts / self.recipe.pool_row_weight
        return (spread * (1 + 1 / images.clamp(min=1))).clamp(min=1e-12)


@dataclass(frozen=True)
class NameFeatures:
    """The names' text features, each (names, size), and how the base model turns a cosine into a logit."""

    tuned: Tensor
    frozen: Tensor
    scale: float
    bias: float


class Head(nn.Module):
    """Scores among fixed names. It holds no tower, cache or config."""

    tuned: Tensor
    frozen: Tensor

    def __init__(self, names: Sequence[str], texts: NameFeatures, label_threshold: float | None = None) -> None:
        """With a `label_threshold` the head is multi-label."""
        super().__init__()
        self.names, self.label_threshold = list(names), label_threshold
        self.scale, self.bias = texts.scale, texts.bias
        self.register_buffer("tuned", texts.tuned)
        self.register_buffer("frozen", texts.frozen)
        self.tuned_share_of_new = 1.0
        self.trained: TrainedClasses | None = None
        #: The same without a pool, which may hold images of no class. It answers "none of these".
        self.labelled: TrainedClasses | None = None
        #: EMPL's sampled prediction, in place of the tuned text's logits. It alone runs a tower.
        self.sampled: Callable[[Tensor], Tensor] | None = None

    def forward(self, features: Tensor) -> Tensor:
        """(images, names), from raw image features."""
        with torch.autocast(features.device.type, enabled=False):
            features = precise(features).to(self.tuned.dtype)
            frozen, pooled = self.logits_by(self.frozen, features), features[:, : self.tuned.shape[1]]
            tuned = self.logits_by(self.tuned, features) if self.sampled is None else self.sampled(pooled) + self.bias
            by_name = frozen + self.tuned_share_of_new * (tuned - frozen)
            return by_name if self.trained is None else self.trained(features, frozen, tuned, by_name)

    def logits_by(self, texts: Tensor, features: Tensor) -> Tensor:
        return self.scale * unit(features[:, : texts.shape[1]]) @ texts.T + self.bias

    def probabilities(self, logits: Tensor) -> Tensor:
        return logits.softmax(-1) if self.label_threshold is None else (logits - self.label_threshold).sigmoid()

    def fits_none(self, features: Tensor, logits: Tensor) -> Tensor:
        """Whether each image is unlike every trained class, and is not claimed by a name without images."""
        if self.labelled is None:
            raise ValueError('The answer "none of these" needs class statistics, and none of these classes has any.')
        features = precise(features).to(self.tuned.dtype)
        return self.labelled.fits_none(features, self.logits_by(self.frozen, features), logits.argmax(1))


class TrainedClasses(nn.Module):
    """Those of a head's names that have statistics."""

    columns: Tensor
    others: Tensor
    weight: Tensor
    offset: Tensor
    means: Tensor
    usual_distances: Tensor
    lean: Tensor

    def __init__(self, knowledge: Knowledge, rows: Sequence[int | None], texts: NameFeatures) -> None:
        super().__init__()
        self.recipe, self.layers, self.pooled_size = knowledge.recipe, knowledge.layers, texts.tuned.shape[1]
        self.knows_spread = knowledge.statistics.degrees_of_freedom > 0
        columns = [column for column, row in enumerate(rows) if row is not None]
        others = [column for column, row in enumerate(rows) if row is None]
        for name, indices in {"columns": columns, "others": others}.items():
            self.register_buffer(name, torch.tensor(indices, dtype=torch.long, device=texts.tuned.device))
        (weight, offset), own_rows = knowledge.regression, [row for row in rows if row is not None]
        by_class = {"means": knowledge.statistics.means, "usual_distances": knowledge.usual_distances}
        for name, tensor in {"weight": weight, "offset": offset, **by_class}.items():
            # Narrowed on the CPU: Apple's GPUs have no float64.
            self.register_buffer(name, tensor[own_rows].to(texts.tuned.dtype).to(texts.tuned.device))
        # Each name's logit for the mean training image: how far the text leans toward it whatever the image shows.
        presence = knowledge.statistics.counts[own_rows].clamp(max=1)
        centre = (presence @ knowledge.statistics.means[own_rows, : self.pooled_size] / presence.sum()).to(texts.tuned)
        mixed = (texts.frozen + self.recipe.tuned_share * (texts.tuned - texts.frozen))[self.columns]
        self.register_buffer("lean", texts.scale * (mixed * centre).sum(1))

    def forward(self, features: Tensor, frozen: Tensor, tuned: Tensor, by_name: Tensor) -> Tensor:
        recipe, x = self.recipe, self.layers.scaled(features, self.pooled_size)
        outputs = x @ self.weight.T + self.offset
        names = (frozen + recipe.tuned_share * (tuned - frozen))[:, self.columns] - recipe.centring * self.lean
        shares = (recipe.prompt_weight * names + recipe.statistics_weight * outputs).log_softmax(1)

        level = by_name[:, self.columns].logsumexp(1)
        if len(self.others):  # the gate: the log-odds that the image is of a trained class at all
            of_others = by_name[:, self.others].logsumexp(1)
            level = of_others + (
                recipe.gate_name_weight * (level - of_others)
                + recipe.gate_output_weight * (outputs.amax(1) - recipe.gate_output_share * recipe.usual_output)
                - recipe.gate_distance_weight * self.distance(x).log()
            )
        return by_name.index_copy(1, self.columns, shares + level[:, None])

    def distance(self, x: Tensor) -> Tensor:
        """d / d₀: the squared distance to the nearest class mean, over its usual value."""
        squares = x.square().sum(1, keepdim=True) - 2 * x @ self.means.T + self.means.square().sum(1)
        return (squares / self.usual_distances).amin(1).clamp(min=1e-2)

    def fits_none(self, features: Tensor, frozen: Tensor, winners: Tensor) -> Tensor:
        if not self.knows_spread:
            raise ValueError('The answer "none of these" needs a class that was trained on two images or more.')
        novelty, x = self.recipe.novelty, self.layers.scaled(features, self.pooled_size)
        trained_class_wins = (winners[:, None] == self.columns).any(1)
        if novelty is None:
            return trained_class_wins & (self.distance(x) > self.recipe.far)
        score = (
            novelty.distance_weight * self.distance(x).log()
            - novelty.output_weight * ((x @ self.weight.T + self.offset).amax(1) - self.recipe.usual_output)
            - novelty.name_weight * frozen[:, self.columns].amax(1)
        )
        return (score > novelty.threshold) & (trained_class_wins | (frozen.amax(1) < novelty.name_floor))


class ProductHead(nn.Module):
    """Scores pairs of views, such as "red shoe": a pair's log-probability is the sum of its views'."""

    indices: Tensor

    def __init__(self, names: Sequence[str], views: Sequence[Head], indices: Tensor) -> None:
        """`indices` is (views, names): each name's class within each view."""
        super().__init__()
        self.names, self.views, self.probabilities = list(names), nn.ModuleList(views), views[0].probabilities
        self.register_buffer("indices", indices.to(views[0].tuned.device))

    def forward(self, features: Tensor) -> Tensor:
        pairs = zip(self.views, self.indices, strict=True)
        return torch.stack([view(features).log_softmax(1)[:, index] for view, index in pairs]).sum(0)

    def fits_none(self, features: Tensor, logits: Tensor) -> Tensor:
        views = [view for view in self.views if isinstance(view, Head)]
        return torch.stack([view.fits_none(features, view(features)) for view in views]).any(0)


def build_head(
    names: Sequence[str],
    texts: NameFeatures,
    knowledge: Knowledge | None = None,
    rows: Sequence[int | None] = (),
    label_threshold: float | None = None,
) -> Head:
    """`rows` gives each name's class in the statistics, or None. Without knowledge, the head is the prompt alone."""
    head = Head(names, texts, label_threshold)
    if knowledge is not None:
        head.tuned_share_of_new, head.trained = knowledge.recipe.tuned_share_of_new, _trained(knowledge, rows, texts)
        head.labelled = _trained(knowledge.labelled, rows, texts) if knowledge.labelled else head.trained
    return head


def _trained(knowledge: Knowledge, rows: Sequence[int | None], texts: NameFeatures) -> TrainedClasses | None:
    counts = knowledge.statistics.counts.tolist()
    rows = [row if row is not None and counts[row] else None for row in rows]
    return TrainedClasses(knowledge, rows, texts) if any(row is not None for row in rows) else None
