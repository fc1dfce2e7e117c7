"""A whole training run from a dataset's name: the steps behind `peft-empl train`."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from peft import get_peft_model
from transformers import set_seed

from ..adapter import EMPLConfig
from ..backbones.loading import DEFAULT_MODEL, load_base_model
from ..data.digits import digit_splits
from ..data.labelled import LabelledImages
from ..data.splits import held_out_split, load_splits, training_split
from ..evaluation.report import report
from ..hub.saved import SavedAdapter
from .arguments import EMPLTrainingArguments
from .trainer import EMPLTrainer, results_of

# Encoding a large test split would take longer than the training.
MAX_TEST_IMAGES = 2000
FIXED_BY_THE_CONTEXT = (
    *("init_text", "prefix_text", "num_virtual_tokens", "num_prompts", "class_position", "vocab_energy"),
)


@dataclass
class TrainingData:
    name: str
    train: LabelledImages
    test: LabelledImages | None
    test_split: str | None


def read_data(
    source: str | None,
    args: EMPLTrainingArguments,
    classes: Sequence[str] | None = None,
    shots: int | None = None,
    holdout: float | None = None,
) -> TrainingData:
    """Without a source, the demo's digits."""
    splits = digit_splits() if source is None else load_splits(source)
    name = "digits" if source is None else Path(source).resolve().stem if Path(source).exists() else source
    train = LabelledImages.of(training_split(splits), args.label_column, args.image_column)
    train = train.keep(classes) if classes else train
    if classes and not train.counts.all():
        raise ValueError(f"The class {train.classes[int(train.counts.argmin())]!r} has no training images.")
    train = train.without_empty_classes()
    if len(train.classes) < 2:
        raise ValueError(f"Training needs two classes or more; the data has only {train.classes[0]!r}.")

    test, test_split = None, held_out_split(splits) if len(splits) > 1 else None
    if holdout is not None:
        (train, test), test_split = train.hold_out(holdout, args.seed), "holdout"
    elif test_split:
        try:
            test = LabelledImages.of(splits[test_split], args.label_column, args.image_column)
            test = test.keep(train.classes, allow_new=True)
        except ValueError as error:  # many public sets withhold their test labels
            warnings.warn(f"The {test_split} split is not used. {error}", stacklevel=2)
    if test and len(test) > MAX_TEST_IMAGES:
        with warnings.catch_warnings(action="ignore"):
            test = test.sample(max(MAX_TEST_IMAGES // len(test.classes), 1), args.seed)
        test_split = f"{test_split} (a sample)"
    train = train if shots is None else train.sample(shots, args.seed)
    return TrainingData(name, train, test or None, test_split if test else None)


def build_trainer(
    data: TrainingData,
    args: EMPLTrainingArguments,
    settings: dict[str, Any],
    preset: str | None = None,
    model_name: str | None = None,
    start_from: str | None = None,
    dtype: str | None = None,
) -> EMPLTrainer:
    """`settings` are fields of `EMPLConfig` that differ from the preset's, or from those of `start_from`."""
    set_seed(args.seed)
    if start_from is None:
        config = EMPLConfig.from_preset(preset, **settings) if preset else EMPLConfig(**settings)
        base, processor = load_base_model(model_name or DEFAULT_MODEL, args.device, dtype)
        model = get_peft_model(base, config)
    else:
        if preset:
            raise ValueError("`--from` keeps the adapter's own settings, so it cannot be used with `--preset`.")
        saved = _with_settings(SavedAdapter.load(start_from), settings)
        base, processor = saved.load_base_model(model_name, args.device, dtype)
        model = saved.attach_to(base, trainable=True)
    return EMPLTrainer(model, args, train_dataset=data.train, processing_class=processor)


def measure(trainer: EMPLTrainer, data: TrainingData) -> dict[str, Any]:
    """The figures on the test rows, which go on the card, or failing those on the training rows, which do not."""
    rows = data.test or data.train
    with warnings.catch_warnings(action=None if data.test else "ignore"):
        encoded = trainer.encode(rows)
        figures = report(trainer.classifier, rows, encoded)
        if any(part["statistics"] for part in trainer.adapter.config.parts):
            figures["prompt_only_accuracy"] = report(trainer.classifier, rows, encoded, prompt_only=True)["accuracy"]
    if data.test_split:
        trainer.results = results_of(figures, data.name, data.test_split)
    return figures


def _with_settings(saved: SavedAdapter, settings: dict[str, Any]) -> SavedAdapter:
    for name in FIXED_BY_THE_CONTEXT:
        if name in settings and settings[name] != getattr(saved.config, name):
            raise ValueError(f"`{name}` cannot change with `--from`: the adapter has {getattr(saved.config, name)!r}.")
    views = list(dict.fromkeys(part["view"] for part in saved.config.parts))
    if len(views) > 1 and settings.get("view") not in views:
        raise ValueError(f"The adapter is a product of views; say with `--view` which to train: {', '.join(views)}.")
    config = replace(saved.config, **settings)
    if len(views) == 1:
        config.parts = [{**part, "view": config.view} for part in config.parts]
    return replace(saved, config=config)
