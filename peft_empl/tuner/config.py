from dataclasses import InitVar, dataclass, field
from enum import Enum
from typing import Any, ClassVar

from peft import PeftConfig

from ..adapter.records import FORMAT_VERSION, Records, checked_records
from ..adapter.state import Origin
from ..bounds import check
from ..settings import Settings, checked_settings


class EMPLType(str, Enum):  # noqa: UP042 (the same kind of enum as PEFT's own)
    """Stands in for a member of `peft.PeftType`, which cannot be extended."""

    EMPL = "EMPL"


@dataclass
class EMPLConfig(Settings, PeftConfig):
    """The settings of a prompt adapter. A text is `[prefix_text][learned context][class name]`.

    `docs/api.md` explains each setting.

        model = get_peft_model(clip, EMPLConfig())
        model = get_peft_model(clip, EMPLConfig.from_preset("proda", num_prompts=8))
    """

    # Recorded by the package: the saved form of what the adapter knows
    format_version: int = FORMAT_VERSION
    base: dict[str, Any] | None = field(default=None, repr=False)
    parts: list[dict[str, Any]] = field(default_factory=list, repr=False)
    sampling_ids: list[list[int]] = field(default_factory=list, repr=False)
    separate_views: bool = False
    multi_label: bool = False
    label_threshold: float | None = None
    recipes: dict[str, dict[str, Any]] = field(default_factory=dict, repr=False)
    history: dict[str, Any] = field(default_factory=dict, repr=False)

    #: For a base model whose tokenizer is not found by its name. It is not saved.
    tokenizer: InitVar[Any] = None

    target_modules: ClassVar[str] = r"(.*\.)?token_embedding"

    def __post_init__(self, tokenizer: Any) -> None:
        super().__post_init__()
        self.peft_type, self._tokenizer = EMPLType.EMPL, tokenizer
        self.checked()

    def take_tokenizer(self) -> Any:
        """The adapter keeps it from here on, so that copies of the config stay small."""
        tokenizer, self._tokenizer = self._tokenizer, None
        return tokenizer

    def checked(self) -> tuple[Settings, Origin, Records]:
        """The fields by their types, or an error that names the first one out of bounds."""
        records = checked_records(vars(self))
        if self.task_type is not None:
            raise ValueError("`task_type` must be None: no PEFT task type describes CLIP or SigLIP.")
        return checked_settings(vars(self)), check(Origin, vars(self)), records

    @classmethod
    def from_preset(cls, name: str, **changes: Any) -> "EMPLConfig":
        """A published recipe, by its name in `PRESETS`, with any settings changed."""
        if name not in PRESETS:
            raise ValueError(f"There is no preset {name!r}; choose from {', '.join(PRESETS)}.")
        return cls(**{**PRESETS[name], **changes})


_WITHOUT_EMPL = {"empl_weight": 0.0, "num_unseen": 0, "frozen_pull": 0.0}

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
