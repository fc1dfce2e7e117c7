"""Counting images that have one label each."""

from dataclasses import replace

import torch

from ...heads.fitting import fit_class_weights
from ...heads.statistics import ClassStatistics, measure, merge, subtract, truncate
from ...heads.tasks import UNKNOWN_CLASS
from ...messages import counted, warn
from ...prompts.names import are_numbers
from ..parts import CountedImages, Part
from .batch import Batch, own_parts


def count_classes(batch: Batch, has_every_image: bool) -> tuple[list[Part], int]:
    """The adapter's parts with these images, and how many of them have moved to another class."""
    adapter = batch.model.adapter
    (parts, target), earlier = own_parts(adapter, batch.view), adapter.labellings(batch.view)
    held = {part: torch.isin(batch.ids, one.images.ids) for part, one in earlier.items()}
    is_new = ~torch.stack([torch.zeros(len(batch), dtype=torch.bool), *held.values()]).any(0)
    held[target] = held.get(target, is_new) | is_new

    starts_anew = {part for part in held if has_every_image or not (part.images and len(part.images.ids))}
    if any(held[part].any() for part in starts_anew):
        texts, opening = batch.frozen_text()
        weights = fit_class_weights(
            batch.all_features, batch.labels, texts, batch.layers, opening, are_numbers(batch.names), batch.groups
        )
    moved = torch.zeros_like(is_new)
    for part, mask in held.items():
        if not mask.any():
            continue
        used, labels = batch.labels[mask].unique(return_inverse=True)
        grown, places = part.with_classes([batch.names[label] for label in used.tolist()])
        own = replace(batch.select(mask), labels=places[labels])
        if grown.images:
            moved[mask] |= _have_moved(grown.images, own)
        if part in starts_anew:
            statistics = truncate(measure(own.chunks(), len(grown.classes)), own.block_sizes)
            own = own.by_id()
            own_weights = replace(weights, tuned_share_of_new=batch.tuned_share)
            if _needs_tuned_text(part, statistics):
                own_weights = own_weights.for_bare_prompt()
            images = CountedImages(statistics, own.layers, own_weights, own.ids, own.labels, batch.model.response())
        else:
            assert grown.images is not None
            images = _updated(grown.images.limited_to(batch.layers), own)
        parts[parts.index(part)] = replace(grown, images=images)
    return [part for part in parts if part.classes or part in adapter.parts], int(moved.sum())


def _needs_tuned_text(part: Part, statistics: ClassStatistics) -> bool:
    """A bare prompt knows its earlier classes through the tuned text alone, so those without images must keep it."""
    was_bare = part.is_bare_prompt or bool(part.images and part.images.head_weights.tuned_share_of_new == 1)
    return was_bare and not statistics.counts[: len(part.classes)].all()


def _recorded_classes(images: CountedImages, ids: torch.Tensor) -> torch.Tensor:
    recorded, is_counted = torch.full_like(ids, UNKNOWN_CLASS), torch.isin(ids, images.ids)
    recorded[is_counted] = images.labels[images.rows_of(ids[is_counted])]
    return recorded


def _have_moved(images: CountedImages, batch: Batch) -> torch.Tensor:
    recorded = _recorded_classes(images, batch.ids)
    return (recorded != UNKNOWN_CLASS) & (recorded != batch.labels)


def _updated(images: CountedImages, batch: Batch) -> CountedImages:
    """Without the other counted images: moved ones are taken out, and they and the new ones put in."""
    batch, statistics = replace(batch, layers=images.layers), images.statistics
    assert isinstance(statistics, ClassStatistics)
    recorded, is_counted = _recorded_classes(images, batch.ids), torch.isin(batch.ids, images.ids)
    if unknown := int((is_counted & (recorded == UNKNOWN_CLASS)).sum()):
        warn(
            f"The adapter did not record the labels of {counted(unknown, 'image')}, which keep those that they were "
            "counted under. To correct labels, give every image that it has counted."
        )
    moved, classes = _have_moved(images, batch), len(statistics.counts)
    if not len(incoming := batch.select(moved | ~is_counted)):
        return images

    if moved.any():
        outgoing = replace(batch, labels=recorded).select(moved)
        rank = len(statistics.factors) + len(outgoing)
        statistics = subtract(statistics, measure(outgoing.chunks(), classes), images.block_sizes, rank)
    statistics = merge([statistics, measure(incoming.chunks(), classes)], [torch.arange(classes)] * 2, classes)
    statistics = truncate(statistics, images.block_sizes)
    stays = ~torch.isin(images.ids, incoming.ids)
    ids, order = torch.cat([images.ids[stays], incoming.ids]).sort()
    return replace(
        images, statistics=statistics, ids=ids, labels=torch.cat([images.labels[stays], incoming.labels])[order]
    )
