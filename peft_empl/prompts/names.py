"""Classes: a label, which answers carry, and texts, which the model reads. By default the text is the label."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Annotated

from pydantic import Field
from transformers import PreTrainedTokenizerBase

from ..backbones import TokenId, TokenIds
from ..backbones.loading import tokenize
from ..data.words import read_as_words
from ..messages import warn

Tokens = Annotated[tuple[TokenId, ...], Field(min_length=1)]

# As in "hot-dog", "St. Bernard" and "men's", but not in "A-" or "1.5".
_MERE_PUNCTUATION = re.compile(r"(?<=[^\W\d])(?:[-'\u2019.,](?=[^\W\d]|\s)|\.$)")
_NUMBERED = ("class", "label", "item", "type", "category", "group", "product", "code")
EVERYTHING_ELSE = "other"
#: A word of negation stands alone, or at the start runs into the next, as in "nothotdog".
_NEGATION = re.compile(r"(?:^|(?<= ))(without|not|non|no)(?= )|^(without|not|non|no)")
_FILLERS = {"a", "an", "the", "with", "has", "is"}


@dataclass(frozen=True)
class Description:
    text: str
    token_ids: Tokens


@dataclass(frozen=True)
class ClassName:
    label: str  # as typed
    text: str  # the label as words
    token_ids: Tokens  # of those words
    typed_ids: tuple[TokenId, ...] | None  # of the label, where they differ
    #: What the model reads in place of the label.
    descriptions: tuple[Description, ...] = ()

    @cached_property
    def identity(self) -> tuple[str, TokenIds]:
        """Equal for two spellings of one label. Tokens alone would not do: SigLIP's drop the sign of "A+"."""
        return _MERE_PUNCTUATION.sub("", self.text), self.token_ids

    @property
    def wordings(self) -> tuple[Description, ...]:
        return self.descriptions or (Description(self.text, self.token_ids),)

    @cached_property
    def texts(self) -> tuple[TokenIds, ...]:
        return tuple(one.token_ids for one in self.wordings)

    @property
    def is_bare_code(self) -> bool:
        return not self.descriptions and is_code(self.label)

    def described(self, descriptions: Iterable[Description]) -> "ClassName":
        """With these texts, each once and in a fixed order."""
        distinct = {one.token_ids: one for one in sorted(descriptions, key=lambda one: one.text, reverse=True)}
        texts = () if list(distinct) == [self.token_ids] else tuple(sorted(distinct.values(), key=lambda one: one.text))
        return replace(self, descriptions=texts)

    def united(self, other: "ClassName") -> "ClassName":
        """With the texts of both. A code is no text worth keeping."""
        if self.descriptions == other.descriptions:
            return self
        return self.described(text for name in (self, other) if not name.is_bare_code for text in name.wordings)


def is_code(label: str) -> bool:
    """Whether a label, such as `SKU-2210`, `class 3` or `XKB`, holds no word that could describe an image."""
    runs = re.findall(r"[^\W\d_]+", label)
    if re.search(r"\d", label):
        return all(len(run) < 3 or run.isupper() or run.lower() in (*_NUMBERED, "sku") for run in runs)
    return bool(runs) and all(run.isascii() and not re.search("[aeiouy]", run.lower()) for run in runs)


def are_numbers(classes: Sequence[ClassName]) -> bool:
    """Whether all that the model reads is such as `0` or `n01440764`, which cannot even tell the classes apart."""
    return all(re.fullmatch(r"([a-z]|class |label )?\d+", one.text) for name in classes for one in name.wordings)


def read_name(
    tokenizer: PreTrainedTokenizerBase, label: str, descriptions: Sequence[str], max_tokens: int
) -> ClassName:
    texts = [read_as_words(text) for text in (label, *descriptions)]
    own, *others = ids = tokenize(tokenizer, texts)
    unknown = None if tokenizer.unk_token_id == tokenizer.eos_token_id else tokenizer.unk_token_id
    for text, tokens in list(zip((label, *descriptions), ids, strict=True))[bool(descriptions) :]:
        if not tokens:
            raise ValueError(f"The class name {text!r} holds nothing that the tokenizer can read.")
        if len(tokens) > max_tokens:
            raise ValueError(f"The class name {text!r:.80} takes {len(tokens)} tokens; the model reads {max_tokens}.")
        if unknown in tokens:
            warn(f"The tokenizer cannot spell all of the class name {text!r}.")
    typed = tuple(tokenizer(label, add_special_tokens=False, verbose=False)["input_ids"])
    name = ClassName(str(label), texts[0], own or others[0], None if typed == own else typed)
    return name.described(map(Description, texts[1:], others))


def read_alike(first: ClassName, second: ClassName) -> ValueError:
    return ValueError(f"The classes {first.label!r} and {second.label!r} read alike to the model; rename one.")


def check_distinct(names: Sequence[ClassName], with_images: Sequence[bool]) -> None:
    """Only their images can tell apart two classes of the same texts."""
    first: dict[tuple[TokenIds, ...], int] = {}
    for index, name in enumerate(names):
        earlier = first.setdefault(name.texts, index)
        if earlier != index and name.label and not (with_images[earlier] and with_images[index]):
            raise read_alike(names[earlier], name)


class ClassList:
    """Distinct classes in order of first appearance, each with all its texts, and which of them a name means."""

    def __init__(self, names: Iterable[ClassName]) -> None:
        self.names: list[ClassName] = []
        self._by_identity: dict[tuple[str, TokenIds], int] = {}
        self._by_label: dict[str, int] = {}
        for name in names:
            if (index := self.index(name)) is None:
                index = self._by_identity[name.identity] = len(self.names)
                self.names.append(name)
            self.names[index] = self.names[index].united(name)
            self._by_label.setdefault(name.label, index)
        #: The classes that have these tokens as their label or as a text.
        self.by_tokens: dict[TokenIds, list[int]] = defaultdict(list)
        for index, name in enumerate(self.names):
            for tokens in {name.token_ids, *name.texts}:
                self.by_tokens[tokens].append(index)

    def labelled(self, label: str) -> ClassName | None:
        return self.names[self._by_label[label]] if label in self._by_label else None

    def index(self, name: ClassName) -> int | None:
        """The class of exactly this label, or of another spelling of it."""
        return self._by_identity.get(name.identity, self._by_label.get(name.label))

    def find(self, names: Sequence[ClassName]) -> list[int | None]:
        """As `index`, and failing that the one class that the model reads alike, unless another name has taken it."""
        places = [self.index(name) for name in names]
        taken = set(places)
        for position, name in enumerate(names):
            alike = self.by_tokens.get(name.texts[0], []) if len(name.texts) == 1 else []
            if places[position] is None and len(alike) == 1 and alike[0] not in taken:
                places[position] = alike[0]
        return places

    def described(self, names: Sequence[ClassName]) -> list[ClassName]:
        """A name that brings no description takes those of its class."""
        return [
            name if name.descriptions or place is None else replace(name, descriptions=self.names[place].descriptions)
            for name, place in zip(names, self.find(names), strict=True)
        ]


def texts_of_negations(labels: Sequence[str]) -> dict[str, str]:
    """For each label that negates another, what is left of it: "face" for `face_without_mask`, and else "other".

    CLIP and SigLIP do not read a negation: "not a dog" matches a dog as well as "a dog" does.
    """
    words = {label: read_as_words(label).replace("-", " ") for label in labels}
    stems = set(map(_stem, words.values()))
    texts = {}
    for label, text in words.items():
        for found in _NEGATION.finditer(text):
            before, after = text[: found.start()], text[found.end() :]
            # Among many classes, "no parking" is a thing of its own, and so is "notebook".
            is_sure = len(labels) == 2 or found[1] not in (None, "no")
            if is_sure and _stem(after) and _stem(before + after) in stems:
                texts[label] = before.strip() or EVERYTHING_ELSE
    taken = [*texts.values(), *words.values()]
    return {label: text for label, text in texts.items() if taken.count(text) == 1}


def _stem(text: str) -> str:
    return "".join(word for word in text.split() if word not in _FILLERS).removesuffix("s")
