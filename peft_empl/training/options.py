"""The flags of `train`, which are the keywords of `fit`."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from typing import Any

from ..adapter.adapter import Adapter
from ..data.splits import ReadOptions
from ..messages import some
from ..settings import INPUT_TOKEN_SETTINGS, SETTING_NAMES, Settings

READING_FLAGS = ("image_column", "image_dir", "label_separator", "dataset_config")


@dataclass(frozen=True)
class Options:
    model: str | os.PathLike[str] | None = None
    label_column: str | Sequence[str] | None = None
    classes: list[str] | None = None
    descriptions: Any = None
    unlabelled: Any = None
    shots: int | None = None
    holdout: float | None = None
    seed: int = 0
    start_from: Any = None
    preset: str | None = None
    max_steps: int | None = None
    learning_rate: float | None = None
    #: None: they are kept, unless `start_from` was trained without.
    class_statistics: bool | None = None
    device: Any = None
    dtype: Any = None
    backend: str | None = None
    license: str | None = None
    save_steps: int | None = None
    resume: bool = False
    reading: ReadOptions = field(default_factory=ReadOptions)
    #: Fields of `EMPLConfig` that differ from the preset's, or from those of `start_from`.
    settings: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def of(cls, flags: dict[str, Any]) -> "Options":
        """Takes the flags that it knows out of the dictionary."""

        def take(names: Sequence[str]) -> dict[str, Any]:
            return {name: flags.pop(name) for name in names if name in flags}

        own = [one.name for one in fields(cls) if one.name not in ("reading", "settings")]
        return cls(**take(own), reading=ReadOptions(**take(READING_FLAGS)), settings=take(SETTING_NAMES))

    @property
    def recipe(self) -> str:
        """The preset: deep context, unless a setting is given that only input tokens have."""
        settings = self.settings
        wants_tokens = settings.keys() & INPUT_TOKEN_SETTINGS or settings.get("init_text", "") is None
        return self.preset or ("empl" if wants_tokens else "deep")

    def columns_by_view(self, start: Adapter | None) -> dict[str, str | None]:
        """Several columns are views of their own names."""
        columns = [self.label_column] if isinstance(self.label_column, str) else list(self.label_column or [])
        view, views = self.settings.get("view"), list(start.views) if start else [Settings.view]
        if len(columns) > 1:
            if len(set(columns)) < len(columns):
                raise ValueError(f"A label column is named twice: {some(columns)}.")
            if given := [name for name in ("classes", "save_steps", "resume") if getattr(self, name)] + ["view"] * bool(
                view
            ):
                raise ValueError(f"`{given[0]}` cannot be used with several label columns.")
            return {column: column for column in columns}
        if view is None and len(views) > 1:
            if not set(columns) & set(views):
                raise ValueError(
                    f"The adapter is a product of views; say with `--view` which to train: {', '.join(views)}."
                )
            view = columns[0]
        return {view or views[0]: columns[0] if columns else None}
