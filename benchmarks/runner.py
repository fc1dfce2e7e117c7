"""What the benchmarks share: flags, the suite, cached features and prompts, and a table printer."""

import argparse
import statistics
import warnings
from collections.abc import Sequence
from dataclasses import asdict
from functools import cache
from pathlib import Path
from typing import Any

import datasets
import torch
import transformers
from peft import get_peft_model
from torch import Tensor

from peft_empl import EMPLConfig, EMPLTrainer, EMPLTrainingArguments, PromptClassifier
from peft_empl.adapter.learning import add_images, add_names
from peft_empl.adapter.naming import class_names
from peft_empl.backbones.loading import DEFAULT_MODEL, load_base_model
from peft_empl.cache import digest
from peft_empl.data.features import FeatureSet
from peft_empl.data.labelled import LabelledImages
from peft_empl.data.splits import ReadOptions, load_splits, pick_split
from peft_empl.evaluation.metrics import Classification
from peft_empl.tuner.saved import SavedAdapter

SUITE = ("eurosat", "dtd", "ucmerced", "gtsrb", "food101", "pets")

KEYED_ARGUMENTS = (
    *("seed", "max_steps", "num_train_epochs", "per_device_train_batch_size", "class_statistics", "optim"),
    *("learning_rate", "lr_scheduler_type", "warmup_steps", "max_grad_norm", "adam_beta1", "adam_beta2"),
)

#: The preset of each method, and the settings that differ from it.
METHODS: dict[str, tuple[str | None, dict[str, Any]]] = {
    "CoOp": ("coop", {}),
    "CoOp with the pull": ("coop", {"frozen_pull": EMPLConfig().pull_weight}),
    "EMPL without the energy": (None, {"empl_weight": 0.0}),
    "EMPL without the pull": (None, {"frozen_pull": 0.0}),
    "EMPL, preset": ("empl-paper", {}),
    "EMPL, defaults": (None, {}),
    "ProDA": ("proda", {}),
    "ProDA with EMPL": ("proda", {"empl_weight": EMPLConfig.empl_weight, "num_unseen": EMPLConfig.num_unseen}),
    "algebra": ("algebra-paper", {"regularizer": None}),
    "algebra, regularised": ("algebra-paper", {}),
    "algebra, preset": ("algebra-paper", {}),
}
DEFAULTS = "EMPL, defaults"
# The algebra paper's 20 epochs are 20 steps on a few images, too few for its SGD. These methods take Adam instead.
WITH_ADAM = {"algebra", "algebra, regularised"}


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
    parser.add_argument("--dtype", default="float32", type=dtype_or_none, help='"fastest" is what users get by default')
    parser.add_argument("--device")
    parser.add_argument("--seeds", type=int, nargs="+", default=list(seeds))
    parser.add_argument("--max_steps", type=int, help="of every run; 0 takes no gradient step")
    parser.add_argument("--runs", type=Path, default=Path("runs"), help="where adapters are kept and found again")
    return parser


def dtype_or_none(name: str) -> str | None:
    return None if name == "fastest" else name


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
        self.base, self.processor = load_base_model(args.model, args.device, args.dtype)
        self._classifier = PromptClassifier(self.base, self.processor)
        self._classifier.opened_by_name(args.dtype, backend=None)
        self._untrained, self._saved = self._classifier.adapter.state, None
        self._encoded: dict[str, FeatureSet] = {}

    def suite(self) -> dict[str, tuple[LabelledImages, LabelledImages]]:
        """Each set's rows to train on and to test on."""
        trains = {name: load(self.args.data / name, "train") for name in self.args.sets}
        if self.args.tuning:
            return {name: rows.hold_out(1 / 3, seed=0) for name, rows in trains.items()}
        return {name: (rows, load(self.args.data / name, "test")) for name, rows in trains.items()}

    def encode(self, data: LabelledImages | FeatureSet) -> FeatureSet:
        if isinstance(data, FeatureSet):
            return data
        key = digest([data.rows._fingerprint, data.labels, str(data.classes)])
        if key not in self._encoded:
            self._encoded[key] = data.encode(self._classifier.encoder, progress=False)
        return self._encoded[key]

    def train(
        self, data: LabelledImages, config: EMPLConfig, seed: int, preset: str = "coop", **changes: Any
    ) -> SavedAdapter | None:
        """The prompt alone, or None if no step is taken. A run that was made before is read from `--runs`."""
        if self.args.max_steps == 0:
            return None
        changes = {"seed": seed, "class_statistics": False, "disable_tqdm": True, **changes}
        changes |= {"max_steps": self.args.max_steps} if self.args.max_steps else {}
        arguments = EMPLTrainingArguments.from_preset(preset, str(self.args.runs), **changes)
        arguments = arguments.for_shots(data.counts.float().mean().item())
        recipe = [asdict(config.checked()[0]), [getattr(arguments, name) for name in KEYED_ARGUMENTS]]
        rows = [str(data.classes), str(data.left_out), data.labels, self.encode(data).ids]
        self.last_folder = folder = self.args.runs / digest([self.args.model, str(self.args.dtype), str(recipe), *rows])
        if not (folder / "trainer_state.json").exists():
            transformers.set_seed(seed)
            model = get_peft_model(self.base, config)
            trainer = EMPLTrainer(model, arguments, train_dataset=data, processing_class=self.processor)
            trainer.train()
            trainer.save_model(str(folder))
            trainer.state.save_to_json(str(folder / "trainer_state.json"))
            model.unload()
        return SavedAdapter.load(folder)

    def train_method(self, method: str, data: LabelledImages, seed: int, **settings: Any) -> SavedAdapter | None:
        """One of `METHODS`, or None for "zero-shot". `settings` change its config."""
        if method == "zero-shot":
            return None
        preset, own_settings = METHODS[method]
        settings = {**own_settings, **settings}
        config = EMPLConfig.from_preset(preset, **settings) if preset else EMPLConfig(**settings)
        if method in WITH_ADAM:
            return self.train(data, config, seed, max_steps=20)
        return self.train(data, config, seed, preset or "coop")

    def with_statistics(self, prompt: SavedAdapter | None, data: LabelledImages | FeatureSet) -> SavedAdapter:
        """The adapter as training saves it by default. Statistics do not affect the steps, so one run serves both."""
        encoded, adapter = self.encode(data).without_empty_classes(), self.classifier(prompt).adapter
        names = class_names(adapter, encoded.classes)
        add_images(adapter, adapter.settings.view, names, encoded.features, encoded.labels, encoded.ids)
        return self.saved()

    def with_names(self, adapter: SavedAdapter | None, labels: Sequence[str]) -> SavedAdapter:
        learner = self.classifier(adapter).adapter
        add_names(learner, learner.settings.view, class_names(learner, labels))
        return self.saved()

    def saved(self) -> SavedAdapter:
        """The latest classifier's adapter, after it has learned something."""
        self._saved = self._classifier.saved()
        return self._saved

    def classifier(self, adapter: SavedAdapter | None) -> PromptClassifier:
        """None stands for the base model. Only the latest classifier works: all share one, for its text features."""
        if adapter is None or adapter is not self._saved:
            self._classifier.adapter.store(adapter.state if adapter else self._untrained)
            self._saved = adapter
        return self._classifier

    def logits(self, adapter: SavedAdapter | None, data: LabelledImages, **options: Any) -> Tensor:
        features, classifier = self.encode(data).features, self.classifier(adapter)
        if adapter is None:
            return classifier.zero_shot_logits(features, data.classes)
        return classifier.logits(features, data.classes, **options)

    def accuracy(self, adapter: SavedAdapter | None, data: LabelledImages, **options: Any) -> float:
        """Choosing among the data's classes."""
        return (self.logits(adapter, data, **options).argmax(1) == data.labels).float().mean().item()

    def base_new_all(self, adapter: SavedAdapter | None, test: LabelledImages, base: Sequence[str]) -> list[float]:
        """Mean accuracy by class: choosing among the base classes, among the others, and among all."""
        logits, is_base = self.logits(adapter, test), torch.tensor([name in base for name in test.classes])

        def by_class(among: Tensor) -> float:
            right = (logits.masked_fill(~among, -torch.inf).argmax(1) == test.labels).double()
            return (test.labels.bincount(right) / test.counts)[among].mean().item()

        return [by_class(is_base), by_class(~is_base), by_class(torch.ones_like(is_base))]

    def calibration_error(self, adapter: SavedAdapter | None, data: LabelledImages) -> float:
        probabilities = self.logits(adapter, data).softmax(1)
        return Classification().compute(predictions=probabilities, references=data.labels)["calibration_error"]


def halves(classes: Sequence[str]) -> list[Sequence[str]]:
    return [classes[: len(classes) // 2], classes[len(classes) // 2 :]]


def drawn_classes(classes: Sequence[str], seed: int, pieces: int = 2) -> list[list[str]]:
    """The classes in even pieces, drawn afresh for each seed."""
    order = torch.randperm(len(classes), generator=torch.Generator().manual_seed(seed))
    return [[classes[index] for index in piece.sort().values] for piece in order.tensor_split(pieces)]


def suite_mean(runs_by_set: Sequence[Sequence[Sequence[float]]]) -> list[list[float]]:
    """From (sets, seeds, figures) to (seeds, figures)."""
    return torch.tensor(runs_by_set, dtype=torch.float64).mean(0).tolist()


def print_by_set(first_column: str, columns: Sequence[str], runs: dict[str, list[dict[str, Sequence[float]]]]) -> None:
    """From each set's runs, one a seed, each a dictionary of rows: the suite's mean, and then every set."""
    rows = list(next(iter(runs.values()))[0])
    table = Table(first_column, *columns)
    for row in rows:
        table.row(row, suite_mean([[run[row] for run in of_set] for of_set in runs.values()]))
    for name, of_set in runs.items() if len(runs) > 1 else ():
        for row in rows:
            table.row(f"{name}: {row}", [run[row] for run in of_set])


def harmonic_mean(first: float, second: float) -> float:
    return statistics.harmonic_mean([first, second])


class Table:
    """A Markdown table in percent, printed a row at a time. A cell over several runs is mean ± standard deviation."""

    def __init__(self, *columns: str) -> None:
        print("| " + " | ".join(columns) + " |\n" + "| --- " * len(columns) + "|", flush=True)

    def row(self, title: str, runs: Sequence[Sequence[float | None]]) -> None:
        print("| " + " | ".join([title, *map(self._cell, zip(*runs, strict=True))]) + " |", flush=True)

    @staticmethod
    def _cell(values: Sequence[Any]) -> str:
        if None in values:  # a metric that the data does not define
            return "-"
        spread = f" ± {100 * statistics.stdev(values):.1f}" if len(set(values)) > 1 else ""
        return f"{100 * statistics.mean(values):.1f}{spread}"
