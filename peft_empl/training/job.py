"""A whole training run from a dataset's name: the steps behind `peft-empl train` and `fit`."""

import copy
import os
import sys
import tempfile
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from peft import get_peft_model
from transformers import set_seed

from ..adapter.adapter import Adapter
from ..adapter.changing.adding import match_descriptions
from ..adapter.changing.learning import set_task
from ..adapter.changing.pooling import set_pool
from ..adapter.opening import as_adapter, load_base_of
from ..adapter.storage.card import METRIC_TITLES, Result, with_interval
from ..adapter.storage.config import EMPLConfig
from ..adapter.storage.files import check_can_save, check_license
from ..backbones.loading import DEFAULT_MODEL, load_base_model
from ..classifier.classifier import PromptClassifier, model_and_encoder, of_loaded
from ..data.decisions import warn_of_counted
from ..data.descriptions import read_descriptions
from ..data.images import UnreadableImageError
from ..data.sources import TrainingData, read_training_data
from ..data.unlabelled import encode_pool, read_pool
from ..evaluation.estimate import estimate, left_out_scores
from ..evaluation.report import score
from ..messages import some
from ..prompts.kinds import TITLES
from ..tuner.live import active_model, attach
from ..writing import locked
from .arguments import EMPLTrainingArguments
from .checkpoints import to_resume
from .continuing import keeps_statistics, start_view, with_settings
from .devices import arguments_on
from .options import Options
from .trainer import EMPLTrainer


@dataclass(frozen=True)
class Outcome:
    """The figures of one view. The title says on which images."""

    title: str
    figures: dict[str, Any]
    results: list[Result]
    is_estimate: bool = False


class Job:
    """It trains a view for each column of labels, one after another, on one base model."""

    def __init__(self, dataset: Any, output_dir: str, options: Options) -> None:
        check_license(options.license)
        self.options, self.trainers = options, dict[str, EMPLTrainer]()
        self.start = start = None if options.start_from is None else as_adapter(options.start_from)
        self.arguments = _arguments(output_dir, options)
        self.data = _read(dataset, options, start)
        labels = [label for data in self.data.values() for label in data.train.classes]
        known = [
            *(start.classes if start else []),
            *(one for data in self.data.values() for one in data.train.left_out),
        ]
        self.descriptions = match_descriptions(read_descriptions(options.descriptions or {}), [*labels, *known])
        self.pool_images = None if options.unlabelled is None else read_pool(options.unlabelled)
        for view, data in self.data.items():
            if self.pool_images is not None and (data.train.multi_label or not self._keeps_statistics(view)):
                raise ValueError("Unlabelled images need one label an image, and a run that keeps class statistics.")

        set_seed(options.seed)
        self.model, self.processor = _model(options, start, next(iter(self.data)), self.arguments.device)
        self.adapted, dtype = active_model(self.model), options.dtype or (start.default_dtype if start else None)
        self.classifier = partial(of_loaded, self.model, self.processor, dtype, options.backend)
        self.encoder = model_and_encoder(self.classifier(()))[1]
        if options.license:
            adapter = self.adapted.adapter
            self.adapted.store(replace(adapter, card_header={**adapter.card_header, "license": options.license}))
        for data in self.data.values():  # a bad name stops us before encoding
            set_task(self.adapted, data.train.multi_label)
            self.adapted.class_names(data.train.classes, self.descriptions)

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
        for view, data in self.data.items():
            self._train(view, data, checkpoint)
        for view in self.data if self.pool_images is not None else ():
            dropped = self.data[view].train.dropped
            pool = encode_pool(self.encoder, self.pool_images or [], self.is_first_process, dropped)[1]
            self.say(set_pool(self.adapted, view, pool))

    def _train(self, view: str, data: TrainingData, checkpoint: str | None) -> None:
        if self.pool_images is not None and view in self.adapted.adapter.views:
            self.adapted.store(self.adapted.adapter.without_pool(view))
        start_view(self.adapted, view)
        arguments = copy.copy(self.arguments)
        arguments.class_statistics = self._keeps_statistics(view)
        trainer = EMPLTrainer(
            self.model,
            arguments,
            train_dataset=data.train,
            processing_class=self.processor,
            descriptions=self.descriptions,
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
            self.say(trainer.counted.summary)
            assert trainer.train_features is not None
            counted_ids = (one.images.ids for one in self.adapted.adapter.labellings(view).values())
            warn_of_counted(data.train.dropped, trainer.train_features.ids, counted_ids)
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
        scores, fair = trainer.test(data.test, name, str(data.test_split)) if data.test else (None, False)
        if not fair and trainer.counted and (found := estimate(model, view, left_out_scores(model, view, train), name)):
            trainer.results = results = found[1]
            figures = {one.metric: one.figure.value for one in results}
            figures |= {f"zero_shot_{one.metric}": one.zero_shot.value for one in results}
            return Outcome(f"estimate, {results[0].images} images left out in turn", figures, results, is_estimate=True)
        scores = scores if scores and fair else score(model, train, view=view)
        figures = scores.figures()
        if trainer.counted and not train.multi_label:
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


def fit(dataset: Any, *, output_dir: str | os.PathLike[str] | None = None, **flags: Any) -> PromptClassifier:
    """Train a classifier.

        classifier = fit("photos")
        classifier.save_pretrained("out")

    Args:
        dataset: A folder for each class, a table, an archive, a Hub id, a `Dataset`, or a dictionary of splits.
        output_dir: Where to save the adapter. None: nothing is written.
        flags: Any setting of `EMPLConfig`, and these:

            - `model`: the base model's folder, Hub id or `ID@REVISION`. None: SigLIP.
            - `label_column` (one, or a list for a view each), `image_column`, `image_dir`, `label_separator`,
              `dataset_config`: how the dataset is read.
            - `descriptions`: from labels to the text or texts that the model reads for each; or a file of those.
            - `classes`, `shots`: keep only these classes, and so many images of each.
            - `holdout`: the share of the rows to set aside and test on.
            - `unlabelled`: a folder or `Dataset` of images without labels, to learn from too.
            - `start_from`: an adapter or a classifier to go on from.
            - `preset`: "deep" (the default), "empl", "coop", "proda", "empl-paper" or "algebra-paper".
            - `max_steps`, `learning_rate`, `seed`: of the optimiser. With 0 steps only the statistics are made.
            - `no_class_statistics`: keep a bare prompt.
            - `save_steps`, `resume`: write a checkpoint every so many steps, and go on from the last.
            - `device`, `dtype`, `backend`: as for `PromptClassifier.from_pretrained`.
            - `license`: for the card.
    """
    flags |= {"class_statistics": False} if flags.pop("no_class_statistics", False) else {}
    options = Options.of(flags)
    if flags:
        raise TypeError(f"fit() has no argument {next(iter(flags))!r}.")
    if output_dir is None and (options.save_steps or options.resume):
        raise ValueError("Checkpoints need an `output_dir`.")
    with tempfile.TemporaryDirectory() as scratch, locked(folder := os.fspath(output_dir or scratch)):
        job = Job(dataset, folder, options)
        job.train()
        if output_dir is not None:
            job.save(output_dir)  # an unreadable test image must not cost the adapter
        for outcome in job.measure():
            for result in outcome.results:
                job.say(f"{METRIC_TITLES[result.metric]} ({outcome.title}): {with_interval(result.figure)}")
        if output_dir is not None:
            job.save(output_dir)
    return job.classifier(job.adapter().results)


def _read(dataset: Any, options: Options, start: Adapter | None) -> dict[str, TrainingData]:
    """By view. Every column sets the same rows aside."""
    found: dict[str, TrainingData] = {}
    for view, column in options.columns_by_view(start).items():
        reading = replace(options.reading, label_column=column, as_tags=bool(start and start.multi_label))
        read = partial(read_training_data, dataset, reading, options.classes, seed=options.seed)
        if not found or options.holdout is None:
            found[view] = read(shots=options.shots, holdout=options.holdout)
        else:
            data, first = read(), next(iter(found.values()))
            assert first.test is not None
            aside = torch.isin(data.train.positions, first.test.positions)
            train = data.train.select(~aside).without_empty_classes()
            train = train if options.shots is None else train.sample(options.shots, options.seed)
            found[view] = replace(first, train=train, test=data.train.select(aside).keep(train.classes) or None)
    if len(found) > 1 and (tags := [view for view, data in found.items() if data.train.multi_label]):
        raise ValueError(f"Tags cannot be one view of a product; train the column {some(tags)} apart.")
    return found


def _arguments(output_dir: str, options: Options) -> EMPLTrainingArguments:
    names = ("seed", "max_steps", "learning_rate", "save_steps")
    given = {name: value for name in names if (value := getattr(options, name)) is not None}
    given |= {"save_strategy": "steps", "save_total_limit": 2} if options.save_steps else {}
    check_can_save(output_dir)
    return arguments_on(options.device, partial(EMPLTrainingArguments.from_preset, options.recipe, output_dir, **given))


def _model(options: Options, start: Adapter | None, view: str, device: torch.device) -> tuple[Any, Any]:
    if start is None:
        config = EMPLConfig.from_preset(options.recipe, **{**options.settings, "view": view})
        base, processor = load_base_model(os.fspath(options.model or DEFAULT_MODEL), device, options.dtype)
        return get_peft_model(base, config), processor
    if options.preset:
        raise ValueError("`--from` keeps the adapter's own settings, so it cannot be used with `--preset`.")
    start = with_settings(start, options.settings)
    base, processor = load_base_of(start, options.model, device, options.dtype)
    return attach(start, base, trainable=True), processor
