"""The unseen names of EMPL: nouns that are not among the classes."""

import re
import warnings
from collections.abc import Sequence
from dataclasses import astuple
from functools import cache, lru_cache
from importlib.resources import files
from typing import Any

import torch

from ..backbones import TokenIds
from ..backbones.loading import tokenize
from .model import Adapter

# Sampled prediction keeps spares, to replace those that turn out to be candidate classes.
SPARE_NAMES = 12


def bundled_nouns() -> list[str]:
    lines = files(__package__).joinpath("nouns.txt").read_text(encoding="utf-8").splitlines()
    return [line for line in lines if not line.startswith("#")]


def overlaps(word: str, name: str) -> bool:
    """Whether a word could mean a class: "wildcat" and "cat food" for "cat", or "lake" for "sea or lake"."""
    word, name = _letters(word), _letters(name)
    return (len(name) >= 3 and name in word) or f" {name} " in f" {word} " or f" {word} " in f" {name} "


@cache
def _letters(text: str) -> str:
    return " ".join(re.findall(r"[^\W_]+", text.lower()))


def draw_unseen(
    adapter: Adapter, classes: Sequence[TokenIds], count: int, generator: torch.Generator | None = None
) -> list[TokenIds]:
    if count == 0:
        return []
    candidates, needed = _candidates(adapter, classes), adapter.settings.num_unseen
    if len(candidates) < needed:
        raise ValueError(
            f"`num_unseen` is {needed}, but only {len(candidates)} of the unseen words differ from the classes."
        )
    return [candidates[index] for index in torch.randperm(len(candidates), generator=generator)[:count].tolist()]


def sampling_names(adapter: Adapter, classes: Sequence[TokenIds]) -> tuple[TokenIds, ...]:
    """The unseen names of sampled prediction are saved: they must not depend on chance or on a tokenizer."""
    count = adapter.settings.num_unseen + SPARE_NAMES
    return tuple(draw_unseen(adapter, classes, count, torch.Generator().manual_seed(0)))


def _candidates(adapter: Adapter, classes: Sequence[TokenIds]) -> list[TokenIds]:
    state, settings, tokenizer = adapter.state, adapter.settings, adapter.tokenizer
    if tokenizer is None:
        if settings.unseen_words:
            raise ValueError("`unseen_words` needs a tokenizer, and the base model has none.")
        if settings.num_unseen:
            warnings.warn("The base model has no tokenizer, so unseen names come from its token table.", stacklevel=2)
        taken = {token for name in classes for token in name} | set(astuple(state.base.special_tokens))
        size = min(state.base.vocab_size, len(adapter.backbone.token_table.weight))
        return [(token,) for token in range(size) if token not in taken]
    known = (*settings.excluded_words, *(name.text for part in state.parts for name in part.classes))
    return _words_unlike(tokenizer, tuple(settings.unseen_words or ()), tuple(classes), known)


@lru_cache(2)  # every step asks for the same
def _words_unlike(
    tokenizer: Any, words: tuple[str, ...], classes: tuple[TokenIds, ...], known: tuple[str, ...]
) -> list[TokenIds]:
    names = {*map(tokenizer.decode, classes), *known}
    unlike = [word for word in words or bundled_nouns() if not any(overlaps(word, name) for name in names)]
    taken = {(), *classes}
    return [ids for ids in dict.fromkeys(tokenize(tokenizer, unlike)) if ids not in taken]
