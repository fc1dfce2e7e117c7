"""The flags of `train`, which are the keywords of `fit`."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any

from ..adapter.opening import AnyAdapter
from ..backbones.loading import Device, Precision
from ..data.descriptions import Descriptions
from ..data.splits import ReadOptions
from ..settings import INPUT_TOKEN_SETTINGS, SETTING_NAMES

READING_FLAGS = ("image_column", "image_dir", "label_separator", "dataset_config")


@dataclass(frozen=True)
class Options:
    model: str | os.PathLike[str] | None = None
    label_column: str | Sequence[str] | None = None
    classes: Sequence[str] | None = None
    descriptions: Descriptions | None = None
    unlabelled: object = None
    shots: int | None = None
    holdout: float | None = None
    seed: int = 0
    start_from: AnyAdapter = None
    preset: str | None = None
    max_steps: int | None = None
    learning_rate: float | None = None
    #: None: they are kept, unless `start_from` was trained without.
    class_statistics: bool | None = None
    device: Device = None
    dtype: Precision = None
    backend: str | None = None
    license: str | None = None
    save_steps: int | None = None
    resume: bool = False
    reading: ReadOptions = field(default_factory=ReadOptions)
    #: Fields of `EMPLConfig` that differ from the preset's, or from those of `start_from`.
    settings: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def of(cls, flags: Mapping[str, Any]) -> "Options":
        """From the flags that it knows."""

        def among(names: Sequence[str]) -> dict[str, Any]:
            return {name: flags[name] for name in names if name in flags}

        own = [one.name for one in fields(cls) if one.name not in ("reading", "settings")]
        return cls(**among(own), reading=ReadOptions(**among(READING_FLAGS)), settings=among(SETTING_NAMES))

    @property
    def preset_name(self) -> str:
        """Deep context, unless a setting is given that only input tokens have."""
        wants_tokens = self.settings.keys() & INPUT_TOKEN_SETTINGS or self.settings.get("init_text", "") is None
        return self.preset or ("empl" if wants_tokens else "deep")
