"""Combining adapters, and taking them apart again, with no base model at hand."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from ...backbones.identity import probes_agree
from ...backbones.layers import POOLED
from ...cache import digest
from ...messages import counted, some, warn
from ...prompts.deep import DeepContext
from ...prompts.kinds import has_input_tokens
from ...settings import INPUT_TOKEN_SETTINGS, SETTING_NAMES, Settings, lacks_other_view, template_fields
from ..adapter import Adapter
from ..parts import Part, counted_twice

#: The name of the part that takes what is added to a composite.
ADDED = "added"


class Source(NamedTuple):
    name: str
    adapter: Adapter


def combine(
    sources: Sequence[Source],
    weights: Sequence[float] | None,
    method: str,
    pair_template: str | None = None,
    remove: Sequence[str] = (),
) -> Adapter:
    """List all the original parts in one adapter. Their contexts and statistics are merged when it scores."""
    if method not in ("statistics", "linear"):
        raise ValueError(f"There is no method {method!r} here; choose 'statistics' or 'linear'.")
    check_weights(sources, weights)
    check_same_base(sources)
    parts = _without(_named_apart(_distinct_parts(sources, weights, method)), remove)
    # An adapter of which no part is left has no say in the rest.
    contents = {_content(part) for part in parts}
    sources = [
        one for one in sources if method == "linear" or contents & set(map(_content, one.adapter.parts))
    ] or sources
    _check_contexts_agree(sources)

    # What has learned nothing from images has no say in how they are read.
    whole_images = {one.whole_images for _, one in sources if one.images or one.whole_images}
    if len(whole_images) > 1 and method != "linear":
        raise ValueError(
            "One adapter reads images whole and another crops them, so their statistics do not merge. "
            "Give one the other's images with `add`, or use `--method linear`."
        )
    towers = {one.tower for _, one in sources if one.images or one.tower}
    if len(towers) > 1 and method != "linear":
        raise ValueError(
            "The adapters have different image towers, as one was tuned, so their statistics do not merge. "
            "Give one the other's images with `add` or `train --from`, or use `--method linear`."
        )
    adapters, views = [adapter for _, adapter in sources], {part.view for part in parts}
    if pair_template is not None and set(template_fields(pair_template)) != views:
        raise ValueError(f"`pair_template` {pair_template!r} must have a field for each view: {sorted(views)}.")
    if len(views) > 1:
        adapters[0].task.check_one_label("Tags cannot be one view of a product; give the parts the same `--view`.")
    thresholds = [(one.label_threshold, len(one.parts)) for one in adapters if one.label_threshold is not None]
    # What the sources say of the base model is the same in effect. Any rule but their order will do to choose.
    first = min(adapters, key=lambda one: (one.base.vision_probe is None, str((one.origin, one.base, one.settings))))
    composite = replace(
        first,
        settings=_common_settings(adapters, parts, pair_template),
        sampling_ids=min(one.sampling_ids for one in adapters),
        separate_views=method == "statistics" and len(views) > 1,
        label_threshold=math.fsum(math.prod(one) for one in thresholds) / sum(count for _, count in thresholds)
        if thresholds
        else None,
        default_dtype=next((one.default_dtype for one in adapters if one.default_dtype), None),
        whole_images=whole_images == {True},
        tower=towers.pop() if len(towers) == 1 else None,
        history={"method": method},
        card_header={
            key: value
            for key, value in first.card_header.items()
            if all(one.card_header.get(key) == value for one in adapters)
        },
    ).with_parts(parts)
    _warn_of_overlap(composite)
    _warn_of_other_columns(composite)
    return composite


def _distinct_parts(sources: Sequence[Source], weights: Sequence[float] | None, method: str) -> list[Part]:
    parts: dict[str, Part] = {}
    for index, (name, adapter) in enumerate(sources):
        # By default each original part counts once, however the composites are nested.
        share = sum(part.weight > 0 for part in adapter.parts) if weights is None else weights[index] / max(weights)
        whole = math.fsum(part.weight for part in adapter.parts) or 1
        for part in adapter.parts:
            if method == "linear" and part.is_pool:
                continue
            own_name = part.name or (name if len(adapter.views) == 1 else f"{name}-{part.view}")
            if len(sources) > 1 and part.context is None and own_name.startswith(ADDED):
                own_name = f"{name}-{own_name}"
            images = None if method == "linear" else part.images
            part = replace(part, name=own_name, weight=share * part.weight / whole, images=images)
            if earlier := parts.get(key := _content(part)):  # the same part twice, whose images must not count twice
                weight = max(earlier.weight, part.weight) if weights is None else earlier.weight + part.weight
                part = replace(part, weight=weight)
            parts[key] = part
    return list(parts.values())


def _content(part: Part) -> str:
    images = [part.images.statistics.means.float(), part.images.ids] if part.images else []
    classes = str([(name.identity, name.texts) for name in part.classes])
    return digest([part.context.key if part.context else "", *images, part.view, classes])


def free_name(name: str, parts: Sequence[Part]) -> str:
    taken = {part.name for part in parts}
    return next(one for one in (name, *(f"{name}-{n}" for n in range(2, len(parts) + 3))) if one not in taken)


def _named_apart(parts: Sequence[Part]) -> list[Part]:
    named: list[Part] = []
    for part in parts:
        named.append(replace(part, name=free_name(str(part.name), named)))
    return named


def _without(parts: Sequence[Part], names: Sequence[str]) -> list[Part]:
    present = [part.name for part in parts]
    for name in names:
        if name not in present:
            raise ValueError(f"{name!r} must name exactly one part; the parts are {', '.join(map(repr, present))}.")
    kept = [part for part in parts if part.name not in names]
    if all(part.is_pool or (part.context and not part.weight) for part in kept):
        raise ValueError("No part with a weight above zero would be left.")
    return kept


def _common_settings(adapters: Sequence[Adapter], parts: Sequence[Part], template: str | None) -> Settings:
    """A setting on which the sources disagree goes back to its default. The contexts' own follow the contexts."""
    every, views = sorted((one.settings for one in adapters), key=str), {part.view for part in parts}
    values: dict[str, Any] = {
        name: value
        for name in SETTING_NAMES
        if all(getattr(one, name) == (value := getattr(every[0], name)) for one in every)
    }
    with_tokens = sorted((one.settings for one in adapters if has_input_tokens(p.context for p in one.parts)), key=str)
    values |= {name: getattr((with_tokens or every)[0], name) for name in ("init_text", "prefix_text")}
    values |= dict.fromkeys(("num_virtual_tokens", "deep_layers", "deep_tokens"))
    for layout in sorted((part.context.layout for part in parts if part.context), key=str):
        values |= {name: getattr(with_tokens[0], name) for name in layout.must_agree if with_tokens} | layout.settings
    if not has_input_tokens(part.context for part in parts):
        values |= {name: getattr(Settings, name) for name in INPUT_TOKEN_SETTINGS}
    if len(views) > 1:
        fitting = (one.pair_template for one in every if set(template_fields(one.pair_template or "")) == views)
        values["pair_template"] = template or min(filter(None, fitting), default=None)
    values |= {"view": min(views), "excluded_words": sorted({word for one in every for word in one.excluded_words})}
    settings = Settings(**values)
    return replace(settings, regularizer=None) if lacks_other_view(settings) else settings


def _warn_of_overlap(composite: Adapter) -> None:
    for view in composite.views:
        labellings = composite.labellings(view).values()
        if twice := counted_twice([one for one in labellings if not one.images.redundant]):
            warn(f"The parts share {counted(twice, 'image')}, which count once in each.")


def _warn_of_other_columns(composite: Adapter) -> None:
    for view in composite.views:
        by_column: dict[str, set[int]] = {}
        for part in composite.parts_of(view):
            if part.label_column:
                by_column.setdefault(part.label_column, set()).update(composite.places(part).tolist())
        if len(by_column) > 1 and not composite.multi_label and not set.intersection(*by_column.values()):
            warn(
                f"The parts' labels came from the columns {some(sorted(by_column))} and share no class, yet an image "
                "will get only one of them. For an answer in each, train each part with a `--view` of its own."
            )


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
    for name, adapter in sources[1:]:
        ours, theirs = first.adapter.base, adapter.base
        if not (
            ours.width == theirs.width
            and probes_agree(ours.text_probe, theirs.text_probe)
            and probes_agree(ours.vision_probe, theirs.vision_probe)
        ):
            raise ValueError(
                f"{name!r} does not fit {first.name!r}: its base model is {adapter.origin.base_model_name_or_path!r}, "
                f"whose weights differ from those of {first.adapter.origin.base_model_name_or_path!r}."
            )
        if adapter.multi_label != first.adapter.multi_label:
            raise _misfit(name, first.name, "multi_label", adapter, first.adapter)
    if len({adapter.layers for _, adapter in sources} - {POOLED}) > 1:
        raise ValueError("The adapters' statistics describe different layers of the vision tower.")


def _check_contexts_agree(sources: Sequence[Source]) -> None:
    first: dict[tuple[str, str], tuple[Source, Any]] = {}
    for source in sources:
        for layout in (part.context.layout for part in source.adapter.parts if part.context):
            for setting, value in layout.must_agree.items():
                earlier, expected = first.setdefault((layout.kind, setting), (source, value))
                if value != expected:
                    raise _misfit(source.name, earlier.name, setting, source.adapter.settings, earlier.adapter.settings)
        # Deep parts read one stock pass, so the words of one would stand in for the others'.
        if openings := [part.context.opening for part in source.adapter.parts if isinstance(part.context, DeepContext)]:
            earlier, expected = first.setdefault(("deep", "opening"), (source, min(openings)))
            if min(openings) != expected:
                raise ValueError(
                    f"{source.name!r} does not fit {earlier.name!r}: its `init_text` or `prefix_text` differs."
                )


def _misfit(name: str, first: str, field: str, theirs: object, ours: object) -> ValueError:
    values = f"{getattr(theirs, field)!r}, not {getattr(ours, field)!r}"
    return ValueError(f"{name!r} does not fit {first!r}: its {field} is {values}.")
