"""Fitting a config to a base model: a new one records the model, a saved one is checked against it."""

import warnings
from typing import Any

import torch
from torch import Tensor

from ..algebra.subspace import rank_for_energy
from ..backbones import Backbone
from ..backbones.identity import probe, probes_agree
from ..backbones.loading import tokenize
from .config import EMPLConfig
from .records import BaseRecord
from .tensors import Tensors, dtype_of, shapes

RANDOM_TOKENS = 4
RANDOM_STD = 0.02


def record_base(config: EMPLConfig, backbone: Backbone, tokenizer: Any | None) -> None:
    table = backbone.token_embedding.weight
    prefix_ids: tuple[int, ...] = ()
    init_ids: tuple[int, ...] = ()
    if tokenizer is not None:
        (prefix_ids,) = tokenize(tokenizer, [config.prefix_text or ""], opening=True)
        (init_ids,) = tokenize(tokenizer, [config.init_text or ""], opening=not prefix_ids)
    elif config.prefix_text:
        raise ValueError("`prefix_text` needs a tokenizer, and the base model has none.")
    elif config.init_text:
        warnings.warn("The base model has no tokenizer, so the context starts at random.", stacklevel=2)

    config.num_virtual_tokens = config.num_virtual_tokens or len(init_ids) or RANDOM_TOKENS
    special = backbone.special_tokens(tokenizer)
    if (used := len(prefix_ids) + config.num_virtual_tokens) >= backbone.room(special):
        raise ValueError(
            f"A prompt of {used} tokens leaves no room for a class name: the model reads {backbone.room(special)}."
        )
    config.base = {
        "width": table.shape[1],
        "vocab_size": len(table),
        "text_probe": probe(backbone.text_model),
        "vision_probe": probe(backbone.model.vision_model) if backbone.is_dual else None,
        "projector_rank": rank_for_energy(table, config.vocab_energy) if config.vocab_energy else None,
        "special_tokens": special,
        "keeps_spaces": tokenizer is not None and tokenize(tokenizer, ["a"]) != tokenize(tokenizer, ["a"], True),
        "prefix_ids": list(prefix_ids),
        "init_ids": list(init_ids[-config.num_virtual_tokens :]),
    }
    config.parts = [{"name": None, "weight": 1.0, "view": config.view, "classes": [], "statistics": None}]


def check_base(config: EMPLConfig, backbone: Backbone) -> None:
    record: BaseRecord = config.record
    if not (
        record["width"] == backbone.token_embedding.weight.shape[1]
        and probes_agree(record["text_probe"], probe(backbone.text_model))
        and probes_agree(record["vision_probe"], probe(backbone.model.vision_model) if backbone.is_dual else None)
    ):
        raise ValueError(
            f"The adapter was made for another base model ({config.base_model_name_or_path or 'unnamed'}): "
            "this one's weights differ."
        )


def initial_tensors(config: EMPLConfig, table: Tensor) -> Tensors:
    """The context ends with the words of `init_text`; tokens before them start at random."""
    tensors = {name: torch.zeros(shape, dtype=dtype_of(name)) for name, shape in shapes(config).items()}
    context, words = tensors["empl_context"], table.detach()[config.record["init_ids"]]
    random_tokens = context.shape[2] - len(words)
    context[:, :, :random_tokens].normal_(std=RANDOM_STD)
    context[:, :, random_tokens:] = words.float().cpu()
    return tensors
