"""The settings of an adapter. The help beside each goes into `EMPLConfig`'s docstring and `train --help`."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from string import Formatter
from typing import Annotated, Any, Literal

from .bounds import Flag, Weight, check, within
from .messages import warn

MAX_CLASSES = 100_000
MAX_SAMPLES = 1000
DEFAULT_ANCHOR_WEIGHT = 2.0
#: Settings that deep context does not have.
INPUT_TOKEN_SETTINGS = (
    *("num_virtual_tokens", "num_prompts", "class_position", "vocab_energy", "learner", "context_dropout"),
)

Count = Annotated[int, within(1, 1024)]
Length = Annotated[int, within(1, 512)]


def _setting(default: object, help: str) -> Any:
    return field(default=default, metadata={"help": help})


@dataclass
class Settings:
    # The prompt
    init_text: str | None = _setting("a photo of a", "The words before the name, from which input tokens start.")
    num_virtual_tokens: Length | None = _setting(None, "How many input tokens are learned. Unset: `init_text`'s, or 4.")
    prefix_text: str | None = _setting(None, "Fixed words before those of `init_text`.")
    class_position: Literal["end", "middle", "front", "mixed"] = _setting("end", "The name's place among the tokens.")
    num_prompts: Count = _setting(1, "How many sets of input tokens are learned. Their features are averaged.")
    vocab_energy: Annotated[float, within(1e-6, 1)] | None = _setting(
        None, "The share of the vocabulary's spectrum in which input tokens must stay. Unset: no projector."
    )
    deep_layers: Annotated[int, within(1, 128)] | None = _setting(
        None, "With this or `deep_tokens`, the context is deep: learned keys and values in so many last layers."
    )
    deep_tokens: Length | None = _setting(None, "How many keys and values each of those layers learns.")
    view: str = _setting("label", "Which attribute the adapter predicts. Different views compose to a product.")

    # The base learner
    learner: Literal["coop", "proda"] = _setting("coop", "The task's loss: CoOp's, or ProDA's for several prompts.")
    prompts_per_step: Count | None = _setting(4, "Prompts drawn for a step. None: all.")
    classes_per_step: Annotated[int, within(2, MAX_CLASSES)] | None = _setting(
        32, "Classes drawn for a step. None: all, for the exact gradient."
    )
    context_dropout: Annotated[float, within(0, 0.99)] = _setting(0.0, "Dropout on the input tokens' elements.")

    # EMPL
    num_unseen: Annotated[int, within(0, 1024)] = _setting(
        4, "Names that are no class, drawn to join a step's softmax."
    )
    unseen_words: list[str] | None = _setting(None, "The names to draw them from. Unset: the bundled nouns.")
    excluded_words: list[str] = field(default_factory=list, metadata={"help": "Names never to draw."})
    empl_weight: Weight = _setting(0.01, "The weight of EMPL's energy; 0 turns it off.")
    energy_temperature: Annotated[float, within(1e-6, 1e6)] = _setting(1.0, "Divides the logits inside the energy.")
    chain_steps: Annotated[int, within(1, 1000)] = _setting(
        3, "Steps of the Langevin chain that the energy is taken on."
    )
    chain_step_size: Weight = _setting(2.0, "The size of each of the chain's steps.")
    chain_noise: Weight = _setting(1e-3, "The standard deviation of the chain's noise.")
    chain_images: Annotated[int, within(1, 4096)] = _setting(8, "Images of a step on which the chain runs.")
    chain_moves: Literal["all", "unseen"] = _setting("all", "Whose hidden states the chain moves in training.")
    second_order: Flag = _setting(True, "Whether the chain's gradient keeps its Hessian terms.")
    prediction_samples: Annotated[int, within(0, MAX_SAMPLES)] = _setting(
        0, "Prompts sampled for each image and class when predicting."
    )

    # Prompt Algebra's regularisers
    regularizer: Literal["class_agnostic", "multi_view"] | None = _setting(None, "One of Prompt Algebra's two.")
    regularizer_words: list[str] | None = _setting(None, "The regulariser's support words, or the other view's labels.")
    regularizer_weight: Weight = _setting(1.0, "The regulariser's weight in the loss.")
    regularizer_samples: Annotated[int, within(2, 1024)] = _setting(4, "The other view's labels drawn for a step.")
    pair_template: str | None = _setting(None, 'The text of a pair of views, such as "{color} coloured {object}".')

    # KgCoOp's anchor loss
    frozen_pull: Weight | None = _setting(
        None,
        "The weight of the anchor loss, which holds each text feature near the frozen model's. "
        "Unset: 2, or 0 where `empl_weight` and `num_unseen` are both 0.",
    )

    @property
    def is_deep(self) -> bool:
        return bool(self.deep_layers or self.deep_tokens)

    @property
    def anchor_weight(self) -> float:
        """Turning EMPL off gives plain CoOp, unless the anchor loss is asked for."""
        if self.frozen_pull is not None:
            return self.frozen_pull
        return DEFAULT_ANCHOR_WEIGHT if self.empl_weight or self.num_unseen else 0.0


HELP = {setting.name: setting.metadata["help"] for setting in fields(Settings)}
SETTING_NAMES = tuple(HELP)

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
        "empl_weight": 0.1,
        "energy_temperature": 1.0,
        "chain_steps": 25,
        "chain_step_size": 0.05,  # the paper's 2 over the length of SigLIP's state; at 2, nothing is learned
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
        "regularizer_weight": 0.1,
    },
}


def preset(name: str, **changes: Any) -> dict[str, Any]:
    if name not in PRESETS:
        raise ValueError(f"There is no preset {name!r}; choose from {', '.join(PRESETS)}.")
    return changed(PRESETS[name], changes)


def changed(values: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """EMPL's energy is that of the unseen names, so a weight for it brings them along."""
    needs_names = changes.get("empl_weight") and not values.get("num_unseen")
    return {**values, **({"num_unseen": Settings.num_unseen} if needs_names else {}), **changes}


def warn_of_idle(settings: Settings, before: Settings | None = None) -> None:
    """Of each setting that differs from its preset's, or from what it was `before`, and can have no effect."""
    before = before or _nearest_preset(settings)
    has_energy = settings.empl_weight and settings.num_unseen
    of_sampling = ("energy_temperature", "chain_step_size", "chain_noise")
    of_energy = ("chain_steps", "chain_images", "chain_moves", "second_order")
    rules = [
        (("empl_weight",), settings.num_unseen or not settings.empl_weight, "`num_unseen`"),
        (("unseen_words", "excluded_words"), settings.num_unseen or settings.prediction_samples, "`num_unseen`"),
        (of_sampling, has_energy or settings.prediction_samples, "`empl_weight` and `num_unseen`"),
        (of_energy, has_energy, "`empl_weight` and `num_unseen`"),
        (("learner", "prompts_per_step"), settings.num_prompts > 1, "`num_prompts` above 1"),
        (("regularizer_words", "regularizer_weight"), settings.regularizer, "a `regularizer`"),
        (("regularizer_samples",), settings.regularizer == "multi_view", "the multi-view regulariser"),
    ]
    for names, is_used, needed in rules:
        for name in names:
            if not is_used and getattr(settings, name) != getattr(before, name):
                warn(f"`{name}` has no effect on training without {needed}.")


def _nearest_preset(settings: Settings) -> Settings:
    """A config does not record which it came from."""
    presets = (Settings(**values) for values in PRESETS.values())
    return max(presets, key=lambda one: sum(getattr(one, name) == getattr(settings, name) for name in SETTING_NAMES))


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
