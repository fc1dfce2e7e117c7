"""PEFT's config: an adapter's settings, and how the rest of it is written down."""

from dataclasses import InitVar, dataclass, field, fields, make_dataclass
from enum import Enum
from typing import Any, ClassVar

from peft import PeftConfig

from ...bounds import check
from ...settings import Settings, checked_settings, preset
from .files import config_of_weights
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
        init_text: The words before the class name. Input tokens start from them; with None, at random.
        prefix_text: Fixed words before those.
        deep_layers: With this or `deep_tokens`, the context is deep: learned keys and values in so many last layers.
        deep_tokens: How many keys and values each of those layers learns.
        view: Which attribute the adapter predicts. Adapters of different views compose to a product.
        num_virtual_tokens: How many input tokens are learned. None: those of `init_text`, else 4.
        class_position: Where the name stands among them: "end", "middle", "front", or ProDA's "mixed".
        num_prompts: How many sets of input tokens are learned. Their features are averaged.
        vocab_energy: The share of the vocabulary's spectrum in which input tokens must stay. None: no projector.
        learner: The task's loss: "coop", or "proda" for several prompts.
        context_dropout: Dropout on the input tokens' elements.
        prompts_per_step: Prompts drawn for a step. None: all.
        classes_per_step: Classes drawn for a step. None: all, for the exact gradient.
        num_unseen: Names that are no class, drawn for a step to join its softmax.
        unseen_words: The names to draw them from. None: the bundled nouns.
        excluded_words: Names never to draw.
        empl_weight: The weight of EMPL's energy; 0 turns it off.
        energy_temperature: Divides the logits inside the energy.
        chain_steps: Steps of the Langevin chain on which the energy is measured.
        chain_step_size: The size of each.
        chain_noise: The standard deviation of its noise.
        chain_images: Images of a step on which the chain runs.
        chain_moves: Whose hidden states it moves: "all", or "unseen" as in the paper.
        second_order: False drops the Hessian terms of the chain's gradient.
        prediction_samples: Prompts sampled for each image and class when predicting.
        regularizer: Prompt Algebra's "class_agnostic" or "multi_view".
        regularizer_words: Its support words, or the other view's labels.
        regularizer_weight: Its weight in the loss.
        regularizer_samples: The other view's labels drawn for a step.
        pair_template: The text of a pair of views, such as "{color} coloured {object}".
        frozen_pull: The weight of the anchor loss, which holds each text feature near the frozen model's. None: 2,
            or 0 where `empl_weight` and `num_unseen` are both 0.
        tokenizer: For a base model whose tokenizer is not found by its name. It is not saved.
    """

    format_version: int = FORMAT_VERSION
    tokenizer: InitVar[Any] = None

    target_modules: ClassVar[str] = r"(.*\.)?token_embedding"

    def __post_init__(self, tokenizer: Any) -> None:
        if self.task_type is not None:
            raise ValueError("`task_type` must be None: no PEFT task type describes CLIP or SigLIP.")
        super().__post_init__()
        self.peft_type, self._tokenizer = EMPLType.EMPL, tokenizer
        self.__dict__.update(upgraded(self.__dict__))
        checked_settings(vars(self))
        origin_of(self)
        if self.base is not None:
            records_of(self)

    @classmethod
    def from_preset(cls, name: str, **changes: Any) -> "EMPLConfig":
        """A recipe by its name.

        Args:
            name: "deep", "empl", or a paper's: "coop", "proda", "empl-paper" or "algebra-paper".
            changes: Settings that differ from it.
        """
        return cls(**preset(name, **changes))

    @classmethod
    def from_json_file(cls, path_json_file: str, **kwargs: Any) -> Any:
        """PEFT reads the config through this."""
        return super().from_json_file(config_of_weights(path_json_file), **kwargs)


def origin_of(config: EMPLConfig) -> Origin:
    return check(Origin, vars(config))


def records_of(config: EMPLConfig) -> Records:
    return check(Records, {name: value for name, value in vars(config).items() if value is not None})
