"""A whole training run from a dataset's name: the steps behind `peft-empl train` and `fit`."""

import os
import sys
import tempfile
from dataclasses import dataclass, field, fields, replace
from functools import partial
from typing import Any

import torch
from peft import get_peft_model
from transformers import set_seed

from ..adapter.card import METRIC_TITLES, Result, with_interval
from ..adapter.pooling import set_pool
from ..backbones.loading import DEFAULT_MODEL, load_base_model
from ..classifier import PromptClassifier
from ..data.sources import read_training_data
from ..data.splits import ReadOptions
from ..data.unlabelled import encode_pool, read_pool
from ..evaluation.estimate import estimate, left_out_fit
from ..evaluation.report import score
from ..settings import SETTING_NAMES
from ..tuner import EMPLConfig
from ..tuner.saved import SavedAdapter
from .arguments import EMPLTrainingArguments
from .checkpoints import to_resume
from .devices import arguments_on
from .habits import card_metadata
from .trainer import EMPLTrainer

FIXED_BY_THE_CONTEXT = (
    *("init_text", "prefix_text", "num_virtual_tokens", "num_prompts", "class_position", "vocab_energy"),
)


@dataclass(frozen=True)
class Options:
    """The flags of `train`."""

    model: str | os.PathLike[str] | None = None
    classes: list[str] | None = None
    unlabelled: Any = None
    shots: int | None = None
    holdout: float | None = None
    seed: int = 0
    start_from: str | os.PathLike[str] | None = None
    preset: str | None = None
    max_steps: int | None = None
    learning_rate: float | None = None
    class_statistics: bool = True
    device: Any = None
    dtype: Any = None
    backend: str | None = None
    license: str | None = None
    save_steps: int | None = None
    resume: bool = False
    reading: ReadOptions = field(default_factory=ReadOptions)
    #: Fields of `EMPLConfig` that differ from the preset's, or from those of `start_from`.
    settings: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def of(cls, flags: dict[str, Any]) -> "Options":
        """Takes the flags that it knows out of the dictionary."""

        def take(names: Any) -> dict[str, Any]:
            return {name: flags.pop(name) for name in names if name in flags}

        own = [one.name for one in fields(cls) if one.name not in ("reading", "settings")]
        reading = ReadOptions(**take(one.name for one in fields(ReadOptions)))
        return cls(**take(own), reading=reading, settings=take(SETTING_NAMES))


@dataclass(frozen=True)
class Outcome:
    """The figures of a run. The title says on which images."""

    title: str
    figures: dict[str, Any]
    results: list[Result]
    is_estimate: bool = False


class Job:
    def __init__(self, dataset: Any, output_dir: str, options: Options) -> None:
        self.options = options
        arguments = _arguments(output_dir, options)
        self.data = read_training_data(
            dataset, options.reading, options.classes, options.shots, options.holdout, options.seed
        )
        self.pool_images = None if options.unlabelled is None else read_pool(options.unlabelled)
        if self.pool_images is not None and (self.data.train.multi_label or not options.class_statistics):
            raise ValueError("Unlabelled images go into class statistics, and this run keeps none.")
        set_seed(options.seed)
        start = None if options.start_from is None else SavedAdapter.load(options.start_from)
        model, processor = _model(options, start, arguments.device)
        self.trainer = EMPLTrainer(model, arguments, train_dataset=self.data.train, processing_class=processor)
        dtype = start.dtype_for(options.dtype) if start else options.dtype
        revision = start.config.revision if start and not options.model else None
        self.trainer.classifier.opened_by_name(dtype, options.backend, revision)
        self.trainer.card_metadata |= card_metadata({"license": options.license})

    def train(self) -> None:
        trainer = self.trainer
        trainer.check_data()
        checkpoint = to_resume(trainer.args.output_dir, True) if self.options.resume else None
        self.say(self.data.summary)
        trainer.train(checkpoint)
        if trainer.intake and self.options.start_from:
            self.say(trainer.intake.summary)
        if self.pool_images is not None:
            pool = encode_pool(trainer.classifier.encoder, self.pool_images, trainer.is_world_process_zero())[1]
            self.say(set_pool(trainer.adapter, trainer.adapter.settings.view, pool.features, pool.ids))

    def measure(self) -> Outcome:
        """On the test rows, else by leaving training images out. Figures on seen images never go on the card."""
        trainer, data, classifier = self.trainer, self.data, self.trainer.classifier
        train, has_statistics = trainer.train_features, trainer.intake is not None
        assert train is not None
        scores, fair = trainer.test(data.test, data.name, str(data.test_split)) if data.test else (None, False)
        if (
            not fair
            and has_statistics
            and (result := estimate(classifier, train, left_out_fit(classifier, train), data.name))
        ):
            trainer.results = [result]
            figures = {"accuracy": result.figure.value, "zero_shot_accuracy": result.zero_shot.value}
            return Outcome(f"estimate, {result.images} images left out in turn", figures, [result], is_estimate=True)
        scores = scores if scores and fair else score(classifier, train)
        figures = scores.figures()
        if has_statistics:
            figures["prompt_only_accuracy"] = score(classifier, scores.data, prompt_only=True).figures()["accuracy"]
        if fair:
            return Outcome(f"{data.test_split}, {len(scores.data)} images", figures, trainer.results)
        return Outcome("training images (not a test)", figures, [])

    def say(self, message: str) -> None:
        if self.trainer.is_world_process_zero():
            print(message, file=sys.stderr, flush=True)


def fit(dataset: Any, *, output_dir: str | os.PathLike[str] | None = None, **flags: Any) -> PromptClassifier:
    """Train a classifier on anything that `--dataset` takes, or on a `Dataset`. The flags are those of `train`.

    classifier = fit("photos", max_steps=0)
    classifier.save_pretrained("out")
    """
    flags |= {"start_from": flags.pop("from")} if "from" in flags else {}
    flags |= {"class_statistics": False} if flags.pop("no_class_statistics", False) else {}
    options = Options.of(flags)
    if flags:
        raise TypeError(f"fit() has no argument {next(iter(flags))!r}.")
    if output_dir is None and (options.save_steps or options.resume):
        raise ValueError("Checkpoints need an `output_dir`.")
    with tempfile.TemporaryDirectory() as scratch:
        job = Job(dataset, os.fspath(output_dir or scratch), options)
        job.train()
        if output_dir is not None:
            job.trainer.save_model()  # an unreadable test image must not cost the adapter
        outcome, classifier = job.measure(), job.trainer.classifier
    for result in outcome.results:
        job.say(f"{METRIC_TITLES[result.metric]} ({outcome.title}): {with_interval(result.figure)}")
    classifier.card = job.trainer.saved_adapter().card
    if output_dir is not None:
        job.trainer.save_model()
    return classifier


def _arguments(output_dir: str, options: Options) -> EMPLTrainingArguments:
    names = ("seed", "max_steps", "learning_rate", "save_steps", "class_statistics")
    given = {name: value for name in names if (value := getattr(options, name)) is not None}
    given |= {"save_strategy": "steps", "save_total_limit": 2} if options.save_steps else {}
    make = partial(EMPLTrainingArguments.from_preset, options.preset or "coop", output_dir, **given)
    return arguments_on(options.device, make)


def _model(options: Options, start: SavedAdapter | None, device: torch.device) -> tuple[Any, Any]:
    if start is None:
        settings, preset = options.settings, options.preset
        config = EMPLConfig.from_preset(preset, **settings) if preset else EMPLConfig(**settings)
        base, processor = load_base_model(os.fspath(options.model or DEFAULT_MODEL), device, options.dtype)
        return get_peft_model(base, config), processor
    if options.preset:
        raise ValueError("`--from` keeps the adapter's own settings, so it cannot be used with `--preset`.")
    saved = _with_settings(start, options.settings)
    base, processor = saved.load_base_model(options.model, device, options.dtype)
    return saved.attach_to(base, trainable=True), processor


def _with_settings(saved: SavedAdapter, changes: dict[str, Any]) -> SavedAdapter:
    state = saved.state
    for name in FIXED_BY_THE_CONTEXT:
        if name in changes and changes[name] != getattr(state.settings, name):
            raise ValueError(
                f"`{name}` cannot change with `--from`: the adapter has {getattr(state.settings, name)!r}."
            )
    if len(state.views) > 1 and changes.get("view") not in state.views:
        views = ", ".join(state.views)
        raise ValueError(f"The adapter is a product of views; say with `--view` which to train: {views}.")
    state = replace(state, settings=replace(state.settings, **changes))
    if len(state.views) == 1:
        state = state.with_parts([replace(part, view=state.settings.view) for part in state.parts])
    return SavedAdapter.of(state)
