"""The ways to run the image tower. Only the model's own forward pass in float32 is exact."""

import os
import shutil
import sys
import threading
import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from ..cache import cache_root, digest, warn_of_no_cache
from ..writing import drafting
from .base import Backbone
from .fused import fuse, fuses_bfloat16
from .identity import fingerprint, revision_stamp

BACKENDS = ("torch", "openvino")
# Below this width, converting the weights costs more than the faster products save.
MIN_WIDTH_FOR_BFLOAT16 = 256

#: From a batch of pixels to raw features.
Run = Callable[[Tensor], Tensor]


def has_bfloat16_units(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    units = torch.cpu.get_capabilities() if device.type == "cpu" else {}
    return bool(units.get("avx512_bf16") or units.get("amx_bf16"))


def bfloat16_pays(backbone: Backbone) -> bool:
    weight = backbone.token_embedding.weight
    return (
        weight.dtype == torch.float32
        and weight.shape[1] >= MIN_WIDTH_FOR_BFLOAT16
        and has_bfloat16_units(weight.device)
    )


def import_extra(module: str, extra: str) -> Any:
    """An optional dependency, with its telemetry off."""
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    sys.modules.setdefault("openvino_telemetry", None)  # type: ignore[arg-type]  # OpenVINO and NNCF then use a stub
    try:
        return import_module(module)
    except ImportError as error:
        raise ValueError(f"This needs {module}: run `pip install 'peft-empl[{extra}]'`.") from error


class Engine:
    """Runs a copy of the tower, which it makes on first use and again whenever the model's weights have changed."""

    def __init__(self, backend: str, dtype: torch.dtype) -> None:
        self.backend, self.dtype = backend, dtype
        self._made: tuple[object, Run] | None = None

    @property
    def name(self) -> str:
        return f"{self.backend} {self.dtype}"

    def runner(self, backbone: Backbone, blocks: Sequence[int]) -> Run:
        stamp = (revision_stamp(backbone.vision_modules()), tuple(blocks))
        if self._made is None or self._made[0] != stamp:
            with torch.inference_mode(False), torch.no_grad():
                run = (self._in_torch if self.backend == "torch" else self._in_openvino)(backbone, blocks)
            self._made = (stamp, run)
        return self._made[1]

    def _in_torch(self, backbone: Backbone, blocks: Sequence[int]) -> Run:
        tower, device = backbone.tower(blocks).converted(self.dtype), backbone.device
        if self.dtype == torch.bfloat16 and device.type == "cpu" and has_bfloat16_units(device) and fuses_bfloat16():
            fuse(tower.vision.encoder.layers, tower.vision.config.hidden_act)
        return tower

    def _in_openvino(self, backbone: Backbone, blocks: Sequence[int]) -> Run:
        openvino = import_extra("openvino", "openvino")
        options = {
            "INFERENCE_PRECISION_HINT": "f32" if self.dtype == torch.float32 else "bf16",
            "INFERENCE_NUM_THREADS": torch.get_num_threads(),
        }
        compiled = openvino.Core().compile_model(_graph(openvino, backbone, blocks), "CPU", options)
        turn = threading.Lock()

        def run(pixels: Tensor) -> Tensor:
            with turn:  # a server's threads share one request
                return torch.from_numpy(compiled(pixels.numpy())[0])

        return run


def choose_engine(backbone: Backbone, dtype: Any, backend: str | None) -> Engine | None:
    """For a model that was loaded in `dtype`. None is its own forward pass; no `dtype` is the fastest safe one."""
    if backend not in (None, *BACKENDS):
        raise ValueError(f"There is no backend {backend!r}; choose from {', '.join(BACKENDS)}.")
    precision = torch.bfloat16 if dtype is None and bfloat16_pays(backbone) else backbone.model.dtype
    if backend != "openvino":
        return None if precision in (torch.float32, torch.float64) else Engine("torch", precision)
    import_extra("openvino", "openvino")
    if backbone.device.type != "cpu" or precision not in (torch.float32, torch.bfloat16):
        raise ValueError("The openvino backend runs in float32 or bfloat16, and on the CPU: pass `--device cpu`.")
    return Engine("openvino", precision)


def _graph(openvino: Any, backbone: Backbone, blocks: Sequence[int]) -> Any:
    """The tower in OpenVINO's form. Converting takes a while, so it is kept in the cache."""
    key = digest([openvino.__version__, fingerprint(backbone.vision_modules()), str(tuple(blocks))])
    folder = cache_root() / "towers" / key
    with suppress(RuntimeError):  # missing or cut short
        return openvino.Core().read_model(folder / "tower.xml")

    side = backbone.model.config.vision_config.image_size
    tower, example = backbone.tower(blocks).converted(torch.float32), torch.zeros(2, 3, side, side)
    with warnings.catch_warnings(action="ignore"):  # the tracer's
        graph = openvino.convert_model(tower, example_input=example, input=[[-1, 3, side, side]])
    try:
        with drafting(folder) as draft:
            openvino.save_model(graph, draft / "tower.xml", compress_to_fp16=False)
            shutil.rmtree(folder, ignore_errors=True)
            draft.rename(folder)
    except (OSError, RuntimeError) as error:
        warn_of_no_cache(error)
    return graph
