"""Telling models apart: loosely, to match an adapter with its base model, and exactly, to key a cache."""

from collections.abc import Iterable, Sequence
from pathlib import Path

import torch
from peft.tuners.tuners_utils import BaseTunerLayer
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.utils import cached_file

from ..cache import TensorCache, digest
from .base import Backbone

# A probe's numbers have unit variance. Rounding the weights to bfloat16 moves them by about 0.002.
PROBE_TOLERANCE = 0.03
RESPONSE_SIZE = 64
# Half precision keeps the cosine between responses above 0.999.
RESPONSE_COSINE = 0.995
#: Keys of a config that no feature depends on.
NO_EFFECT = ("_", "transformers_version", "architectures", "dtype", "output_", "return_dict")


@torch.no_grad()
def probe(tower: PreTrainedModel) -> tuple[float, ...]:
    """A few projections of a tower's weights. Unlike a hash, they survive another dtype and added tokens."""
    numbers = []
    for layer in (tower.encoder.layers[0], tower.encoder.layers[-1]):
        weights = layer.mlp.fc2.weight.flatten()[:65536].cpu().double()
        waves = torch.outer(torch.tensor([1.0, 2.0, 3.0]), torch.arange(len(weights))).double().cos()
        numbers += (waves @ weights * 2**0.5 / weights.norm()).tolist()
    return tuple(round(number, 4) for number in numbers)


def probes_agree(first: Sequence[float] | None, second: Sequence[float] | None) -> bool:
    """None stands for a tower that the model does not have."""
    if first is None or second is None:
        return True
    return len(first) == len(second) and all(abs(a - b) <= PROBE_TOLERANCE for a, b in zip(first, second, strict=True))


@torch.no_grad()
def response(backbone: Backbone) -> tuple[float, ...]:
    """Part of the vision tower's feature of a fixed pattern of waves. Unlike a probe, it notices a LoRA."""
    ramp = torch.linspace(0, 6, backbone.model.config.vision_config.image_size)
    waves = torch.stack([(ramp[:, None] * tone).sin() * (ramp * (4 - tone)).cos() for tone in (1, 2, 3)])
    with torch.autocast(backbone.device.type, enabled=False):
        feature = backbone.image_features(waves[None])[0, :RESPONSE_SIZE].float()
    return tuple(round(number, 4) for number in (feature / feature.norm()).tolist())


def cached_response(backbone: Backbone) -> tuple[float, ...]:
    """Measuring it anew would double the cost of one image."""
    disk, key = TensorCache("responses"), fingerprint(backbone.vision_modules())
    if (cached := disk.get(key)) is None:
        disk.put(key, cached := torch.tensor(response(backbone)))
    return tuple(round(number, 4) for number in cached.tolist())


def responses_agree(first: Sequence[float], second: Sequence[float]) -> bool:
    return len(first) == len(second) and sum(a * b for a, b in zip(first, second, strict=True)) >= RESPONSE_COSINE


def fingerprint(modules: Iterable[nn.Module]) -> str:
    """The key of a tower in every cache. It changes with a weight, the config, a PEFT adapter's switch, and TF32."""
    pieces: list[Tensor | str] = []
    for module in modules:
        config = own.to_dict() if (own := getattr(module, "config", None)) else {}
        settings = sorted((name, str(value)) for name, value in config.items() if not name.startswith(NO_EFFECT))
        pieces += [*module.state_dict().values(), str(settings), _adapter_switches(module)]
        pieces += [reduced_precision(device) for device in {weight.device for weight in module.parameters()}]
    return digest(pieces)


def reduced_precision(device: torch.device) -> str:
    """How torch is set to round float32 products on this device: nothing, where they are exact."""
    backends = torch.backends
    operations = {
        "cuda": (backends.cuda.matmul, backends.cudnn.conv),  # type: ignore[attr-defined]
        "cpu": (backends.mkldnn.matmul, backends.mkldnn.conv),  # type: ignore[attr-defined]
    }
    precisions = [operation.fp32_precision for operation in operations.get(device.type, ())]
    return "" if set(precisions) <= {"none", "ieee"} else str(precisions)


def text_fingerprint_by_files(backbone: Backbone, revision: str | None, checked_for: str) -> str | None:
    """Of a model that was just loaded by name. It is noted under its files, for a load without the text layers.

    `checked_for` is part of the note's key, so that a note also shows which check the tower passed.
    """
    model, notes = backbone.model, TensorCache("responses")
    try:
        folder = Path(cached_file(model.name_or_path, "config.json", revision=revision, local_files_only=True)).parent
        files = sorted(path for path in folder.iterdir() if path.suffix in (".safetensors", ".bin"))
        stamps = [(str(path), (stat := path.stat()).st_size, stat.st_mtime_ns, stat.st_ctime_ns) for path in files]
        key = digest([(folder / "config.json").read_bytes(), str((stamps, model.dtype)), checked_for])
    except OSError:
        return None
    if files and (noted := notes.get(key)) is not None:
        return bytes(noted.int().tolist()).hex()
    if not backbone.text_model.encoder.layers:
        return None
    notes.put(key, torch.tensor(list(bytes.fromhex(found := fingerprint(backbone.text_modules())))))
    return found


def revision_stamp(modules: Iterable[nn.Module]) -> tuple[object, ...]:
    """As `fingerprint`, but cheap enough for every call, and comparable within one process only."""
    stamp: list[object] = []
    for module in modules:
        stamp += [(weight.data_ptr(), weight.is_inference() or weight._version) for weight in module.parameters()]
        stamp.append(_adapter_switches(module))
    return tuple(stamp)


def _adapter_switches(module: nn.Module) -> str:
    layers = [layer for layer in module.modules() if isinstance(layer, BaseTunerLayer)]
    return str([(layer.disable_adapters, layer.active_adapters, getattr(layer, "scaling", None)) for layer in layers])
