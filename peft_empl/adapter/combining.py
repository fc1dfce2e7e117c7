"""Combining adapters, and taking them apart again, with no base model at hand."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from ..backbones.identity import probes_agree
from ..backbones.layers import POOLED
from ..cache import digest
from ..prompts.contexts import normalise
from ..settings import SETTING_NAMES, Settings, lacks_other_view, template_fields
from .parts import Part, one_class_for_equal_tokens
from .state import AdapterState

CONTEXT_FIELDS = ("num_virtual_tokens", "num_prompts", "class_position", "vocab_energy")


class Source(NamedTuple):
    name: str
    state: AdapterState


def combine(
    sources: Sequence[Source], weights: Sequence[float] | None, method: str, pair_template: str | None = None
) -> AdapterState:
    """List all the original parts in one adapter. Their contexts and statistics are merged when it scores."""
    if method not in ("statistics", "linear"):
        raise ValueError(f"There is no method {method!r} here; choose 'statistics' or 'linear'.")
    check_weights(sources, weights)
    check_same_base(sources)
    _check_same_prompt_shape(sources)

    parts: dict[str, tuple[Part, Tensor]] = {}
    for index, (name, state) in enumerate(sources):
        # By default each original part counts once, however the composites are nested.
        total = sum(not part.is_pool for part in state.parts) if weights is None else weights[index] / max(weights)
        shares = normalise([part.weight for part in state.parts])
        for part, context, share in zip(state.parts, state.contexts, shares, strict=True):
            if method == "linear" and part.is_pool:
                continue
            evidence = None if method == "linear" else part.evidence
            part = replace(part, name=part.name or name, weight=total * share, evidence=evidence)
            if (key := _content(part, context)) in parts:  # the same part twice, whose images must not count twice
                earlier = parts[key][0].weight
                part = replace(part, weight=max(earlier, part.weight) if weights is None else earlier + part.weight)
            parts[key] = (part, context)

    views = {part.view for part, _ in parts.values()}
    if pair_template is not None and set(template_fields(pair_template)) != views:
        raise ValueError(f"`pair_template` {pair_template!r} must have a field for each view: {sorted(views)}.")
    states = [state for _, state in sources]
    thresholds = [(state.label_threshold, len(state.parts)) for state in states if state.label_threshold is not None]
    # What the sources say of the base model is the same in effect. Any rule but their order will do to choose.
    first = min(states, key=lambda one: (one.base.vision_probe is None, str((one.origin, one.base, one.settings))))
    together = replace(
        first,
        settings=_common_settings([state.settings for state in states], first.settings, views, pair_template),
        sampling_ids=min(state.sampling_ids for state in states),
        separate_views=method == "statistics",
        label_threshold=math.fsum(value * count for value, count in thresholds) / sum(count for _, count in thresholds)
        if thresholds
        else None,
        history={"method": method},
    )
    return _of_parts(together, list(parts.values()))


def without_parts(state: AdapterState, names: Sequence[str]) -> AdapterState:
    present = [part.name for part in state.parts]
    for name in names:
        if present.count(name) != 1:
            raise ValueError(f"{name!r} must name exactly one part; the parts are {', '.join(map(repr, present))}.")
    kept = [
        (part, context) for part, context in zip(state.parts, state.contexts, strict=True) if part.name not in names
    ]
    if not any(part.weight for part, _ in kept):
        raise ValueError("No part with a weight above zero would be left.")
    return _of_parts(state, kept)


def _of_parts(like: AdapterState, listed: Sequence[tuple[Part, Tensor]]) -> AdapterState:
    parts: list[Part] = []
    for (part, _), weight in zip(listed, normalise([part.weight for part, _ in listed]), strict=True):
        name, number, taken = part.name, 1, {earlier.name for earlier in parts}
        while name in taken:
            number += 1
            name = f"{part.name}-{number}"
        parts.append(replace(part, name=name, weight=weight))
    if all(part.evidence and not part.evidence.recipe for part in parts):
        parts = one_class_for_equal_tokens(parts)

    views, template = {part.view for part in parts}, like.settings.pair_template
    if len(views) > 1 and template and set(template_fields(template)) != views:
        template = None
    settings = replace(like.settings, view=min(views), pair_template=template)
    state = replace(like, settings=settings, separate_views=like.separate_views and len(views) > 1)
    return state.with_parts(parts, torch.stack([context for _, context in listed]))


def _common_settings(every: Sequence[Settings], first: Settings, views: set[str], template: str | None) -> Settings:
    """A setting on which the sources disagree goes back to its default."""
    agreed = [name for name in SETTING_NAMES if all(getattr(one, name) == getattr(first, name) for one in every)]
    settings = Settings(**{name: getattr(first, name) for name in (*agreed, "init_text", "prefix_text")})
    if len(views) > 1:
        fitting = [
            one.pair_template for one in every if one.pair_template and set(template_fields(one.pair_template)) == views
        ]
        settings.pair_template = template or min(fitting, default=None)
    settings.excluded_words = sorted({word for one in every for word in one.excluded_words})
    return replace(settings, regularizer=None) if lacks_other_view(settings) else settings


def _content(part: Part, context: Tensor) -> str:
    images = [part.evidence.statistics.means.float(), part.evidence.image_ids] if part.evidence else []
    return digest([context, *images, part.view, str([name.identity for name in part.classes])])


def check_weights(sources: Sequence[Source], weights: Sequence[float] | None) -> None:
    if not sources:
        raise ValueError("There is no adapter to compose.")
    if weights is None:
        return
    if len(weights) != len(sources):
        raise ValueError(f"Got {len(weights)} weights for {len(sources)} adapters.")
    for source, weight in zip(sources, weights, strict=True):
        if not (isinstance(weight, int | float) and 0 <= weight < math.inf):
            raise ValueError(f"The weight of {source.name!r} is {weight!r}; it must be a finite number, 0 or more.")
    if not any(weights):
        raise ValueError("The weights are all zero.")


def check_same_base(sources: Sequence[Source]) -> None:
    first = sources[0]
    for name, state in sources[1:]:
        ours, theirs = first.state.base, state.base
        if not (
            ours.width == theirs.width
            and probes_agree(ours.text_probe, theirs.text_probe)
            and probes_agree(ours.vision_probe, theirs.vision_probe)
        ):
            raise ValueError(
                f"{name!r} does not fit {first.name!r}: its base model is {state.origin.base_model_name_or_path!r}, "
                f"whose weights differ from those of {first.state.origin.base_model_name_or_path!r}."
            )
        if state.multi_label != first.state.multi_label:
            raise _misfit(name, first.name, "multi_label", state, first.state)
    if len({state.layers for _, state in sources} - {POOLED}) > 1:
        raise ValueError("The adapters' statistics describe different layers of the vision tower.")


def _check_same_prompt_shape(sources: Sequence[Source]) -> None:
    first = sources[0]
    for name, state in sources[1:]:
        for field in CONTEXT_FIELDS:
            if getattr(state.settings, field) != getattr(first.state.settings, field):
                raise _misfit(name, first.name, field, state.settings, first.state.settings)
        if state.base.prefix_ids != first.state.base.prefix_ids:
            raise _misfit(name, first.name, "prefix_text", state.settings, first.state.settings)


def _misfit(name: str, first: str, field: str, theirs: object, ours: object) -> ValueError:
    values = f"{getattr(theirs, field)!r}, not {getattr(ours, field)!r}"
    return ValueError(f"{name!r} does not fit {first!r}: its {field} is {values}.")
