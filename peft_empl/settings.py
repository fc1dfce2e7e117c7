"""The settings of an adapter, with their bounds. The docstring of `EMPLConfig` explains each."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from string import Formatter
from typing import Annotated, Any, Literal

from .bounds import Flag, Weight, check, within

MAX_CLASSES = 100_000
MAX_SAMPLES = 1000
DEFAULT_PULL = 2.0
#: Settings that deep context does not have.
INPUT_TOKEN_SETTINGS = (
    *("num_virtual_tokens", "num_prompts", "class_position", "vocab_energy", "learner", "context_dropout"),
)


@dataclass
class Settings:
    # The prompt
    init_text: str | None = "a photo of a"
    num_virtual_tokens: Annotated[int, within(1, 512)] | None = None
    prefix_text: str | None = None
    class_position: Literal["end", "middle", "front", "mixed"] = "end"
    num_prompts: Annotated[int, within(1, 1024)] = 1
    vocab_energy: Annotated[float, within(1e-6, 1)] | None = None
    deep_layers: Annotated[int, within(1, 128)] | None = None
    deep_tokens: Annotated[int, within(1, 512)] | None = None
    view: str = "label"

    # The base learner
    learner: Literal["coop", "proda"] = "coop"
    prompts_per_step: Annotated[int, within(1, 1024)] | None = 4
    classes_per_step: Annotated[int, within(2, MAX_CLASSES)] | None = 32
    context_dropout: Annotated[float, within(0, 0.99)] = 0.0

    # EMPL
    num_unseen: Annotated[int, within(0, 1024)] = 4
    unseen_words: list[str] | None = None
    excluded_words: list[str] = field(default_factory=list)
    empl_weight: Weight = 0.01
    energy_temperature: Annotated[float, within(1e-6, 1e6)] = 1.0
    chain_steps: Annotated[int, within(1, 1000)] = 3
    chain_step_size: Weight = 2.0
    chain_noise: Weight = 1e-3
    chain_images: Annotated[int, within(1, 4096)] = 8
    chain_moves: Literal["all", "unseen"] = "all"
    second_order: Flag = True
    prediction_samples: Annotated[int, within(0, MAX_SAMPLES)] = 0

    # Prompt Algebra's regularisers
    regularizer: Literal["class_agnostic", "multi_view"] | None = None
    regularizer_words: list[str] | None = None
    regularizer_weight: Weight = 1.0
    regularizer_samples: Annotated[int, within(2, 1024)] = 4
    pair_template: str | None = None

    # KgCoOp's pull toward the frozen text features
    frozen_pull: Weight | None = None

    @property
    def is_deep(self) -> bool:
        return bool(self.deep_layers or self.deep_tokens)

    @property
    def pull_weight(self) -> float:
        """Turning EMPL off gives plain CoOp, unless a pull is asked for."""
        if self.frozen_pull is not None:
            return self.frozen_pull
        return DEFAULT_PULL if self.empl_weight or self.num_unseen else 0.0


SETTING_NAMES = tuple(setting.name for setting in fields(Settings))

_WITHOUT_EMPL = {"empl_weight": 0.0, "num_unseen": 0, "frozen_pull": 0.0}
PRESETS: dict[str, dict[str, Any]] = {
    "deep": {"deep_layers": 4, "deep_tokens": 8, **_WITHOUT_EMPL, "frozen_pull": 2.0, "classes_per_step": 128},
    "empl": {},
    "coop": _WITHOUT_EMPL,
    "proda": {
        **_WITHOUT_EMPL,
        "learner": "proda",
        "num_prompts": 32,
        "num_virtual_tokens": 16,
        "class_position": "mixed",
        "prompts_per_step": 4,
    },
    "empl-paper": {
        "num_unseen": 4,
        "empl_weight": 2.5,  # the paper sums the energy of 25 steps at 0.1; we average
        "energy_temperature": 1.0,
        "chain_steps": 25,
        "chain_step_size": 2.0,
        "chain_noise": 1e-3,
        "chain_moves": "unseen",
        "second_order": True,
        "prediction_samples": 8,
        "frozen_pull": 0.0,
    },
    "algebra-paper": {
        **_WITHOUT_EMPL,
        "prefix_text": "image of a",
        "init_text": None,
        "num_virtual_tokens": 1,
        "vocab_energy": 0.9,
        "context_dropout": 0.3,
        "regularizer": "class_agnostic",
    },
}


def preset(name: str, **changes: Any) -> dict[str, Any]:
    if name not in PRESETS:
        raise ValueError(f"There is no preset {name!r}; choose from {', '.join(PRESETS)}.")
    return {**PRESETS[name], **changes}


def checked_settings(values: Mapping[str, Any]) -> Settings:
    """A copy of the settings among the values."""
    settings = check(Settings, {name: values[name] for name in SETTING_NAMES})
    if lacks_other_view(settings):
        raise ValueError("The multi-view regulariser needs `regularizer_words`: two or more labels of the other view.")
    if settings.pair_template is not None and len(template_fields(settings.pair_template)) < 2:
        raise ValueError(
            f"`pair_template` must name two views, as in '{{color}} {{object}}': {settings.pair_template!r}."
        )
    return settings


def lacks_other_view(settings: Settings) -> bool:
    return settings.regularizer == "multi_view" and len(set(settings.regularizer_words or [])) < 2


def template_fields(template: str) -> list[str]:
    try:
        return list(dict.fromkeys(name for _, name, _, _ in Formatter().parse(template) if name is not None))
    except ValueError as error:
        raise ValueError(f"`pair_template` {template!r:.60} has an unmatched brace.") from error


def fill_template(template: str, words: dict[str, str]) -> str:
    """As `str.format`, but a field is only ever a key: a stranger's template cannot reach attributes."""
    pieces = Formatter().parse(template)
    return "".join(text + ("" if name is None else words[name]) for text, name, _, _ in pieces)
