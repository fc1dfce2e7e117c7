"""All that differs between model families. A new family is one `Backbone` subclass, listed in `FAMILIES`."""

from typing import Any

from torch import nn

from .base import Backbone, SpecialTokens, TokenIds
from .clip import ClipBackbone
from .siglip import SiglipBackbone

FAMILIES: list[type[Backbone]] = [ClipBackbone, SiglipBackbone]


def family_of(config: Any) -> type[Backbone]:
    model_type = getattr(config, "model_type", None)
    for family in FAMILIES:
        if model_type in family.model_types:
            return family
    raise ValueError(f"peft-empl works with CLIP and SigLIP models, not with a model of type {model_type!r}.")


def backbone_of(model: Any) -> Backbone:
    """The backbone of a dual or text model, bare or wrapped by PEFT."""
    bare: nn.Module = model.get_base_model() if hasattr(model, "get_base_model") else model
    return family_of(getattr(bare, "config", None))(bare)


__all__ = ["Backbone", "SpecialTokens", "TokenIds", "backbone_of", "family_of"]
