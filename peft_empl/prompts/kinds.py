"""The kinds of context, and how those of several parts become one."""

from collections.abc import Iterable, Sequence
from typing import Annotated, Any

from pydantic import Field
from transformers import PreTrainedTokenizerBase

from ..backbones import Backbone, SpecialTokens, TokenIds
from ..backbones.loading import tokenize
from ..messages import warn
from ..settings import Settings
from .context import Context
from .deep import DeepContext, DeepLayout
from .tokens import InputTokens, TokenLayout

Layout = Annotated[TokenLayout | DeepLayout, Field(discriminator="kind")]
LAYOUTS = (TokenLayout, DeepLayout)
TENSOR_NAMES = tuple(layout.tensor_name for layout in LAYOUTS)
TITLES = {"tokens": "input tokens", "deep": "deep context"}


def has_input_tokens(contexts: Iterable[Context | None]) -> bool:
    return any(isinstance(context, InputTokens) for context in contexts)


def new_context(
    backbone: Backbone, settings: Settings, special: SpecialTokens, tokenizer: PreTrainedTokenizerBase | None
) -> Context:
    prefix: TokenIds = ()
    init: TokenIds = ()
    if tokenizer is not None:
        (prefix,) = tokenize(tokenizer, [settings.prefix_text or ""], opening=True)
        (init,) = tokenize(tokenizer, [settings.init_text or ""], opening=not prefix)
    elif settings.prefix_text:
        raise ValueError("`prefix_text` needs a tokenizer, and none was found: pass `EMPLConfig(tokenizer=...)`.")
    elif settings.init_text:
        warn("The base model has no tokenizer, so `init_text` is not used. Pass `EMPLConfig(tokenizer=...)`.")
    layout = (DeepLayout if settings.is_deep else TokenLayout).of_settings(backbone, settings, prefix, init)
    check_fits(layout, backbone, special)
    return layout.untrained(backbone)


def check_fits(layout: Layout, backbone: Backbone, special: SpecialTokens) -> None:
    if layout.length >= (limit := backbone.max_text_tokens(special)):
        raise ValueError(
            f"A prompt of {layout.length} tokens leaves no room for a class name: the model reads {limit}."
        )
    layout.check_fits(backbone)


def scaled_weights(contexts: Sequence[Context | None], weights: Sequence[float]) -> list[float]:
    """Input tokens alone are averaged, so theirs sum to 1. Otherwise those above zero have a mean of 1."""
    weights = [weight if context else 0.0 for context, weight in zip(contexts, weights, strict=True)]
    total = sum(map(bool, weights)) if any(isinstance(context, DeepContext) for context in contexts) else 1
    whole = sum(sorted(weights)) or 1  # sorted, so that the order of the parts cannot change its rounding
    return [weight / whole * total for weight in weights]


def combine(contexts: Sequence[Context | None], weights: Sequence[Any], opening: TokenIds) -> Context:
    """Deep parts are read on top of the mean of any input tokens. With no context, it is the words of `opening`.

    The weights are numbers, or tensors of one number that want a gradient.
    """
    weighted = [pair for pair in zip(contexts, scaled_weights(contexts, weights), strict=True) if pair[1]]
    tokens = {context: weight for context, weight in weighted if isinstance(context, InputTokens)}
    deep = {context: weight for context, weight in weighted if isinstance(context, DeepContext)}
    inputs = InputTokens.combine(list(tokens), list(tokens.values())) if tokens else None
    if deep:
        return DeepContext.combine(list(deep), list(deep.values()), inputs)
    return inputs or DeepContext(DeepLayout("deep", 1, 1, opening), (), ())
