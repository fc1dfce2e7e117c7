"""The text tower, computed with no wasted work. Features and gradients equal the stock model's.

The tower is cut in two before its last layer. Only the pooled position matters after that point, so the last layer
runs on that position alone, and the Langevin chain can run it again and again at little cost. Deep context cuts it
earlier, and runs several layers so.

The tower's own linear layers and norms are called, so an adapter on them, such as LoRA, counts. Attention is computed
here; a tower with any other kind runs its stock `forward` instead.
"""

import threading
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint
from torch.utils.hooks import RemovableHandle

from ..numerics import precise
from .base import Backbone

Embed = Callable[[Tensor], Tensor]


class NoTextTowerError(RuntimeError):
    """The model was loaded without the text tower's layers."""


class TextState(NamedTuple):
    """What the pooled position reads in the last few layers of a stock pass."""

    hidden: Tensor  # (texts, width): its own state on entering the first of them
    keys: Tensor  # (texts, layers, heads, length, head width)
    values: Tensor
    visible: Tensor  # (texts, length): the positions that it attends to, itself the last of them


def embed(table: Embed, context: Tensor, ids: Tensor) -> Tensor:
    """The token table, extended below zero: id −1−i stands for the i-th context token."""
    words = table(ids.clamp(min=0))
    learned = F.embedding((-1 - ids).clamp(min=0), context.flatten(0, -2))
    return torch.where(ids[..., None] < 0, learned.to(words.dtype), words)


def embedding_by(backbone: Backbone, embed: Callable[[], Tensor]) -> RemovableHandle:
    """Within this context, the stock tower reads these embeddings in place of its table's. Other threads do not."""
    caller = threading.get_ident()
    return backbone.token_embedding.register_forward_hook(
        lambda *_: embed() if threading.get_ident() == caller else None
    )


def encode(backbone: Backbone, ids: Tensor, pooled: Tensor, embed: Embed) -> Tensor:
    """Raw features, (texts, feature size), of framed token ids."""

    def features(ids: Tensor, pooled: Tensor) -> tuple[Tensor]:
        if not backbone.has_plain_attention:
            return (backbone.project(_stock_tower(backbone, ids, embed)[1][torch.arange(len(ids)), pooled]),)
        return (last_layer(backbone, _text_state(backbone, ids, pooled, embed, depth=1)),)

    return _in_chunks(features, backbone, ids, pooled)[0]


def text_state(backbone: Backbone, ids: Tensor, pooled: Tensor, embed: Embed, depth: int = 1) -> TextState:
    return TextState(*_in_chunks(partial(_text_state, backbone, embed=embed, depth=depth), backbone, ids, pooled))


def last_layer(backbone: Backbone, state: TextState) -> Tensor:
    """Raw features. `state.hidden` may have leading dimensions, such as one per image, that share the other fields."""
    layer, dtype = backbone.text_model.encoder.layers[-1], backbone.token_embedding.weight.dtype
    attention, hidden = layer.self_attn, state.hidden
    others = F.pad(state.visible[:, None, 1:], (0, 1))  # its own key and value follow `hidden`, which a chain moves

    normed = layer.layer_norm1(hidden.to(dtype))
    query, key, value = (
        project(normed).to(hidden.dtype).unflatten(-1, (attention.num_heads, -1))
        for project in (attention.q_proj, attention.k_proj, attention.v_proj)
    )
    to_others = torch.einsum("...thd,thld->...thl", query, state.keys[:, -1]).masked_fill(~others, -torch.inf)
    to_itself = (query * key).sum(-1, keepdim=True)
    weights = (torch.cat([to_others.to(hidden.dtype), to_itself], -1) * attention.scale).softmax(-1)
    attended = torch.einsum("...thl,thld->...thd", weights[..., :-1], state.values[:, -1]) + weights[..., -1:] * value

    hidden = hidden + attention.out_proj(attended.flatten(-2).to(dtype))
    hidden = hidden + layer.mlp(layer.layer_norm2(hidden.to(dtype)))
    return backbone.project(backbone.text_model.final_layer_norm(hidden.to(dtype))).to(hidden.dtype)


def _text_state(backbone: Backbone, ids: Tensor, pooled: Tensor, embed: Embed, depth: int) -> TextState:
    layers = list(backbone.text_model.encoder.layers)
    packing = _SharedPrefixes(ids, pooled) if backbone.causal and backbone.has_plain_attention else _AllPositions(ids)
    positions = torch.arange(ids.shape[1], device=ids.device).expand_as(ids)
    if backbone.has_plain_attention:
        hidden = embed(packing.pack(ids)) + backbone.text_model.embeddings.position_embedding(packing.pack(positions))
    else:
        hidden, layers = packing.pack(_stock_tower(backbone, ids, embed)[0]), layers[-1:]

    keys, values = [], []
    for remaining, layer in zip(range(len(layers), 0, -1), layers, strict=True):
        attention, normed = layer.self_attn, layer.layer_norm1(hidden)
        key, value = (
            project(normed).unflatten(-1, (attention.num_heads, -1)) for project in (attention.k_proj, attention.v_proj)
        )
        if remaining == depth:
            entering = packing.unpack(hidden)[positions == pooled[:, None]]
        if remaining <= depth:
            keys.append(packing.unpack(key).transpose(1, 2))
            values.append(packing.unpack(value).transpose(1, 2))
        if remaining > 1:
            query = attention.q_proj(normed).unflatten(-1, (attention.num_heads, -1))
            hidden = hidden + attention.out_proj(packing.attend(query * attention.scale, key, value).flatten(1))
            hidden = hidden + layer.mlp(layer.layer_norm2(hidden))
    return TextState(
        precise(entering), precise(torch.stack(keys, 1)), precise(torch.stack(values, 1)), positions <= pooled[:, None]
    )


def _stock_tower(backbone: Backbone, ids: Tensor, embed: Embed) -> tuple[Tensor, Tensor]:
    """Every position's state before the last layer, and after the final norm."""
    tower = backbone.text_model
    with embedding_by(backbone, lambda: embed(ids)):
        output = type(tower).forward(tower, ids.clamp(min=0), output_hidden_states=True, return_dict=True)
    return output.hidden_states[-2], output.last_hidden_state


class _AllPositions:
    """Converts between a (texts, length) grid and the flat list of tokens that the linear layers see."""

    def __init__(self, ids: Tensor) -> None:
        self.shape = ids.shape
        self.mask: Tensor | None = None

    def attend(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """Each is (tokens, heads, head width)."""
        # At these lengths plain products beat the fused kernel, whose backward pass is slow in bfloat16 on a CPU.
        query, key, value = (self.unpack(tensor).transpose(1, 2) for tensor in (query, key, value))
        scores = query @ key.mT
        if self.mask is not None:
            scores = scores + self.mask.to(scores.dtype)
        return self.pack((scores.softmax(-1) @ value).transpose(1, 2))

    def pack(self, grid: Tensor) -> Tensor:
        return grid.flatten(0, 1)

    def unpack(self, tokens: Tensor) -> Tensor:
        return tokens.unflatten(0, self.shape)


class _SharedPrefixes(_AllPositions):
    """In a causal tower, texts that begin alike have the same states that far. Keeps each once, and no padding."""

    def __init__(self, ids: Tensor, pooled: Tensor) -> None:
        super().__init__(ids)
        token_after: dict[tuple[int, int], int] = {}
        cell_of_token: list[int] = []
        token_of_cell: list[int] = []
        for row, last in zip(ids.tolist(), pooled.tolist(), strict=True):
            token = -1
            for position, token_id in enumerate(row):
                if position <= last:
                    token = token_after.setdefault((token, token_id), len(cell_of_token))
                    if token == len(cell_of_token):
                        cell_of_token.append(len(token_of_cell))
                token_of_cell.append(token)
        self.cell_of_token = torch.tensor(cell_of_token, device=ids.device)
        self.token_of_cell = torch.tensor(token_of_cell, device=ids.device)
        self.mask = torch.full((ids.shape[1], ids.shape[1]), -torch.inf, device=ids.device).triu(1)

    def pack(self, grid: Tensor) -> Tensor:
        return super().pack(grid).index_select(0, self.cell_of_token)

    def unpack(self, tokens: Tensor) -> Tensor:
        return super().unpack(tokens.index_select(0, self.token_of_cell))


def _in_chunks(
    compute: Callable[[Tensor, Tensor], tuple[Tensor, ...]], backbone: Backbone, ids: Tensor, pooled: Tensor
) -> tuple[Tensor, ...]:
    """Bound the memory: many texts go in chunks, which the backward pass computes again one by one."""
    if not backbone.text_model.encoder.layers:
        raise NoTextTowerError
    tokens_at_once = 3072 if backbone.device.type == "cpu" else 16384
    if ids.numel() <= tokens_at_once:
        return compute(ids, pooled)
    size = max(tokens_at_once // 2 // ids.shape[1], 1)
    run = partial(checkpoint, compute, use_reentrant=False) if torch.is_grad_enabled() else compute
    results: tuple[Tensor, ...] = ()
    for rows in (slice(start, start + size) for start in range(0, len(ids), size)):
        # Copied out at once: pieces kept between the chunks' freed activations would fragment the heap.
        pieces = run(ids[rows], pooled[rows])
        results = results or tuple(piece.new_empty(len(ids), *piece.shape[1:]) for piece in pieces)
        for result, piece in zip(results, pieces, strict=True):
            result[rows] = piece
    return results
