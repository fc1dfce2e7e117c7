"""The files of an export: the steps behind `peft-empl export`."""

import json
import runpy
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from importlib.resources import files
from pathlib import Path
from typing import Any

import numpy as np
import torch
from huggingface_hub import ModelCardData

from ..adapter.model import AdaptedModel
from ..adapter.storage.card import LISTED_CLASSES, is_on_hub, template
from ..adapter.storage.files import commit, name_of, reader_of
from ..adapter.storage.notes import EXPORT_CARD, Read, card_files
from ..backbones.extras import import_extra
from ..backbones.int8 import quantised
from ..data.features import ImageEncoder
from ..data.images import ImageSource, open_image, path_of
from ..heads.filter import answering
from ..heads.head import ProductHead
from ..messages import counted
from ..writing import AnyPath, locked, write_together
from .graph import Graph
from .replacing import LABELS_FILE, MODEL_FILE, PROCESSOR_FILE, SCRIPT_FILE, VIEWS_FILE, earlier_files, over_earlier

CALIBRATION_IMAGES, COMPARED_IMAGES = 32, 200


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
        model: AdaptedModel,
        encoder: ImageEncoder,
        classes: Sequence[str] | None = None,
        allow_none: bool = False,
        int8_images: Sequence[ImageSource] | None = None,
    ) -> None:
        """The model is in float32."""
        for module in ("onnxscript", *(["onnxruntime"] if int8_images is not None else [])):
            import_extra(module, "export")
        if model.adapter.settings.prediction_samples:
            raise ValueError("Sampled prediction (`prediction_samples`) runs the text tower, so it cannot be exported.")
        if allow_none and model.adapter.multi_label:
            raise ValueError("A multi-label adapter can already give no label, so `--allow_none` has no use.")
        self.adapter, self.encoder, self.head = model.adapter, encoder, answering(model.head_for(classes))
        self.allow_none = allow_none = allow_none or self.head.answers_none
        self.views, self.is_int8 = self._views(), int8_images is not None
        self.agreement: Agreement | None = None

        tower = encoder.backbone.tower(encoder.layers.blocks)
        calibration, others = ([], []) if int8_images is None else _calibration_and_others(int8_images)
        if calibration:
            tower = quantised(tower, map(torch.stack, encoder.batches_of(encoder.pixels, calibration)))
        texts = {
            LABELS_FILE: json.dumps(self.head.names, indent=0) + "\n",
            **({VIEWS_FILE: json.dumps(self.views, indent=0) + "\n"} if self.views else {}),
            PROCESSOR_FILE: encoder.image_processor.to_json_string(),
            SCRIPT_FILE: self._script(),
        }
        with tempfile.TemporaryDirectory() as scratch:
            for name, text in texts.items():
                Path(scratch, name).write_bytes(text.encode())
            Graph(tower, self.head, allow_none).write(Path(scratch, MODEL_FILE))
            self._files = {path.name: path.read_bytes() for path in Path(scratch).iterdir()}
            if others:
                self.agreement = self._compare(Path(scratch), others)

    def save(self, folder: AnyPath, license: str | None = None) -> None:
        with locked(folder):
            read = reader_of(folder)
            write_together(folder, self._contents(name_of(folder), read, license), remove=earlier_files(read))

    def push(self, repo_id: str, private: bool | None = None, license: str | None = None) -> Any:
        contents = partial(self._contents, license=license, has_history=True)
        return commit(repo_id, contents, "Upload a classifier", private, stale=earlier_files)

    def _contents(self, name: str, read: Read, license: str | None, has_history: bool = False) -> dict[str, bytes]:
        own = over_earlier(self._files, read, name, has_history)
        return own | card_files(read, EXPORT_CARD, self._card(name, license))

    def _views(self) -> dict[str, list[str]]:
        """For each view of a product, its label in each column of the probabilities."""
        if not isinstance(self.head, ProductHead):
            return {}
        heads: Any = self.head.views
        views = zip(self.adapter.views, heads, self.head.indices.tolist(), strict=True)
        return {view: [head.names[index] for index in indices] for view, head, indices in views}

    def _script(self) -> str:
        """It takes the very code that turns our images upright, so that it cannot drift from it."""
        source = files(__package__).joinpath("script.py").read_text(encoding="utf-8")
        pixels = files("peft_empl.data").joinpath("pixels.py").read_text(encoding="utf-8").partition("\n\n")[2]
        settings = {"MULTI_LABEL": self.adapter.multi_label, "INT8": self.is_int8, "HAS_VIEWS": bool(self.views)}
        for name, value in settings.items():
            source = source.replace(f"{name} = False", f"{name} = {value}")
        return source.replace("from ..data.pixels import as_displayed\n", pixels + "\n")

    def _card(self, name: str, license: str | None) -> str:
        base_model = self.adapter.origin.base_model_name_or_path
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
            side=self.encoder.backbone.model.config.vision_config.image_size,
            listed=LISTED_CLASSES,
        )

    @torch.no_grad()
    def _compare(self, folder: Path, images: Sequence[ImageSource]) -> Agreement:
        """The exported script itself decodes the images, runs the graph and chooses the answers."""
        script, config = runpy.run_path(str(folder / SCRIPT_FILE)), json.loads(self._files[PROCESSOR_FILE])
        script["register_heif"]()
        run, answers = script["load"](folder / MODEL_FILE, True), []
        paths = [_as_file(image, folder / f"image-{number}") for number, image in enumerate(images)]
        for batch in script["read_batches"](paths, config):
            outputs = run(np.stack([reading.result() for _, reading in batch]))
            answers += [set(script["chosen"](*row)) for row in zip(*outputs, strict=True)]

        encoder = self.encoder
        logits = self.head(features := encoder.encode_cached(images).features.to(encoder.backbone.device))
        exact = [self.head.probabilities(logits), *([self.head.fits_none(features, logits)] if self.allow_none else [])]
        expected = [set(script["chosen"](*row)) for row in zip(*(one.cpu().numpy() for one in exact), strict=True)]
        return Agreement(sum(ours == theirs for ours, theirs in zip(answers, expected, strict=True)), len(images))


def _as_file(image: ImageSource, spare: Path) -> str:
    """Its own file, or else `spare`, to which it is written."""
    content = image.get("bytes") if isinstance(image, dict) else image
    if isinstance(content, bytes):
        spare.write_bytes(content)
    elif (path := path_of(image)) and Path(path).is_file():
        return path
    else:
        open_image(image).save(spare, "PNG")
    return str(spare)


def _calibration_and_others(images: Sequence[ImageSource]) -> tuple[list[ImageSource], list[ImageSource]]:
    if len(images) < 2:
        raise ValueError("`--int8` needs two images or more: some to calibrate on, and others to compare on.")
    order = torch.randperm(len(images), generator=torch.Generator().manual_seed(0))
    drawn = [images[row] for row in order[: CALIBRATION_IMAGES + COMPARED_IMAGES].tolist()]
    count = min(CALIBRATION_IMAGES, len(drawn) // 2)
    return drawn[:count], drawn[count:]
