"""The texts of Prompt Algebra's two regularisers, and of the pull."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..backbones import TokenIds
from ..backbones.encoder import frozen_features
from ..backbones.loading import tokenize
from ..losses.grounding import grounding_loss
from ..losses.learners import class_logits
from ..settings import fill_template, template_fields
from .model import Adapter

SUPPORT_WORDS = ["material", "animal", "food", "dress", "place", "vehicle", "plant", "object"]


def class_agnostic_loss(
    adapter: Adapter, images: Tensor, classes: Sequence[TokenIds], context: Tensor, prompts: Sequence[int]
) -> Tensor:
    words = tokenize(_tokenizer(adapter), adapter.settings.regularizer_words or SUPPORT_WORDS)
    support = [word for word in dict.fromkeys(words) if word not in classes]
    if len(support) < 2:
        raise ValueError("The class-agnostic regulariser needs two or more `regularizer_words` that are not classes.")
    return grounding_loss(*_both_logits(adapter, images, support, context, prompts))


def multi_view_loss(
    adapter: Adapter,
    images: Tensor,
    names: Sequence[TokenIds],
    labels: Tensor,
    context: Tensor,
    prompts: Sequence[int],
) -> Tensor:
    """Each image chooses among its own class joined with a few labels of the other view: "young cat", "old cat"."""
    settings, tokenizer = adapter.settings, _tokenizer(adapter)
    if labels.ndim > 1:
        raise ValueError("The multi-view regulariser needs one label an image.")
    template = settings.pair_template or f"{{other view}} {{{settings.view}}}"
    if settings.view not in (fields := template_fields(template)):
        raise ValueError(f"`pair_template` {template!r} has no field for this adapter's view, {settings.view!r}.")

    words = list(dict.fromkeys(settings.regularizer_words or []))
    others = [words[index] for index in torch.randperm(len(words))[: settings.regularizer_samples].tolist()]
    present, own_row = labels.unique(return_inverse=True)
    pairs = [
        fill_template(template, dict.fromkeys(fields, other) | {settings.view: tokenizer.decode(names[label])})
        for label in present.tolist()
        for other in others
    ]
    own_pairs = own_row[:, None] * len(others) + torch.arange(len(others), device=labels.device)
    prompted, frozen = _both_logits(adapter, images, tokenize(tokenizer, pairs), context, prompts)
    return grounding_loss(prompted.gather(1, own_pairs), frozen.gather(1, own_pairs))


def starting_features(adapter: Adapter, names: Sequence[TokenIds], unseen: Sequence[TokenIds] = ()) -> Tensor:
    """The base model's, after the words that the context started from. The unseen names come last."""
    base = adapter.state.base
    features = adapter.frozen_features(names, opening := (*base.prefix_ids, *base.init_ids))
    if not unseen:
        return features
    # Each step has others, so they are not remembered, and take the step's own precision.
    texts = [(*opening, *name) for name in unseen]
    return torch.cat([features, frozen_features(adapter.backbone, texts, base.special_tokens)])


def _both_logits(
    adapter: Adapter, images: Tensor, texts: list[TokenIds], context: Tensor, prompts: Sequence[int]
) -> tuple[Tensor, Tensor]:
    """With the context, and with the words that it started from."""
    frozen, scale = starting_features(adapter, texts), adapter.backbone.logit_scale
    return (
        class_logits(images, adapter.features(texts, context, prompts), scale),
        class_logits(images.detach(), frozen[:, None], scale),
    )


def _tokenizer(adapter: Adapter) -> Any:
    if adapter.tokenizer is None:
        raise ValueError("A regulariser needs a tokenizer, and the base model has none.")
    return adapter.tokenizer
