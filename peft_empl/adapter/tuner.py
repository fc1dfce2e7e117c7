import copy
from collections.abc import Sequence
from typing import Any, ClassVar

from peft.tuners.tuners_utils import BaseTuner
from torch import Tensor, nn

from ..backbones import backbone_of
from ..backbones.loading import find_tokenizer
from . import forward
from .attaching import check_base, initial_tensors, record_base
from .combining import Source, combine
from .config import EMPLConfig
from .layer import EMPLLayer
from .prompts import Adapter
from .tensors import SAVED_PREFIX, Tensors, checked
from .unseen import record_sampling_names
from .validation import check_config


class EMPLModel(BaseTuner):
    """The tuner that `get_peft_model` builds for an `EMPLConfig`."""

    prefix = "empl_"
    tuner_layer_cls = EMPLLayer
    target_module_mapping: ClassVar[dict[str, list[str]]] = {}

    def inject_adapter(self, model: nn.Module, adapter_name: str, *args: Any, **kwargs: Any) -> None:
        backbone_of(model)  # refuses another family by name
        # The copy records this model, so that the caller's config can serve another.
        self.peft_config[adapter_name] = copy.deepcopy(self.peft_config[adapter_name])
        super().inject_adapter(model, adapter_name, *args, **kwargs)

    def _create_and_replace(
        self, config: EMPLConfig, adapter_name: str, target: Any, target_name: str, parent: nn.Module, **_: Any
    ) -> None:
        check_config(config)
        backbone = backbone_of(self.model)
        layer = target if isinstance(target, EMPLLayer) else EMPLLayer(target)
        adapter = Adapter(backbone, layer, adapter_name, config)
        if config.base is None:
            config.base_model_name_or_path = config.base_model_name_or_path or self.model.name_or_path or None
            adapter.tokenizer = find_tokenizer(config.base_model_name_or_path, config.revision)
            record_base(config, backbone, adapter.tokenizer)
            record_sampling_names(adapter, [])
        else:
            check_base(config, backbone)

        layer.set_tensors(adapter_name, initial_tensors(config, layer.weight))
        layer.adapters[adapter_name] = adapter
        if layer is not target:
            setattr(parent, target_name, layer)
            forward.install(backbone)

    def add_weighted_adapter(
        self,
        adapters: Sequence[str],
        weights: Sequence[float] | None,
        adapter_name: str,
        combination_type: str = "statistics",
    ) -> None:
        """Add the composite of loaded adapters. `combination_type` is "statistics" or "linear", as in `compose`."""
        if adapter_name in self.peft_config:
            raise ValueError(f"The model already has an adapter named {adapter_name!r}.")
        layer = backbone_of(self.model).token_embedding
        if missing := [name for name in adapters if name not in layer.adapters]:
            raise ValueError(f"The model has no adapter {missing[0]!r}; it has {list(layer.adapters)}.")
        sources = [Source(name, self.peft_config[name], saved_tensors(layer.adapters[name])) for name in adapters]
        self.peft_config[adapter_name], tensors = combine(sources, weights, combination_type)
        self.inject_adapter(self.model, adapter_name)
        for name, parameter in layer.tensors(adapter_name).items():
            parameter.data.copy_(tensors[name])

    def _check_merge_allowed(self) -> None:
        raise ValueError("A prompt adds tokens, not weights, so it cannot be merged. `unload()` gives the base model.")

    def _unload_and_optionally_merge(self, *args: Any, **kwargs: Any) -> nn.Module:
        model = super()._unload_and_optionally_merge(*args, **kwargs)
        forward.uninstall(backbone_of(model))
        return model

    @classmethod
    def _get_adapter_state_dict(
        cls, model: Any, config: EMPLConfig, adapter_name: str, *args: Any, **kwargs: Any
    ) -> dict[str, Tensor]:
        tensors = saved_tensors(backbone_of(model).token_embedding.adapters[adapter_name])
        return {f"{SAVED_PREFIX}{name}.{adapter_name}": tensor for name, tensor in tensors.items()}

    @classmethod
    def _remap_adapter_state_dict_for_load(
        cls, model: Any, config: EMPLConfig, adapter_name: str, state_dict: dict[str, Tensor]
    ) -> dict[str, Tensor]:
        # The layer's path differs between dual and text models, and PEFT passes over keys that match nothing.
        path = next(path for path, module in model.named_modules() if isinstance(module, EMPLLayer))
        return {f"{path}.{name}.{adapter_name}": tensor for name, tensor in checked(config, state_dict).items()}


def saved_tensors(adapter: Adapter) -> Tensors:
    """The adapter's tensors as a file holds them: the contexts projected, all on the CPU."""
    tensors = {name: tensor.detach() for name, tensor in adapter.tensors.items()}
    tensors["empl_context"] = adapter.project(tensors["empl_context"].float())
    return {name: (tensor.float() if tensor.is_floating_point() else tensor).cpu() for name, tensor in tensors.items()}
