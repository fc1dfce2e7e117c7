"""The image tower outside torch. Converting it takes a while, so each converted tower is kept in the cache."""

import logging
import os
import shutil
import sys
import tempfile
import threading
import warnings
from collections.abc import Callable, Sequence
from contextlib import redirect_stdout, suppress
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import BaseImageProcessor

from ..cache import TensorCache, cache_root, digest, warn_of_no_cache
from ..writing import drafting
from . import int8
from .base import Backbone
from .identity import fingerprint

INPUT = "pixel_values"
OPSET = 20
#: The most that one protobuf holds, less room for the nodes.
MAX_BYTES_IN_ONE_FILE = 2_000_000_000
# Scaling takes several passes over the activations, which for so few images stay in the CPU's cache.
INT8_IMAGES_A_THREAD = 2

#: From a batch of pixels to raw features.
Run = Callable[[Tensor], Tensor]


def import_extra(module: str, extra: str) -> Any:
    """An optional dependency, with its telemetry off."""
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    sys.modules.setdefault("openvino_telemetry", None)  # type: ignore[arg-type]  # OpenVINO then uses a stub
    try:
        return import_module(module)
    except ImportError as error:
        raise ValueError(f"This needs {module}: run `pip install 'peft-empl[{extra}]'`.") from error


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


def float_tower(backbone: Backbone, blocks: Sequence[int], dtype: torch.dtype) -> Run:
    """In OpenVINO."""
    openvino = import_extra("openvino", "openvino")
    folder = _folder(backbone, blocks, openvino.__version__)
    if _is_whole(folder):
        return _in_openvino(folder / "tower.xml", dtype)

    side = backbone.model.config.vision_config.image_size
    tower, example = backbone.tower(blocks).converted(torch.float32), torch.zeros(2, 3, side, side)
    with warnings.catch_warnings(action="ignore"):  # the tracer's
        graph = openvino.convert_model(tower, example_input=example, input=[[-1, 3, side, side]])
    _keep(folder, lambda draft: openvino.save_model(graph, draft / "tower.xml", compress_to_fp16=False))
    return _in_openvino(graph, dtype)


def int8_tower(backbone: Backbone, blocks: Sequence[int], processor: BaseImageProcessor, runtime: str) -> Run:
    """Either runtime reads the same graph."""
    load = _in_openvino if runtime == "openvino" else _in_onnxruntime
    folder = _folder(backbone, blocks, f"int8 {int8.VERSION} {processor.image_mean} {processor.image_std}")
    if _is_whole(folder):
        run = load(folder / "tower.onnx")
    else:
        import_extra("onnxscript", "int8")
        print("Converting the image tower to int8, once.", file=sys.stderr, flush=True)
        pixels = int8.sample_pixels(processor)
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:  # the cache may be read-only
            file = Path(scratch, "tower", "tower.onnx")
            file.parent.mkdir()
            write_onnx(int8.quantised(backbone.tower(blocks), [pixels]), pixels, ["features"], file)
            _keep(folder, lambda draft: shutil.copytree(file.parent, draft))
            run = load(file)
    size = INT8_IMAGES_A_THREAD * torch.get_num_threads()
    return lambda pixels: torch.cat([run(some) for some in pixels.split(size)])


def _in_openvino(graph: Any, dtype: torch.dtype = torch.float32) -> Run:
    options = {
        "INFERENCE_PRECISION_HINT": "f32" if dtype == torch.float32 else "bf16",
        "INFERENCE_NUM_THREADS": torch.get_num_threads(),
    }
    compiled, turn = import_extra("openvino", "openvino").Core().compile_model(graph, "CPU", options), threading.Lock()

    def run(pixels: Tensor) -> Tensor:
        with turn:  # a server's threads share one request
            return torch.from_numpy(compiled(pixels.numpy())[0])

    return run


def _in_onnxruntime(file: Path) -> Run:
    onnxruntime = import_extra("onnxruntime", "int8")
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.add_session_config_entry("session.force_spinning_stop", "1")  # between batches, decoding needs the cores
    session = onnxruntime.InferenceSession(file, options, providers=["CPUExecutionProvider"])
    return lambda pixels: torch.from_numpy(session.run(None, {INPUT: pixels.numpy()})[0])


def _folder(backbone: Backbone, blocks: Sequence[int], form: str) -> Path:
    return cache_root() / "towers" / digest([form, fingerprint(backbone.vision_modules()), str(tuple(blocks))])


def _is_whole(folder: Path) -> bool:
    """A damaged tower may well load, and then give other features."""
    with suppress(OSError):
        return TensorCache("towers").get(_checksum(folder.name, folder)) is not None
    return False


def _checksum(name: str, folder: Path) -> str:
    return digest([name, *(digest([path.read_bytes()]) for path in sorted(folder.glob("tower.*")))])


def _keep(folder: Path, write: Callable[[Path], object]) -> None:
    try:
        with drafting(folder) as draft:
            write(draft)
            TensorCache("towers").put(_checksum(folder.name, draft), torch.ones(1))
            shutil.rmtree(folder, ignore_errors=True)
            draft.rename(folder)
    except (OSError, RuntimeError) as error:
        warn_of_no_cache(error)
