"""The records of `adapter_config.json`, as types with bounds. `docs/format.md` describes them.

A file may come from a stranger, so they are checked before anything is allocated.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Annotated, Any

from pydantic import Field

from ..backbones.layers import MAX_WIDTH, POOLED, Layers
from ..bounds import Flag, Number, Weight, check, within
from ..heads.recipe import Recipe
from ..prompts.names import ClassName, Tokens
from .state import BaseRecord, check_size

FORMAT_VERSION = 2
MAX_IMAGES = 10**8


@dataclass(frozen=True)
class StatisticsRecord:
    counts: tuple[Annotated[float, within(0, MAX_IMAGES)], ...]
    feature_size: Annotated[int, within(1, MAX_WIDTH)]
    rank: Annotated[int, within(0, MAX_WIDTH)]
    residual: Annotated[float, within(0, MAX_IMAGES)]
    response: Annotated[tuple[Annotated[float, within(-1, 1)], ...], Field(max_length=1024)]
    # Since format 2
    layers: Layers = POOLED
    layer_residuals: tuple[Annotated[float, within(0, MAX_IMAGES)], ...] = ()
    recipe: Recipe | None = None
    pool: Flag = False
    #: Hashes of images that no count includes: those of a class dropped from format 1.
    stray_ids: Annotated[int, within(0, MAX_IMAGES)] = 0

    def __post_init__(self) -> None:
        if not (self.pool or all(float(count).is_integer() for count in self.counts)) or self.images > MAX_IMAGES:
            raise ValueError(f"`counts` must be whole numbers, and {MAX_IMAGES:,} at most in all.")
        if self.recipe is None and (self.pool or not any(self.counts)):
            raise ValueError("`statistics` without a `recipe` must count labelled images.")
        if len(self.layer_residuals) != len(self.layers.blocks):
            raise ValueError("`layer_residuals` must have a number for each block of `layers`.")
        # Features of length 1 scatter by less than their number.
        spreads = [
            self.residual * self.feature_size,
            *(one * self.layers.width / self.layers.weight**2 for one in self.layer_residuals),
        ]
        if max(spreads) > 2 * sum(self.counts):
            raise ValueError("`residual` is larger than the counted images can give.")

    @property
    def images(self) -> int:
        return 0 if self.pool else round(sum(self.counts)) + self.stray_ids


@dataclass(frozen=True)
class PartRecord:
    name: str | None
    weight: Weight
    view: str
    classes: tuple[ClassName, ...]
    statistics: StatisticsRecord | None

    def __post_init__(self) -> None:
        if self.statistics and len(self.statistics.counts) != len(self.classes):
            raise ValueError("A part's `statistics` must have a count for each of its classes.")
        if len({name.identity for name in self.classes}) < len(self.classes):
            raise ValueError("A part's `classes` list one class twice.")


@dataclass(frozen=True)
class Records:
    format_version: Annotated[int, within(1, FORMAT_VERSION)]
    base: BaseRecord | None
    parts: tuple[PartRecord, ...]
    sampling_ids: tuple[Tokens, ...]
    separate_views: Flag
    multi_label: Flag
    label_threshold: Number | None
    # Since format 2
    recipes: dict[str, Recipe] = field(default_factory=dict)
    history: dict[str, str | int | Number] = field(default_factory=dict)

    def __post_init__(self) -> None:
        check_size(len(self.parts), sum(len(part.classes) for part in self.parts))
        if self.parts and max(part.weight for part in self.parts) < 1e-12:
            raise ValueError("The parts' weights must not all be zero.")
        if self.base and max(self.base.projector_rank or 0, 1) > self.base.width:
            raise ValueError("`projector_rank` is larger than the base model's `width`.")
        statistics = self.statistics
        if len({one.feature_size for one in statistics}) > 1 or len({one.layers for one in statistics} - {POOLED}) > 1:
            raise ValueError("The parts' statistics describe different features.")
        if self.format_version == 1 and (self.recipes or any(one.recipe or one.layers.size for one in statistics)):
            raise ValueError("`format_version` is 1, but the adapter has records of a later format.")
        if self.format_version > 1 and set(self.recipes) != {part.view for part in self.parts if part.statistics}:
            raise ValueError("`recipes` must have an entry for each view with statistics.")

    @property
    def statistics(self) -> list[StatisticsRecord]:
        return [part.statistics for part in self.parts if part.statistics]


def checked_records(values: Mapping[str, Any]) -> Records:
    if isinstance(version := values["format_version"], int) and version > FORMAT_VERSION:
        raise ValueError(
            f"The adapter has format_version {version}, but this peft-empl reads up to {FORMAT_VERSION}. "
            "Upgrade peft-empl."
        )
    return check(Records, values)
