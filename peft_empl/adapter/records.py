"""What an adapter's config records besides its settings. `docs/format.md` describes the saved form."""

import re
from collections.abc import Sequence
from typing import TypedDict

from ..backbones import SpecialTokens


class BaseRecord(TypedDict):
    """Facts about the base model and its tokenizer, so that loading needs no tokenizer."""

    width: int
    vocab_size: int
    text_probe: list[float]
    vision_probe: list[float] | None
    projector_rank: int | None
    special_tokens: SpecialTokens
    #: The tokenizer spells a word differently after a space, as SigLIP 2's does.
    keeps_spaces: bool
    prefix_ids: list[int]
    init_ids: list[int]


class ClassRecord(TypedDict):
    label: str  # as typed
    text: str  # as read
    token_ids: list[int]  # of the text
    typed_ids: list[int] | None  # of the label, where they differ


class StatisticsRecord(TypedDict):
    counts: list[int]  # one per class of the part
    feature_size: int
    rank: int
    residual: float
    #: The vision tower's answer to a fixed input, by which a changed tower is noticed.
    response: list[float]


class Part(TypedDict):
    """One original adapter. A trained adapter has one part; a composite lists all that went into it."""

    name: str | None
    weight: float
    view: str
    classes: list[ClassRecord]
    statistics: StatisticsRecord | None


def are_codes(classes: Sequence[ClassRecord]) -> bool:
    """Whether all the names, such as `0` or `n01440764`, say nothing about their classes."""
    return all(re.fullmatch(r"([a-z]|class |label )?\d+", record["text"]) for record in classes)


def classes_by_view(parts: Sequence[Part]) -> dict[str, list[ClassRecord]]:
    """Each view's classes in order of first appearance. Names that read alike are one class."""
    views: dict[str, dict[tuple[int, ...], ClassRecord]] = {}
    for part in parts:
        known = views.setdefault(part["view"], {})
        for record in part["classes"]:
            known.setdefault(tuple(record["token_ids"]), record)
    return {view: list(known.values()) for view, known in views.items()}
