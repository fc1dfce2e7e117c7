"""The files of an export: the steps behind `peft-empl export`."""

import json
import runpy
import tempfile
from collections.abc import Sequence
from functools import partial
from importlib.resources import files
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import CommitInfo, ModelCardData
from PIL import Image
from torch import Tensor, nn

from ..adapter.model import AdaptedModel
from ..adapter.storage.card import LISTED_CLASSES, is_on_hub, public_name, template
from ..adapter.storage.files import commit, name_of, reader_of
from ..adapter.storage.notes import Read
from ..backbones.base import ImageTower
from ..backbones.int8 import quantised
from ..backbones.runtimes import import_extra, write_onnx
from ..data.features import ImageEncoder
from ..data.images import ImageSource, bytes_of
from ..heads.classes import answering
from ..heads.head import Head, ProductHead
from ..messages import counted
from ..writing import AnyPath, locked, write_together
from .replacing import LABELS_FILE, MODEL_FILE, PROCESSOR_FILE, SCRIPT_FILE, VIEWS_FILE, earlier_files, over_earlier

CALIBRATION_IMAGES, COMPARED_IMAGES = 32, 200


class Graph(nn.Module):
    def __init__(self, tower: ImageTower, head: Head | ProductHead, allow_none: bool) -> None:
        super().__init__()
        self.tower, self.head, self.allow_none = tower, head, allow_none

    def forward(self, pixel_values: Tensor) -> tuple[Tensor, ...]:
        return _outputs(self.head, self.tower(pixel_values), self.allow_none)

    @torch.no_grad()
    def write(self, file: Path) -> None:
        side = self.tower.vision.config.image_size
        example = torch.zeros(2, 3, side, side, device=self.tower.vision.device)
        self(example)  # so that a head's own error is not wrapped in the exporter's
        write_onnx(self, example, ["probabilities", "none"][: 1 + self.allow_none], file)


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
        if allow_none and model.adapter.task.answer_key == "labels":
            raise ValueError("A multi-label adapter can already give no label, so `--allow_none` has no use.")
        self.adapter, self.encoder = model.adapter, encoder
        self.head = answering(model.head_for(classes))
        self.allow_none = allow_none = allow_none or self.head.answers_none
        self.views = self._views()
        self.is_int8 = int8_images is not None
        self.agreement: str | None = None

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

    def push(self, repo_id: str, private: bool | None = None, license: str | None = None) -> CommitInfo:
        contents = partial(self._contents, license=license, has_history=True)
        return commit(repo_id, contents, "Upload a classifier", private, stale=earlier_files)

    def _contents(self, name: str, read: Read, license: str | None, has_history: bool = False) -> dict[str, bytes]:
        return over_earlier(self._files, self._card(name, license), read, name, has_history)

    def _views(self) -> dict[str, list[str]]:
        """For each view of a product, its label in each column of the probabilities."""
        if not isinstance(self.head, ProductHead) or self.head.by_name is not None:  # a name may be no pair
            return {}
        heads: Any = self.head.views
        views = zip(self.adapter.views, heads, self.head.indices.tolist(), strict=True)
        return {view: [head.names[index] for index in indices] for view, head, indices in views}

    def _script(self) -> str:
        """It takes the very code that turns our images upright, so that it cannot drift from it."""
        source = files(__package__).joinpath("script.py").read_text(encoding="utf-8")
        pixels = files("peft_empl.data").joinpath("pixels.py").read_text(encoding="utf-8").partition("\n\n")[2]
        gives_tags = self.adapter.task.answer_key == "labels"
        settings = {"MULTI_LABEL": gives_tags, "INT8": self.is_int8, "HAS_VIEWS": bool(self.views)}
        for name, value in settings.items():
            source = source.replace(f"{name} = False", f"{name} = {value}")
        return source.replace("from ..data.pixels import as_displayed, has_more_pages\n", pixels + "\n")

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
            base_model=public_name(base_model) or "a model",
            export=self,
            side=self.encoder.backbone.model.config.vision_config.image_size,
            listed=LISTED_CLASSES,
        )

    @torch.no_grad()
    def _compare(self, folder: Path, images: Sequence[ImageSource]) -> str:
        """How often the exported script gives the float model's answer."""
        script = runpy.run_path(str(folder / SCRIPT_FILE))
        served = script["EndpointHandler"]()
        contents = (image if isinstance(image, Image.Image) else bytes_of(image) for image in images)
        answers = [set(script["chosen"](*served.outputs(content))) for content in contents]

        features = self.encoder.encode_cached(images).features.to(self.encoder.backbone.device)
        exact = [one.cpu().numpy() for one in _outputs(self.head, features, self.allow_none)]
        expected = [set(script["chosen"](*row)) for row in zip(*exact, strict=True)]
        same = sum(ours == theirs for ours, theirs in zip(answers, expected, strict=True))
        compared = counted(len(images), "other image")
        return f"Int8 agrees with the float model on {same} of {compared} ({same / len(images):.1%})."


def _outputs(head: Head | ProductHead, features: Tensor, allow_none: bool) -> tuple[Tensor, ...]:
    logits = head(features)
    return head.probabilities(logits), *([head.fits_none(features, logits)] if allow_none else [])


def _calibration_and_others(images: Sequence[ImageSource]) -> tuple[list[ImageSource], list[ImageSource]]:
    if len(images) < 2:
        raise ValueError("`--int8` needs two images or more: some to calibrate on, and others to compare on.")
    order = torch.randperm(len(images), generator=torch.Generator().manual_seed(0))
    drawn = [images[row] for row in order[: CALIBRATION_IMAGES + COMPARED_IMAGES].tolist()]
    count = min(CALIBRATION_IMAGES, len(drawn) // 2)
    return drawn[:count], drawn[count:]
