"""Counting labelled images into an adapter's statistics: those with one label each, and those with tags."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from ...backbones import TokenIds
from ...backbones.layers import Layers
from ...heads.fitting import fit_class_weights
from ...heads.head import NameFeatures
from ...heads.statistics import ClassStatistics, measure, merge, subtract, truncate
from ...heads.tags import SCATTER_RANK, TagStatistics, fit_tag_weights, together
from ...heads.tasks import UNKNOWN_CLASS
from ...heads.weights import ClassWeights
from ...messages import counted, warn
from ...prompts.names import ClassList, ClassName, are_numbers
from ..adapter import Adapter
from ..model import AdaptedModel
from ..parts import CountedImages, Part
from .combining import ADDED, free_name

ROWS_AT_ONCE = 2048
TUNED_SHARE_OF_NEW = 0.5


@dataclass(frozen=True)
class Outcome:
    """What became of the images."""

    added: int
    relabelled: int
    known: int

    def __str__(self) -> str:
        moved = f"; relabelled {self.relabelled}" if self.relabelled else ""
        return f"Added {self.added} images{moved}; {self.known} were already counted."


@dataclass(frozen=True)
class Batch:
    model: AdaptedModel
    view: str
    names: Sequence[ClassName]
    #: Raw, of all the given images; `rows` picks from them, so that they are never copied whole.
    features: Tensor
    layers: Layers
    rows: Tensor
    labels: Tensor
    ids: Tensor
    groups: Tensor

    def __len__(self) -> int:
        return len(self.rows)

    def select(self, rows: Tensor) -> "Batch":
        return replace(self, **{name: getattr(self, name)[rows] for name in ("rows", "labels", "ids", "groups")})

    def by_id(self) -> "Batch":
        return self.select(self.ids.argsort())

    @property
    def all_features(self) -> Tensor:
        return self.features if len(self) == len(self.features) else self.features[self.rows]

    @property
    def block_sizes(self) -> list[int]:
        return self.layers.block_sizes(self.model.backbone.feature_size)

    def chunks(self) -> Iterator[tuple[Tensor, Tensor]]:
        """Features as statistics describe them, with their labels."""
        for rows, labels in zip(self.rows.split(ROWS_AT_ONCE), self.labels.split(ROWS_AT_ONCE), strict=True):
            yield self.layers.scaled(self.features[rows].double(), self.block_sizes[0]), labels

    def frozen_text(self) -> tuple[NameFeatures, TokenIds]:
        """The names' features with no context, and the words before them."""
        opening = self.model.frozen_opening(self.view)
        frozen = self.model.frozen_features(self.names, opening, own=True)
        if not frozen.isfinite().all():
            raise FloatingPointError("The base model gives features that are not finite; load it in float32.")
        return self.model.name_features(frozen, frozen), opening

    @property
    def tuned_share(self) -> float:
        """The tuned text's say in a new name. It has one only if the anchor loss holds it near the frozen text."""
        is_held = self.model.adapter.settings.anchor_weight and self.model.context(self.view).started_from_words
        return TUNED_SHARE_OF_NEW if is_held else 0.0


def own_parts(adapter: Adapter, view: str, fits: Callable[[Part], bool] = bool) -> tuple[list[Part], Part]:
    """The adapter's parts, and the one among them that takes what is new to a view.

    In a composite that is a part of its own, so that it stays when another is removed.
    """
    name = ADDED if len(adapter.views) == 1 else f"{ADDED}-{view}"
    for part in adapter.parts_of(view):
        if (part.name is None or (part.context is None and part.name.startswith(ADDED))) and fits(part):
            return list(adapter.parts), part
    return [*adapter.parts, own := Part(free_name(name, adapter.parts), view)], own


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
            if (share := _share_from_trial(part)) is not None:
                own_weights = replace(own_weights, tuned_share=share)
            if _needs_tuned_text(part, statistics):
                own_weights = own_weights.for_bare_prompt()
            images = CountedImages(statistics, own.layers, own_weights, own.ids, own.labels, batch.model.response())
        else:
            assert grown.images is not None
            images = _updated(grown.images.limited_to(batch.layers), own)
        parts[parts.index(part)] = replace(grown, images=images)
    return [part for part in parts if part.classes or part in adapter.parts], int(moved.sum())


def _share_from_trial(part: Part) -> float | None:
    """It cannot be fitted again, as the context has seen the images. One shot and older formats had no trial."""
    if part.images is None or part.images.statistics.counts.max() <= 1:
        return None
    weights = part.images.head_weights
    return weights.tuned_share if isinstance(weights, ClassWeights) and weights.cosine_share else None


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


def count_tags(batch: Batch, has_every_image: bool) -> tuple[list[Part], int]:
    """The adapter's parts with these images, and how many of them have other tags than before.

    Each image of a part is known to have or to lack each of the part's tags. So what is new goes into the part that has
    just the tags that it speaks of, or into a new one.
    """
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
