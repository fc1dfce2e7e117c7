"""A context is what an adapter learns of the text. Nothing outside this folder knows its shape."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar, Self

from torch import Tensor

from ..backbones import TokenIds
from ..backbones.encoder import Embed, TextState
from ..cache import digest
from .encoder import TextEncoder

Names = Sequence[TokenIds]
#: The token ids of every name under each prompt, where each row is pooled, and what embeds those ids.
Framed = tuple[Tensor, Tensor, Embed]


class Context(ABC):
    #: All that describes it but its numbers. It is saved as it is, and `layout.context(tensor)` makes the context.
    layout: Any
    #: What it learns. A part's context has one.
    tensors: tuple[Tensor, ...]
    #: In a composite of both kinds, the input tokens that stand in place of the opening words.
    inputs: "Context | None" = None
    #: A limit on the distinct unseen names of a run, where each new one is costly.
    max_unseen_names: ClassVar[int | None] = None

    @property
    def opening(self) -> TokenIds:
        """The words before a name that it started from."""
        return (self.inputs or self).layout.opening_ids

    @property
    def length(self) -> int:
        """How many tokens of a text it takes."""
        return (self.inputs or self).layout.length

    @property
    def num_prompts(self) -> int:
        return (self.inputs or self).layout.prompts

    @property
    def started_from_words(self) -> bool:
        return self.length == len(self.opening)

    @property
    def is_untrained(self) -> bool:
        """False where that cannot be told without the base model."""
        return False

    @property
    def key(self) -> str:
        return digest([*self.tensors, str(self.layout)])

    @abstractmethod
    def is_plain_text(self, encoder: TextEncoder, opening: TokenIds) -> bool:
        """Whether it gives just the frozen model's features for these words before the name."""

    @abstractmethod
    def encode(self, encoder: TextEncoder, names: Names, prompts: Sequence[int] = ()) -> Tensor:
        """Unit features, (names, prompts, size). With no `prompts`, under all of them."""

    # The same in two halves, so that the Langevin chain can run the second again and again

    @abstractmethod
    def before_last_layer(self, encoder: TextEncoder, names: Names, prompts: Sequence[int] = ()) -> TextState:
        """A row for each name under each prompt, name by name."""

    @property
    def last_layer_tensors(self) -> tuple[Tensor, ...]:
        """Its own numbers that the last layer reads."""
        return ()

    @abstractmethod
    def last_layer(self, encoder: TextEncoder, state: TextState, *tensors: Tensor) -> Tensor:
        """Unit features, (..., rows, size). `tensors` stand for `last_layer_tensors`."""

    # For the stock text model

    @abstractmethod
    def frame(self, encoder: TextEncoder, names: Names, prompts: Sequence[int] = (), min_length: int = 0) -> Framed: ...

    def pooled_states(self, encoder: TextEncoder, names: Names) -> Tensor | None:
        """The pooled position's last state in each framed row, or None where the stock tower gives it."""
        return None

    def nearest_words(self, encoder: TextEncoder) -> list[list[list[str]]]:
        """For each prompt and each of its input tokens, the vocabulary's nearest entries by cosine."""
        return self.inputs.nearest_words(encoder) if self.inputs else []

    def prepare(self, encoder: TextEncoder, names: Names) -> None:  # noqa: B027 (optional)
        """Before training on these names: do once the work that its steps share with the frozen features."""

    def perturbed(self, dropout: float) -> Self:
        """As one training step sees it."""
        return self

    def as_saved(self, encoder: TextEncoder) -> Tensor:
        """A part's numbers as a file holds them."""
        return self.tensors[0].detach().float()
