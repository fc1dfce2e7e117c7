"""A tuned image tower: a LoRA that is merged into the base model, which from then on is just another base model."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field

import safetensors.torch
import torch
from torch import Tensor, nn

from ..cache import digest

TOWER_CONFIG, TOWER_WEIGHTS = TOWER_FILES = ("tower/adapter_config.json", "tower/adapter_model.safetensors")
#: A tensor beside PEFT's, which PEFT passes over.
IMAGE_IDS = "empl_tuned_on"
#: All of a block's linear layers but `fc2`, by which `probe` knows the base model.
LAYERS = r"(self_attn\.(q|k|v|out)_proj|mlp\.fc1)"
_FIRST_FACTOR = re.compile(rf"base_model\.model\.(vision_model\.encoder\.layers\.\d+\.{LAYERS})\.lora_A\.weight")
_ATTRIBUTE = "_peft_empl_tower"


@dataclass(frozen=True)
class TunedTower:
    """Two are equal if their keys are."""

    key: str
    #: By a layer's name: A and B, whose product B · A is added to its weight.
    factors: Mapping[str, tuple[Tensor, Tensor]] = field(compare=False, repr=False)
    #: Of the images that it was tuned on. None of those can be held out.
    image_ids: Tensor = field(compare=False, repr=False)

    @classmethod
    def of(cls, factors: Mapping[str, tuple[Tensor, Tensor]], image_ids: Tensor) -> "TunedTower":
        pieces: list[Tensor | str] = [piece for name in sorted(factors) for piece in (name, *factors[name])]
        return cls(digest([*pieces, image_ids]), factors, image_ids)

    @classmethod
    def read(cls, content: bytes, key: str) -> "TunedTower":
        tensors = safetensors.torch.load(content)
        factors = {
            found[1]: (tensor, tensors.get(name.replace("lora_A", "lora_B"), torch.empty(0)))
            for name, tensor in tensors.items()
            if (found := _FIRST_FACTOR.fullmatch(name))
        }
        if (tower := cls.of(factors, tensors.get(IMAGE_IDS, torch.empty(0)).flatten().long())).key != key:
            raise ValueError(f"its {TOWER_WEIGHTS} is damaged, or another adapter's.")
        return tower

    def files(self) -> dict[str, bytes]:
        """In PEFT's format."""
        tensors = {IMAGE_IDS: self.image_ids}
        for name, (a, b) in self.factors.items():
            tensors |= {f"base_model.model.{name}.lora_A.weight": a, f"base_model.model.{name}.lora_B.weight": b}
        config = {"peft_type": "LORA", "r": len(a), "lora_alpha": len(a), "target_modules": sorted(self.factors)}
        return {
            TOWER_CONFIG: json.dumps(config, indent=2).encode(),
            TOWER_WEIGHTS: safetensors.torch.save(tensors, metadata={"format": "pt"}),
        }

    @torch.no_grad()
    def merge_into(self, model: nn.Module) -> None:
        weights = dict(model.named_parameters())
        for name, (a, b) in self.factors.items():
            weight = weights.get(f"{name}.weight", torch.empty(0))
            fits = a.ndim == b.ndim == 2 and b.shape[1] == len(a) and weight.shape == (len(b), a.shape[1])
            if not (fits and (change := b.float() @ a.float()).isfinite().all()):
                raise ValueError(f"The adapter's tuned image tower does not fit this base model, at {name}.")
            weight.add_(change.to(weight.device))
        mark_tower(model, self)


def tower_of(model: nn.Module) -> TunedTower | None:
    """The one that was merged into this model."""
    return getattr(model, _ATTRIBUTE, None)


def mark_tower(model: nn.Module, tower: TunedTower | None) -> None:
    setattr(model, _ATTRIBUTE, tower)
