"""Eight-bit weights and activations for the tower's blocks. The pooling and the head stay in float32."""

import logging
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from pathlib import Path

import numpy as np

from ..backbones.engines import import_extra
from .graph import INPUT

#: SmoothQuant's share of an activation's range that moves into the weights (Xiao et al. 2023).
SMOOTHING = 0.6


def quantise(file: Path, pixels: Sequence[np.ndarray]) -> None:
    """In place, calibrated on these images."""
    nncf, onnx = import_extra("nncf", "export"), import_extra("onnx", "export")
    nncf.set_log_level(logging.ERROR)
    model = onnx.load(file)
    with redirect_stdout(sys.stderr):  # its progress bars
        quantised = nncf.quantize(
            model,
            nncf.Dataset([{INPUT: image[None]} for image in pixels]),
            subset_size=len(pixels),
            model_type=nncf.ModelType.TRANSFORMER,
            ignored_scope=nncf.IgnoredScope(patterns=["^rest/.*"], validate=False),
            advanced_parameters=nncf.AdvancedQuantizationParameters(
                smooth_quant_alphas=nncf.AdvancedSmoothQuantParameters(matmul=SMOOTHING),
                # Without VNNI a CPU adds pairs of products in 16 bits, which weights of the full range can overflow.
                overflow_fix=nncf.OverflowFix.ENABLE,
            ),
        )
    onnx.save(quantised, file)
    file.with_name(f"{file.name}.data").unlink(missing_ok=True)  # the float weights, if they lay apart
