"""Input tokens (CoOp): learned embeddings beside the class name. They combine by their weighted mean."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Annotated, Any, ClassVar, Literal, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from ..backbones import Backbone, TokenId, TokenIds
from ..backbones.encoder import TextState, embed, encode, last_layer, text_state
from ..bounds import within
from ..numerics import precise, unit
from ..settings import Settings
from .context import Context, Framed, Names
from .encoder import TextEncoder, rank_for_energy

RANDOM_TOKENS = 4
RANDOM_STD = 0.02
NEAREST_WORDS = 5


@dataclass(frozen=True)
class TokenLayout:
    """A text is `[prefix][learned tokens][name]`, or has the name at another `class_position`."""

    kind: Literal["tokens"]
    prompts: Annotated[int, within(1, 1024)]
    tokens: Annotated[int, within(1, 512)]
    prefix_ids: tuple[TokenId, ...]
    init_ids: tuple[TokenId, ...]
    class_position: Literal["end", "middle", "front", "mixed"]
    #: The projector keeps so many directions of the table's first `vocab_size` tokens.
    projector_rank: Annotated[int, within(1, 16_384)] | None
    vocab_size: Annotated[int, within(1, 2**24)]

    tensor_name: ClassVar[str] = "empl_context"
    #: Adam's, and the root mean square change below which training has had no effect.
    learning_rate: ClassVar[float] = 0.05
    least_change: ClassVar[float] = 0.01

    @classmethod
    def of_settings(cls, backbone: Backbone, settings: Settings, prefix: TokenIds, init: TokenIds) -> Self:
        table, length = backbone.token_table.weight.detach(), settings.num_virtual_tokens or len(init) or RANDOM_TOKENS
        rank = rank_for_energy(table, settings.vocab_energy) if settings.vocab_energy else None
        prompts, position = settings.num_prompts, settings.class_position
        return cls("tokens", prompts, length, prefix, init[-length:], position, rank, len(table))

    @property
    def opening_ids(self) -> TokenIds:
        return (*self.prefix_ids, *self.init_ids)

    @property
    def length(self) -> int:
        return len(self.prefix_ids) + self.tokens

    @property
    def settings(self) -> dict[str, Any]:
        return {"num_virtual_tokens": self.tokens}

    @property
    def must_agree(self) -> dict[str, Any]:
        """What two contexts of this kind must share to be combined, by the name of its setting."""
        return {
            "num_virtual_tokens": self.tokens,
            "num_prompts": self.prompts,
            "class_position": self.class_position,
            "vocab_energy": self.projector_rank,
            "prefix_text": self.prefix_ids,
        }

    def saved_shape(self, width: int) -> tuple[int, ...]:
        return (1, self.prompts, self.tokens, width)

    def check_fits(self, backbone: Backbone) -> None:
        if len(self.init_ids) > self.tokens:
            raise ValueError("The adapter's `num_virtual_tokens` does not fit its first words.")
        if (self.projector_rank or 0) > backbone.token_table.weight.shape[1]:
            raise ValueError("`projector_rank` is larger than the base model's `width`.")

    def untrained(self, backbone: Backbone) -> "InputTokens":
        """Each prompt ends with the words of `init_text`; tokens before them start at random."""
        table, random_tokens = backbone.token_table.weight.detach(), self.tokens - len(self.init_ids)
        tokens = torch.zeros(self.prompts, self.tokens, table.shape[1])
        tokens[:, :random_tokens].normal_(std=RANDOM_STD)
        tokens[:, random_tokens:] = table[list(self.init_ids)].float().cpu()
        return InputTokens(self, tokens)

    def context(self, saved: Tensor) -> "InputTokens":
        return InputTokens(self, saved.view(self.prompts, self.tokens, -1))


@dataclass(frozen=True, eq=False)
class InputTokens(Context):
    layout: TokenLayout
    tokens: Tensor  # (prompts, tokens, width), before the projector
    #: Dropout's, and the noise that sets equal prompts apart. They act after the projector.
    mask: Tensor | None = None
    jitter: Tensor | None = None

    @classmethod
    def combine(cls, contexts: Sequence["InputTokens"], weights: Sequence[float]) -> "InputTokens":
        """Prompt Algebra's Σ θ_i v_i, with the weights scaled to sum to 1."""
        layout = min((context.layout for context in contexts), key=lambda layout: layout.init_ids)
        tokens = torch.stack([precise(context.tokens) for context in contexts])
        shares = torch.stack([torch.as_tensor(weight / sum(weights), dtype=tokens.dtype) for weight in weights])
        return cls(layout, (shares.to(tokens.device).view(-1, 1, 1, 1) * tokens).sum(0))

    @property
    def tensors(self) -> tuple[Tensor, ...]:  # type: ignore[override]  # nothing sets it
        return (self.tokens,)

    def vectors(self, encoder: TextEncoder) -> Tensor:
        """P · v, as the tower reads it."""
        tokens, layout = precise(self.tokens).to(encoder.backbone.device), self.layout
        if layout.projector_rank is not None:
            with torch.autocast(tokens.device.type, enabled=False):
                tokens = tokens @ encoder.projector(layout.vocab_size, layout.projector_rank).to(tokens)
        tokens = tokens if self.jitter is None else tokens + self.jitter.to(tokens)
        return tokens if self.mask is None else tokens * self.mask.to(tokens)

    def is_plain_text(self, encoder: TextEncoder, opening: TokenIds) -> bool:
        prefix, vectors = self.layout.prefix_ids, self.vectors(encoder)
        words = encoder.backbone.token_table.weight[list(opening[len(prefix) :])].to(vectors)
        in_place = self.layout.class_position == "end" and opening[: len(prefix)] == prefix
        return in_place and words.shape == vectors.shape[1:] and bool((vectors - words).abs().max() < 1e-6)

    def encode(self, encoder: TextEncoder, names: Names, prompts: Sequence[int] = ()) -> Tensor:
        ids, pooled, embedding = self.frame(encoder, names, prompts)
        (features,) = encoder.run_pass(lambda ids, at: [encode(encoder.backbone, ids, at, embedding)], ids, pooled)
        return unit(features).unflatten(0, (len(names), -1))

    def before_last_layer(self, encoder: TextEncoder, names: Names, prompts: Sequence[int] = ()) -> TextState:
        ids, pooled, embedding = self.frame(encoder, names, prompts)
        return TextState(*encoder.run_pass(partial(text_state, encoder.backbone, embed=embedding), ids, pooled))

    def last_layer(self, encoder: TextEncoder, state: TextState, *tensors: Tensor) -> Tensor:
        return unit(last_layer(encoder.backbone, state))

    def frame(self, encoder: TextEncoder, names: Names, prompts: Sequence[int] = (), min_length: int = 0) -> Framed:
        around = [self._around(prompt) for prompt in prompts or range(self.num_prompts)]
        limit = encoder.max_tokens - self.length
        texts = [(*before, *name[:limit], *after) for name in names for before, after in around]
        embedding = partial(embed, encoder.backbone.token_table, self.vectors(encoder))
        return *encoder.backbone.frame(texts, encoder.special, min_length), embedding

    def nearest_words(self, encoder: TextEncoder) -> list[list[list[str]]]:
        tokenizer: Any = encoder.tokenizer
        table = unit(encoder.backbone.token_table.weight[: len(tokenizer)])
        nearest = (unit(self.vectors(encoder)) @ table.T).topk(NEAREST_WORDS).indices.tolist()
        return [[tokenizer.convert_ids_to_tokens(ids) for ids in prompt] for prompt in nearest]

    def perturbed(self, dropout: float) -> Self:
        # Prompts that start from the same words would get the same gradient for ever.
        all_equal = self.num_prompts > 1 and bool((self.tokens == self.tokens[0]).all())
        jitter = RANDOM_STD * torch.randn(self.tokens.shape) if all_equal else None
        mask = F.dropout(torch.ones(self.tokens.shape), dropout) if dropout else None
        return replace(self, mask=mask, jitter=jitter) if all_equal or dropout else self

    def as_saved(self, encoder: TextEncoder) -> Tensor:
        return self.vectors(encoder).detach().float()

    def _around(self, prompt: int) -> tuple[TokenIds, TokenIds]:
        """The ids before and after a name. Id −1−i stands for the i-th context token."""
        length, position = self.layout.tokens, self.layout.class_position
        if position == "mixed":  # as in ProDA: a quarter at the front, a quarter in the middle, the rest at the end
            quarter = self.num_prompts // 4
            position = "front" if prompt < quarter else "middle" if prompt < 2 * quarter else "end"
        before = {"front": 0, "middle": length // 2, "end": length}[position]
        context = tuple(-1 - (prompt * length + token) for token in range(length))
        return (*self.layout.prefix_ids, *context[:before]), context[before:]
