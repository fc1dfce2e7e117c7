"""The model card. Class names and other users' text stay text in its YAML, Markdown and code."""

import json
import re
from collections.abc import Sequence
from dataclasses import fields
from importlib.resources import files
from pathlib import Path
from typing import Any, NamedTuple

import jinja2
from huggingface_hub import EvalResult, ModelCardData
from peft import PeftConfig

from ..adapter import EMPLConfig
from ..adapter.records import classes_by_view

TASK = "zero-shot-image-classification"
LISTED_CLASSES = 100
METRIC_TITLES = {"accuracy": "Accuracy", "map": "mAP", "f1_at_3": "F1 at 3"}


class Result(NamedTuple):
    """A figure from 0 to 1, measured on rows that training did not see."""

    dataset: str
    split: str
    metric: str
    value: float
    zero_shot: float


def settings_of(config: EMPLConfig) -> dict[str, Any]:
    """The settings that are in use, without what the package records."""
    hidden = {field.name for field in fields(PeftConfig)} | {"excluded_words", "format_version", "separate_views"}
    shown = {field.name: getattr(config, field.name) for field in fields(config) if field.repr}
    off = {
        ("chain_", "energy_", "second_order"): not (config.empl_weight and config.num_unseen),
        ("regularizer_",): config.regularizer is None,
    }
    return {
        name: value
        for name, value in shown.items()
        if name not in hidden and value is not None and not any(off[start] for start in off if name.startswith(start))
    }


def render_card(name: str, config: EMPLConfig, recipe: dict[str, Any], results: Sequence[Result]) -> str:
    base_model = config.base_model_name_or_path
    on_hub = bool(base_model and re.fullmatch(r"[\w.-]+/[\w.-]+", base_model) and not Path(base_model).exists())
    data = ModelCardData(
        library_name="peft",
        base_model=base_model if on_hub else None,  # the Hub refuses a card whose base model is a folder
        pipeline_tag=TASK,
        tags=["peft-empl", "prompt-tuning"],
        model_name=name if results else None,
        eval_results=[
            EvalResult(
                task_type=TASK,
                dataset_type=re.sub(r"[^\w./-]", "-", result.dataset, flags=re.ASCII),
                dataset_name=result.dataset,
                dataset_split=result.split,
                metric_type=result.metric,
                metric_value=round(result.value, 4),
            )
            for result in results
        ]
        or None,
    )
    environment = jinja2.Environment(trim_blocks=True, lstrip_blocks=True, keep_trailing_newline=True)
    environment.filters |= {"text": _markdown_text, "python": lambda text: json.dumps(text, ensure_ascii=False)}
    template = environment.from_string(files(__package__).joinpath("card.md.jinja").read_text(encoding="utf-8"))
    return template.render(
        header=data.to_yaml(),
        name=name,
        config=config,
        views=classes_by_view(config.parts),
        listed=LISTED_CLASSES,
        counts=[
            count for part in config.parts if part["statistics"] for count in part["statistics"]["counts"] if count
        ],
        settings={**settings_of(config), **recipe},
        results=results,
        titles=METRIC_TITLES,
    )


def _markdown_text(value: object) -> str:
    return re.sub(r"([\\`*\[\]<>|~&#$]|(?<![^\W_])_|_(?![^\W_]))", r"\\\1", " ".join(str(value).split()))
