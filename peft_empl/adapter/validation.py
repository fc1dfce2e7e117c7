"""Checks on a config. It may come from a stranger, so they run before anything is allocated."""

import dataclasses
import math
import types
import typing
from string import Formatter
from typing import TYPE_CHECKING, Any, Literal, get_args, get_origin, is_typeddict

from peft import PeftConfig

if TYPE_CHECKING:
    from .config import EMPLConfig
    from .records import Part

FORMAT_VERSION = 1

MAX_CLASSES = 100_000
MAX_PARTS = 1_000
MAX_WIDTH = 16_384

RANGES: dict[str, tuple[float, float]] = {
    "num_virtual_tokens": (1, 512),
    "num_prompts": (1, 1024),
    "vocab_energy": (1e-6, 1),
    "prompts_per_step": (1, 1024),
    "classes_per_step": (2, MAX_CLASSES),
    "context_dropout": (0, 0.99),
    "num_unseen": (0, 1024),
    "empl_weight": (0, 1e6),
    "energy_temperature": (1e-6, 1e6),
    "chain_steps": (1, 1000),
    "chain_step_size": (0, 1e6),
    "chain_noise": (0, 1e6),
    "chain_images": (1, 4096),
    "prediction_samples": (0, 1000),
    "regularizer_weight": (0, 1e6),
    "regularizer_samples": (2, 1024),
}


def check_config(config: "EMPLConfig") -> None:
    if config.format_version not in range(1, FORMAT_VERSION + 1):
        raise ValueError(
            f"The adapter has format_version {config.format_version!r}, but this peft-empl reads up to "
            f"{FORMAT_VERSION}. Upgrade peft-empl."
        )
    if config.task_type is not None:
        raise ValueError("`task_type` must be None: no PEFT task type describes CLIP or SigLIP.")
    inherited = {field.name for field in dataclasses.fields(PeftConfig)}
    for field in dataclasses.fields(config):
        value = getattr(config, field.name)
        if field.name not in inherited and not _fits(value, field.type):
            raise ValueError(f"`{field.name}` must be {_describe(field.type)}, not {value!r:.60}.")
    for name, (low, high) in RANGES.items():
        value = getattr(config, name)
        if value is not None and not low <= value <= high:
            raise ValueError(f"`{name}` must be between {low:g} and {high:g}, not {value!r}.")

    if config.regularizer == "multi_view" and len(set(config.regularizer_words or [])) < 2:
        raise ValueError("The multi-view regulariser needs `regularizer_words`: two or more labels of the other view.")
    if config.pair_template is not None and len(template_fields(config.pair_template)) < 2:
        raise ValueError(
            f"`pair_template` must name two views, as in '{{color}} {{object}}': {config.pair_template!r}."
        )
    if config.base is not None and not 0 < config.base["width"] <= MAX_WIDTH:
        raise ValueError(f"The base model's width must be between 1 and {MAX_WIDTH}.")
    _check_parts(config.parts)


def template_fields(template: str) -> list[str]:
    return list(dict.fromkeys(name for _, name, _, _ in Formatter().parse(template) if name is not None))


def _check_parts(parts: "list[Part]") -> None:
    if len(parts) > MAX_PARTS or sum(len(part["classes"]) for part in parts) > MAX_CLASSES:
        raise ValueError(f"An adapter may have at most {MAX_PARTS} parts and {MAX_CLASSES} classes.")
    if parts and (min(part["weight"] for part in parts) < 0 or sum(part["weight"] for part in parts) == 0):
        raise ValueError("The parts' weights must not be negative, nor all zero.")
    for part in parts:
        if (statistics := part["statistics"]) and not (
            len(statistics["counts"]) == len(part["classes"])
            and min(statistics["residual"], statistics["rank"], *statistics["counts"]) >= 0
            and statistics["rank"] <= statistics["feature_size"] <= MAX_WIDTH
            and sum(statistics["counts"]) <= 10**8
        ):
            raise ValueError("The config's `statistics` do not match its classes, or are out of range.")


def _fits(value: Any, hint: Any) -> bool:
    origin, options = get_origin(hint), get_args(hint)
    if origin in (types.UnionType, typing.Union):
        return any(_fits(value, option) for option in options)
    if origin is Literal:
        return value in options
    if origin is list:
        return isinstance(value, list | tuple) and all(_fits(item, options[0]) for item in value)
    if is_typeddict(hint):
        hints = hint.__annotations__
        return isinstance(value, dict) and all(key in value and _fits(value[key], hints[key]) for key in hints)
    if hint is float:
        return isinstance(value, int | float) and not isinstance(value, bool) and math.isfinite(value)
    return isinstance(value, hint) and (hint is bool or not isinstance(value, bool))


def _describe(hint: Any) -> str:
    origin, options = get_origin(hint), get_args(hint)
    if origin in (types.UnionType, typing.Union):
        return " or ".join(map(_describe, options))
    if origin is Literal:
        return " or ".join(map(repr, options))
    if origin is list:
        return f"a list (each {_describe(options[0])})"
    names = {int: "a whole number", float: "a finite number", str: "text", bool: "True or False", type(None): "None"}
    return names.get(hint, "a complete record")
