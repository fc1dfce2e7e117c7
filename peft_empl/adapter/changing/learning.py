"""Taking classes, labelled images and a pool of unlabelled ones into an adapter. No gradient step."""

from collections.abc import Sequence
from dataclasses import replace

import torch

from ...backbones.layers import POOLED
from ...data.features import FeatureSet
from ...heads.classes import ClassModel
from ...heads.fitting import prior_weights
from ...heads.folds import NEVER_HELD_OUT
from ...heads.pool import ROWS_AT_ONCE, learn_pool
from ...heads.statistics import ClassStatistics
from ...heads.tags import best_threshold, some_rows
from ...heads.tasks import SINGLE_LABEL, TAGS, task_of
from ...messages import some, warn
from ...numerics import first_occurrences
from ...prompts.names import ClassName, are_numbers
from ..adapter import Adapter
from ..model import AdaptedModel, Scoring
from ..parts import CountedImages, Part
from .combining import free_name
from .counting import Batch, Outcome, count_classes, count_tags, own_parts
from .editing import with_descriptions

COUNTERS = {SINGLE_LABEL: count_classes, TAGS: count_tags}
THRESHOLD_IMAGES = 4096
POOL_NAME = "unlabelled"


def add_names(model: AdaptedModel, view: str, names: Sequence[ClassName]) -> None:
    """Make the classes known, by name. A description replaces those that its class had."""
    adapter = with_descriptions(model.adapter, view, [name for name in names if name.descriptions])
    known = adapter.views[view]
    if new := [name for name in names if known.index(name) is None]:
        # The images of a part are negatives of all its tags, so a new tag must not join them.
        parts, own = own_parts(adapter, view, lambda part: not (adapter.multi_label and part.images))
        adapter = adapter.with_parts([part.with_classes(new)[0] if part is own else part for part in parts])
    model.store(adapter)


def drop_statistics(model: AdaptedModel, view: str) -> None:
    adapter = model.adapter.without_pool(view)
    model.store(
        adapter.with_parts([replace(part, images=None) if part.view == view else part for part in adapter.parts])
    )


def set_task(model: AdaptedModel, multi_label: bool) -> None:
    """An adapter without classes takes the data's kind of labels. Tags stay tags."""
    adapter = model.adapter
    if multi_label and not adapter.multi_label:
        if len(adapter.views) > 1 or adapter.images:
            raise ValueError("The data has tags, but the adapter has one label an image. Train the tags apart.")
        model.store(replace(adapter, multi_label=True))


def add_images(model: AdaptedModel, view: str, names: Sequence[ClassName], data: FeatureSet) -> Outcome:
    """Count each image once, under the labels that it has now. Given every counted image, fit the head again."""
    model.check_fresh()
    if not (data.features.sum().isfinite() or data.features.isfinite().all()):
        raise FloatingPointError("The base model gives features that are not finite; load it in float32.")
    model.store(with_descriptions(model.adapter, view, [name for name in names if name.descriptions]))
    before, rows = model.adapter, first_occurrences(data.ids)
    known, labels = before.views[view], task_of(data.labels).labels_of_copies(data.labels, data.ids, rows)
    for name in names:
        if known.index(name) is None and not name.descriptions and (alike := known.by_tokens.get(name.token_ids)):
            other = known.names[alike[0]].label
            warn(f"{name.label!r} is a new class, though the model reads it as {other!r}.")

    names = [name if (index := known.index(name)) is None else known.names[index] for name in names]
    layers = POOLED if model.has_pooled_only(data.features) else model.layers
    batch = Batch(model, view, names, data.features, layers, rows, labels, data.ids[rows], before.groups_of(data)[rows])
    counted_ids = torch.cat([data.ids[:0], *(one.images.ids for one in before.labellings(view).values())])
    parts, changed = COUNTERS[before.task](batch, bool(torch.isin(counted_ids, data.ids).all()))
    model.store(before.with_parts(parts))
    add_names(model, view, names)  # a class may hold only copies of another's images, as after two searches

    after = model.adapter
    counts = dict(zip((name.identity for name in after.views[view].names), after.counts(view).tolist(), strict=True))
    emptied = [
        name.label for name, n in zip(known.names, before.counts(view), strict=True) if n and not counts[name.identity]
    ]
    if emptied:
        warn(f"No image is left in {some(emptied)}. Take a class out, or rename it, with `peft-empl edit`.")
    added = int((~torch.isin(batch.ids, counted_ids)).sum())
    return Outcome(added, changed, len(data) - added - changed)


def fit_label_threshold(model: AdaptedModel, data: FeatureSet) -> None:
    """For tags by the prompt alone: the logit with the best F1 on the training images."""
    if not data.multi_label:
        return
    rows = some_rows(len(data), THRESHOLD_IMAGES)
    sample = data.select(rows[model.adapter.groups_of(data)[rows] != NEVER_HELD_OUT])
    if sample.labels.any():
        logits = model.logits(sample.features, data.classes, prompt_only=True)
        model.store(replace(model.adapter, label_threshold=best_threshold(logits, sample.labels)))


def check_can_pool(adapter: Adapter, view: str) -> None:
    adapter.task.check_one_label("Unlabelled images get one pseudo-label each, so they cannot serve multi-label data.")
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
    logits = torch.cat([model.run(head, pool.features[some]).float() for some in rows.split(ROWS_AT_ONCE)])
    texts = model.name_features(head.tuned, head.frozen)
    statistics, weights = learn_pool(pool.features, rows, logits, texts, labelled)

    none, made_from = rows[:0], adapter.labels_digest(view)
    images = CountedImages(statistics, labelled.layers, weights, none, none, model.response(), made_from)
    name = free_name(POOL_NAME if len(adapter.views) == 1 else f"{POOL_NAME}-{view}", adapter.parts)
    model.store(adapter.with_parts([*adapter.parts, Part(name, view, tuple(names), images=images)]))
    passed_over = f"; {len(pool) - len(rows)} were labelled or copies" if len(rows) < len(pool) else ""
    return f"Took in {len(rows)} unlabelled images{passed_over}."
