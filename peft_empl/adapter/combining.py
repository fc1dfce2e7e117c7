"""Combining adapters, and taking them apart again, with no base model at hand."""

import copy
import math
from collections.abc import Sequence
from typing import NamedTuple

from ..algebra.contexts import normalise
from ..backbones.identity import probes_agree
from ..cache import digest
from .config import EMPLConfig
from .records import Part
from .tensors import Tensors, concatenate, split_by_part
from .validation import check_config, template_fields

CONTEXT_FIELDS = ("num_virtual_tokens", "num_prompts", "class_position", "vocab_energy")


class Source(NamedTuple):
    name: str
    config: EMPLConfig
    tensors: Tensors


def combine(
    sources: Sequence[Source], weights: Sequence[float] | None, method: str, pair_template: str | None = None
) -> tuple[EMPLConfig, Tensors]:
    """List all the original parts in one adapter. Their contexts and statistics are merged when it scores."""
    if method not in ("statistics", "linear"):
        raise ValueError(f"There is no method {method!r} here; choose 'statistics' or 'linear'.")
    check_weights(sources, weights)
    check_same_base(sources)
    _check_same_prompt_shape(sources)

    parts: dict[str, tuple[Part, Tensors]] = {}
    for index, (name, config, tensors) in enumerate(sources):
        # By default each original part counts once, however the composites are nested.
        total = len(config.parts) if weights is None else weights[index]
        shares = normalise([part["weight"] for part in config.parts])
        for part, piece, share in zip(copy.deepcopy(config.parts), split_by_part(config, tensors), shares, strict=True):
            part["name"], part["weight"] = part["name"] or name, total * share
            if method == "linear":
                part["statistics"], piece = None, {"empl_context": piece["empl_context"]}
            key = digest([*piece.values(), part["view"], str([record["token_ids"] for record in part["classes"]])])
            if key in parts:  # the same part twice, whose images must not count twice
                earlier = parts[key][0]["weight"]
                part["weight"] = max(earlier, part["weight"]) if weights is None else earlier + part["weight"]
            parts[key] = (part, piece)

    config, tensors = with_parts(sources[0].config, list(parts.values()))
    templates = [pair_template, *(source.config.pair_template for source in sources)]
    views = {part["view"] for part in config.parts}
    if pair_template is not None and set(template_fields(pair_template)) != views:
        raise ValueError(f"`pair_template` {pair_template!r} must have a field for each view: {sorted(views)}.")
    if len(views) > 1:
        config.pair_template = next((text for text in templates if text and set(template_fields(text)) == views), None)
    config.separate_views = method == "statistics" and len(views) > 1
    thresholds = [source.config.label_threshold for source in sources if source.config.label_threshold is not None]
    config.label_threshold = math.fsum(thresholds) / len(thresholds) if thresholds else None
    return config, tensors


def without_parts(source: Source, names: Sequence[str]) -> Source:
    present = [part["name"] for part in source.config.parts]
    for name in names:
        if present.count(name) != 1:
            raise ValueError(f"{name!r} must name exactly one part; the parts are {', '.join(map(repr, present))}.")
    pieces = zip(copy.deepcopy(source.config.parts), split_by_part(source.config, source.tensors), strict=True)
    kept = [(part, piece) for part, piece in pieces if part["name"] not in names]
    if not any(part["weight"] for part, _ in kept):
        raise ValueError("No part with a weight above zero would be left.")
    return Source(source.name, *with_parts(source.config, kept))


def with_parts(like: EMPLConfig, parts: Sequence[tuple[Part, Tensors]]) -> tuple[EMPLConfig, Tensors]:
    config = copy.deepcopy(like)
    config.parts = [part for part, _ in parts]
    taken: set[str | None] = set()
    for part, weight in zip(config.parts, normalise([part["weight"] for part in config.parts]), strict=True):
        name, number = part["name"], 1
        while part["name"] in taken:
            number += 1
            part["name"] = f"{name}-{number}"
        taken.add(part["name"])
        part["weight"] = weight
    config.view = config.parts[0]["view"]
    config.separate_views &= len({part["view"] for part in config.parts}) > 1
    check_config(config)
    return config, concatenate([piece for _, piece in parts])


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
    for name, config, _ in sources[1:]:
        ours, theirs = first.config.record, config.record
        if not (
            ours["width"] == theirs["width"]
            and probes_agree(ours["text_probe"], theirs["text_probe"])
            and probes_agree(ours["vision_probe"], theirs["vision_probe"])
        ):
            raise ValueError(
                f"{name!r} does not fit {first.name!r}: its base model is {config.base_model_name_or_path!r}, "
                f"whose weights differ from those of {first.config.base_model_name_or_path!r}."
            )
        if config.multi_label != first.config.multi_label:
            raise _misfit(name, config, first, "multi_label")


def _check_same_prompt_shape(sources: Sequence[Source]) -> None:
    first = sources[0]
    for name, config, _ in sources[1:]:
        for field in CONTEXT_FIELDS:
            if getattr(config, field) != getattr(first.config, field):
                raise _misfit(name, config, first, field)
        if config.record["prefix_ids"] != first.config.record["prefix_ids"]:
            raise _misfit(name, config, first, "prefix_text")


def _misfit(name: str, config: EMPLConfig, first: Source, field: str) -> ValueError:
    theirs, ours = getattr(config, field), getattr(first.config, field)
    return ValueError(f"{name!r} does not fit {first.name!r}: its {field} is {theirs!r}, not {ours!r}.")
