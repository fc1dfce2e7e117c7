"""What the benchmarks share: flags, the suite, and cached features and prompts."""

import argparse
import time
import warnings
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

import datasets
import numpy as np
import torch
import transformers
from peft import get_peft_model
from tables import mean, share
from torch import Tensor

import peft_empl
from peft_empl import EMPLConfig, EMPLTrainer, EMPLTrainingArguments
from peft_empl.adapter.adapter import Adapter
from peft_empl.adapter.changing.learning import add_images, add_names, set_task
from peft_empl.adapter.model import AdaptedModel
from peft_empl.adapter.opening import open_model
from peft_empl.backbones.loading import DEFAULT_MODEL, load_processor
from peft_empl.cache import digest
from peft_empl.data.features import FeatureSet
from peft_empl.data.labelled import LabelledImages
from peft_empl.data.splits import ReadOptions, load_splits, pick_split
from peft_empl.evaluation.metrics import Classification
from peft_empl.settings import PRESETS, SETTING_NAMES
from peft_empl.tuner.live import active_model

SUITE = ("eurosat", "dtd", "ucmerced", "gtsrb", "food101", "pets")

#: Part of the name of all that is kept in `--runs`, so that nothing there outlives a change to the package.
CODE = digest(path.read_bytes() for path in sorted(Path(peft_empl.__file__).parent.rglob("*.py")))

_ENERGY, _NO_ANCHOR = {"empl_weight": 0.1, "num_unseen": 4}, {"frozen_pull": 0.0}
#: The preset of each method, and the settings that differ from it.
METHODS: dict[str, tuple[str, dict[str, Any]]] = {
    "deep context": ("deep", {}),
    "deep context with EMPL": ("deep", _ENERGY),
    "deep context, no anchor": ("deep", _NO_ANCHOR),
    "deep context with EMPL, no anchor": ("deep", _ENERGY | _NO_ANCHOR),
    "deep context, regularised": ("deep", {"regularizer": "class_agnostic", "regularizer_weight": 0.1}),
    "CoOp": ("coop", {}),
    "CoOp with EMPL": ("empl-paper", {}),
    "EMPLConfig()": ("empl", {}),
    "ProDA": ("proda", {}),
    "ProDA with EMPL": ("proda", PRESETS["empl-paper"]),
    "algebra": ("algebra-paper", {"regularizer": None}),
    "algebra, regularised": ("algebra-paper", {}),
}
DEFAULTS = "deep context"
#: For each method that has EMPL, the same without it.
BASE_LEARNERS = {method: method.replace(" with EMPL", "") for method in METHODS if " with EMPL" in method}
#: The anchor loss has the same aim as EMPL, and the paper has none.
EMPL_AND_BASE = ["deep context, no anchor", "deep context with EMPL, no anchor"]


def flags(
    description: str | None, seeds: Sequence[int] = (0,), methods: Sequence[str] = (), suite: bool = False
) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    if methods:
        parser.add_argument("--methods", nargs="+", default=list(methods), choices=["zero-shot", *METHODS])
    if suite:
        parser.add_argument("data", type=Path, help="the folder that holds the sets")
        parser.add_argument("--sets", nargs="+", default=list(SUITE))
        parser.add_argument(
            "--tuning", action="store_true", help="test on a third of the training rows, never the test split"
        )
    else:
        parser.add_argument("dataset", help="a folder, table or Hub id with train and test splits")
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--dtype", help="of the image tower (default: what users get on this machine)")
    parser.add_argument("--device")
    parser.add_argument("--seeds", type=int, nargs="+", default=list(seeds))
    parser.add_argument("--max_steps", type=int, help="of every run; 0 takes no gradient step")
    parser.add_argument("--runs", type=Path, default=Path("runs"), help="where adapters are kept and found again")
    return parser


@cache
def load(source: str | Path, split: str, label_column: str | None = None) -> LabelledImages:
    return LabelledImages.of(pick_split(load_splits(source), split), ReadOptions(label_column))


class Runner:
    """One base model on which adapters are trained and scored in turn."""

    def __init__(self, args: argparse.Namespace) -> None:
        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        datasets.disable_progress_bars()
        warnings.filterwarnings("ignore", "Fewer than|The number of unique classes")
        self.args = args
        self._zero_shot, self.encoder = open_model(args.model, args.device, args.dtype)
        self.base, self.processor = self._zero_shot.backbone.model, load_processor(args.model)
        self._encoded: dict[str, FeatureSet] = {}

    def suite(self) -> dict[str, tuple[LabelledImages, LabelledImages]]:
        """Each set's rows to train on and to test on."""
        if self.args.tuning:
            return self.tuning_splits(self.args.sets)
        folders = {name: self.args.data / name for name in self.args.sets}
        return {name: (load(folder, "train"), load(folder, "test")) for name, folder in folders.items()}

    def tuning_splits(self, sets: Sequence[str]) -> dict[str, tuple[LabelledImages, LabelledImages]]:
        return {name: load(self.args.data / name, "train").hold_out(1 / 3, seed=0) for name in sets}

    def encode(self, data: LabelledImages | FeatureSet) -> FeatureSet:
        if isinstance(data, FeatureSet):
            return data
        key = digest([data.rows._fingerprint, data.labels, str(data.classes)])
        if key not in self._encoded:
            self._encoded[key] = data.encode(self.encoder, progress=False)
        return self._encoded[key]

    def train_default(self, data: LabelledImages, seed: int, view: str = "label") -> Adapter:
        """As `train` saves it, with statistics and the trial run that weighs the tuned text."""
        trained = self.train_method(DEFAULTS, data, seed, class_statistics=True, view=view)
        return trained or self.with_statistics(self.untrained(view), data)

    def train_method(self, method: str, data: LabelledImages, seed: int, **changes: Any) -> Adapter | None:
        """The prompt alone, by one of `METHODS`. `changes` are to its config or its optimiser.

        It is None for "zero-shot", and where no step is taken. A run that was made before is read from `--runs`.
        """
        if method == "zero-shot" or self.args.max_steps == 0:
            return None
        preset, own = METHODS[method]
        changes = {**own, "seed": seed, **changes}
        changes |= {"max_steps": self.args.max_steps} if self.args.max_steps else {}
        rows = [str(data.classes), str(data.left_out), data.labels, self.encode(data).ids]
        key = digest([CODE, self.args.model, str(self.args.dtype), method, str(sorted(changes.items())), *rows])
        self.last_folder = folder = self.args.runs / key
        if not (folder / "cpu_seconds").exists():
            start = time.process_time()
            transformers.set_seed(seed)
            settings = {name: changes.pop(name) for name in SETTING_NAMES if name in changes}
            model = get_peft_model(
                self.base, EMPLConfig.from_preset(preset, tokenizer=self.processor.tokenizer, **settings)
            )
            active_model(model).text = self._zero_shot.text  # for the passes that it remembers
            arguments = EMPLTrainingArguments.from_preset(
                preset, str(folder), disable_tqdm=True, **{"class_statistics": False, **changes}
            )
            trainer = EMPLTrainer(model, arguments, train_dataset=data, processing_class=self.processor)
            trainer.encoder = self.encoder
            trainer.train()
            trainer.save_model()
            trainer.state.save_to_json(str(folder / "trainer_state.json"))
            model.unload()
            (folder / "cpu_seconds").write_text(str(time.process_time() - start))
        self.last_seconds = float((folder / "cpu_seconds").read_text())
        return Adapter.load(folder)

    def model(self, adapter: Adapter | None) -> AdaptedModel:
        """None stands for the base model. All share its remembered text features."""
        return self._zero_shot.holding(adapter or self._zero_shot.adapter)

    def with_statistics(
        self, prompt: Adapter | None, data: LabelledImages | FeatureSet, descriptions: Any = None
    ) -> Adapter:
        """The prompt, or the base model, after `add` of these images."""
        encoded, model = self.encode(data).without_empty_classes(), self.model(prompt)
        set_task(model, encoded.multi_label)
        add_images(model, model.adapter.settings.view, model.class_names(encoded.classes, descriptions), encoded)
        return model.adapter

    def untrained(self, view: str) -> Adapter:
        adapter = self._zero_shot.adapter
        return replace(
            adapter, settings=replace(adapter.settings, view=view), parts=(replace(adapter.parts[0], view=view),)
        )

    def with_names(self, adapter: Adapter | None, labels: Sequence[str]) -> Adapter:
        model = self.model(adapter)
        add_names(model, model.adapter.settings.view, model.class_names(labels))
        return model.adapter

    def logits(self, adapter: Adapter | None, data: LabelledImages, **options: Any) -> Tensor:
        features, model = self.encode(data).features, self.model(adapter)
        if adapter is None:
            return model.zero_shot_logits(features, data.classes)
        return model.logits(features, data.classes, **options)

    def share(self, hits: Tensor, data: LabelledImages | FeatureSet, among: Any = slice(None)) -> np.ndarray:
        return share(hits[among], self.encode(data).ids[among])

    def accuracy(self, adapter: Adapter | None, data: LabelledImages, **options: Any) -> np.ndarray:
        """Choosing among the data's classes."""
        return self.share(self.logits(adapter, data, **options).argmax(1) == data.labels, data)

    def base_new_all(
        self, adapter: Adapter | None, test: LabelledImages, base: Sequence[str], **options: Any
    ) -> list[np.ndarray]:
        """Mean accuracy by class: choosing among the base classes, among the others, and among all."""
        logits = self.logits(adapter, test, **options)
        is_base = torch.tensor([name in base for name in test.classes])

        def by_class(among: Tensor) -> np.ndarray:
            right = logits.masked_fill(~among, -torch.inf).argmax(1) == test.labels
            return mean([self.share(right, test, test.labels == label) for label in among.nonzero()[:, 0]])

        return [by_class(is_base), by_class(~is_base), by_class(torch.ones_like(is_base))]

    def calibration_error(self, adapter: Adapter | None, data: LabelledImages) -> float:
        probabilities = self.logits(adapter, data).softmax(1)
        return Classification().compute(predictions=probabilities, references=data.labels)["calibration_error"]


def halves(classes: Sequence[str]) -> list[Sequence[str]]:
    return [classes[: len(classes) // 2], classes[len(classes) // 2 :]]


def drawn_classes(classes: Sequence[str], seed: int, pieces: int = 2) -> list[list[str]]:
    """The classes in even pieces, drawn afresh for each seed."""
    order = torch.randperm(len(classes), generator=torch.Generator().manual_seed(seed))
    return [[classes[index] for index in piece.sort().values] for piece in order.tensor_split(pieces)]
