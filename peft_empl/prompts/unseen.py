"""The unseen names of EMPL: nouns that are not among the classes."""

import re
from collections.abc import Sequence
from dataclasses import astuple
from functools import cache, lru_cache
from importlib.resources import files

import torch
from transformers import PreTrainedTokenizerBase

from ..backbones import TokenIds
from ..backbones.loading import tokenize
from ..messages import warn
from ..settings import Settings
from .encoder import TextEncoder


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


def unseen_candidates(
    encoder: TextEncoder, settings: Settings, classes: Sequence[TokenIds], excluded: Sequence[str]
) -> list[TokenIds]:
    """The names that may be drawn: none is like a class, or like one of `excluded`."""
    if encoder.tokenizer is not None:
        known = (*settings.excluded_words, *excluded)
        candidates = _words_unlike(encoder.tokenizer, tuple(settings.unseen_words or ()), tuple(classes), known)
    elif settings.unseen_words:
        raise ValueError("`unseen_words` needs a tokenizer, and the base model has none.")
    else:
        if settings.num_unseen:
            warn("The base model has no tokenizer, so unseen names come from its token table.")
        taken = {token for name in classes for token in name} | set(astuple(encoder.special))
        candidates = [(token,) for token in range(len(encoder.backbone.token_table.weight)) if token not in taken]
    if len(candidates) < settings.num_unseen:
        raise ValueError(
            f"`num_unseen` is {settings.num_unseen}, but only {len(candidates)} of the unseen words differ from the "
            "classes."
        )
    return candidates


def draw(candidates: Sequence[TokenIds], count: int, generator: torch.Generator | None = None) -> list[TokenIds]:
    return [candidates[index] for index in torch.randperm(len(candidates), generator=generator)[:count].tolist()]


def fixed_draw(candidates: Sequence[TokenIds], count: int) -> list[TokenIds]:
    return draw(candidates, count, torch.Generator().manual_seed(0))


@lru_cache(2)  # every step asks for the same
def _words_unlike(
    tokenizer: PreTrainedTokenizerBase, words: tuple[str, ...], classes: tuple[TokenIds, ...], known: tuple[str, ...]
) -> list[TokenIds]:
    names = {*map(tokenizer.decode, classes), *known}
    unlike = [word for word in words or bundled_nouns() if not any(overlaps(word, name) for name in names)]
    taken = {(), *classes}
    return [ids for ids in dict.fromkeys(tokenize(tokenizer, unlike)) if ids not in taken]
