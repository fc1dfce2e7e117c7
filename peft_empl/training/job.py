"""A whole training run from a dataset's name: the steps behind `peft-empl train` and `fit`."""

import copy
import os
import sys
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, fields, replace
from functools import partial
from typing import Any

import torch
from peft import PeftModel, get_peft_model
from transformers import set_seed

from ..adapter.adapter import Adapter
from ..adapter.changing.intake import checked_names, columns_by_view, labels_in, match_descriptions, with_view_named
from ..adapter.changing.learning import set_pool
from ..adapter.opening import AnyAdapter, Loaded, as_adapter, load
from ..adapter.storage.card import METRIC_TITLES, Result, with_interval
from ..adapter.storage.config import EMPLConfig
from ..adapter.storage.files import check_can_save, check_license
from ..backbones.loading import DEFAULT_MODEL, Device, Precision
from ..classifier.classifier import PromptClassifier, model_and_encoder, of_loaded
from ..data.descriptions import Descriptions, read_descriptions
from ..data.images import UnreadableImageError
from ..data.sources import TrainingData, read_training_data
from ..data.splits import ReadOptions, Source
from ..data.unlabelled import encode_pool, read_pool
from ..evaluation.estimate import estimate, left_out_scores
from ..evaluation.report import ClassScores, score, with_copies_grouped
from ..heads.tasks import task_of
from ..prompts.kinds import TITLES
from ..settings import INPUT_TOKEN_SETTINGS, SETTING_NAMES
from ..tuner.live import active_model, attach
from ..writing import locked
from .arguments import EMPLTrainingArguments, arguments_on
from .checkpoints import to_resume
from .continuing import keeps_statistics, start_view, with_settings
from .steps import encode_shared_out, own_state
from .tower import tune_tower
from .trainer import EMPLTrainer

READING_FLAGS = ("image_column", "image_dir", "label_separator", "dataset_config", "group_column")


@dataclass(frozen=True)
class Options:
    model: str | os.PathLike[str] | None = None
    label_column: str | Sequence[str] | None = None
    classes: Sequence[str] | None = None
    descriptions: Descriptions | None = None
    unlabelled: object = None
    shots: int | None = None
    holdout: float | None = None
    seed: int = 0
    start_from: AnyAdapter = None
    preset: str | None = None
    max_steps: int | None = None
    learning_rate: float | None = None
    tune_images: bool = False
    #: None: they are kept, unless `start_from` was trained without.
    class_statistics: bool | None = None
    device: Device = None
    dtype: Precision = None
    backend: str | None = None
    license: str | None = None
    save_steps: int | None = None
    resume: bool = False
    reading: ReadOptions = field(default_factory=ReadOptions)
    #: Fields of `EMPLConfig` that differ from the preset's, or from those of `start_from`.
    settings: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def of(cls, flags: Mapping[str, Any]) -> "Options":
        """From the flags that it knows."""

        def among(names: Sequence[str]) -> dict[str, Any]:
            return {name: flags[name] for name in names if name in flags}

        own = [one.name for one in fields(cls) if one.name not in ("reading", "settings")]
        return cls(**among(own), reading=ReadOptions(**among(READING_FLAGS)), settings=among(SETTING_NAMES))

    @property
    def preset_name(self) -> str:
        """Deep context, unless a setting is given that only input tokens have."""
        wants_tokens = self.settings.keys() & INPUT_TOKEN_SETTINGS or self.settings.get("init_text", "") is None
        return self.preset or ("empl" if wants_tokens else "deep")


@dataclass(frozen=True)
class Outcome:
    """The figures of one view. The title says on which images."""

    title: str
    figures: dict[str, Any]
    results: list[Result]
    is_estimate: bool = False


class Job:
    """It trains a view for each column of labels, one after another, on one base model."""

    def __init__(self, dataset: Source | None, output_dir: str, options: Options) -> None:
        check_license(options.license)
        self.options = options
        self.trainers: dict[str, EMPLTrainer] = {}
        start = None if options.start_from is None else as_adapter(options.start_from)
        self.arguments = _arguments(output_dir, options)
        self.data = _read(dataset, options, start)
        rows = {view: data.train for view, data in self.data.items()}
        self.start = start = start and with_view_named(start, rows)
        labels = [label for view in rows for label in labels_in(start, view, rows[view])]
        self.descriptions = match_descriptions(read_descriptions(options.descriptions or {}), labels)
        self.pool_images = None if options.unlabelled is None else read_pool(options.unlabelled)
        if self.pool_images is not None:
            refusal = "Unlabelled images need one label an image, and a run that keeps class statistics."
            for view in rows:
                task_of(rows[view].labels).check_one_label(refusal)
                if not self._keeps_statistics(view):
                    raise ValueError(refusal)

        set_seed(options.seed)
        self.model, loaded = _model(options, start, next(iter(rows)), self.arguments.device)
        self.processor, self.adapted = loaded.processor, active_model(self.model)
        self.classifier = partial(of_loaded, self.model, self.processor, loaded.dtype, options.backend)
        self.encoder = model_and_encoder(self.classifier(()))[1]
        if options.license:
            adapter = self.adapted.adapter
            self.adapted.store(replace(adapter, card_header={**adapter.card_header, "license": options.license}))
        for view in rows:  # a bad name in any column stops us before encoding
            checked_names(self.adapted, view, rows[view], self.descriptions)

    @property
    def is_first_process(self) -> bool:
        return self.arguments.process_index == 0

    def adapter(self) -> Adapter:
        results = [result for trainer in self.trainers.values() for result in trainer.results]
        return replace(self.adapted.snapshot(), results=results)

    def save(self, folder: str | os.PathLike[str]) -> None:
        if self.arguments.should_save:
            self.adapter().save_pretrained(folder)

    def train(self) -> None:
        checkpoint = to_resume(self.arguments.output_dir, True) if self.options.resume else None
        aside = None if self.options.holdout is None else self._groups_to_hold_out(self.options.holdout)
        for view, data in self.data.items():
            data = data if aside is None else data.holding_out(aside)
            self.data[view] = data.sampled(self.options.shots, self.options.seed)
        if self.options.tune_images:
            rows = [data.train for data in self.data.values()]
            self.say(tune_tower(self.adapted, self.encoder, rows, self.descriptions))
        for view, data in self.data.items():
            self._train(view, data, checkpoint)
        for view in self.data if self.pool_images is not None else ():
            dropped = self.data[view].train.dropped
            pool = encode_pool(self.encoder, self.pool_images or [], self.is_first_process, dropped)[1]
            self.say(set_pool(self.adapted, view, pool))

    def _groups_to_hold_out(self, share: float) -> torch.Tensor:
        """The same for every view. With `shots` most rows are never encoded, so the test drops near copies later."""
        rows = joined = next(iter(self.data.values())).train
        if self.options.shots is None:
            encoded = encode_shared_out(rows, self.encoder, self.is_first_process)
            joined = replace(rows, groups=with_copies_grouped(self.adapted, encoded).groups)
        return rows.groups[torch.isin(rows.positions, joined.hold_out(share, self.options.seed)[1].positions)]

    def _train(self, view: str, data: TrainingData, checkpoint: str | None) -> None:
        if self.pool_images is not None and view in self.adapted.adapter.views:
            self.adapted.store(self.adapted.adapter.without_pool(view))
        start_view(self.adapted, view)
        arguments = copy.copy(self.arguments)
        arguments.class_statistics = self._keeps_statistics(view)
        labels = set(labels_in(self.adapted.adapter, view, data.train))
        trainer = EMPLTrainer(
            self.model,
            arguments,
            train_dataset=data.train,
            processing_class=self.processor,
            descriptions={label: texts for label, texts in self.descriptions.items() if label in labels},
        )
        self.trainers[view], trainer.encoder = trainer, self.encoder
        trainer.check_data()
        kinds = sorted(
            {TITLES[part.context.layout.kind] for part in self.adapted.adapter.parts_of(view) if part.context}
        )
        what = f"Training {' and '.join(kinds)}" if trainer.takes_steps else f"Taking no step on the {kinds[0]}"
        self.say(f"{data.summary}\n{what}{f' for the view {view!r}' * (len(self.adapted.adapter.views) > 1)}.")
        try:
            trainer.train(checkpoint)
        except UnreadableImageError as error:
            try:  # so that one run names every broken file
                if data.test:
                    data.test.encode(self.encoder, self.is_first_process)
            except UnreadableImageError as more:
                raise UnreadableImageError(f"{error} {more}") from error
            raise
        if trainer.counted and self.start:
            self.say(str(trainer.counted))
        if trainer.has_one_class and len(self.adapted.labels()) == 1:
            self.say("One class is a filter: it answers that class or none. `evaluate` tests it beside other classes.")

    def measure(self) -> list[Outcome]:
        """On the test rows, else by leaving training images out. Figures on seen images never go on the card."""
        views = [view for view in self.data if not self.trainers[view].has_one_class]  # it is never wrong
        outcomes = [self._measure(view, self.data[view]) for view in views]
        if len(self.data) == 1:
            return outcomes
        return [replace(one, title=f"{view}: {one.title}") for view, one in zip(views, outcomes, strict=True)]

    def _measure(self, view: str, data: TrainingData) -> Outcome:
        trainer, model, name = self.trainers[view], self.adapted, data.name + f" ({view})" * (len(self.data) > 1)
        train = trainer.train_features
        assert train is not None
        unchecked = bool(self.options.holdout and self.options.shots)
        scores, fair = trainer.test(data.test, name, str(data.test_split), unchecked) if data.test else (None, False)
        if not fair and trainer.counted and (found := estimate(model, view, left_out_scores(model, view, train), name)):
            trainer.results = results = found[1]
            figures = {one.metric: one.figure.value for one in results}
            figures |= {f"zero_shot_{one.metric}": one.zero_shot.value for one in results}
            return Outcome(f"estimate, {results[0].images} images left out in turn", figures, results, is_estimate=True)
        scores = scores if scores and fair else score(model, train, view=view)
        figures = scores.figures()
        if trainer.counted and isinstance(scores, ClassScores):
            alone = score(model, scores.data, view=view, prompt_only=True)
            figures["prompt_only_accuracy"] = alone.headlines()["accuracy"].value
        if fair:
            return Outcome(f"{data.test_split}, {len(scores.data)} images", figures, trainer.results)
        return Outcome("training images (not a test)", figures, [])

    def _keeps_statistics(self, view: str) -> bool:
        asked = self.options.class_statistics
        return keeps_statistics(self.start, view) if asked is None else asked

    def say(self, message: str) -> None:
        if self.is_first_process:
            print(message, file=sys.stderr, flush=True)


@own_state()
def fit(
    dataset: Source,
    *,
    output_dir: str | os.PathLike[str] | None = None,
    model: str | os.PathLike[str] | None = None,
    label_column: str | Sequence[str] | None = None,
    image_column: str | None = None,
    group_column: str | None = None,
    image_dir: str | os.PathLike[str] | None = None,
    label_separator: str | None = None,
    dataset_config: str | None = None,
    descriptions: Descriptions | None = None,
    classes: Sequence[str] | None = None,
    shots: int | None = None,
    holdout: float | None = None,
    unlabelled: object = None,
    start_from: AnyAdapter = None,
    preset: str | None = None,
    max_steps: int | None = None,
    learning_rate: float | None = None,
    tune_images: bool = False,
    seed: int = 0,
    class_statistics: bool | None = None,
    no_class_statistics: bool = False,
    save_steps: int | None = None,
    resume: bool = False,
    device: Device = None,
    dtype: Precision = None,
    backend: str | None = None,
    license: str | None = None,
    **settings: object,
) -> PromptClassifier:
    """Train a classifier.

        classifier = fit("photos")
        classifier.save_pretrained("out")

    Args:
        dataset: A folder for each class, a table, an archive, a Hub id, a `Dataset`, or a dictionary of splits.
        output_dir: Where to save the adapter. None: nothing is written.
        model: The base model's folder, Hub id or `ID@REVISION`. None: SigLIP.
        label_column: The column of labels, or a list for a view each. None: found by its name or type.
        image_column: The column of images, likewise.
        group_column: The item, patient or video that a row belongs to. Every split and fold keeps its rows together.
        image_dir: The folder of the images that a table names.
        label_separator: What separates the tags within one cell.
        dataset_config: The configuration of a Hub dataset.
        descriptions: From labels to the text or texts that the model reads for each; or a file of those.
        classes: Keep only these classes.
        shots: Keep so many images of each class.
        holdout: The share of the rows to set aside and test on.
        unlabelled: A folder or `Dataset` of images without labels, to learn from too.
        start_from: An adapter or a classifier to go on from.
        preset: "deep" (the default), "empl", "coop", "proda", "empl-paper" or "algebra-paper".
        max_steps: With 0, only the statistics are made. None: by the images a class.
        learning_rate: None: by the kind of context and the images a class.
        tune_images: First tune the image tower's last blocks, for images that the base model does not tell apart.
        seed: Of the draws of images and of the steps.
        class_statistics: False keeps a bare prompt. None: they are kept, unless `start_from` was trained without.
        no_class_statistics: The same as `class_statistics=False`, under the name of `train`'s flag.
        save_steps: Write a checkpoint every so many steps.
        resume: Go on from the last checkpoint in `output_dir`.
        device: Where the model runs. None: a GPU if there is one.
        dtype: The image tower's precision. None: the fastest that is safe.
        backend: What runs the image tower: "torch" or "openvino".
        license: For the card.
        settings: Any setting of `EMPLConfig`.
    """
    class_statistics = False if no_class_statistics else class_statistics
    options = Options.of(locals() | settings)
    if unknown := settings.keys() - options.settings.keys():
        raise TypeError(f"fit() has no argument {min(unknown)!r}.")
    if output_dir is None and (save_steps or resume):
        raise ValueError("Checkpoints need an `output_dir`.")
    # Of several processes only the first writes. The others would wait for its lock, and it for them.
    turn = locked(output_dir) if output_dir and os.environ.get("RANK", "0") == "0" else nullcontext()
    with turn, tempfile.TemporaryDirectory() as scratch:
        job = Job(dataset, os.fspath(output_dir or scratch), options)
        job.train()
        if output_dir is not None:
            job.save(output_dir)  # an unreadable test image must not cost the adapter
        for outcome in job.measure():
            for result in outcome.results:
                job.say(f"{METRIC_TITLES[result.metric]} ({outcome.title}): {with_interval(result.figure)}")
        if output_dir is not None:
            job.save(output_dir)
    return job.classifier(job.adapter().results)


def _read(dataset: Source | None, options: Options, start: Adapter | None) -> dict[str, TrainingData]:
    """By view, before any row is set aside."""
    if options.holdout is not None and not 0 < options.holdout < 1:
        raise ValueError(f"`holdout` must be a fraction between 0 and 1, not {options.holdout}.")
    found: dict[str, TrainingData] = {}
    columns = columns_by_view(start, options.settings.get("view"), options.label_column)
    for name in ("classes", "save_steps", "resume"):
        if len(columns) > 1 and getattr(options, name):
            raise ValueError(f"`{name}` cannot be used with several label columns.")
    for view, column in columns.items():
        reading = replace(options.reading, label_column=column, as_tags=bool(start and start.multi_label))
        found[view] = read_training_data(dataset, reading, options.classes, with_test=options.holdout is None)
        if len(columns) > 1:
            task_of(found[view].train.labels).check_one_label(
                f"Tags cannot be one view of a product; train the column {view!r} apart."
            )
    return found


def _arguments(output_dir: str, options: Options) -> EMPLTrainingArguments:
    names = ("seed", "max_steps", "learning_rate", "save_steps")
    given = {name: value for name in names if (value := getattr(options, name)) is not None}
    given |= {"save_strategy": "steps", "save_total_limit": 2} if options.save_steps else {}
    check_can_save(output_dir)
    return arguments_on(
        options.device, partial(EMPLTrainingArguments.from_preset, options.preset_name, output_dir, **given)
    )


def _model(options: Options, start: Adapter | None, view: str, device: torch.device) -> tuple[PeftModel, Loaded]:
    if start is None:
        config = EMPLConfig.from_preset(options.preset_name, **{**options.settings, "view": view})
        loaded = load(options.model or DEFAULT_MODEL, device, options.dtype, is_base_model=True)
        return get_peft_model(loaded.base, config), loaded
    if options.preset:
        raise ValueError("`--from` keeps the adapter's own settings, so it cannot be used with `--preset`.")
    if options.tune_images:
        raise ValueError("`--from` keeps the adapter's own image tower, so it cannot be used with `--tune_images`.")
    start = with_settings(start, options.settings)
    loaded = load(start, device, options.dtype, options.model)
    return attach(start, loaded.base, trainable=True), loaded
