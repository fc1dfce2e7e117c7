"""The image tower and a head, joined and written as ONNX."""

import logging
import sys
import warnings
from contextlib import redirect_stdout
from pathlib import Path

import torch
from torch import Tensor, nn

from ..backbones.engines import import_extra
from ..backbones.tower import ImageTower
from ..heads.head import Head, ProductHead

INPUT = "pixel_values"
OPSET = 20
#: The most that one protobuf holds, less room for the nodes.
MAX_BYTES_IN_ONE_FILE = 2_000_000_000


class Graph(nn.Module):
    def __init__(self, tower: ImageTower, head: Head | ProductHead, allow_none: bool) -> None:
        super().__init__()
        self.tower, self.head, self.allow_none = tower, head, allow_none

    def forward(self, pixel_values: Tensor) -> tuple[Tensor, ...]:
        logits = self.head(features := self.tower(pixel_values))
        return self.head.probabilities(logits), *([self.head.fits_none(features, logits)] if self.allow_none else [])

    @torch.no_grad()
    def write(self, file: Path) -> None:
        """For any batch size. Above 2 GB, the weights go into a second file beside it."""
        onnxscript = import_extra("onnxscript", "export")
        optimizer = onnxscript.optimizer
        side = self.tower.vision.config.image_size
        example = torch.zeros(2, 3, side, side, device=self.tower.vision.device)
        self(example)  # so that a head's own error is not wrapped in the exporter's
        for library in ("torch.onnx", "onnxscript"):
            logging.getLogger(library).setLevel(logging.ERROR)
        with warnings.catch_warnings(action="ignore"), redirect_stdout(sys.stderr):  # older exporters print
            program = torch.onnx.export(
                self.eval(),
                (example,),
                input_names=[INPUT],
                output_names=["probabilities", "none"][: 1 + self.allow_none],
                dynamic_shapes=({0: "images"},),
                opset_version=OPSET,
                verbose=False,
            )
        assert program is not None
        # The exporter leaves a large head's transposes to run time, where int8's smoothing cannot read them.
        optimizer.fold_constants(program.model, input_size_limit=sys.maxsize, output_size_limit=sys.maxsize)
        optimizer.remove_unused_nodes(program.model)
        for node in program.model.graph:
            # The exporter notes each node's stack trace, with this machine's paths. The name keeps what int8 needs.
            modules = node.metadata_props.get("pkg.torch.onnx.name_scopes", "")
            node.name = f"{'blocks' if 'tower.vision.encoder.layers' in modules else 'rest'}/{node.name}"
            node.metadata_props.clear()
        program.model.graph.metadata_props.clear()
        weights = [value.const_value for value in program.model.graph.initializers.values()]
        if sum(weight.nbytes for weight in weights if weight is not None) > MAX_BYTES_IN_ONE_FILE:
            program.save(file, external_data=True)
        else:  # not `program.save`, which splits from 1,536 MiB on
            onnxscript.ir.save(program.model, file)
