"""Faster forms of a block's layers on a CPU, as `torch.compile` would give, without its compiler or its wait."""

import math
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn


class PackedLinear(nn.Module):
    """On oneDNN. Its weight is laid out once, not on every call, and its bias and GELU cost no pass of their own."""

    def __init__(self, linear: nn.Linear, gelu: bool) -> None:
        super().__init__()
        self.packed, self.bias = torch.ops.mkldnn._reorder_linear_weight(linear.weight), linear.bias
        self.activation: tuple[str, list[float], str] = ("gelu", [], "tanh") if gelu else ("none", [], "")

    def forward(self, tokens: Tensor) -> Tensor:
        return torch.ops.mkldnn._linear_pointwise(tokens, self.packed, self.bias, *self.activation)


class SigmoidGelu(nn.Module):
    """GELU's tanh form, by (1 + tanh z) / 2 = sigmoid 2z: torch's sigmoid is much the faster. It works in place."""

    SLOPE = 2 * math.sqrt(2 / math.pi)

    def forward(self, batch: Tensor) -> Tensor:
        for tokens in batch:  # one image's stay in the CPU's cache
            tokens *= tokens.square().mul_(0.044715 * self.SLOPE).add_(self.SLOPE).mul_(tokens).sigmoid_()
        return batch


def speed_up_gelu(blocks: Iterable[Any], activation: str) -> None:
    """In place, for float32, where oneDNN's layers are slower than torch's own."""
    for block in blocks if activation == "gelu_pytorch_tanh" else ():
        block.mlp.activation_fn = SigmoidGelu()


def fuses_bfloat16() -> bool:
    return torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported()


def fuse(blocks: Iterable[Any], activation: str) -> None:
    """In place. A layer of any other kind, such as one with a LoRA, stays as it is."""
    for block in blocks:
        for parent in (block.self_attn, block.mlp):
            for name, layer in parent.named_children():
                if type(layer) is nn.Linear:
                    if gelu := name == "fc1" and activation == "gelu_pytorch_tanh":
                        parent.activation_fn = nn.Identity()
                    setattr(parent, name, PackedLinear(layer, gelu))
