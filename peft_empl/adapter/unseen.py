"""The unseen names of EMPL: nouns that are not among the classes."""

import re
import warnings
from collections.abc import Sequence
from importlib.resources import files

import torch

from ..backbones import TokenIds
from ..backbones.loading import tokenize
from .prompts import Adapter

# Sampled prediction keeps spares, to replace those that turn out to be candidate classes.
SPARE_NAMES = 12


def bundled_nouns() -> list[str]:
    lines = files(__package__).joinpath("nouns.txt").read_text(encoding="utf-8").splitlines()
    return [line for line in lines if not line.startswith("#")]


def overlaps(word: str, name: str) -> bool:
    """Whether a word could mean a class: "wildcat" and "cat food" for "cat", or "lake" for "sea or lake"."""
    word, name = (" ".join(re.findall(r"[^\W_]+", text.lower())) for text in (word, name))
    return (len(name) >= 3 and name in word) or f" {name} " in f" {word} " or f" {word} " in f" {name} "


def draw_unseen(
    adapter: Adapter, classes: Sequence[TokenIds], count: int, generator: torch.Generator | None = None
) -> list[TokenIds]:
    if count == 0:
        return []
    key = (tuple(classes), tuple(adapter.config.excluded_words), tuple(adapter.config.unseen_words or ()))
    if adapter.memo.get("unseen", (None,))[0] != key:
        adapter.memo["unseen"] = (key, _candidates(adapter, classes))
    candidates = adapter.memo["unseen"][1]
    if len(candidates) < adapter.config.num_unseen:
        raise ValueError(
            f"`num_unseen` is {adapter.config.num_unseen}, but only {len(candidates)} of the unseen words "
            "differ from the classes."
        )
    return [candidates[index] for index in torch.randperm(len(candidates), generator=generator)[:count].tolist()]


def record_sampling_names(adapter: Adapter, classes: Sequence[TokenIds]) -> None:
    """Fix the unseen names of sampled prediction, which must not depend on chance or on a tokenizer."""
    count = adapter.config.num_unseen + SPARE_NAMES
    names = draw_unseen(adapter, classes, count, torch.Generator().manual_seed(0))
    adapter.config.sampling_ids = [list(name) for name in names]


def _candidates(adapter: Adapter, classes: Sequence[TokenIds]) -> list[TokenIds]:
    config, tokenizer = adapter.config, adapter.tokenizer
    if tokenizer is None:
        if config.unseen_words:
            raise ValueError("`unseen_words` needs a tokenizer, and the base model has none.")
        if config.num_unseen:
            warnings.warn("The base model has no tokenizer, so unseen names come from its token table.", stacklevel=2)
        taken = {token for name in classes for token in name} | set(config.record["special_tokens"].values())
        return [(token,) for token in range(config.record["vocab_size"]) if token not in taken]

    names = [tokenizer.decode(name) for name in classes] + list(config.excluded_words)
    names += [record["text"] for part in config.parts for record in part["classes"]]
    words = [word for word in config.unseen_words or bundled_nouns() if not any(overlaps(word, n) for n in names)]
    taken_names = {(), *classes}
    return [ids for ids in dict.fromkeys(tokenize(tokenizer, words)) if ids not in taken_names]
