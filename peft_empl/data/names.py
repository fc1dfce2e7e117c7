"""Class names: read as words for the model, reported as typed."""

import unicodedata
import warnings
from collections.abc import Sequence
from typing import Any

from ..adapter.records import ClassRecord
from ..backbones.loading import tokenize


def read_as_words(label: str) -> str:
    """ "golden retriever" for `golden_retriever`, `GoldenRetriever` and `Golden Retriever`."""
    label = unicodedata.normalize("NFC", label)
    spaced = "".join(
        f" {letter}" if letter.isupper() and (before.islower() or (before.isupper() and after.islower())) else letter
        for before, letter, after in zip(f" {label}", label, f"{label[1:]} ", strict=False)
    )
    return " ".join(spaced.replace("_", " ").lower().split())


def class_records(tokenizer: Any, labels: Sequence[str], room: int) -> list[ClassRecord]:
    """What the model reads for each label. `room` is the most tokens that a name may take."""
    if isinstance(labels, str) or not all(isinstance(label, str) for label in labels):
        raise TypeError(f"The classes must be a list of names, not {labels!r:.60}.")
    if not len(labels):
        raise ValueError("The list of classes is empty.")
    texts = [read_as_words(label) for label in labels]
    typed = tokenizer(list(labels), add_special_tokens=False, verbose=False)["input_ids"]
    unknown = None if tokenizer.unk_token_id == tokenizer.eos_token_id else tokenizer.unk_token_id

    records: dict[tuple[int, ...], ClassRecord] = {}
    for label, text, ids, typed_ids in zip(labels, texts, tokenize(tokenizer, texts), typed, strict=True):
        if not ids:
            raise ValueError(f"The class name {label!r} holds nothing that the tokenizer can read.")
        if len(ids) > room:
            raise ValueError(f"The class name {label!r:.80} takes {len(ids)} tokens; the model has room for {room}.")
        if ids in records:
            raise ValueError(
                f"The classes {records[ids]['label']!r} and {label!r} read alike to the model; rename one."
            )
        if unknown in ids:
            warnings.warn(f"The tokenizer cannot spell all of the class name {label!r}.", stacklevel=2)
        other_spelling = list(typed_ids) if tuple(typed_ids) != ids else None
        records[ids] = {"label": str(label), "text": text, "token_ids": list(ids), "typed_ids": other_spelling}
    return list(records.values())
