"""The texts of Prompt Algebra's two regularisers."""

from collections.abc import Sequence
from string import Formatter
from typing import Any

import torch
from torch import Tensor

from ..backbones import TokenIds
from ..backbones.loading import tokenize
from ..objectives.grounding import grounding_loss
from ..objectives.learners import class_logits
from .prompts import Adapter
from .validation import template_fields

SUPPORT_WORDS = ["material", "animal", "food", "dress", "place", "vehicle", "plant", "object"]


def fill_template(template: str, words: dict[str, str]) -> str:
    """As `str.format`, but a field is only ever a key: a stranger's template cannot reach attributes."""
    pieces = Formatter().parse(template)
    return "".join(text + ("" if name is None else words[name]) for text, name, _, _ in pieces)


def class_agnostic_loss(
    adapter: Adapter, images: Tensor, classes: Sequence[TokenIds], context: Tensor, prompts: Sequence[int]
) -> Tensor:
    words = tokenize(_tokenizer(adapter), adapter.config.regularizer_words or SUPPORT_WORDS)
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
    config, tokenizer = adapter.config, _tokenizer(adapter)
    if labels.ndim > 1:
        raise ValueError("The multi-view regulariser needs one label an image.")
    template = config.pair_template or f"{{other view}} {{{config.view}}}"
    if config.view not in (fields := template_fields(template)):
        raise ValueError(f"`pair_template` {template!r} has no field for this adapter's view, {config.view!r}.")

    words = list(dict.fromkeys(config.regularizer_words or []))
    others = [words[index] for index in torch.randperm(len(words))[: config.regularizer_samples].tolist()]
    present, own_row = labels.unique(return_inverse=True)
    pairs = [
        fill_template(template, dict.fromkeys(fields, other) | {config.view: tokenizer.decode(names[label])})
        for label in present.tolist()
        for other in others
    ]
    own_pairs = own_row[:, None] * len(others) + torch.arange(len(others), device=labels.device)
    prompted, frozen = _both_logits(adapter, images, tokenize(tokenizer, pairs), context, prompts)
    return grounding_loss(prompted.gather(1, own_pairs), frozen.gather(1, own_pairs))


def _both_logits(
    adapter: Adapter, images: Tensor, texts: list[TokenIds], context: Tensor, prompts: Sequence[int]
) -> tuple[Tensor, Tensor]:
    """With the context, and with the words that it started from."""
    frozen = adapter.memo.setdefault("frozen features", {})
    if missing := [text for text in texts if text not in frozen]:
        opening = adapter.config.record["prefix_ids"] + adapter.config.record["init_ids"]
        frozen.update(zip(missing, adapter.frozen_features(missing, opening), strict=True))
    scale = adapter.backbone.logit_scale
    return (
        class_logits(images, adapter.features(texts, context, prompts), scale),
        class_logits(images.detach(), torch.stack([frozen[text] for text in texts]).to(images.device), scale),
    )


def _tokenizer(adapter: Adapter) -> Any:
    if adapter.tokenizer is None:
        raise ValueError("A regulariser needs a tokenizer, and the base model has none.")
    return adapter.tokenizer
