"""All that differs between model families. A new family is one `Backbone` subclass, listed in `FAMILIES`."""

from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel

from .base import Backbone, SpecialTokens, TokenId, TokenIds
from .families import ClipBackbone, SiglipBackbone

FAMILIES: list[type[Backbone]] = [ClipBackbone, SiglipBackbone]


def family_of(config: PreTrainedConfig) -> type[Backbone]:
    model_type = getattr(config, "model_type", None)
    for family in FAMILIES:
        if model_type in family.model_types:
            return family
    raise ValueError(f"peft-empl works with CLIP and SigLIP models, not with a model of type {model_type!r}.")


def backbone_of(model: PreTrainedModel) -> Backbone:
    """The backbone of a dual or text model, bare or wrapped by PEFT."""
    bare: nn.Module = model.get_base_model() if hasattr(model, "get_base_model") else model
    backbone = family_of(getattr(bare, "config", None))(bare)
    if not hasattr(backbone.text_model, "embeddings"):
        raise ValueError(f"A {type(bare).__name__} has no text tower; load the base model with `AutoModel`.")
    return backbone


def check_whole(model: PreTrainedModel) -> None:
    """Prompts are computed from the tower's own weights, and a base model is recognised by them."""
    if getattr(model, "is_quantized", False) or getattr(model.config, "quantization_config", None):
        raise ValueError("The base model is quantised; load it in float32, bfloat16 or float16.")
    places = set(map(str, getattr(model, "hf_device_map", {}).values()))
    if len(places) > 1 or "disk" in places or any(weight.is_meta for weight in model.parameters()):
        raise ValueError("The base model is offloaded or spread over devices; load it whole on one device.")


__all__ = ["Backbone", "SpecialTokens", "TokenId", "TokenIds", "backbone_of", "check_whole", "family_of"]
