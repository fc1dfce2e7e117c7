"""From labels, or from a tokenizer's output, to class names."""

import warnings
from collections.abc import Sequence

from torch import Tensor

from ..backbones.loading import tokenize
from ..data.words import read_as_words
from ..prompts.names import ClassName
from ..settings import MAX_CLASSES
from .model import Adapter


def class_names(adapter: Adapter, labels: Sequence[str]) -> list[ClassName]:
    """What the model reads for each label."""
    if isinstance(labels, str) or not all(isinstance(label, str) for label in labels):
        raise TypeError(f"The classes must be a list of names, not {labels!r:.60}.")
    if not 0 < len(labels) <= MAX_CLASSES:
        raise ValueError(f"There are over {MAX_CLASSES:,} classes." if len(labels) else "The list of classes is empty.")
    if (tokenizer := adapter.tokenizer) is None:
        raise ValueError("Reading class names needs a tokenizer, and the base model has none.")
    texts, room = [read_as_words(label) for label in labels], adapter.room
    typed = tokenizer(list(labels), add_special_tokens=False, verbose=False)["input_ids"]
    unknown = None if tokenizer.unk_token_id == tokenizer.eos_token_id else tokenizer.unk_token_id

    names: dict[object, ClassName] = {}
    for label, text, ids, typed_ids in zip(labels, texts, tokenize(tokenizer, texts), map(tuple, typed), strict=True):
        if not ids:
            raise ValueError(f"The class name {label!r} holds nothing that the tokenizer can read.")
        if len(ids) > room:
            raise ValueError(f"The class name {label!r:.80} takes {len(ids)} tokens; the model has room for {room}.")
        name = ClassName(str(label), text, ids, None if typed_ids == ids else typed_ids)
        if (earlier := names.setdefault(name.identity, name)) is not name:
            raise read_alike(earlier, name)
        if unknown in ids:
            warnings.warn(f"The tokenizer cannot spell all of the class name {label!r}.", stacklevel=2)
    return list(names.values())


def read_alike(first: ClassName, second: ClassName) -> ValueError:
    return ValueError(f"The classes {first.label!r} and {second.label!r} read alike to the model; rename one.")


def names_in(adapter: Adapter, input_ids: Tensor) -> list[ClassName]:
    """The class name in each row of a tokenizer's output, spelled as it was in training."""
    state = adapter.state
    rows = adapter.backbone.unframe(input_ids, state.base.special_tokens)
    known = [name for part in state.parts for name in part.classes]
    read = {name.typed_ids: name.token_ids for name in known if name.typed_ids}
    read |= {name.token_ids: name.token_ids for name in known}
    if state.base.keeps_spaces and adapter.tokenizer is not None:
        others = [row for row in rows if row not in read]
        texts = [adapter.tokenizer.decode(row).strip() for row in others]
        read |= zip(others, tokenize(adapter.tokenizer, texts), strict=True)
    return [ClassName.of_tokens(read.get(row, row)) for row in rows]
