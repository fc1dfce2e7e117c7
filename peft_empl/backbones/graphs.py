"""Writing a module that reads pixels as an ONNX graph."""

import logging
import sys
import warnings
from collections.abc import Sequence
from contextlib import redirect_stdout
from pathlib import Path

import torch
from torch import Tensor, nn

from .extras import import_extra

INPUT = "pixel_values"
OPSET = 20
#: The most that one protobuf holds, less room for the nodes.
MAX_BYTES_IN_ONE_FILE = 2_000_000_000


@torch.no_grad()
def write_onnx(module: nn.Module, example: Tensor, outputs: Sequence[str], file: Path) -> None:
    """For any batch size. Above 2 GB, the weights go into a second file beside it."""
    onnxscript = import_extra("onnxscript", "export")
    for library in ("torch.onnx", "onnxscript"):
        logging.getLogger(library).setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"), redirect_stdout(sys.stderr):  # older exporters print
        program = torch.onnx.export(
            module.eval(),
            (example,),
            input_names=[INPUT],
            output_names=list(outputs),
            dynamic_shapes=({0: "images"},),
            opset_version=OPSET,
            verbose=False,
        )
    assert program is not None
    for node in program.model.graph:
        node.metadata_props.clear()  # the exporter notes each node's stack trace, with this machine's paths
    program.model.graph.metadata_props.clear()
    weights = [value.const_value for value in program.model.graph.initializers.values()]
    if sum(weight.nbytes for weight in weights if weight is not None) > MAX_BYTES_IN_ONE_FILE:
        program.save(file, external_data=True)
    else:  # not `program.save`, which splits from 1,536 MiB on
        onnxscript.ir.save(program.model, file)
