"""Training an adapter on cached image features."""

from .arguments import EMPLTrainingArguments
from .trainer import EMPLTrainer

__all__ = ["EMPLTrainer", "EMPLTrainingArguments"]
