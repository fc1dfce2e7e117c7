"""A whole training run from a dataset's name: the steps behind `peft-empl train`."""

import warnings
from dataclasses import replace
from typing import Any

from peft import get_peft_model
from transformers import set_seed

from ..adapter import EMPLConfig
from ..backbones.loading import DEFAULT_MODEL, load_base_model
from ..data.sources import TrainingData
from ..evaluation.report import report
from ..hub.saved import SavedAdapter
from .arguments import EMPLTrainingArguments
from .trainer import EMPLTrainer, results_of

FIXED_BY_THE_CONTEXT = (
    *("init_text", "prefix_text", "num_virtual_tokens", "num_prompts", "class_position", "vocab_energy"),
)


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
