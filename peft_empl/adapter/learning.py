"""Taking classes and images into an adapter's statistics, and fitting its head. No gradient step."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..backbones import TokenIds
from ..backbones.layers import POOLED, Layers
from ..heads.fitting import Fit, fit_head, usual_recipe
from ..heads.head import NameFeatures
from ..heads.recipe import Recipe
from ..heads.statistics import ClassStatistics, measure, merge, subtract, truncate
from ..messages import counted, some
from ..prompts.names import ClassName, are_codes
from .model import Adapter
from .parts import UNKNOWN_CLASS, Evidence, Part
from .prediction import has_pooled_only, zero_shot_opening

ROWS_AT_ONCE = 2048


@dataclass(frozen=True)
class Intake:
    """What became of the images."""

    added: int
    moved: int
    known: int

    @property
    def summary(self) -> str:
        moved = f"; moved {self.moved} to another class" if self.moved else ""
        return f"Added {self.added} images{moved}; {self.known} were already counted."


@dataclass(frozen=True)
class _Images:
    features: Tensor  # raw, of all the given images; `rows` picks from them, so that they are never copied whole
    rows: Tensor
    labels: Tensor
    ids: Tensor

    def select(self, mask: Tensor) -> "_Images":
        return _Images(self.features, self.rows[mask], self.labels[mask], self.ids[mask])

    def measure(self, layers: Layers, pooled_size: int, num_classes: int) -> ClassStatistics:
        chunks = zip(self.rows.split(ROWS_AT_ONCE), self.labels.split(ROWS_AT_ONCE), strict=True)
        return measure(
            ((layers.scaled(self.features[rows].double(), pooled_size), labels) for rows, labels in chunks), num_classes
        )


def add_classes(adapter: Adapter, view: str, names: Sequence[ClassName]) -> None:
    """Make the classes known, by name. They join the view's last part."""
    state, target = adapter.state, _last_part(adapter, view)
    part = target.with_classes(names)[0]
    adapter.store(state.with_parts([part if other is target else other for other in state.parts]))


def add_names(adapter: Adapter, view: str, names: Sequence[ClassName]) -> None:
    """As `add_classes`. An untrained prompt gets empty statistics, so that no composite takes it for a tuned one."""
    state, target, opening = adapter.state, _last_part(adapter, view), frozen_opening(adapter)
    known = state.views[view]
    part = target.with_classes([name for name in names if known.index(name) is None])[0]
    if part.evidence is None and not state.multi_label and adapter.spells(adapter.context(view), opening):
        layers, nothing = adapter.layers, torch.empty(0, dtype=torch.long)
        zeros = torch.zeros(len(part.classes), adapter.backbone.feature_size + layers.size, dtype=torch.float64)
        statistics = ClassStatistics(zeros[:, 0], zeros, zeros[:0], zeros[0])
        recipe = usual_recipe(opening, 1, len(part.classes), are_codes(part.classes))
        part = replace(part, evidence=Evidence(statistics, layers, recipe, nothing, nothing, adapter.response()))
    adapter.store(state.with_parts([part if other is target else other for other in state.parts]))


def drop_statistics(adapter: Adapter, view: str) -> None:
    state = adapter.state.without_pool(view)
    adapter.store(
        state.with_parts([replace(part, evidence=None) if part.view == view else part for part in state.parts])
    )


def add_images(
    adapter: Adapter, view: str, names: Sequence[ClassName], features: Tensor, labels: Tensor, ids: Tensor
) -> Intake:
    """Count each image once, under the label that it has now. Given every counted image, fit the head again."""
    adapter.check_fresh()
    state, target = adapter.state, _last_part(adapter, view)
    layers, pooled_size = _layers_of(adapter, features), adapter.backbone.feature_size
    rows = torch.from_numpy(np.unique(ids.numpy(), return_index=True)[1]).sort().values
    images = _Images(features, rows, labels[rows], ids[rows])
    earlier = {part: part.evidence for part in state.parts_of(view) if part.evidence and not part.is_pool}
    counted_ids = torch.cat([ids[:0], *(evidence.image_ids for evidence in earlier.values())])
    is_new, whole = ~torch.isin(images.ids, counted_ids), bool(torch.isin(counted_ids, ids).all())

    _learn_names(adapter, view, names)
    fit = None
    if whole or not (target in earlier and len(earlier[target].image_ids)):
        fit = fit_on(adapter, names, features if len(rows) == len(ids) else features[rows], images.labels)
    parts, moved = list(state.parts), 0
    for index, part in enumerate(state.parts):
        mine = torch.isin(images.ids, earlier[part].image_ids) if part in earlier else torch.zeros_like(is_new)
        if not (own := images.select(mine | is_new if part is target else mine)).rows.numel():
            continue
        used, own_labels = own.labels.unique(return_inverse=True)
        grown, places = part.with_classes([names[label] for label in used.tolist()])
        own = replace(own, labels=places[own_labels])
        moved += int(_have_moved(grown.evidence, own).sum()) if grown.evidence else 0
        if fit and (whole or part is target):
            statistics = truncate(own.measure(layers, pooled_size, len(grown.classes)), layers.block_sizes(pooled_size))
            recipe = replace(fit.recipe, tuned_share_of_new=_tuned_share_of_new(adapter, part, statistics))
            order = own.ids.argsort()
            evidence = Evidence(statistics, layers, recipe, own.ids[order], own.labels[order], adapter.response())
        else:
            assert grown.evidence is not None
            evidence = _with_images(grown.evidence if layers.size else grown.evidence.pooled(), own)
        parts[index] = replace(grown, evidence=evidence)

    adapter.store(state.with_parts(parts))
    if emptied := _emptied(state.counts(view), adapter.state.counts(view)):
        labels_left = some(state.views[view].names[index].label for index in emptied)
        warnings.warn(
            f"No image is left in {labels_left}. Take a class out, or rename it, with `peft-empl edit`.", stacklevel=2
        )
    added = int(is_new.sum())
    return Intake(added, moved, len(ids) - added - moved)


def fit_on(adapter: Adapter, names: Sequence[ClassName], features: Tensor, labels: Tensor, **options: Any) -> Fit:
    """A head's weights for these images alone, and their left-out scores."""
    opening, backbone = frozen_opening(adapter), adapter.backbone
    frozen = adapter.frozen_features([name.token_ids for name in names], opening)
    texts = NameFeatures(frozen, frozen, backbone.logit_scale, backbone.logit_bias)
    return fit_head(features, labels, texts, _layers_of(adapter, features), opening, are_codes(names), **options)


def frozen_opening(adapter: Adapter) -> TokenIds:
    """The words that the context started from, unless some of it started at random."""
    base = adapter.state.base
    return (*base.prefix_ids, *base.init_ids) if _started_from_words(adapter) else zero_shot_opening(adapter)


def _started_from_words(adapter: Adapter) -> bool:
    return len(adapter.state.base.init_ids) == adapter.state.contexts.shape[2]


def _last_part(adapter: Adapter, view: str) -> Part:
    return [part for part in adapter.state.parts_of(view) if not part.is_pool][-1]


def _layers_of(adapter: Adapter, features: Tensor) -> Layers:
    return POOLED if has_pooled_only(adapter, features) else adapter.layers


def _learn_names(adapter: Adapter, view: str, names: Sequence[ClassName]) -> None:
    """Early, so that their text features are kept on the disk."""
    known = adapter.state.views[view]
    for name in names:
        if known.index(name) is None and (alike := known.by_tokens.get(name.token_ids)):
            other = known.names[alike[0]].label
            warnings.warn(f"{name.label!r} is a new class, though the model reads it as {other!r}.", stacklevel=2)
    add_classes(adapter, view, names)


def _tuned_share_of_new(adapter: Adapter, part: Part, statistics: ClassStatistics) -> float:
    """The tuned text has a say in new names only if the pull holds it near the frozen one."""
    if (statistics.counts[: len(part.classes)] > 0).all():
        return Recipe.tuned_share if adapter.settings.pull_weight and _started_from_words(adapter) else 0.0
    # A bare prompt knows its earlier classes through the tuned text alone, so those without images must keep it.
    return part.evidence.recipe.tuned_share_of_new if part.evidence and part.evidence.recipe else 1.0


def _recorded_classes(evidence: Evidence, ids: Tensor) -> Tensor:
    if not len(evidence.image_ids):
        return torch.full_like(ids, UNKNOWN_CLASS)
    places = torch.searchsorted(evidence.image_ids, ids).clamp(max=len(evidence.image_ids) - 1)
    return evidence.image_classes[places].where(evidence.image_ids[places] == ids, UNKNOWN_CLASS)


def _have_moved(evidence: Evidence, images: _Images) -> Tensor:
    recorded = _recorded_classes(evidence, images.ids)
    return (recorded != UNKNOWN_CLASS) & (recorded != images.labels)


def _with_images(evidence: Evidence, images: _Images) -> Evidence:
    """Without the other counted images: moved ones are taken out, and they and the new ones put in."""
    recorded, is_counted = _recorded_classes(evidence, images.ids), torch.isin(images.ids, evidence.image_ids)
    if unknown := int((is_counted & (recorded == UNKNOWN_CLASS)).sum()):
        warnings.warn(
            f"{counted(unknown, 'image')} of a format-1 adapter keep the label that they were counted under. "
            "To correct labels, give every image that it has counted.",
            stacklevel=2,
        )
    moved = _have_moved(evidence, images)
    if not (incoming := images.select(moved | ~is_counted)).rows.numel():
        return evidence
    statistics, layers, size = evidence.statistics, evidence.layers, evidence.pooled_size
    classes, blocks = len(statistics.counts), layers.block_sizes(size)
    if moved.any():
        outgoing = replace(images, labels=recorded).select(moved)
        statistics = subtract(statistics, outgoing.measure(layers, size, classes), blocks)
    statistics = merge([statistics, incoming.measure(layers, size, classes)], [torch.arange(classes)] * 2, classes)
    stays = ~torch.isin(evidence.image_ids, incoming.ids)
    ids, order = torch.cat([evidence.image_ids[stays], incoming.ids]).sort()
    labels = torch.cat([evidence.image_classes[stays], incoming.labels])[order]
    return replace(evidence, statistics=truncate(statistics, blocks), image_ids=ids, image_classes=labels)


def _emptied(before: Tensor, after: Tensor) -> list[int]:
    return ((before > 0) & (after[: len(before)] == 0)).nonzero()[:, 0].tolist()
