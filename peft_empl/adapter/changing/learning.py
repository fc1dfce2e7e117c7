"""Taking classes and images into an adapter's statistics, and fitting its head. No gradient step."""

from collections.abc import Sequence
from dataclasses import replace

import torch

from ...backbones.layers import POOLED
from ...data.columns import LABEL_COLUMNS, plain
from ...data.features import FeatureSet
from ...heads.tags import best_threshold, some_rows
from ...heads.tasks import SINGLE_LABEL, TAGS
from ...messages import some, warn
from ...numerics import first_occurrences
from ...prompts.names import ClassName
from ..model import AdaptedModel
from .batch import Batch, Outcome, own_parts
from .class_counting import count_classes
from .editing import with_descriptions
from .tag_counting import count_tags

COUNTERS = {SINGLE_LABEL: count_classes, TAGS: count_tags}
THRESHOLD_IMAGES = 4096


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


def note_column(model: AdaptedModel, view: str, columns: Sequence[str]) -> None:
    """So that composing can tell two attributes that were given one view. `columns` begins with the images'."""
    if len(columns) == 2:
        column, adapter = "label" if plain(columns[1]) in LABEL_COLUMNS else plain(columns[1]), model.adapter
        own = [part for part in adapter.parts_of(view) if part.name is None and part.label_column is None]
        parts = tuple(replace(part, label_column=column) if part in own else part for part in adapter.parts)
        model.store(replace(adapter, parts=parts))


def add_images(model: AdaptedModel, view: str, names: Sequence[ClassName], data: FeatureSet) -> Outcome:
    """Count each image once, under the labels that it has now. Given every counted image, fit the head again."""
    model.check_fresh()
    if not (data.features.sum().isfinite() or data.features.isfinite().all()):
        raise FloatingPointError("The base model gives features that are not finite; load it in float32.")
    model.store(with_descriptions(model.adapter, view, [name for name in names if name.descriptions]))
    before, rows = model.adapter, first_occurrences(data.ids)
    known, labels = before.views[view], data.labels[rows]
    if data.multi_label:  # an image that is given twice, as in two folders, has the tags of both
        first = torch.searchsorted(data.ids[rows].sort().values, data.ids)
        united = torch.zeros(len(rows), len(names)).index_add_(0, first, data.labels.float()) > 0
        labels = united[first[rows]]
    for name in names:
        if known.index(name) is None and not name.descriptions and (alike := known.by_tokens.get(name.token_ids)):
            other = known.names[alike[0]].label
            warn(f"{name.label!r} is a new class, though the model reads it as {other!r}.")

    names = [name if (index := known.index(name)) is None else known.names[index] for name in names]
    layers = POOLED if model.has_pooled_only(data.features) else model.layers
    batch = Batch(model, view, names, data.features, layers, rows, labels, data.ids[rows], data.groups[rows])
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
    if data.multi_label and data.labels.any():
        sample = data.select(some_rows(len(data), THRESHOLD_IMAGES))
        logits = model.logits(sample.features, data.classes, prompt_only=True)
        model.store(replace(model.adapter, label_threshold=best_threshold(logits, sample.labels)))
