from dataclasses import dataclass, field
from enum import Enum
from typing import Any, ClassVar, Literal

from peft import PeftConfig

from .records import BaseRecord, Part
from .validation import FORMAT_VERSION, check_config


class EMPLType(str, Enum):  # noqa: UP042 (the same kind of enum as PEFT's own)
    """Stands in for a member of `peft.PeftType`, which cannot be extended."""

    EMPL = "EMPL"


@dataclass
class EMPLConfig(PeftConfig):
    """The settings of a prompt adapter. A text is `[prefix_text][learned context][class name]`.

    `docs/api.md` explains each setting.

        model = get_peft_model(clip, EMPLConfig())
        model = get_peft_model(clip, EMPLConfig.from_preset("proda", num_prompts=8))
    """

    # The prompt
    init_text: str | None = "a photo of a"
    num_virtual_tokens: int | None = None
    prefix_text: str | None = None
    class_position: Literal["end", "middle", "front", "mixed"] = "end"
    num_prompts: int = 1
    vocab_energy: float | None = None
    view: str = "label"

    # The base learner
    learner: Literal["coop", "proda"] = "coop"
    prompts_per_step: int | None = 4
    classes_per_step: int | None = 32
    context_dropout: float = 0.0

    # EMPL
    num_unseen: int = 4
    unseen_words: list[str] | None = None
    excluded_words: list[str] = field(default_factory=list)
    empl_weight: float = 0.01
    energy_temperature: float = 1.0
    chain_steps: int = 3
    chain_step_size: float = 2.0
    chain_noise: float = 1e-3
    chain_images: int = 8
    chain_moves: Literal["all", "unseen"] = "all"
    second_order: bool = True
    prediction_samples: int = 0

    # Prompt Algebra's regularisers
    regularizer: Literal["class_agnostic", "multi_view"] | None = None
    regularizer_words: list[str] | None = None
    regularizer_weight: float = 1.0
    regularizer_samples: int = 4
    pair_template: str | None = None

    # Recorded by the package
    format_version: int = FORMAT_VERSION
    base: BaseRecord | None = field(default=None, repr=False)
    parts: list[Part] = field(default_factory=list, repr=False)
    sampling_ids: list[list[int]] = field(default_factory=list, repr=False)
    separate_views: bool = False
    multi_label: bool = False
    label_threshold: float | None = None

    target_modules: ClassVar[str] = r"(.*\.)?token_embedding"

    def __post_init__(self) -> None:
        super().__post_init__()
        self.peft_type = EMPLType.EMPL
        check_config(self)

    @classmethod
    def from_preset(cls, name: str, **changes: Any) -> "EMPLConfig":
        """A published recipe, by its name in `PRESETS`, with any settings changed."""
        if name not in PRESETS:
            raise ValueError(f"There is no preset {name!r}; choose from {', '.join(PRESETS)}.")
        return cls(**{**PRESETS[name], **changes})

    @property
    def record(self) -> BaseRecord:
        if self.base is None:
            raise ValueError("This config belongs to no model yet; pass it to `get_peft_model` first.")
        return self.base


_WITHOUT_EMPL = {"empl_weight": 0.0, "num_unseen": 0}

PRESETS: dict[str, dict[str, Any]] = {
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
