"""How good an adapter is, told from its training images alone: each is scored as if it had been held out."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ..adapter.model import AdaptedModel, Scoring
from ..adapter.storage.card import Result
from ..data.features import FeatureSet
from ..heads.classes import ClassHead, ClassModel
from ..heads.folds import NEVER_HELD_OUT, even_sample, fold_without, held_out_rows, joined_groups, left_out_tags
from ..heads.head import NameFeatures
from ..heads.statistics import draw_features
from ..heads.tags import TrainedTagHead, some_rows
from ..messages import some, warn
from ..numerics import first_occurrences
from .report import Scores, scores_of

#: At most so many draws stand in for a class's images that are counted but not at hand.
MAX_STAND_INS = 32
MAX_ROWS = 4096
#: Holding out a large share of a few images would understate the head. Of many, it saves time and changes little.
FOLDS, FOLDS_OF_MANY, MANY_ROWS = 8, 4, 1024


@dataclass(frozen=True)
class LeftOutScores:
    """By the adapter's own head, without a pool. The frozen text stands in for the tuned, which has seen the images."""

    #: The images that were scored, labelled among all the classes of the view.
    data: FeatureSet
    logits: Tensor
    #: Whether each row's class still has an image once the row's group is left out.
    judged: Tensor

    @classmethod
    def of(cls, data: FeatureSet, groups: Tensor, logits: Tensor, judged: Tensor) -> "LeftOutScores":
        rows = (groups != NEVER_HELD_OUT).nonzero()[:, 0]
        return cls(replace(data, known_groups=groups).select(rows), logits[rows], judged[rows])


def left_out_scores(model: AdaptedModel, view: str, data: FeatureSet, max_rows: int = MAX_ROWS) -> LeftOutScores:
    """Of images that the adapter has counted."""
    model, pooled_only = model.holding(model.adapter.without_pool(view)), model.has_pooled_only(data.features)
    classes, learned = model.adapter.views[view], model.adapter.model_of(view, pooled_only)
    places = torch.tensor([classes.index(name) for name in model.class_names(data.classes)])
    assert learned is not None
    data = replace(data, known_groups=model.adapter.groups_of(data))
    opening = learned.weights.opening_ids or model.frozen_opening(view)
    if isinstance(learned, ClassModel):
        frozen = model.frozen_features(classes.names, opening).cpu()
        data = replace(data, labels=places[data.labels], classes=model.labels(view))
        return _of_classes(model, learned, model.name_features(frozen, frozen), data, max_rows)

    rows = some_rows(len(data), max_rows)
    x = learned.layers.scaled(data.features[rows], model.backbone.feature_size)
    names = [classes.names[place] for place in places]
    scoring = Scoring(samples=0, view=view, pooled_only=pooled_only)
    head = model.view_head(names, scoring, tuned=model.frozen_features(names, opening)).cpu()
    assert isinstance(head, TrainedTagHead)
    groups = joined_groups(x, data.labels[rows], data.groups[rows])
    outputs = left_out_tags(x, data.labels[rows], learned.weights.ridge, groups)
    judged = torch.ones(len(rows), dtype=torch.bool)
    return LeftOutScores.of(data.select(rows), groups, head.held_out(x, outputs), judged)


def _of_classes(
    model: AdaptedModel, learned: ClassModel, texts: NameFeatures, data: FeatureSet, max_rows: int
) -> LeftOutScores:
    rows = even_sample(data.labels, max_rows)
    x = learned.layers.scaled(data.features[rows], model.backbone.feature_size)
    groups = joined_groups(x, data.labels[rows], data.groups[rows])
    others, other_labels = _stand_ins(model, learned, data)
    x, labels = torch.cat([x, others]), torch.cat([data.labels[rows], other_labels])
    every_group = torch.cat([groups, torch.arange(len(rows), len(x))])

    logits, judged = torch.zeros(len(x), len(data.classes)), torch.zeros(len(x), dtype=torch.bool)
    block_sizes = learned.layers.block_sizes(model.backbone.feature_size)
    for held_out in held_out_rows(labels, every_group, FOLDS if len(x) <= MANY_ROWS else FOLDS_OF_MANY):
        statistics = fold_without(held_out, x, labels, len(data.classes), block_sizes).statistics
        logits[held_out] = ClassHead.among_all(texts, replace(learned, statistics=statistics))(x[held_out]).float()
        judged[held_out] = True
    return LeftOutScores.of(data.select(rows), groups, logits, judged)


def _stand_ins(model: AdaptedModel, learned: ClassModel, data: FeatureSet) -> tuple[Tensor, Tensor]:
    """For the images that the adapter counted earlier: draws from the statistics, around those images' own means."""
    statistics, given = learned.statistics, first_occurrences(data.ids)
    missing = (statistics.counts - data.labels[given].bincount(minlength=len(data.classes))).round().long()
    if not len(classes := (missing > 0).nonzero()[:, 0]):
        return torch.empty(0, statistics.size), classes
    x = learned.layers.scaled(data.features[given], model.backbone.feature_size).double()
    means = (statistics.counts[:, None] * statistics.means).index_add(0, data.labels[given], -x) / missing[:, None]
    sizes = missing[classes].clamp(max=max(min(MAX_STAND_INS, MAX_ROWS // len(classes)), 1))
    draws, places = draw_features(replace(statistics, means=means[classes]), sizes, torch.Generator().manual_seed(0))
    drawn_means = torch.zeros(len(classes), statistics.size).index_add_(0, places, draws) / sizes[:, None]
    return draws + (means[classes].float() - drawn_means)[places], classes[places]


def estimate(
    model: AdaptedModel, view: str, left_out: LeftOutScores, dataset: str
) -> tuple[Scores, list[Result]] | None:
    """None where no class has two unlike images."""
    data, judged = left_out.data, left_out.judged
    if not judged.any():
        return None
    if alone := [data.classes[label] for label in data.labels[~judged].unique()]:
        warn(f"The estimate lacks classes with one image, near copies of one, or one group: {some(alone)}.")
    logits = left_out.logits[judged]
    scores = scores_of(model, data.select(judged), logits, logits >= 0, view)
    return scores, scores.results(dataset, None)
