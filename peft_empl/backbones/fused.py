"""Linear layers on the oneDNN operators that `torch.compile` would choose, without its compiler or its wait."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn


class PackedLinear(nn.Module):
    """Its weight is laid out once and not on every call, and its bias and GELU cost no pass of their own."""

    def __init__(self, linear: nn.Linear, gelu: bool) -> None:
        super().__init__()
        self.packed, self.bias = torch.ops.mkldnn._reorder_linear_weight(linear.weight), linear.bias
        self.activation: tuple[str, list[float], str] = ("gelu", [], "tanh") if gelu else ("none", [], "")

    def forward(self, tokens: Tensor) -> Tensor:
        return torch.ops.mkldnn._linear_pointwise(tokens, self.packed, self.bias, *self.activation)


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
