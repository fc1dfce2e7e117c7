"""An adapter and its base model: a new one records the model, a saved one is checked against it."""

import warnings
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ..backbones import Backbone, TokenIds
from ..backbones.identity import probe, probes_agree
from ..backbones.loading import tokenize
from ..prompts.subspace import rank_for_energy
from ..settings import Settings
from .model import Adapter
from .parts import Part
from .records import Records
from .state import AdapterState, BaseRecord, Origin
from .unseen import sampling_names

RANDOM_TOKENS = 4
RANDOM_STD = 0.02


def new_adapter(backbone: Backbone, settings: Settings, origin: Origin, tokenizer: Any | None) -> Adapter:
    """One that knows no class, and whose context is untrained."""
    table = backbone.token_table.weight.detach()
    prefix_ids: TokenIds = ()
    init_ids: TokenIds = ()
    if tokenizer is not None:
        (prefix_ids,) = tokenize(tokenizer, [settings.prefix_text or ""], opening=True)
        (init_ids,) = tokenize(tokenizer, [settings.init_text or ""], opening=not prefix_ids)
    elif settings.prefix_text:
        raise ValueError("`prefix_text` needs a tokenizer, and none was found: pass `EMPLConfig(tokenizer=...)`.")
    elif settings.init_text:
        warnings.warn(
            "The base model has no tokenizer, so the context starts at random. Pass `EMPLConfig(tokenizer=...)`.",
            stacklevel=2,
        )

    length, special = settings.num_virtual_tokens or len(init_ids) or RANDOM_TOKENS, backbone.special_tokens(tokenizer)
    if (used := len(prefix_ids) + length) >= backbone.room(special):
        raise ValueError(
            f"A prompt of {used} tokens leaves no room for a class name: the model reads {backbone.room(special)}."
        )
    base = BaseRecord(
        width=table.shape[1],
        vocab_size=len(table),
        text_probe=probe(backbone.text_model),
        vision_probe=probe(backbone.model.vision_model) if backbone.is_dual else None,
        projector_rank=rank_for_energy(table, settings.vocab_energy) if settings.vocab_energy else None,
        special_tokens=special,
        keeps_spaces=tokenizer is not None and tokenize(tokenizer, ["a"]) != tokenize(tokenizer, ["a"], True),
        prefix_ids=prefix_ids,
        init_ids=init_ids[-length:],
    )
    contexts = first_contexts(backbone, base, (1, settings.num_prompts, length, base.width))
    parts = (Part(None, 1.0, settings.view),)
    adapter = Adapter(
        backbone, AdapterState(replace(settings, num_virtual_tokens=length), origin, base, parts, contexts)
    )
    adapter.tokenizer = tokenizer
    adapter.store(replace(adapter.state, sampling_ids=sampling_names(adapter, [])))
    return adapter


def first_contexts(backbone: Backbone, base: BaseRecord, shape: Sequence[int]) -> Tensor:
    """Each ends with the words of `init_text`; tokens before them start at random."""
    contexts, random_tokens = torch.zeros(*shape), shape[2] - len(base.init_ids)
    contexts[:, :, :random_tokens].normal_(std=RANDOM_STD)
    contexts[:, :, random_tokens:] = backbone.token_table.weight.detach()[list(base.init_ids)].float().cpu()
    return contexts


def check_base(backbone: Backbone, settings: Settings, origin: Origin, records: Records) -> None:
    base, table = records.base, backbone.token_table.weight
    assert base is not None
    if not (
        base.width == table.shape[1]
        and probes_agree(base.text_probe, probe(backbone.text_model) if backbone.text_model.encoder.layers else None)
        and probes_agree(base.vision_probe, probe(backbone.model.vision_model) if backbone.is_dual else None)
    ):
        raise ValueError(
            f"The adapter was made for another base model ({origin.base_model_name_or_path or 'unnamed'}): "
            "this one's weights differ."
        )

    special, recipes = base.special_tokens, [*records.recipes.values(), *(one.recipe for one in records.statistics)]
    texts = [(special.start or 0, special.end, special.pad), base.prefix_ids, base.init_ids, *records.sampling_ids]
    texts += [name.token_ids for part in records.parts for name in part.classes]
    texts += [recipe.opening_ids for recipe in recipes if recipe]
    if (largest := max(max(text, default=0) for text in texts)) >= len(table):
        raise ValueError(f"The adapter uses the token id {largest}, but the base model has {len(table)} tokens.")
    length = settings.num_virtual_tokens or 0
    if not max(len(base.init_ids), 1) <= length < backbone.room(special) - len(base.prefix_ids):
        raise ValueError("The adapter's `num_virtual_tokens` does not fit its first words, or the base model.")
    for statistics in records.statistics if backbone.is_dual else []:
        tower, layers = backbone.model.config.vision_config, statistics.layers
        in_tower = not layers.blocks or (
            layers.blocks[-1] <= tower.num_hidden_layers and layers.width == tower.hidden_size
        )
        if statistics.feature_size != backbone.feature_size or not in_tower:
            raise ValueError("The adapter's statistics describe features that this base model does not give.")
