"""An adapter that PEFT holds: its contexts are parameters, which an optimiser and PEFT's loading change in place."""

import copy
from dataclasses import fields
from typing import Any

import torch
from peft import PeftModel, get_peft_model
from peft.tuners.tuners_utils import BaseTunerLayer
from torch import Tensor, nn
from transformers import PreTrainedModel

from ..adapter.adapter import Adapter
from ..adapter.model import AdaptedModel
from ..adapter.opening import check_base
from ..adapter.storage.config import EMPLConfig, origin_of, records_of
from ..adapter.storage.formats import CONTEXT_NAMES, DTYPES, Tensors, read_contexts
from ..adapter.storage.records import Origin
from ..backbones import Backbone, backbone_of
from ..backbones.loading import commit_of
from ..backbones.tuned import tower_of
from ..messages import warn
from ..prompts.context import Context
from ..prompts.kinds import LAYOUTS
from ..settings import SETTING_NAMES

#: What PEFT or its user may change in the config of a model.
CHANGEABLE = (*SETTING_NAMES, *(one.name for one in fields(Origin)))
#: Before so many, even a good learning rate may not have moved a context.
MIN_TRAINING_PASSES = 3


class EMPLLayer(nn.Module, BaseTunerLayer):
    """The token table, and the tensors of each adapter on it."""

    adapter_layer_names = CONTEXT_NAMES
    # Frozen parameters, not buffers: transformers' own `load_adapter` fills parameters only.
    other_param_names = (*(name for name in DTYPES if name not in CONTEXT_NAMES), "adapters")
    # Properties of PEFT's layer.
    weight: Tensor
    active_adapters: list[str]

    def __init__(self, base_layer: nn.Embedding) -> None:
        super().__init__()
        self.base_layer = base_layer
        self.adapters: dict[str, LiveModel] = {}
        for name in DTYPES:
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
        return {name: getattr(self, name)[adapter_name] for name in DTYPES if adapter_name in getattr(self, name)}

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


class LiveModel(AdaptedModel):
    def __init__(self, backbone: Backbone, layer: EMPLLayer, name: str, config: EMPLConfig) -> None:
        self.layer, self.name, self.config = layer, name, config
        self._records, self._read_from = records_of(config), None
        config._tower = tower_of(backbone.model)
        self._prepare(backbone, self._records.base.special_tokens, origin_of(config))
        self._training_passes = 0
        self._before_training: dict[str, Tensor] = {}

    @property
    def adapter(self) -> Adapter:
        """Its contexts share the parameters' memory. It is read again after a load or a change of settings."""
        tensors = self.layer.tensors(self.name)
        loads = [
            (one.data_ptr(), name in CONTEXT_NAMES or one.is_inference() or one._version)
            for name, one in tensors.items()
        ]
        if self._read_from != (source := ([getattr(self.config, name) for name in CHANGEABLE], loads)):
            with torch.inference_mode(False):
                super().store(Adapter.read(self.config, tensors, self.config._tower))
            self._read_from = copy.deepcopy(source)  # type: ignore[assignment]
        return self._adapter

    def store(self, adapter: Adapter) -> None:
        values, tensors = adapter.written()
        self.config.__dict__.update(values, _tower=adapter.tower)
        self.layer.set_tensors(self.name, tensors)
        self._records, self._read_from = records_of(self.config), None
        self._training_passes = 0

    def snapshot(self) -> Adapter:
        self.warn_if_unmoved()
        return super().snapshot()

    def count_training_pass(self) -> None:
        if not self._training_passes:
            self._before_training = {name: one.detach().to("cpu", copy=True) for name, one in self.parameters.items()}
        self._training_passes += 1

    def warn_if_unmoved(self) -> None:
        """Once: a learning rate that suits a LoRA leaves a context where it was."""
        if self._training_passes < MIN_TRAINING_PASSES:
            return
        for layout in LAYOUTS:
            if (before := self._before_training.get(layout.tensor_name)) is None:
                continue
            change = self.parameters[layout.tensor_name].detach().cpu() - before
            if change.any() and change[change != 0].square().mean().sqrt() < layout.least_change:
                self._before_training = {}
                warn(
                    "Training has hardly moved the prompt, so it answers as it did before. "
                    f"With Adam, use a learning rate of {layout.learning_rate}, far above a LoRA's."
                )

    def contexts(self) -> list[Context | None]:
        return read_contexts(self._records, self.layer.tensors(self.name))

    @property
    def parameters(self) -> dict[str, Tensor]:
        return {name: tensor for name, tensor in self.layer.tensors(self.name).items() if name in CONTEXT_NAMES}

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_adapter": None, "_heads": {}, "_read_from": None}  # a copy has tensors of its own


def active_model(model: nn.Module) -> LiveModel:
    layer = backbone_of(model).token_embedding
    if not isinstance(layer, EMPLLayer) or layer.active is None:
        raise ValueError("The model has no active prompt adapter; add one with `get_peft_model(model, EMPLConfig())`.")
    return layer.active


def attach(adapter: Adapter, base: PreTrainedModel, trainable: bool = False) -> PeftModel:
    """The base model with this adapter, as a `PeftModel`."""
    values, tensors = adapter.written()
    config = EMPLConfig(**values, inference_mode=not trainable)
    check_base(backbone_of(base), adapter.origin, records_of(config))
    # The weights match, but this may be a copy under another name. PEFT fills that in.
    config.base_model_name_or_path, config.revision = None, commit_of(base)
    model = get_peft_model(base, config)
    active_model(model).layer.set_tensors(model.active_adapter, tensors)
    return model.eval()
