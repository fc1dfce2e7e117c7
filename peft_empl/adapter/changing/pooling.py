"""Taking a pool of unlabelled images into an adapter, as one removable part."""

from dataclasses import replace

import torch

from ...data.features import FeatureSet
from ...heads.classes import ClassModel
from ...heads.fitting import prior_weights
from ...heads.pool import ROWS_AT_ONCE, first_logits, learn_pool
from ...heads.statistics import ClassStatistics
from ...numerics import first_occurrences
from ...prompts.names import are_numbers
from ..adapter import Adapter
from ..model import AdaptedModel, Scoring
from ..parts import CountedImages, Part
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

    model.store(adapter := model.adapter.without_pool(view))
    model.check_fresh()
    names, labelled = adapter.views[view].names, adapter.model_of(view)
    if not isinstance(labelled, ClassModel):
        prior = prior_weights(model.frozen_opening(view), 1, len(names), are_numbers(names))
        no_images = ClassStatistics.empty(len(names), model.backbone.feature_size + model.layers.size)
        labelled = ClassModel(no_images, model.layers, replace(prior, tuned_share=1.0).for_bare_prompt())
    head = model.view_head(names, Scoring(samples=0, view=view))
    chunks = (pool.features[some].to(model.backbone.device) for some in rows.split(ROWS_AT_ONCE))
    logits = torch.cat([first_logits(head, chunk).float().cpu() for chunk in chunks])
    texts = model.name_features(head.tuned, head.frozen)
    statistics, weights = learn_pool(pool.features, rows, logits, texts, labelled)

    none, made_from = rows[:0], adapter.labels_digest(view)
    images = CountedImages(statistics, labelled.layers, weights, none, none, model.response(), made_from)
    name = free_name(POOL_NAME if len(adapter.views) == 1 else f"{POOL_NAME}-{view}", adapter.parts)
    model.store(adapter.with_parts([*adapter.parts, Part(name, view, tuple(names), images=images)]))
    passed_over = f"; {len(pool) - len(rows)} were labelled or copies" if len(rows) < len(pool) else ""
    return f"Took in {len(rows)} unlabelled images{passed_over}."
