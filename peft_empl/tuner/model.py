import copy
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import Any, ClassVar

import torch
from peft import PeftModel
from peft.tuners.tuners_utils import BaseTuner
from torch import Tensor, nn
from transformers import PreTrainedTokenizerBase

from ..adapter.changing.combining import Source, combine
from ..adapter.changing.learning import add_names
from ..adapter.opening import check_base, new_model
from ..adapter.parts import Part
from ..adapter.storage.config import EMPLConfig, origin_of, records_of
from ..adapter.storage.formats import DTYPES, SAVED_PREFIX, Tensors, by_short_name, checked_tensors, shapes, write_parts
from ..backbones import Backbone, backbone_of, check_whole
from ..backbones.loading import commit_of, find_tokenizer
from ..prompts.names import ClassList
from ..settings import checked_settings, warn_of_idle
from . import forward
from .live import EMPLLayer, LiveModel


class EMPLModel(BaseTuner):
    """The tuner that `get_peft_model` builds for an `EMPLConfig`."""

    prefix = "empl_"
    tuner_layer_cls = EMPLLayer
    target_module_mapping: ClassVar[dict[str, list[str]]] = {}

    def inject_adapter(self, model: nn.Module, adapter_name: str, *args: Any, **kwargs: Any) -> None:
        check_whole(base := backbone_of(model).model)
        # On CUDA, training would fetch activation kernels from the Hub, which may have no gradient.
        base.use_kernels = False
        # The copy records this model, so that the caller's config can serve another.
        self.peft_config[adapter_name] = copy.deepcopy(self.peft_config[adapter_name])
        super().inject_adapter(model, adapter_name, *args, **kwargs)

    def _create_and_replace(
        self, config: EMPLConfig, adapter_name: str, target: Any, target_name: str, parent: nn.Module, **_: Any
    ) -> None:
        backbone = backbone_of(self.model)
        layer = target if isinstance(target, EMPLLayer) else EMPLLayer(target)
        # The adapter keeps the tokenizer from here on, so that copies of the config stay small.
        tokenizer, config._tokenizer, is_new = config._tokenizer, None, config.base is None
        if is_new:
            config.base_model_name_or_path = config.base_model_name_or_path or self.model.name_or_path or None
            revision = config.revision or commit_of(self.model)
            tokenizer = tokenizer or find_tokenizer(config.base_model_name_or_path, revision)
        tensors = _new_tensors(backbone, config, tokenizer) if is_new else _tensors_to_load_into(backbone, config)
        layer.set_tensors(adapter_name, tensors)
        layer.adapters[adapter_name] = live = LiveModel(backbone, layer, adapter_name, config)
        if is_new or tokenizer is not None:
            live.text.tokenizer = tokenizer
        if layer is not target:
            setattr(parent, target_name, layer)
            forward.install(backbone)
            if backbone.is_dual:
                _name_outputs(backbone, config)

    def _enable_peft_forward_hooks(self, *_: object, **options: object) -> AbstractContextManager[None]:
        forward.refuse_adapter_names(options)  # PEFT takes it out of the arguments next
        return nullcontext()

    def add_weighted_adapter(
        self,
        adapters: Sequence[str],
        weights: Sequence[float] | None,
        adapter_name: str,
        combination_type: str = "statistics",
    ) -> None:
        """Add the composite of loaded adapters.

        Args:
            adapters: Their names.
            weights: One for each, as in `compose`.
            adapter_name: The composite's.
            combination_type: "statistics" or "linear", as `method` in `compose`.
        """
        if adapter_name in self.peft_config:
            raise ValueError(f"The model already has an adapter named {adapter_name!r}.")
        layer = backbone_of(self.model).token_embedding
        if missing := [name for name in adapters if name not in layer.adapters]:
            raise ValueError(f"The model has no adapter {missing[0]!r}; it has {list(layer.adapters)}.")
        sources = [Source(name, layer.adapters[name].snapshot()) for name in adapters]
        values, tensors = combine(sources, weights, combination_type).written()
        self.peft_config[adapter_name] = EMPLConfig(**values)
        self.inject_adapter(self.model, adapter_name)
        layer.set_tensors(adapter_name, tensors)

    def _check_merge_allowed(self) -> None:
        raise ValueError("A prompt changes no weight, so it cannot be merged. `unload()` gives the base model.")

    def _unload_and_optionally_merge(self, *args: Any, **kwargs: Any) -> nn.Module:
        model = super()._unload_and_optionally_merge(*args, **kwargs)
        forward.uninstall(backbone_of(model))
        return model

    @classmethod
    def _get_adapter_state_dict(
        cls, model: Any, config: EMPLConfig, adapter_name: str, *args: Any, **kwargs: Any
    ) -> dict[str, Tensor]:
        live = backbone_of(model).token_embedding.adapters[adapter_name]
        tensors = {name: one.detach().to("cpu", DTYPES[name]) for name, one in live.layer.tensors(adapter_name).items()}
        contexts = [replace(part, images=None) for part in live.snapshot().parts]
        tensors |= write_parts(contexts, live.adapter.base.width)[1]
        # Given a bare model, as transformers does, PEFT's keys have no prefix, and the caller adds it.
        prefix = SAVED_PREFIX if isinstance(model, PeftModel) else SAVED_PREFIX.removeprefix("base_model.model.")
        return {f"{prefix}{name}.{adapter_name}": tensor for name, tensor in tensors.items()}

    @classmethod
    def _remap_adapter_state_dict_for_load(
        cls, model: Any, config: EMPLConfig, adapter_name: str, state_dict: dict[str, Tensor]
    ) -> dict[str, Tensor]:
        # The layer's path differs between dual and text models, and PEFT passes over keys that match nothing.
        path, layer = next(found for found in model.named_modules() if isinstance(found[1], EMPLLayer))
        _check_same_images(adapter_name, layer.tensors(adapter_name), by_short_name(state_dict))
        tensors = checked_tensors(records_of(config), state_dict)
        return {f"{path}.{name}.{adapter_name}": tensor for name, tensor in tensors.items()}


def _new_tensors(backbone: Backbone, config: EMPLConfig, tokenizer: PreTrainedTokenizerBase | None) -> Tensors:
    """Of an untrained adapter. From here on the config holds its records, and the classes are among those."""
    warn_of_idle(settings := checked_settings(vars(config)))
    model = new_model(backbone, settings, origin_of(config), tokenizer)
    if config.classes is not None:
        add_names(model, settings.view, model.class_names(config.classes))
    values, tensors = model.adapter.written()
    config.__dict__.update(values, classes=None)
    return tensors


def _tensors_to_load_into(backbone: Backbone, config: EMPLConfig) -> Tensors:
    check_base(backbone, origin_of(config), records := records_of(config))
    with torch.random.fork_rng(devices=[]):
        untrained = [Part(None, "", (), one.context.untrained(backbone)) for one in records.parts if one.context]
    tensors = {name: torch.zeros(shape, dtype=DTYPES[name]) for name, shape in shapes(records).items()}
    return tensors | write_parts(untrained, records.base.width)[1]


def _name_outputs(backbone: Backbone, config: EMPLConfig) -> None:
    """Before the first `forward`, which keeps them in step. A product's pairs may be too many to list for nothing."""
    records = records_of(config)
    classes = ClassList(name for part in records.parts for name in part.classes)
    if classes.names and len({part.view for part in records.parts}) == 1:
        forward.name_outputs(backbone, [name.label for name in classes.names], records.multi_label)


def _check_same_images(name: str, present: Tensors, incoming: Tensors) -> None:
    """Loading into a name that exists keeps its config, whose classes must not meet another adapter's statistics."""
    ids, advice = present.get("empl_image_ids"), "Load it under a new name."
    if ids is None and "empl_image_ids" in incoming:
        raise ValueError(f"The adapter {name!r} exists, so it would take the context but no statistics. {advice}")
    if ids is not None and not ids.is_meta and ids.any():
        for key in present.keys() & {"empl_image_ids", "empl_image_classes", "empl_image_tags"}:
            if key not in incoming or not torch.equal(present[key].cpu(), incoming[key].cpu()):
                raise ValueError(f"The adapter {name!r} exists, and has counted other images or labels. {advice}")
