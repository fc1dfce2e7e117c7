"""The files of an export: the steps behind `peft-empl export`."""

import json
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path
from typing import Any

import numpy as np
import torch
from huggingface_hub import ModelCardData

from ..adapter.card import EXPORT_CARD, LISTED_CLASSES, card_file, is_on_hub, template
from ..backbones.engines import import_extra
from ..classifier import PromptClassifier
from ..data.images import ImageSource
from ..messages import counted
from . import script
from .graph import Graph
from .int8 import quantise

MODEL_FILE, LABELS_FILE = "model.onnx", "labels.json"
PROCESSOR_FILE, SCRIPT_FILE = "preprocessor_config.json", "predict.py"
SIGNATURE = b"Written by `peft-empl export`"
CALIBRATION_IMAGES, COMPARED_IMAGES = 32, 200
# The most that one protobuf holds, less room for the graph.
MAX_INT8_SOURCE_BYTES = 2_000_000_000


@dataclass(frozen=True)
class Agreement:
    """How often int8 gives the float model's answer, on images that did not calibrate it."""

    same: int
    images: int

    def __str__(self) -> str:
        images = counted(self.images, "other image")
        return f"Int8 agrees with the float model on {self.same} of {images} ({self.same / self.images:.1%})."


class Export:
    def __init__(
        self,
        classifier: PromptClassifier,
        classes: Sequence[str] | None = None,
        allow_none: bool = False,
        int8_images: Sequence[ImageSource] | None = None,
    ) -> None:
        """The classifier is in float32."""
        for module in ("onnxscript", *(["nncf", "onnxruntime"] if int8_images is not None else [])):
            import_extra(module, "export")
        if classifier.adapter.settings.prediction_samples:
            raise ValueError("Sampled prediction (`prediction_samples`) runs the text tower, so it cannot be exported.")
        if allow_none and classifier.multi_label:
            raise ValueError("A multi-label adapter can already give no label, so `--allow_none` has no use.")
        self.classifier, self.head, self.allow_none = classifier, classifier.head(classes), allow_none
        self.agreement: Agreement | None = None

        encoder = classifier.encoder
        graph = Graph(encoder.backbone.tower(encoder.layers.blocks), self.head, allow_none)
        if int8_images is not None and sum(weight.nbytes for weight in graph.parameters()) > MAX_INT8_SOURCE_BYTES:
            raise ValueError("`--int8` takes image towers of up to 2 GB.")
        calibration, others = ([], []) if int8_images is None else _calibration_and_others(int8_images)
        with tempfile.TemporaryDirectory() as folder:
            graph.write(file := Path(folder, MODEL_FILE))
            if calibration:
                quantise(file, [encoder.pixels(image).numpy() for image in calibration])
                self.agreement = self._compare(file, others)
            self._model_files = {path.name: path.read_bytes() for path in Path(folder).iterdir()}

    def files(self, name: str, readme: bytes | None, license: str | None = None) -> dict[str, bytes]:
        """For a folder or repository of this name, which has this README."""
        texts = {
            LABELS_FILE: json.dumps(self.head.names, indent=0) + "\n",
            PROCESSOR_FILE: self.classifier.processor.image_processor.to_json_string(),
            SCRIPT_FILE: self._script(),
            card_file(readme, EXPORT_CARD): self._card(name, license),
        }
        return self._model_files | {name: text.encode() for name, text in texts.items()}

    def _script(self) -> str:
        """It takes the very code that turns our images upright, so that it cannot drift from it."""
        source = files(__package__).joinpath("script.py").read_text(encoding="utf-8")
        pixels = files("peft_empl.data").joinpath("pixels.py").read_text(encoding="utf-8").partition("\n\n")[2]
        return (
            source.replace("MULTI_LABEL = False", f"MULTI_LABEL = {self.classifier.multi_label}")
            .replace("INT8 = False", f"INT8 = {self.agreement is not None}")
            .replace("from ..data.pixels import as_displayed\n", pixels + "\n")
        )

    def _card(self, name: str, license: str | None) -> str:
        base_model = self.classifier.adapter.state.origin.base_model_name_or_path
        header = ModelCardData(
            library_name="onnx",
            base_model=base_model if is_on_hub(base_model) else None,
            pipeline_tag="image-classification",
            tags=["peft-empl"],
            license=license,
        )
        return template("peft_empl.export").render(
            header=header.to_yaml(),
            name=name,
            base_model=base_model if is_on_hub(base_model) else Path(base_model or "a model").name,
            export=self,
            side=self.classifier.encoder.backbone.model.config.vision_config.image_size,
            listed=LISTED_CLASSES,
        )

    @torch.no_grad()
    def _compare(self, file: Path, images: Sequence[ImageSource]) -> Agreement:
        encoder, run = self.classifier.encoder, script.load(file, int8=True)
        outputs = [run(torch.stack(batch).numpy()) for batch in encoder.batches_of(encoder.pixels, images)]
        logits = self.head(features := encoder.encode_cached(images).features.to(encoder.backbone.device))
        exact = [self.head.probabilities(logits), *([self.head.fits_none(features, logits)] if self.allow_none else [])]
        same = self._answers(*map(np.concatenate, zip(*outputs, strict=True))) == self._answers(
            *(one.cpu().numpy() for one in exact)
        )
        return Agreement(int(same.all(1).sum()), len(images))

    def _answers(self, probabilities: np.ndarray, none: Any = False) -> np.ndarray:
        if self.classifier.multi_label:
            return probabilities >= 0.5
        return np.where(none, -1, probabilities.argmax(1))[:, None]


def check_free(folder: Path) -> None:
    """An export replaces an earlier export, and nothing else."""
    taken = [name for name in (SCRIPT_FILE, MODEL_FILE, LABELS_FILE, PROCESSOR_FILE) if (folder / name).exists()]
    if taken and not (taken[0] == SCRIPT_FILE and SIGNATURE in (folder / SCRIPT_FILE).read_bytes()):
        raise FileExistsError(f"{str(folder)!r} holds a {taken[0]} that is not an export's; use another folder.")


def _calibration_and_others(images: Sequence[ImageSource]) -> tuple[list[ImageSource], list[ImageSource]]:
    if len(images) < 2:
        raise ValueError("`--int8` needs two images or more: some to calibrate on, and others to compare on.")
    order = torch.randperm(len(images), generator=torch.Generator().manual_seed(0))
    drawn = [images[row] for row in order[: CALIBRATION_IMAGES + COMPARED_IMAGES].tolist()]
    count = min(CALIBRATION_IMAGES, len(drawn) // 2)
    return drawn[:count], drawn[count:]
