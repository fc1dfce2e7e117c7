"""Prompt Algebra's two regularisers: with the context, pick the text that the frozen model picks."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from ..backbones import TokenIds
from ..settings import fill_template, template_fields
from .learners import class_logits
from .step import Step

SUPPORT_WORDS = ["material", "animal", "food", "dress", "place", "vehicle", "plant", "object"]


def grounding_loss(prompted_logits: Tensor, frozen_logits: Tensor) -> Tensor:
    """Both are (images, choices)."""
    return F.cross_entropy(prompted_logits, frozen_logits.argmax(-1))


def class_agnostic(step: Step) -> Tensor:
    words = step.encoder.tokenize(step.settings.regularizer_words or SUPPORT_WORDS)
    support = [word for word in dict.fromkeys(words) if word not in step.classes]
    if len(support) < 2:
        raise ValueError("The class-agnostic regulariser needs two or more `regularizer_words` that are not classes.")
    return grounding_loss(*_prompted_and_frozen(step, support))


def multi_view(step: Step) -> Tensor:
    """Each image chooses among its own class joined with a few labels of the other view: "young cat", "old cat"."""
    settings, tokenizer = step.settings, step.encoder.tokenizer
    if step.labels.ndim > 1:
        raise ValueError("The multi-view regulariser needs one label an image.")
    if tokenizer is None:
        raise ValueError("The multi-view regulariser needs a tokenizer, and the base model has none.")
    template = settings.pair_template or f"{{other view}} {{{settings.view}}}"
    if settings.view not in (fields := template_fields(template)):
        raise ValueError(f"`pair_template` {template!r} has no field for this adapter's view, {settings.view!r}.")

    words = list(dict.fromkeys(settings.regularizer_words or []))
    others = [words[index] for index in torch.randperm(len(words))[: settings.regularizer_samples].tolist()]
    present, own_row = step.labels.unique(return_inverse=True)
    pairs = [
        fill_template(template, dict.fromkeys(fields, other) | {settings.view: tokenizer.decode(step.names[label])})
        for label in present.tolist()
        for other in others
    ]
    own_pairs = own_row[:, None] * len(others) + torch.arange(len(others), device=own_row.device)
    prompted, frozen = _prompted_and_frozen(step, step.encoder.tokenize(pairs))
    return grounding_loss(prompted.gather(1, own_pairs), frozen.gather(1, own_pairs))


def _prompted_and_frozen(step: Step, texts: Sequence[TokenIds]) -> tuple[Tensor, Tensor]:
    return (
        class_logits(step.images, step.encode(texts), step.scale),
        class_logits(step.images.detach(), step.frozen(texts)[:, None], step.scale),
    )


REGULARIZERS = {"class_agnostic": class_agnostic, "multi_view": multi_view}
