from typing import Any

import torch
import torch.nn.functional as F
from peft.tuners.tuners_utils import BaseTunerLayer
from torch import Tensor, nn

from .tensors import NAMES, Tensors


class EMPLLayer(nn.Module, BaseTunerLayer):
    """The token table, extended below zero: id −1−i stands for the i-th context token."""

    adapter_layer_names = NAMES[:1]
    # Frozen parameters, not buffers: transformers' own `load_adapter` fills parameters only.
    other_param_names = (*NAMES[1:], "adapters")
    # Properties of PEFT's layer.
    weight: Tensor
    active_adapters: list[str]

    def __init__(self, base_layer: nn.Embedding) -> None:
        super().__init__()
        self.base_layer = base_layer
        self.adapters: dict[str, Any] = {}
        for name in NAMES:
            setattr(self, name, nn.ParameterDict())

    @property
    def num_embeddings(self) -> int:
        return self.base_layer.num_embeddings

    @property
    def embedding_dim(self) -> int:
        return self.base_layer.embedding_dim

    @property
    def active(self) -> Any | None:
        """The `Adapter` in use, if any."""
        names = [] if self.disable_adapters else [name for name in self.active_adapters if name in self.adapters]
        if len(names) > 1:
            raise ValueError(f"Only one prompt adapter can be active; combine {names} with `add_weighted_adapter`.")
        return self.adapters[names[0]] if names else None

    def tensors(self, adapter_name: str) -> Tensors:
        return {name: getattr(self, name)[adapter_name] for name in NAMES if adapter_name in getattr(self, name)}

    def set_tensors(self, adapter_name: str, tensors: Tensors) -> None:
        for name, tensor in tensors.items():
            trainable = name in self.adapter_layer_names
            getattr(self, name)[adapter_name] = nn.Parameter(tensor.to(self.weight.device), requires_grad=trainable)

    def embed(self, ids: Tensor, context: Tensor) -> Tensor:
        words = self.base_layer(ids.clamp(min=0))
        learned = F.embedding((-1 - ids).clamp(min=0), context.flatten(0, 1))
        return torch.where(ids[..., None] < 0, learned.to(words.dtype), words)

    def forward(self, ids: Tensor) -> Tensor:
        adapter = self.active
        return self.base_layer(ids) if adapter is None else self.embed(ids, adapter.context())

    def _move_adapter_to_device_of_base_layer(self, adapter_name: str, device: torch.device | None = None) -> None:
        # PEFT's version also casts to the base model's dtype, which would round the context.
        for tensor in self.tensors(adapter_name).values():
            if not tensor.is_meta:
                tensor.data = tensor.data.to(device or self.weight.device)
