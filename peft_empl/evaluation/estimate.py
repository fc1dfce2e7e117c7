"""How good an adapter is, told from its training images alone: each is scored as if it had been left out."""

import warnings
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ..adapter.model import AdaptedModel, Scoring
from ..adapter.storage.card import Result
from ..data.features import FeatureSet
from ..heads.capacity import cross_validate, ranks_for
from ..heads.classes import ClassModel
from ..heads.copies import copy_groups
from ..heads.fitting import MAX_ROWS, even_sample, has_peers
from ..heads.left_out import left_out_outputs
from ..heads.regression import draw_features
from ..heads.tags import left_out_tags, some_rows
from ..messages import some
from ..numerics import first_occurrences
from .intervals import wilson
from .report import Scores, scores_of

#: At most so many draws stand in for a class's images that are counted but not at hand.
MAX_STAND_INS = 32


@dataclass(frozen=True)
class LeftOutScores:
    """By the adapter's own head, without a pool. The frozen text stands in for the tuned, which has seen the images."""

    #: The rows that were scored, and those images labelled among all the classes of the view.
    rows: Tensor
    data: FeatureSet
    logits: Tensor
    #: Each row's group of near copies, and whether its class still has an image once that group is left out.
    groups: Tensor
    judged: Tensor


def left_out_scores(model: AdaptedModel, view: str, data: FeatureSet, max_rows: int = MAX_ROWS) -> LeftOutScores:
    """Of images that the adapter has counted."""
    model, pooled_only = model.holding(model.adapter.without_pool(view)), model.has_pooled_only(data.features)
    classes, learned = model.adapter.views[view], model.adapter.model_of(view, pooled_only)
    places = torch.tensor([classes.index(name) for name in model.class_names(data.classes)])
    assert learned is not None
    rows = some_rows(len(data), max_rows) if data.multi_label else even_sample(data.labels, max_rows)
    x = learned.layers.scaled(data.features[rows], model.backbone.feature_size)
    if isinstance(learned, ClassModel):
        names, data = classes.names, replace(data, labels=places[data.labels], classes=model.labels(view))
        outputs, groups, judged = _of_classes(model, view, learned, data, rows, x)
    else:
        names, judged = [classes.names[place] for place in places], torch.ones(len(rows), dtype=torch.bool)
        outputs, groups = left_out_tags(x, data.labels[rows], learned.weights.ridge)
    frozen = model.frozen_features(names, learned.weights.opening_ids or model.frozen_opening(view))
    head = model.view_head(names, Scoring(samples=0, view=view, pooled_only=pooled_only), tuned=frozen)
    data = data.select(rows)
    return LeftOutScores(rows, data, model.run(head, data.features, outputs), groups, judged)


def _of_classes(
    model: AdaptedModel, view: str, learned: ClassModel, data: FeatureSet, rows: Tensor, x: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    groups = copy_groups(x, data.labels[rows])
    others, other_labels = _stand_ins(model, learned, data)
    x, (present, labels) = (
        torch.cat([x, others]),
        torch.cat([data.labels[rows], other_labels]).unique(return_inverse=True),
    )
    groups, ridge = torch.cat([groups, torch.arange(len(rows), len(x))]), learned.weights.ridge
    if len(ranks_for(labels.bincount())) > 1:
        rank = len(learned.statistics.factors)
        outputs = cross_validate(
            x, labels, groups, learned.layers.block_sizes(model.backbone.feature_size), [rank], [ridge]
        )[2]
    else:
        outputs = left_out_outputs(x, labels, len(present), ridge, groups)
    among_all = torch.zeros(len(rows), len(data.classes)).index_copy_(1, present, outputs[: len(rows)].float())
    return among_all, groups[: len(rows)], has_peers(labels, groups)[: len(rows)]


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
    """None where no class has two unlike images. Near copies count once toward the interval of accuracy."""
    data, judged = left_out.data, left_out.judged
    if not judged.any():
        return None
    if alone := [data.classes[label] for label in data.labels[~judged].unique()]:
        warnings.warn(f"The estimate lacks classes with one image, or near copies of one: {some(alone)}.", stacklevel=2)
    logits, independent = left_out.logits[judged], len(left_out.groups[judged].unique())
    scores = scores_of(model, data.select(judged), logits, logits >= 0, view)
    return scores, [
        one._replace(figure=wilson(one.figure.value, independent), zero_shot=wilson(one.zero_shot.value, independent))
        if one.metric == "accuracy"
        else one
        for one in scores.results(dataset, None)
    ]
