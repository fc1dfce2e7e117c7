"""What transformers' Trainer and pipelines read from an image classifier, apart from its `forward`."""

from collections.abc import Sequence
from functools import cache
from typing import Any

from torch import Tensor
from transformers import PreTrainedModel

from ..backbones import Backbone

LABEL_SETTINGS = ("id2label", "label2id", "problem_type")


def make_classifier(model: PreTrainedModel) -> None:
    """The Trainer looks for `labels` in the signature of the class's `forward`, so the model gets a subclass."""
    model.stock_labels = {name: getattr(model.config, name) for name in LABEL_SETTINGS}
    model.__class__ = _with_labels(model.__class__)


def restore(model: PreTrainedModel) -> None:
    model.config.update(vars(model).pop("stock_labels"))
    model.__class__ = type(model).__base__


def name_outputs(backbone: Backbone, labels: Sequence[str], are_tags: bool) -> None:
    config = backbone.model.config
    config.id2label = dict(enumerate(labels))
    config.label2id = {label: index for index, label in enumerate(labels)}
    config.problem_type = "multi_label_classification" if are_tags else None


@cache
def _with_labels(stock: type) -> type:
    def forward(self: PreTrainedModel, *args: Any, labels: Tensor | None = None, **options: Any) -> Any:
        return self.forward(*args, labels=labels, **options)  # the instance's own

    members = {
        "forward": forward,
        "accepts_loss_kwargs": False,  # the loss is a mean, which the Trainer must divide under gradient accumulation
        "__module__": stock.__module__,  # with the name, this is what a saved adapter records
        "__reduce_ex__": lambda self, _: (_blank, (stock,), self.__getstate__()),
    }
    return type(stock.__name__, (stock,), members)


def _blank(stock: type) -> PreTrainedModel:
    return object.__new__(_with_labels(stock))
