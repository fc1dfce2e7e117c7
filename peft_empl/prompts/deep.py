"""Deep context: learned keys and values that the pooled position reads in the last few layers.

The stock pass stays frozen, so it is run once for each text, and a step runs one position through a few layers.
Each part is a change from the frozen model, so parts combine by their sum.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Any, ClassVar, Literal, Self

import torch
from torch import Tensor

from ..backbones import Backbone, TokenId, TokenIds
from ..backbones.encoder import TextState, text_state
from ..bounds import within
from ..cache import digest
from ..numerics import precise, unit
from ..settings import INPUT_TOKEN_SETTINGS, PRESETS, Settings
from .context import Context, Framed, Names
from .encoder import TextEncoder

KEY_STD = 0.3
TEXTS_AT_ONCE = 64


@dataclass(frozen=True)
class DeepLayout:
    kind: Literal["deep"]
    layers: Annotated[int, within(1, 128)]
    tokens: Annotated[int, within(1, 512)]
    #: The fixed words before the name.
    opening_ids: tuple[TokenId, ...]

    prompts: ClassVar[int] = 1
    tensor_name: ClassVar[str] = "empl_deep_context"
    learning_rate: ClassVar[float] = 0.1
    least_change: ClassVar[float] = 0.04
    must_agree: ClassVar[dict[str, Any]] = {}

    @classmethod
    def of_settings(cls, backbone: Backbone, settings: Settings, prefix: TokenIds, init: TokenIds) -> Self:
        for name in INPUT_TOKEN_SETTINGS:
            if getattr(settings, name) != getattr(Settings, name):
                raise ValueError(f"`{name}` is a setting of input tokens, so it cannot be used with deep context.")
        layers, tokens = (getattr(settings, name) or PRESETS["deep"][name] for name in ("deep_layers", "deep_tokens"))
        return cls("deep", min(layers, len(backbone.text_model.encoder.layers) or layers), tokens, (*prefix, *init))

    @property
    def length(self) -> int:
        return len(self.opening_ids)

    @property
    def settings(self) -> dict[str, Any]:
        return {"deep_layers": self.layers, "deep_tokens": self.tokens}

    def saved_shape(self, width: int) -> tuple[int, ...]:
        return (self.layers * self.tokens, 2, width)

    def check_fits(self, backbone: Backbone) -> None:
        if 0 < (depth := len(backbone.text_model.encoder.layers)) < self.layers:
            raise ValueError(f"The adapter's deep context has {self.layers} layers, but the text tower has {depth}.")
        if not backbone.has_plain_attention:
            raise ValueError("Deep context needs the text tower's stock attention; use input tokens with this model.")

    def untrained(self, backbone: Backbone) -> "DeepContext":
        """The values start at zero, where the feature is exactly the frozen one."""
        shape = (self.layers, self.tokens, backbone.token_table.weight.shape[1])
        keys = KEY_STD * torch.randn(shape, generator=torch.Generator().manual_seed(0))
        return self.context(torch.stack([keys, torch.zeros(shape)], 2))

    def context(self, saved: Tensor) -> "DeepContext":
        return DeepContext(self, (saved.view(self.layers, self.tokens, 2, -1),), (1.0,))


@dataclass(frozen=True, eq=False)
class DeepContext(Context):
    layout: DeepLayout
    #: For each part, (layers, tokens, 2, width): its keys, then its values. With no part, this is the frozen model.
    tensors: tuple[Tensor, ...]
    weights: tuple[float, ...]
    inputs: Context | None = None
    #: Keep the stock passes even with no gradient, as training follows.
    is_preparing: bool = False

    max_unseen_names = 32  # each new name costs a stock pass, which is several steps' worth

    @classmethod
    def combine(cls, contexts: Sequence["DeepContext"], weights: Sequence[float], inputs: Context | None) -> Self:
        depth, opening = max(one.layout.layers for one in contexts), min(one.opening for one in contexts)
        layout = DeepLayout("deep", depth, max(one.layout.tokens for one in contexts), opening)
        return cls(layout, tuple(one.tensors[0] for one in contexts), tuple(weights), inputs)

    @property
    def is_untrained(self) -> bool:
        return self.inputs is None and not any(part[:, :, 1].any() for part in self.tensors)

    @property
    def key(self) -> str:
        return digest([super().key, str(self.weights), self.inputs.key if self.inputs else ""])

    def is_plain_text(self, encoder: TextEncoder, opening: TokenIds) -> bool:
        return self.is_untrained and opening == self.opening

    def encode(self, encoder: TextEncoder, names: Names, prompts: Sequence[int] = ()) -> Tensor:
        with torch.autocast(encoder.backbone.device.type, enabled=False):
            features = encoder.backbone.project(self.pooled_states(encoder, names, prompts))
        return unit(features).unflatten(0, (len(names), -1))

    def prepare(self, encoder: TextEncoder, names: Names) -> None:
        """The frozen features follow from the pass that the steps will keep, which spares a second one."""
        if self.inputs is None:
            frozen = replace(self, tensors=(), weights=(), is_preparing=True)
            encoder.remembered(str(self.opening), names, lambda new: frozen.encode(encoder, new)[:, 0], set(names))

    def pooled_states(self, encoder: TextEncoder, names: Names, prompts: Sequence[int] = ()) -> Tensor:
        chunks = (names[start : start + TEXTS_AT_ONCE] for start in range(0, len(names), TEXTS_AT_ONCE))
        states = (self.before_last_layer(encoder, chunk, prompts) for chunk in chunks)
        return torch.cat([self._last_state(encoder.backbone, state, self.last_layer_tensors) for state in states])

    def before_last_layer(self, encoder: TextEncoder, names: Names, prompts: Sequence[int] = ()) -> TextState:
        with torch.autocast(encoder.backbone.device.type, enabled=False):  # so few tokens gain nothing from it
            state = self._stock_pass(encoder, names, prompts)
            for index in range(-self.layout.layers, -1):
                parts = zip(self.weights, self.tensors, strict=True)
                in_layer = [(weight, part[index]) for weight, part in parts if len(part) >= -index]
                state = state._replace(hidden=_layer(encoder.backbone, index, state, in_layer))
        return state._replace(keys=state.keys[:, -1:], values=state.values[:, -1:])

    @property
    def last_layer_tensors(self) -> tuple[Tensor, ...]:
        return tuple(part[-1] for part in self.tensors)

    def last_layer(self, encoder: TextEncoder, state: TextState, *tensors: Tensor) -> Tensor:
        with torch.autocast(encoder.backbone.device.type, enabled=False):
            return unit(encoder.backbone.project(self._last_state(encoder.backbone, state, tensors)))

    def frame(self, encoder: TextEncoder, names: Names, prompts: Sequence[int] = (), min_length: int = 0) -> Framed:
        if self.inputs:
            return self.inputs.frame(encoder, names, prompts, min_length)
        texts = [(*self.opening, *name) for name in names]
        return *encoder.backbone.frame(texts, encoder.special, min_length), encoder.backbone.token_table

    def _stock_pass(self, encoder: TextEncoder, names: Names, prompts: Sequence[int]) -> TextState:
        if self.inputs:
            return text_state(encoder.backbone, *self.inputs.frame(encoder, names, prompts), self.layout.layers)
        learns = any(getattr(one, "requires_grad", False) for one in (*self.tensors, *self.weights))
        keep = self.is_preparing or (learns and torch.is_grad_enabled())
        return encoder.kept_pass([(*self.opening, *name) for name in names], self.layout.layers, keep)

    def _last_state(self, backbone: Backbone, state: TextState, tensors: Sequence[Tensor]) -> Tensor:
        hidden = _layer(backbone, -1, state, list(zip(self.weights, tensors, strict=True)))
        return backbone.text_model.final_layer_norm(hidden.to(backbone.token_table.weight.dtype))


def _layer(backbone: Backbone, index: int, state: TextState, parts: Sequence[tuple[float, Tensor]]) -> Tensor:
    """A stock layer on the pooled position, with each head's `softmax(q Kᵀ) V + Σ w · softmax(q K_pᵀ) V_p`."""
    layer, dtype = backbone.text_model.encoder.layers[index], backbone.token_table.weight.dtype
    attention, hidden = layer.self_attn, state.hidden
    query = attention.scale * precise(attention.q_proj(layer.layer_norm1(hidden.to(dtype))))
    query = query.unflatten(-1, (attention.num_heads, -1))

    scores = torch.einsum("...thd,thld->...thl", query, state.keys[:, index])
    shares = scores.masked_fill(~state.visible[:, None], -torch.inf).softmax(-1)
    attended = torch.einsum("...thl,thld->...thd", shares, state.values[:, index])
    for weight, learned in parts:
        keys, values = learned.to(query).unflatten(-1, (attention.num_heads, -1)).unbind(1)
        shares = torch.einsum("...hd,khd->...hk", query, keys).softmax(-1)
        attended = attended + weight * torch.einsum("...hk,khd->...hd", shares, values)

    hidden = hidden + attention.out_proj(attended.flatten(-2).to(dtype))
    return hidden + layer.mlp(layer.layer_norm2(hidden.to(dtype)))
