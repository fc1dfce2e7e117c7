"""Few-shot prompt adapters for CLIP and SigLIP. Importing the package registers the method with PEFT."""

import sys
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .adapter.adapter import Adapter
    from .adapter.changing.adding import add
    from .adapter.changing.editing import edit
    from .classifier import PromptClassifier, sort_images
    from .review.checking import check
    from .training.arguments import EMPLTrainingArguments
    from .training.composing import compose
    from .training.job import fit
    from .training.trainer import EMPLTrainer
    from .tuner import EMPLConfig

__all__ = [
    "Adapter",
    "EMPLConfig",
    "EMPLTrainer",
    "EMPLTrainingArguments",
    "PromptClassifier",
    "add",
    "check",
    "compose",
    "edit",
    "fit",
    "sort_images",
]

# Imported on first use: the libraries behind them take seconds to load.
_HOMES = {
    "Adapter": "adapter.adapter",
    "EMPLConfig": "tuner",
    "EMPLTrainer": "training.trainer",
    "EMPLTrainingArguments": "training.arguments",
    "PromptClassifier": "classifier",
    "add": "adapter.changing.adding",
    "compose": "training.composing",
    "check": "review.checking",
    "edit": "adapter.changing.editing",
    "fit": "training.job",
    "sort_images": "classifier",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f".{_HOMES[name]}", __name__), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


# Registering imports PEFT and torch. The command line does that itself, once it has parsed its flags.
if not sys.argv or Path(sys.argv[0]).stem != "peft-empl":
    import_module(".tuner", __name__)
