"""Classify images: `python predict.py IMAGE ...` prints each path, a tab and its label.

Written by `peft-empl export`. It needs NumPy, Pillow, and onnxruntime or openvino; for HEIC files, pillow-heif too.
"""

import io
import json
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from ..data.pixels import as_displayed

# Filled in by the export.
MULTI_LABEL = False
INT8 = False

HERE = Path(__file__).parent
BATCH_SIZE = 8


def load(model: Path, int8: bool) -> Callable[[np.ndarray], Sequence[Any]]:
    """From pixels to the graph's outputs. Where both are installed, OpenVINO runs int8 and ONNX Runtime float."""
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    sys.modules.setdefault("openvino_telemetry", None)  # type: ignore[arg-type]
    if find_spec("openvino") and (int8 or not find_spec("onnxruntime")):
        compiled = import_module("openvino").Core().compile_model(model, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
        return lambda pixels: compiled(pixels).to_tuple()
    session = import_module("onnxruntime").InferenceSession(model, providers=["CPUExecutionProvider"])
    return lambda pixels: session.run(None, {"pixel_values": pixels})


def preprocess(image: Image.Image, config: dict[str, Any]) -> np.ndarray:
    """As transformers' CLIP and SigLIP processors do."""
    if config["do_resize"]:
        size = config["size"]
        if edge := size.get("shortest_edge"):
            width, height = (int(edge * side / min(image.size)) for side in image.size)
        else:
            width, height = size["width"], size["height"]
        image = image.resize((width, height), config["resample"])
    if config.get("do_center_crop"):
        width, height = config["crop_size"]["width"], config["crop_size"]["height"]
        left, top = (image.width - width) // 2, (image.height - height) // 2
        image = image.crop((left, top, left + width, top + height))
    pixels = np.asarray(image, np.float32) * (config["rescale_factor"] if config["do_rescale"] else 1)
    if config["do_normalize"]:
        pixels = (pixels - np.float32(config["image_mean"])) / np.float32(config["image_std"])
    return pixels.transpose(2, 0, 1)


def read(path: str, config: dict[str, Any]) -> np.ndarray:
    image = Image.open(io.BytesIO(content := Path(path).read_bytes()))
    if max(image.size) > 1000 * min(image.size):
        raise ValueError("one side is over 1,000 times the other")
    if INT8:  # a large JPEG is decoded smaller
        image.draft(None, (round(1.5 * max(filter(None, config["size"].values()))),) * 2)
    return preprocess(as_displayed(image, content), config)


def read_batches(paths: Sequence[str], config: dict[str, Any]) -> Iterator[list[tuple[str, Future[np.ndarray]]]]:
    """Threads read the next batch while the caller runs the graph on this one."""
    with ThreadPoolExecutor(min(os.cpu_count() or 1, BATCH_SIZE)) as pool:
        ready: list[tuple[str, Future[np.ndarray]]] = []
        for start in range(0, len(paths) + BATCH_SIZE, BATCH_SIZE):
            ahead = [(path, pool.submit(read, path, config)) for path in paths[start : start + BATCH_SIZE]]
            if ready:
                yield ready
            ready = ahead


def label_of(labels: Sequence[str], probabilities: np.ndarray, none: bool = False) -> str:
    ranked = np.argsort(-probabilities, kind="stable")
    chosen = ranked[probabilities[ranked] >= 0.5] if MULTI_LABEL else ranked[: 0 if none else 1]
    return ", ".join(labels[index] for index in chosen) or "(none of these)"


def shown(text: str) -> str:
    """With the characters that a terminal would obey written as their escapes."""
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)


def main(paths: Sequence[str]) -> int:
    if not paths or paths[0] in ("-h", "--help"):
        sys.exit(__doc__)
    if not (find_spec("onnxruntime") or find_spec("openvino")):
        sys.exit("error: this needs a runtime: run `pip install onnxruntime`.")
    if find_spec("pillow_heif"):
        import_module("pillow_heif").register_heif_opener()
    labels, config = (json.loads((HERE / name).read_bytes()) for name in ("labels.json", "preprocessor_config.json"))
    run, failed = load(HERE / "model.onnx", INT8), False
    for reads in read_batches(paths, config):
        batch = []
        for path, reading in reads:
            try:
                batch.append((path, reading.result()))
            except (OSError, SyntaxError, ValueError, EOFError, RuntimeError, Image.DecompressionBombError) as error:
                cause = "it is not an image" if isinstance(error, Image.UnidentifiedImageError) else error
                print(shown(f"error: cannot read {path}: {cause}"), file=sys.stderr)
                failed = True
        outputs = run(np.stack([pixels for _, pixels in batch])) if batch else []
        for (path, _), *row in zip(batch, *outputs, strict=True):
            print(f"{shown(path)}\t{shown(label_of(labels, *row))}", flush=True)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
