"""Few-shot prompt adapters for CLIP and SigLIP. Importing the package registers the method with PEFT."""

import sys
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .adapter.adapter import Adapter as Adapter
    from .adapter.changing.adding import add as add
    from .adapter.changing.editing import edit as edit
    from .classifier import PromptClassifier as PromptClassifier
    from .classifier import sort_images as sort_images
    from .review.checking import check as check
    from .training.arguments import EMPLTrainingArguments as EMPLTrainingArguments
    from .training.composing import compose as compose
    from .training.job import fit as fit
    from .training.trainer import EMPLTrainer as EMPLTrainer
    from .tuner import EMPLConfig as EMPLConfig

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
__all__ = sorted(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f".{_HOMES[name]}", __name__), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


# Registering imports PEFT and torch. The command line does that itself, once it has parsed its flags.
if not sys.argv or Path(sys.argv[0]).stem != "peft-empl":
    import_module(".tuner", __name__)
