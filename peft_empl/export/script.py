"""Classify images: `python predict.py IMAGE_OR_FOLDER ...` prints each path, a tab and its label.

A product of views adds a column for each view, such as `colour=white`.

Written by `peft-empl export`. It needs NumPy, Pillow, and onnxruntime or openvino; for HEIC files, pillow-heif too.
"""

import base64
import io
import json
import os
import runpy
import sys
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from ..data.pixels import as_displayed, has_more_pages

# Filled in by the export.
MULTI_LABEL = False
INT8 = False
HAS_VIEWS = False

# The files of an export that was killed may still wait in this folder, this script among them.
PENDING = ".pending"
HERE = Path(__file__).parent.parent if Path(__file__).parent.name == PENDING else Path(__file__).parent
BATCH_SIZE = 8
# In int8 a large JPEG is decoded smaller, down to this many times the model's size.
DECODING_MARGIN = 4
NONE_OF_THESE = "(none of these)"
IMAGE_SUFFIXES = {
    *(".avif", ".bmp", ".gif", ".heic", ".heif", ".hif", ".jfif", ".jp2", ".jpe", ".jpeg", ".jpg"),
    *(".pbm", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp"),
}
# What drives and systems leave behind, besides hidden folders.
SYSTEM_FOLDERS = {
    *("__macosx", "@eadir", "#recycle", "#snapshot", "@recycle", "@recently-snapshot", "@__thumb"),
    *("$recycle.bin", "recycler", "system volume information", "lost+found"),
}

#: The files that were read, and have further pages or frames.
with_more_pages: list[str] = []


def own_file(name: str) -> Path:
    return waiting if (waiting := HERE / PENDING / name).exists() else HERE / name


def own_json(name: str) -> Any:
    return json.loads(own_file(name).read_bytes())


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
    if has_more_pages(Image.open(io.BytesIO(content := Path(path).read_bytes()))):
        with_more_pages.append(path)
    return decode(content, config)


def decode(source: Image.Image | bytes, config: dict[str, Any]) -> np.ndarray:
    image, content = (source, b"") if isinstance(source, Image.Image) else (Image.open(io.BytesIO(source)), source)
    if max(image.size) > 1000 * min(image.size):
        raise ValueError("one side is over 1,000 times the other")
    if INT8:
        size = config["crop_size"] if config.get("do_center_crop") else config["size"]
        image.draft(None, (DECODING_MARGIN * max(filter(None, size.values())),) * 2)
    return preprocess(as_displayed(image, content), config)


def images_in(path: str) -> list[str]:
    """A folder's images at any depth, in a fixed order. Any other path stands for itself."""
    if not os.path.isdir(path):
        return [path]
    found, seen = [], set()
    for folder, below, names in os.walk(path, onerror=lambda error: complain(str(error)), followlinks=True):
        below[:] = sorted(name for name in below if name[0] != "." and name.lower() not in SYSTEM_FOLDERS)
        if (real := os.path.realpath(folder)) in seen:  # a link back
            below.clear()
            continue
        seen.add(real)
        found += [
            Path(folder, name) for name in names if name[0] != "." and Path(name).suffix.lower() in IMAGE_SUFFIXES
        ]
    return [str(file) for file in sorted(found)]


def read_batches(paths: Sequence[str], config: dict[str, Any]) -> Iterator[list[tuple[str, Future[np.ndarray]]]]:
    """Threads read the next batch while the caller runs the graph on this one."""
    with ThreadPoolExecutor(min(os.cpu_count() or 1, BATCH_SIZE)) as pool:
        ready: list[tuple[str, Future[np.ndarray]]] = []
        for start in range(0, len(paths) + BATCH_SIZE, BATCH_SIZE):
            ahead = [(path, pool.submit(read, path, config)) for path in paths[start : start + BATCH_SIZE]]
            if ready:
                yield ready
            ready = ahead


def chosen(probabilities: np.ndarray, none: bool = False) -> list[int]:
    """The columns that are the answer, the likeliest first."""
    ranked = np.argsort(-probabilities, kind="stable")
    return (ranked[probabilities[ranked] >= 0.5] if MULTI_LABEL else ranked[: 0 if none else 1]).tolist()


def label_of(labels: Sequence[str], probabilities: np.ndarray, none: bool = False) -> str:
    return ", ".join(dict.fromkeys(labels[index] for index in chosen(probabilities, none))) or NONE_OF_THESE


class EndpointHandler:
    """What `handler.py` serves. It answers as an `image-classification` pipeline does."""

    def __init__(self, path: str = "") -> None:
        if find_spec("pillow_heif"):
            import_module("pillow_heif").register_heif_opener()
        self.labels, self.config = own_json("labels.json"), own_json("preprocessor_config.json")
        self.run = load(own_file("model.onnx"), INT8)

    def __call__(self, data: dict[str, Any]) -> list[Any]:
        inputs, top_k = data["inputs"], (data.get("parameters") or {}).get("top_k", 5)
        if isinstance(inputs, list):
            return [self({**data, "inputs": image}) for image in inputs]
        scores, *none = self.outputs(inputs)
        best = np.argsort(-scores, kind="stable")[:top_k]
        ranked = [{"label": self.labels[index], "score": float(scores[index])} for index in best]
        return [{"label": NONE_OF_THESE, "score": 1.0}] if any(none) else ranked

    def outputs(self, image: Image.Image | bytes | str) -> list[Any]:
        """Text is base64: a path or an address would let a caller read what the server can."""
        if isinstance(image, str):
            image = base64.b64decode(image.rpartition(",")[2])
        return [output[0] for output in self.run(decode(image, self.config)[None])]


def shown(text: str) -> str:
    """With the characters that a terminal would obey written as their escapes."""
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)


def complain(message: str) -> None:
    print(shown(f"error: {message}"), file=sys.stderr)


def cause_of(error: Exception, path: str) -> str:
    if not isinstance(error, Image.UnidentifiedImageError):
        return str(error)
    if path.lower().endswith((".heic", ".heif", ".hif")) and not find_spec("pillow_heif"):
        return "run `pip install pillow-heif`"
    return "it is not an image"


def main(paths: Sequence[str]) -> int:
    for stream in (sys.stdout, sys.stderr):  # Windows gives redirected output a code page that lacks most letters
        if isinstance(stream, io.TextIOWrapper):
            is_chosen = stream.isatty() or "PYTHONIOENCODING" in os.environ
            stream.reconfigure(encoding=None if is_chosen else "utf-8", errors="backslashreplace")
    if not paths or paths[0] in ("-h", "--help"):
        sys.exit(__doc__)
    if not (find_spec("onnxruntime") or find_spec("openvino")):
        sys.exit("error: this needs a runtime: run `pip install onnxruntime`.")
    served, views = EndpointHandler(), own_json("views.json") if HAS_VIEWS else {}
    files, failed = [], False
    for path in paths:
        files += (images := images_in(path))
        if not images:
            complain(f"there is no image in {path}")
            failed = True
    for reads in read_batches(files, served.config):
        batch = []
        for path, reading in reads:
            try:
                batch.append((path, reading.result()))
            except (OSError, SyntaxError, ValueError, EOFError, RuntimeError, Image.DecompressionBombError) as error:
                complain(f"cannot read {path}: {cause_of(error, path)}")
                failed = True
        outputs = served.run(np.stack([pixels for _, pixels in batch])) if batch else []
        for (path, _), *row in zip(batch, *outputs, strict=True):
            by_view = [f"{view}={label_of(of_columns, *row)}" for view, of_columns in views.items()]
            print("\t".join(map(shown, [path, label_of(served.labels, *row), *by_view])), flush=True)
    if with_more_pages:
        which = f"files with several: {len(with_more_pages):,}, such as {min(with_more_pages)}"
        print(shown(f"warning: read only the first page or frame of {which}"), file=sys.stderr)
    return int(failed)


if __name__ == "__main__":
    if (newer := Path(__file__).parent / PENDING / Path(__file__).name).exists():
        runpy.run_path(str(newer), run_name="__main__")
    sys.exit(main(sys.argv[1:]))
