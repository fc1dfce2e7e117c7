"""Taking a pool of unlabelled images into an adapter, as one removable part."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

import torch
from torch import Tensor

from ...data.features import FeatureSet
from ...heads.classes import ClassHead, ClassModel
from ...heads.fitting import usual_weights
from ...heads.pool import OUTPUT_WEIGHT, soft_labels
from ...heads.statistics import measure, truncate
from ...numerics import first_occurrences
from ...prompts.names import are_numbers
from ..adapter import Adapter
from ..model import AdaptedModel, Scoring
from ..parts import CountedImages, Part
from .batch import ROWS_AT_ONCE
from .combining import free_name

POOL_NAME = "unlabelled"


def check_can_pool(adapter: Adapter, view: str) -> None:
    if adapter.multi_label:
        raise ValueError("Unlabelled images get one pseudo-label each, so they cannot serve a multi-label adapter.")
    if len(adapter.views[view].names) < 2:
        raise ValueError("Unlabelled images need two classes or more to choose among: give labelled images or names.")


@torch.no_grad()
def set_pool(model: AdaptedModel, view: str, pool: FeatureSet) -> str:
    """Replace the view's pool. Images that are labelled, or given twice, are passed over. Returns what was done."""
    check_can_pool(model.adapter, view)
    rows = first_occurrences(pool.ids)
    labelled_ids = [one.images.ids for one in model.adapter.labellings(view).values()]
    rows = rows[~torch.isin(pool.ids[rows], torch.cat([rows[:0], *labelled_ids]))]
    if len(rows) < 2:
        raise ValueError(
            f"Of the {len(pool)} unlabelled images, fewer than two are new: the rest are labelled or copies."
        )

    def batches() -> Iterator[Tensor]:  # a copy of all the rows would double a large pool's memory
        return (pool.features[some] for some in rows.split(ROWS_AT_ONCE))

    model.store(adapter := model.adapter.without_pool(view))
    model.check_fresh()
    names, labelled, size = adapter.views[view].names, adapter.model_of(view), model.backbone.feature_size
    if isinstance(labelled, ClassModel):
        layers, weights, anchors = labelled.layers, labelled.weights, labelled.statistics
    else:
        weights = usual_weights(model.frozen_opening(view), 1, len(names), are_numbers(names))
        layers, weights, anchors = model.layers, replace(weights, tuned_share_of_new=1.0), None
    soft = soft_labels(batches(), _first_logits(model, view, batches()), layers, size, anchors, weights.ridge)

    chunks = zip(batches(), soft.probabilities.split(ROWS_AT_ONCE), strict=True)
    statistics = measure(((layers.scaled(x, size), soft.row_weight * labels) for x, labels in chunks), len(names))
    weights = replace(
        weights,
        prompt_weight=weights.prompt_weight * (1 - soft.trust / 2),
        statistics_weight=weights.statistics_weight * (1 - soft.trust / 2) + soft.trust * OUTPUT_WEIGHT,
        usual_output=min(max(soft.usual_output, 0.01), 0.99),
        usual_output_among=len(names),
        novelty=None,
        pool_row_weight=soft.row_weight,
    )
    statistics, none = truncate(statistics, layers.block_sizes(size)), rows[:0]
    images = CountedImages(statistics, layers, weights, none, none, model.response(), adapter.labels_digest(view))
    name = free_name(POOL_NAME if len(adapter.views) == 1 else f"{POOL_NAME}-{view}", adapter.parts)
    model.store(adapter.with_parts([*adapter.parts, Part(name, view, tuple(names), images=images)]))
    passed_over = f"; {len(pool) - len(rows)} were labelled or copies" if len(rows) < len(pool) else ""
    return f"Took in {len(rows)} unlabelled images{passed_over}."


def _first_logits(model: AdaptedModel, view: str, batches: Iterable[Tensor]) -> Tensor:
    """The head's. Where only some classes have images it favours those, so the text alone has half the say."""
    head = model.view_head(model.adapter.views[view].names, Scoring(samples=0, view=view))

    def logits(chunk: Tensor) -> Tensor:
        whole = head(chunk)
        if not (isinstance(head, ClassHead) and len(head.columns) and len(head.others)):
            return whole
        return (whole.log_softmax(1) + head.logits_by(head.frozen, chunk).log_softmax(1)) / 2

    return torch.cat([logits(batch.to(model.backbone.device)).float().cpu() for batch in batches])
