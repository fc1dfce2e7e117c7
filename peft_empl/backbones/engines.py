"""The ways to run the image tower, and the choice among them. Only those in float32 are exact."""

import math
import threading
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from transformers import BaseImageProcessor

from . import int8
from .base import Backbone
from .identity import revision_stamp
from .runtimes import Run, float_tower, import_extra, int8_tower

BACKENDS = ("torch", "openvino")
# Below this width, converting the weights costs more than the faster products save.
MIN_WIDTH_FOR_BFLOAT16 = 256

# Torch's exporters keep their state in globals, and a server's threads should not each convert the tower.
_converting = threading.Lock()


def has_bfloat16_units(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    units = torch.cpu.get_capabilities() if device.type == "cpu" else {}
    return bool(units.get("avx512_bf16") or units.get("amx_bf16"))


def bfloat16_pays(backbone: Backbone) -> bool:
    return _is_wide_float32(backbone) and has_bfloat16_units(backbone.device)


def _is_wide_float32(backbone: Backbone) -> bool:
    weight = backbone.token_embedding.weight
    return weight.dtype == torch.float32 and weight.shape[1] >= MIN_WIDTH_FOR_BFLOAT16


def has_int8_units() -> bool:
    units = torch.cpu.get_capabilities()
    return any(units.get(name) for name in ("avx512_vnni", "avx_vnni", "amx_int8"))


def int8_pays(device: torch.device) -> bool:
    """AVX2 alone already multiplies twice as fast in int8."""
    return device.type == "cpu" and bool(torch.cpu.get_capabilities().get("avx2"))


def is_int8(dtype: str | torch.dtype | None) -> bool:
    return dtype in ("int8", torch.int8)


def check_int8_device(device: torch.device) -> None:
    if device.type != "cpu":
        raise ValueError(
            "Int8 runs on the CPU only, as its runtimes use the CPU's integer units. "
            f"Leave out `--dtype int8` to use {device.type!r}, or pass `--device cpu`."
        )


class Engine:
    """Runs a copy of the tower, which it makes on first use and again whenever the model's weights have changed."""

    def __init__(self, backend: str, dtype: torch.dtype) -> None:
        self.backend, self.dtype = backend, dtype
        self._made: tuple[object, Run] | None = None

    @property
    def name(self) -> str:
        return f"{self.backend} {self.dtype}" + f" {int8.VERSION}" * is_int8(self.dtype)

    @property
    def is_stock(self) -> bool:
        """Whether its features are the stock float32 model's, up to the last digits that a batch's size moves too."""
        return (self.backend, self.dtype) == ("torch", torch.float32)

    def runner(self, backbone: Backbone, blocks: Sequence[int], processor: BaseImageProcessor) -> Run:
        stamp = (revision_stamp(backbone.vision_modules()), tuple(blocks))
        with _converting:
            if self._made is None or self._made[0] != stamp:
                with torch.inference_mode(False), torch.no_grad():
                    self._made = (stamp, self._make(backbone, blocks, processor))
            return self._made[1]

    def _make(self, backbone: Backbone, blocks: Sequence[int], processor: BaseImageProcessor) -> Run:
        if is_int8(self.dtype):
            check_int8_device(backbone.device)  # the model may have been moved
            return int8_tower(backbone, blocks, processor, self.backend)
        if self.backend == "openvino":
            return float_tower(backbone, blocks, self.dtype)
        tower, device = backbone.tower(blocks).converted(self.dtype), backbone.device
        layers, activation = tower.vision.encoder.layers, tower.vision.config.hidden_act
        is_cpu = device.type == "cpu"
        if is_cpu and self.dtype == torch.bfloat16 and has_bfloat16_units(device):
            if torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported():
                fuse(layers, activation)
        elif is_cpu and self.dtype == torch.float32 and activation == "gelu_pytorch_tanh":
            for block in layers:  # in float32, oneDNN's layers are slower than torch's own
                block.mlp.activation_fn = SigmoidGelu()
        return tower


def choose_engine(backbone: Backbone, dtype: str | torch.dtype | None, backend: str | None) -> Engine | None:
    """For a model that was loaded for `dtype`. None is its own forward pass; no `dtype` is the fastest safe one."""
    if backend not in (None, *BACKENDS):
        raise ValueError(f"There is no backend {backend!r}; choose from {', '.join(BACKENDS)}.")
    if is_int8(dtype):
        if backend == "torch":
            raise ValueError("Int8 runs in OpenVINO or ONNX Runtime, not in torch: leave out `--backend`.")
        # OpenVINO is the faster with int8 units. Without them it gains nothing over float32, and ONNX Runtime does.
        runtime = backend or ("openvino" if has_int8_units() else "onnxruntime")
        import_extra(runtime, "int8")
        return Engine(runtime, torch.int8)
    precision = torch.bfloat16 if dtype is None and bfloat16_pays(backbone) else backbone.model.dtype
    if backend != "openvino":
        copy_pays = dtype is None and _is_wide_float32(backbone) and backbone.device.type == "cpu"
        return Engine("torch", precision) if copy_pays or precision not in (torch.float32, torch.float64) else None
    import_extra("openvino", "openvino")
    if backbone.device.type != "cpu" or precision not in (torch.float32, torch.bfloat16):
        raise ValueError("The openvino backend runs in float32, bfloat16 or int8, and on the CPU: pass `--device cpu`.")
    return Engine("openvino", precision)


# Faster forms of a block's layers on a CPU, as `torch.compile` would give, without its compiler or its wait


class PackedLinear(nn.Module):
    """On oneDNN. Its weight is laid out once, not on every call, and its bias and GELU cost no pass of their own."""

    def __init__(self, linear: nn.Linear, gelu: bool) -> None:
        super().__init__()
        self.packed, self.bias = torch.ops.mkldnn._reorder_linear_weight(linear.weight), linear.bias
        self.activation: tuple[str, list[float], str] = ("gelu", [], "tanh") if gelu else ("none", [], "")

    def forward(self, tokens: Tensor) -> Tensor:
        return torch.ops.mkldnn._linear_pointwise(tokens, self.packed, self.bias, *self.activation)


class SigmoidGelu(nn.Module):
    """GELU's tanh form, by (1 + tanh z) / 2 = sigmoid 2z: torch's sigmoid is much the faster. It works in place."""

    SLOPE = 2 * math.sqrt(2 / math.pi)

    def forward(self, batch: Tensor) -> Tensor:
        for tokens in batch:  # one image's stay in the CPU's cache
            tokens *= tokens.square().mul_(0.044715 * self.SLOPE).add_(self.SLOPE).mul_(tokens).sigmoid_()
        return batch


def fuse(blocks: Iterable[Any], activation: str) -> None:
    """In place. A layer of any other kind, such as one with a LoRA, stays as it is."""
    for block in blocks:
        for parent in (block.self_attn, block.mlp):
            for name, layer in parent.named_children():
                if type(layer) is nn.Linear:
                    if gelu := name == "fc1" and activation == "gelu_pytorch_tanh":
                        parent.activation_fn = nn.Identity()
                    setattr(parent, name, PackedLinear(layer, gelu))
