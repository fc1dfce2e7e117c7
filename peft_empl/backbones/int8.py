"""Eight-bit products in the image tower's blocks. Attention, the pooling and the head stay in float32.

Each token gets its scale at run time, so no image can fall outside a calibrated range. Calibration only evens out the
channels (SmoothQuant, Xiao et al. 2023), and for that any few photos do.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import BaseImageProcessor

from .base import ImageTower

#: Part of the cache keys: raise it whenever this file starts to give other features.
VERSION = "2"
#: The mean cosine with the float32 features, below which a tower is refused.
MIN_COSINE = 0.97
#: SmoothQuant's share of a channel's range that moves into the weights.
SMOOTHING = 0.5
INPUT_LEVELS = 255
#: Half of the range. Without VNNI a CPU adds pairs of products in 16 bits, which larger weights can overflow.
WEIGHT_LEVELS = 64
TINY = 1e-12
#: The linear layers of a block. Those that read the same tokens are smoothed alike, so a runtime rounds these once.
GROUPS = (
    ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    ("self_attn.out_proj",),
    ("mlp.fc1",),
    ("mlp.fc2",),
)

ByLayer = dict[nn.Module, list[Tensor]]


class Int8Linear(nn.Module):
    """Made to be written as ONNX, whose runtimes multiply in integers. In torch it only rounds as they do."""

    def __init__(self, linear: nn.Linear, smoothing: nn.Parameter, mean_input: Tensor) -> None:
        super().__init__()
        weight = linear.weight.T / smoothing[:, None]
        scales = weight.abs().amax(0).clamp(min=TINY) / WEIGHT_LEVELS
        rounded = (weight / scales).round()
        self.smoothing = smoothing
        self.weight, self.scales = nn.Buffer(rounded.to(torch.int8).contiguous()), nn.Buffer(scales)
        self.sums = nn.Buffer(rounded.sum(0) * scales)
        # The bias takes up the mean error of rounding the weights.
        self.bias = nn.Buffer(linear(mean_input) - (mean_input * smoothing) @ rounded * scales)

    def forward(self, tokens: Tensor) -> Tensor:
        tokens = tokens * self.smoothing
        low = tokens.amin(-1, keepdim=True)
        step = (tokens.amax(-1, keepdim=True) - low) / INPUT_LEVELS + TINY
        # Zero must be a level: GELU gives many zeros, and their errors would all have one sign.
        zero = (-low / step).round()
        return (self._product(tokens / step + zero) - zero * self.sums) * step + self.bias

    def _product(self, levels: Tensor) -> Tensor:
        if not torch.onnx.is_in_onnx_export():
            return levels.round().clamp(0, INPUT_LEVELS) @ (self.weight * self.scales)
        one, zero = torch.tensor(1.0), torch.tensor(0, dtype=torch.uint8)
        rounded = _node("QuantizeLinear", torch.uint8, levels, one, zero)
        weight = _node("DequantizeLinear", torch.float32, self.weight, self.scales, axis=1)
        return _node("DequantizeLinear", torch.float32, rounded, one, zero) @ weight


def _node(name: str, dtype: torch.dtype, first: Tensor, *others: Tensor, **attributes: Any) -> Tensor:
    return torch.onnx.ops.symbolic(name, (first, *others), attributes, dtype=dtype, shape=first.shape).to(first.device)


@torch.no_grad()
def quantised(tower: ImageTower, batches: Iterable[Tensor]) -> ImageTower:
    """A copy, calibrated on these pixels. A layer of any other kind, such as one with a LoRA, stays as it is."""
    tower = tower.converted(torch.float32)
    batches = list(batches)
    peaks, means, exact = _input_statistics(tower, batches)
    for block in tower.vision.encoder.layers:
        for names in GROUPS:
            if linears := {name: layer for name in names if (layer := block.get_submodule(name)) in peaks}:
                smoothing = _smoothing(list(linears.values()), peaks)
                for name, linear in linears.items():
                    block.set_submodule(name, Int8Linear(linear, smoothing, torch.cat(means[linear]).mean(0)))
    pooled = exact.shape[1] - len(tower.blocks) * tower.vision.config.hidden_size
    rounded = torch.cat([tower.eval()(pixels) for pixels in batches])
    if not (cosine := F.cosine_similarity(rounded[:, :pooled], exact[:, :pooled]).mean().item()) >= MIN_COSINE:
        raise ValueError(
            f"Int8 would change this model's answers: its features have a cosine of {cosine:.3f} with the exact ones, "
            f"and {MIN_COSINE} is the limit. Leave out int8."
        )
    return tower


def sample_pixels(image_processor: BaseImageProcessor) -> Tensor:
    """The two photos that come with scikit-learn, and the middle of each, as the model gets them."""
    from sklearn.datasets import load_sample_images  # slow to import

    photos = load_sample_images().images
    middles = [photo[142:285, 213:427] for photo in photos]
    return image_processor(images=[*photos, *middles], return_tensors="pt")["pixel_values"]


def _input_statistics(tower: ImageTower, batches: Iterable[Tensor]) -> tuple[ByLayer, ByLayer, Tensor]:
    """Each channel's largest magnitude and its mean, by linear layer, batch and image; and the tower's features."""
    peaks, means = defaultdict(list), defaultdict(list)

    def note(layer: nn.Module, inputs: tuple[Tensor]) -> None:
        if inputs[0].shape[1] > 1:  # a layer that sees only the class token costs nothing in float32
            peaks[layer].append(inputs[0].abs().amax(1))
            means[layer].append(inputs[0].mean(1))

    with ExitStack() as hooks:
        for layer in tower.vision.encoder.layers.modules():
            if type(layer) is nn.Linear:
                hooks.enter_context(layer.register_forward_pre_hook(note))
        features = torch.cat([tower(pixels) for pixels in batches])
    return peaks, means, features


def _smoothing(linears: Sequence[nn.Linear], peaks_by_layer: ByLayer) -> nn.Parameter:
    """The factor of each input channel, by which its weights are divided."""
    weights = torch.cat([linear.weight for linear in linears]).abs().amax(0)
    peaks = torch.cat(peaks_by_layer[linears[0]]).amax(0)
    # A channel that was quiet on these images may not be so on others.
    peaks = peaks.clamp(min=peaks.median() / 4)
    factors = (weights + TINY) ** (1 - SMOOTHING) / (peaks + TINY) ** SMOOTHING
    return nn.Parameter(factors, requires_grad=False)
