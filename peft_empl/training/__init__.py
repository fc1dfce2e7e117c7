"""Training an adapter on cached image features."""

from .adding import add
from .arguments import EMPLTrainingArguments
from .job import fit
from .trainer import EMPLTrainer

__all__ = ["EMPLTrainer", "EMPLTrainingArguments", "add", "fit"]
