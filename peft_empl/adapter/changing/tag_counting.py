"""Counting images that have tags.

Each image of a part is known to have or to lack each of the part's tags. So what is new goes into the part that has
just the tags that it speaks of, or into a new one.
"""

from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from ...heads.statistics import truncate
from ...heads.tags import SCATTER_RANK, TagStatistics, fit_tag_weights, together
from ...prompts.names import ClassList, ClassName
from ..parts import CountedImages, Part
from .batch import Batch, own_parts


def count_tags(batch: Batch, has_every_image: bool) -> tuple[list[Part], int]:
    """The adapter's parts with these images, and how many of them have other tags than before."""
    adapter, batch = batch.model.adapter, _with_implied_tags(batch)
    tags, earlier = ClassList(batch.names), adapter.labellings(batch.view)
    columns = {part: torch.tensor([_place(tags, name) for name in part.classes]) for part in earlier}
    refits = has_every_image and all((own >= 0).all() for own in columns.values())
    texts, opening = batch.frozen_text()
    weights, offsets = fit_tag_weights(batch.all_features, batch.labels, texts, batch.layers, opening, batch.groups)

    def measured(part: Part, rows: Tensor) -> Part:
        own_columns = torch.tensor([_place(tags, name) for name in part.classes])
        own = replace(batch, labels=batch.labels[:, own_columns]).select(rows).by_id()
        statistics = TagStatistics.measure(own.chunks)
        whole = truncate(statistics.whole, own.block_sizes, SCATTER_RANK)
        statistics = replace(statistics, whole=whole, offsets=offsets[own_columns])
        own_weights = replace(weights, tuned_share_of_new=batch.tuned_share, fitted_tags=len(part.classes))
        images = CountedImages(statistics, own.layers, own_weights, own.ids, own.labels, batch.model.response())
        return replace(part, images=images)

    parts, changed = list(adapter.parts), torch.zeros(len(batch), dtype=torch.bool)
    is_counted = torch.zeros_like(batch.labels)
    for part, own in columns.items():
        images = earlier[part].images
        mask, spoken = torch.isin(batch.ids, images.ids), own >= 0
        before = images.labels[images.rows_of(batch.ids[mask])]
        after = batch.labels[mask][:, own].where(spoken, before)
        changed[mask] |= (before != after).any(1)
        is_counted[mask.nonzero(), own[spoken]] = True
        corrected = replace(part, images=_corrected(images, replace(batch.select(mask), labels=after)))
        parts[parts.index(part)] = measured(part, mask) if refits else corrected

    single = next((part for part in parts if part.name is None), None)
    if refits and single and all(tags.index(name) is not None for name in single.classes):
        # All is known anew, and there is no composite to take apart: one part holds it.
        whole = measured(replace(single, images=None).with_classes(batch.names)[0], torch.arange(len(batch)))
        return [whole, *(part for part in parts if part is not single and not part.images)], int(changed.sum())

    patterns, pattern_of = (~is_counted).unique(dim=0, return_inverse=True)
    for number, pattern in enumerate(patterns):
        if names := [name for name, is_new in zip(batch.names, pattern, strict=True) if is_new]:
            parts, target = own_parts(replace(adapter, parts=tuple(parts)), batch.view, partial(_can_take, names))
            fresh = measured(replace(target, images=None).with_classes(names)[0], pattern_of == number)
            parts[parts.index(target)] = _joined(target, fresh) if target.images else fresh
    return parts, int(changed.sum())


def _can_take(tags: list[ClassName], part: Part) -> bool:
    own, wanted = ({name.identity for name in names} for names in (part.classes, tags))
    return own == wanted if part.images else own <= wanted


def _place(tags: ClassList, name: ClassName) -> int:
    return -1 if (index := tags.index(name)) is None else index


def _with_implied_tags(batch: Batch) -> Batch:
    """Data that uses one of the adapter's tags, or none at all, speaks of them all. With only new ones, of those."""
    known, given = batch.model.adapter.views[batch.view], ClassList(batch.names)
    if batch.names and all(known.index(name) is None for name in batch.names):
        return batch
    counted = ClassList(name for part in batch.model.adapter.labellings(batch.view) for name in part.classes)
    implied = known.described([name for name in counted.names if given.index(name) is None])
    if not (batch.names or implied):
        raise ValueError("No image has a tag.")
    labels = torch.nn.functional.pad(batch.labels, (0, len(implied)))
    return replace(batch, names=[*batch.names, *implied], labels=labels)


def _corrected(images: CountedImages, batch: Batch) -> CountedImages:
    """The batch's images are counted, and now have these tags."""
    rows, statistics = images.rows_of(batch.ids), images.statistics
    assert isinstance(statistics, TagStatistics)
    if not (changes := batch.labels.double() - images.labels[rows].double()).any():
        return images
    images = images.limited_to(batch.layers)
    sums = sum(change.T @ x for x, change in replace(batch, labels=changes, layers=images.layers).chunks())
    statistics = statistics.first(images.statistics.size).changed_by(changes.sum(0), torch.as_tensor(sums))
    return replace(images, statistics=statistics, labels=images.labels.index_copy(0, rows, batch.labels))


def _joined(part: Part, more: Part) -> Part:
    """Two parts of the same tags and of other images. The first keeps its fitted weights."""
    assert part.images is not None
    assert more.images is not None
    first, second = part.images.limited_to(more.images.layers), more.images.limited_to(part.images.layers)
    ours, theirs = first.statistics, second.statistics
    assert isinstance(ours, TagStatistics)
    assert isinstance(theirs, TagStatistics)
    whole = truncate(together([ours, theirs]), first.block_sizes, SCATTER_RANK)
    statistics = replace(ours.changed_by(theirs.counts, theirs.sums), whole=whole)
    ids, order = torch.cat([first.ids, second.ids]).sort()
    labels = torch.cat([first.labels, second.labels])[order]
    return replace(part, images=replace(first, statistics=statistics, ids=ids, labels=labels))
