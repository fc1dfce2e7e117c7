"""The model card. Class names and other users' text stay text in its YAML, Markdown and code."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from importlib.resources import files
from pathlib import Path, PureWindowsPath
from typing import Any, NamedTuple

import jinja2
from huggingface_hub import EvalResult, ModelCardData

from ...messages import printable
from ...prompts.kinds import TITLES
from ...prompts.names import ClassName
from ...settings import INPUT_TOKEN_SETTINGS, Settings
from ..parts import Part
from .notes import GIVEN_KEYS, OUR_TAGS
from .records import AdapterRecord

TASK = "zero-shot-image-classification"
LISTED_CLASSES = 100
METRIC_TITLES = {"accuracy": "Accuracy", "f1": "Macro F1", "map": "mAP"}


class Figure(NamedTuple):
    """From 0 to 1, with its 95% interval."""

    value: float
    low: float
    high: float


class Result(NamedTuple):
    """Measured on rows that training did not see."""

    dataset: str
    #: None for an estimate from left-out training images.
    split: str | None
    metric: str
    images: int
    figure: Figure
    zero_shot: Figure


class CardFacts(NamedTuple):
    """What a card says of an adapter."""

    record: AdapterRecord
    settings: Settings
    base_model: str | None
    parts: Sequence[Part]
    #: By view: its classes, and the labelled images of each.
    classes: Mapping[str, Sequence[ClassName]]
    counts: Mapping[str, Sequence[float]]
    images: int
    has_tower: bool
    results: Sequence[Result]


def render_card(name: str, adapter: CardFacts) -> str:
    base_model, record = adapter.base_model, adapter.record
    tests = [result for result in adapter.results if result.split]
    metadata: dict[str, Any] = {key: value for key, value in record.card_header.items() if key in GIVEN_KEYS}
    data = ModelCardData(
        library_name="peft-empl",  # for "peft", the Hub's "Use this model" needs a task type, and none fits
        base_model=base_model if is_on_hub(base_model) else None,  # the Hub refuses a folder here
        pipeline_tag=TASK,
        tags=[*OUR_TAGS, *metadata.pop("tags", [])],
        model_name=printable(name) if tests else None,
        eval_results=[_for_the_index(result) for result in tests] or None,
        **metadata,
    )
    return template("peft_empl.adapter.storage").render(
        header=data.to_yaml(),
        name=name,
        base_model=public_name(base_model) or "a model",
        is_on_hub=is_on_hub(base_model),
        adapter=adapter,
        without_images={view: adapter.counts[view].count(0) for view in record.recipes},
        listed=LISTED_CLASSES,
        counts=[round(count) for of_view in adapter.counts.values() for count in of_view if count],
        settings={**settings_of(adapter), **record.history},
        titles=METRIC_TITLES,
    )


def template(package: str) -> jinja2.Template:
    """The `card.md.jinja` of a package."""
    environment = jinja2.Environment(trim_blocks=True, lstrip_blocks=True, keep_trailing_newline=True)
    environment.filters |= {"text": _markdown_text, "python": _python_text, "percent": with_interval}
    return environment.from_string(files(package).joinpath("card.md.jinja").read_text(encoding="utf-8"))


def settings_of(adapter: CardFacts) -> dict[str, Any]:
    """The settings that are in use."""
    settings = adapter.settings
    kinds = sorted({TITLES[part.context.layout.kind] for part in adapter.parts if part.context})
    shown = (
        {"context": " and ".join(kinds) or None}
        | asdict(settings)
        | {"view": " and ".join(adapter.classes) or settings.view}
        | {"multi_label": adapter.record.multi_label, "label_threshold": adapter.record.label_threshold}
    )
    off = {
        ("chain_", "energy_", "second_order"): not (settings.empl_weight and settings.num_unseen),
        ("regularizer_",): settings.regularizer is None,
        ("excluded_words",): True,
        (*INPUT_TOKEN_SETTINGS, "prompts_per_step"): TITLES["tokens"] not in kinds,
    }
    return {
        name: value
        for name, value in shown.items()
        if value is not None and not any(off[start] for start in off if name.startswith(start))
    }


def is_on_hub(model: str | None) -> bool:
    return bool(model and re.fullmatch(r"\w[\w.-]*/[\w.-]+", model) and not Path(model).exists())


def public_name(model: str | None) -> str | None:
    """A Hub id, or only the last name of a local folder, on whichever system it was saved."""
    return model if not model or is_on_hub(model) else PureWindowsPath(model).name


def with_interval(figure: Figure) -> str:
    return f"{100 * figure.value:.1f}% ({100 * figure.low:.0f} to {100 * figure.high:.0f})"


def _for_the_index(result: Result) -> EvalResult:
    return EvalResult(
        task_type=TASK,
        dataset_type=re.sub(r"[^\w./-]", "-", result.dataset, flags=re.ASCII),
        dataset_name=printable(result.dataset),
        dataset_split=result.split,
        metric_type=result.metric,
        metric_value=round(result.figure.value, 4),
    )


def _markdown_text(value: object) -> str:
    text = printable(" ".join(str(value).split()))
    return re.sub(r"([\\`*\[\]<>|~&#$]|(?<![^\W_])_|_(?![^\W_]))", r"\\\1", text)


def _python_text(text: str) -> str:
    return printable(json.dumps(text, ensure_ascii=False))
