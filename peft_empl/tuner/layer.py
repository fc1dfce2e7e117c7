from typing import TYPE_CHECKING

import torch
from peft.tuners.tuners_utils import BaseTunerLayer
from torch import Tensor, nn

from ..adapter.storage.formats import CONTEXT_NAMES, DTYPES, Tensors

if TYPE_CHECKING:
    from .live import LiveModel

NAMES = tuple(DTYPES)


class EMPLLayer(nn.Module, BaseTunerLayer):
    """The token table, and the tensors of each adapter on it."""

    adapter_layer_names = CONTEXT_NAMES
    # Frozen parameters, not buffers: transformers' own `load_adapter` fills parameters only.
    other_param_names = (*(name for name in NAMES if name not in CONTEXT_NAMES), "adapters")
    # Properties of PEFT's layer.
    weight: Tensor
    active_adapters: list[str]

    def __init__(self, base_layer: nn.Embedding) -> None:
        super().__init__()
        self.base_layer = base_layer
        self.adapters: dict[str, LiveModel] = {}
        for name in NAMES:
            setattr(self, name, nn.ParameterDict())

    @property
    def num_embeddings(self) -> int:
        return self.base_layer.num_embeddings

    @property
    def embedding_dim(self) -> int:
        return self.base_layer.embedding_dim

    @property
    def active(self) -> "LiveModel | None":
        names = [] if self.disable_adapters else [name for name in self.active_adapters if name in self.adapters]
        if len(names) > 1:
            raise ValueError(f"Only one prompt adapter can be active; combine {names} with `add_weighted_adapter`.")
        return self.adapters[names[0]] if names else None

    def tensors(self, adapter_name: str) -> Tensors:
        return {name: getattr(self, name)[adapter_name] for name in NAMES if adapter_name in getattr(self, name)}

    def set_tensors(self, adapter_name: str, tensors: Tensors) -> None:
        """Any others go. A context of the present shape stays that parameter, as an optimiser may hold it."""
        present = self.tensors(adapter_name)
        contexts = [present[name] for name in CONTEXT_NAMES if name in present]
        trainable = not contexts or any(context.requires_grad for context in contexts)
        for name in present.keys() - tensors.keys():
            del getattr(self, name)[adapter_name]
        for name, tensor in tensors.items():
            if name in CONTEXT_NAMES and name in present and present[name].shape == tensor.shape:
                present[name].data.copy_(tensor)
            else:
                copy = tensor.detach().to(self.weight.device, copy=True)
                getattr(self, name)[adapter_name] = nn.Parameter(copy, trainable and name in CONTEXT_NAMES)

    def forward(self, ids: Tensor) -> Tensor:
        return self.base_layer(ids)

    def _move_adapter_to_device_of_base_layer(self, adapter_name: str, device: torch.device | None = None) -> None:
        # PEFT's version also casts to the base model's dtype, which would round the context.
        for tensor in self.tensors(adapter_name).values():
            if not tensor.is_meta:
                tensor.data = tensor.data.to(device or self.weight.device)
