"""An adapter that PEFT holds. Its config and its layer's tensors are the saved form of its state."""

from dataclasses import replace
from typing import Any

import torch

from ..adapter.formats import CONTEXT, read, write
from ..adapter.model import Adapter
from ..adapter.state import AdapterState
from ..backbones import Backbone, backbone_of
from .config import EMPLConfig
from .layer import EMPLLayer

#: Replaced whole when they change, and too long to compare at every call.
LONG_RECORDS = ("base", "parts", "sampling_ids", "recipes")


class LiveAdapter(Adapter):
    def __init__(self, backbone: Backbone, layer: EMPLLayer, name: str, config: EMPLConfig) -> None:
        super().__init__(backbone)
        self.layer, self.name, self.config = layer, name, config
        self._stamp: object = None

    @property
    def state(self) -> AdapterState:
        """Read again after PEFT or the user has changed the config or loaded tensors."""
        tensors = self.layer.tensors(self.name)
        stamp = (
            [
                list(value) if isinstance(value, list) else value
                for key, value in vars(self.config).items()
                if key not in LONG_RECORDS
            ],
            [id(getattr(self.config, key)) for key in LONG_RECORDS],
            # An optimiser changes the context in place, and the state holds that very tensor.
            [
                id(one) if name == CONTEXT else (one.data_ptr(), one.is_inference() or one._version)
                for name, one in tensors.items()
            ],
        )
        if self._state is None or stamp != self._stamp:
            with torch.inference_mode(False):
                self._state, self._stamp = read(vars(self.config), tensors), stamp
        return self._state

    def store(self, state: AdapterState) -> None:
        values, tensors = write(state)
        for name, value in values.items():
            setattr(self.config, name, value)
        self.layer.set_tensors(self.name, tensors)
        self._state = None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_state": None}  # a copy has tensors of its own


def snapshot(adapter: Adapter) -> AdapterState:
    """The state apart from the model, with its contexts projected, as a file holds them."""
    base, state = type(adapter.backbone.model), adapter.state
    origin = replace(state.origin, auto_mapping={"base_model_class": base.__name__, "parent_library": base.__module__})
    return replace(state, origin=origin, contexts=adapter.project(state.contexts.detach().float()).to("cpu", copy=True))


def active_adapter(model: Any) -> LiveAdapter:
    layer = backbone_of(model).token_embedding
    if not isinstance(layer, EMPLLayer) or layer.active is None:
        raise ValueError("The model has no active prompt adapter; add one with `get_peft_model(model, EMPLConfig())`.")
    return layer.active
