"""Class names: read as words for the model, reported as typed."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Annotated

from pydantic import Field

from ..backbones import TokenId, TokenIds

Tokens = Annotated[tuple[TokenId, ...], Field(min_length=1)]

# As in "hot-dog", "St. Bernard" and "men's", but not in "A-" or "1.5".
_MERE_PUNCTUATION = re.compile(r"(?<=[^\W\d])(?:[-'\u2019.,](?=[^\W\d]|\s)|\.$)")


@dataclass(frozen=True)
class ClassName:
    label: str  # as typed
    text: str  # as read
    token_ids: Tokens  # of the text
    typed_ids: tuple[TokenId, ...] | None  # of the label, where they differ

    @classmethod
    def of_tokens(cls, token_ids: TokenIds) -> "ClassName":
        """A name as `model(...)` is given it."""
        return cls("", "", token_ids, None)

    @cached_property
    def identity(self) -> tuple[str, TokenIds]:
        """Equal for two spellings of one class. Tokens alone would not do: SigLIP's drop the sign of "A+"."""
        return _MERE_PUNCTUATION.sub("", self.text), self.token_ids


def are_codes(classes: Sequence[ClassName]) -> bool:
    """Whether all the names, such as `0` or `n01440764`, say nothing about their classes."""
    return all(re.fullmatch(r"([a-z]|class |label )?\d+", name.text) for name in classes)


class ClassList:
    """Distinct classes in order of first appearance, and which of them a name means."""

    def __init__(self, names: Iterable[ClassName]) -> None:
        self.names: list[ClassName] = []
        self.by_tokens: dict[TokenIds, list[int]] = defaultdict(list)
        self._by_identity: dict[tuple[str, TokenIds], int] = {}
        self._by_label: dict[str, int] = {}
        for name in names:
            index = self._by_identity.setdefault(name.identity, len(self.names))
            self._by_label.setdefault(name.label, index)
            if index == len(self.names):
                self.names.append(name)
                self.by_tokens[name.token_ids].append(index)

    def index(self, name: ClassName) -> int | None:
        """The class of exactly this label, or of another spelling of it."""
        return self._by_identity.get(name.identity, self._by_label.get(name.label))

    def find(self, names: Sequence[ClassName]) -> list[int | None]:
        """As `index`, and failing that the one class that the model reads alike, unless another name has taken it."""
        exact = [self.index(name) for name in names]
        taken = set(exact)

        def alike(name: ClassName) -> int | None:
            candidates = self.by_tokens.get(name.token_ids, [])
            return candidates[0] if len(candidates) == 1 and candidates[0] not in taken else None

        return [alike(name) if index is None else index for name, index in zip(names, exact, strict=True)]
