"""PEFT's config: an adapter's settings, and how the rest of it is written down."""

from collections.abc import Mapping, Sequence
from dataclasses import InitVar, dataclass, field, fields, make_dataclass
from enum import Enum
from pathlib import Path
from typing import Any, ClassVar

from peft import PeftConfig
from transformers import PreTrainedTokenizerBase

from ...backbones.tuned import TunedTower
from ...bounds import check
from ...settings import HELP, Settings, checked_settings, preset
from ...writing import current, write_together
from .files import WEIGHTS_FILE
from .migration import upgraded
from .records import FORMAT_VERSION, Origin, Records

RECORD_NAMES = tuple(one.name for one in fields(Records) if one.name != "format_version")
#: The records as plain data, which PEFT can save. They are None until the config belongs to an adapter.
_Written: Any = make_dataclass("_Written", [(name, Any, field(default=None, repr=False)) for name in RECORD_NAMES])


class EMPLType(str, Enum):  # noqa: UP042 (the same kind of enum as PEFT's own)
    """Stands in for a member of `peft.PeftType`, which cannot be extended."""

    EMPL = "EMPL"


@dataclass
class EMPLConfig(_Written, Settings, PeftConfig):
    """The settings of a prompt adapter, for `get_peft_model`.

        model = get_peft_model(clip, EMPLConfig())  # input tokens: `[prefix_text][learned tokens][class name]`
        model = get_peft_model(clip, EMPLConfig.from_preset("deep"))  # deep context

    Args:
        classes: The labels, or a mapping from each to its text or texts. The model then needs no text: it takes
            `pixel_values` and `labels`, and returns `loss` and `logits`.
        tokenizer: For a base model whose tokenizer is not found by its name. It is not saved.
    """

    #: They move into the records when the adapter is made.
    classes: Sequence[str] | Mapping[str, str | Sequence[str]] | None = None
    format_version: int = FORMAT_VERSION
    tokenizer: InitVar[PreTrainedTokenizerBase | None] = None

    target_modules: ClassVar[str] = r"(.*\.)?token_embedding"

    def __post_init__(self, tokenizer: PreTrainedTokenizerBase | None) -> None:
        if self.task_type is not None:
            raise ValueError("`task_type` must be None: no PEFT task type describes CLIP or SigLIP.")
        super().__post_init__()
        self.peft_type, self._tokenizer = EMPLType.EMPL, tokenizer
        self._tower: TunedTower | None = None
        self.__dict__.update(upgraded(self.__dict__))
        checked_settings(vars(self))
        origin_of(self)
        if self.base is not None:
            records_of(self)
            if self.classes is not None:
                raise ValueError("`classes` is for a new adapter. A saved one has its own; change them with `add`.")

    @classmethod
    def from_preset(cls, name: str, **changes: Any) -> "EMPLConfig":
        """The settings of a preset.

        Args:
            name: "deep", "empl", or a paper's: "coop", "proda", "empl-paper" or "algebra-paper".
            changes: Settings that differ from it.
        """
        return cls(**preset(name, **changes))

    def save_pretrained(self, save_directory: str, **kwargs: Any) -> None:
        """PEFT saves through this, and a tuned image tower must go along."""
        if self._tower:
            write_together(save_directory, self._tower.files())
        super().save_pretrained(save_directory, **kwargs)

    @classmethod
    def from_json_file(cls, path_json_file: str, **kwargs: Any) -> Any:
        """PEFT reads through this. After a kill between a save's files, the config that fits the weights is pending."""
        file = Path(path_json_file)
        weights_have_moved = current(file.parent, WEIGHTS_FILE).parent == file.parent
        return super().from_json_file(str(current(file.parent, file.name) if weights_have_moved else file), **kwargs)


EMPLConfig.__doc__ = str(EMPLConfig.__doc__).rstrip() + "".join(
    f"\n        {name}: {text}" for name, text in HELP.items()
)


def origin_of(config: EMPLConfig) -> Origin:
    return check(Origin, vars(config))


def records_of(config: EMPLConfig) -> Records:
    return check(Records, {name: value for name, value in vars(config).items() if value is not None})
