"""What the rest of the package needs from a model, whatever its family."""

import copy
import math
import re
import threading
from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Self

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor, nn
from transformers import PreTrainedModel, PreTrainedTokenizerBase

TokenId = Annotated[int, Field(strict=True, ge=0, lt=2**24)]
TokenIds = tuple[int, ...]

# Each of these computes plain softmax attention. Without `flash-attn`, transformers takes the last from the Hub.
PLAIN_ATTENTION = re.compile(r"eager|sdpa|flex_attention|flash_attention_\d|kernels-community/.*flash.*")


@dataclass(frozen=True)
class SpecialTokens:
    start: TokenId | None
    end: TokenId
    pad: TokenId


class ImageTower(nn.Module):
    """`image_features` as a module, which can be converted or exported. It shares the model's weights."""

    def __init__(self, model: PreTrainedModel, blocks: Sequence[int]) -> None:
        super().__init__()
        self.vision, self.blocks = model.vision_model, tuple(blocks)

    def embed(self, pixel_values: Tensor) -> Tensor:
        return self.vision.embeddings(pixel_values)

    def last_block(self, tokens: Tensor) -> Tensor:
        """A family may leave out the tokens that `pool` does not read."""
        return self.vision.encoder.layers[-1](tokens, None)

    def pool(self, tokens: Tensor) -> Tensor:
        # The head's attention puts the positions first. In any other layout, it copies its weights for each of them.
        positions_first = self.vision.post_layernorm(tokens.transpose(0, 1))
        return self.vision.head(positions_first.transpose(0, 1))

    def forward(self, pixel_values: Tensor) -> Tensor:
        layers, means = self.vision.encoder.layers, []
        tokens = self.embed(pixel_values.to(self.vision.post_layernorm.weight))
        for number, layer in enumerate(layers, 1):
            if number in self.blocks:
                tokens = layer(tokens, None)
                means.append(mean_token(tokens))
            else:
                tokens = self.last_block(tokens) if number == len(layers) else layer(tokens, None)
        return torch.cat([self.pool(tokens).float(), *means], 1)

    def converted(self, dtype: torch.dtype) -> Self:
        """A copy that leaves the model's own weights as they are."""
        weights = {id(weight): nn.Parameter(weight.to(dtype), requires_grad=False) for weight in self.parameters()}
        return copy.deepcopy(self, weights).eval()


def mean_token(tokens: Tensor) -> Tensor:
    return F.layer_norm(tokens.float(), tokens.shape[-1:]).mean(1)


class Backbone(ABC):
    """A view of a dual model or a text model. It holds no state of its own."""

    model_types: ClassVar[tuple[str, ...]]
    output_class: ClassVar[Any]
    attention_class: ClassVar[type]
    tower_class: ClassVar[type[ImageTower]] = ImageTower
    #: A causal tower pools at the end token and ignores what follows it. Any other pools at its last position.
    causal: ClassVar[bool]

    def __init__(self, model: PreTrainedModel) -> None:
        self.model = model
        self.text_model = getattr(model, "text_model", model)

    @abstractmethod
    def special_tokens(self, tokenizer: PreTrainedTokenizerBase | None) -> SpecialTokens: ...

    @abstractmethod
    def project(self, pooled: Tensor) -> Tensor:
        """From the pooled state after the final norm to the space shared with images."""

    def pooler_output(self, pooled: Tensor) -> Tensor:
        """From the pooled state after the final norm to the text model's `pooler_output`."""
        return pooled

    @property
    def logit_bias(self) -> float:
        return 0.0

    @property
    @abstractmethod
    def feature_size(self) -> int: ...

    @property
    def logit_scale(self) -> float:
        return math.exp(self.model.logit_scale.item())

    @property
    def is_dual(self) -> bool:
        return hasattr(self.model, "vision_model")

    @property
    def token_embedding(self) -> Any:
        return self.text_model.embeddings.token_embedding

    @property
    def token_table(self) -> Any:
        """The base model's own, whatever prompt adapter is on it."""
        return getattr(self.token_embedding, "base_layer", self.token_embedding)

    @property
    def max_length(self) -> int:
        return self.text_model.config.max_position_embeddings

    @property
    def device(self) -> torch.device:
        return self.token_embedding.weight.device

    @property
    def has_plain_attention(self) -> bool:
        return bool(PLAIN_ATTENTION.fullmatch(str(self.text_model.config._attn_implementation))) and all(
            type(getattr(layer, "self_attn", None)) is self.attention_class for layer in self.text_model.encoder.layers
        )

    def max_text_tokens(self, special: SpecialTokens) -> int:
        """How many tokens fit between the start and the end token."""
        return self.max_length - 1 - (special.start is not None)

    def frame(self, texts: Sequence[TokenIds], special: SpecialTokens, min_length: int = 0) -> tuple[Tensor, Tensor]:
        """Cut to fit, and add start, end and padding. Returns the ids and the position at which each row is pooled."""
        start = [] if special.start is None else [special.start]
        rows = [[*start, *text[: self.max_text_tokens(special)], special.end] for text in texts]
        length = min(max(min_length, *map(len, rows)), self.max_length) if self.causal else self.max_length
        ids = [row + [special.pad] * (length - len(row)) for row in rows]
        pooled = [len(row) - 1 if self.causal else length - 1 for row in rows]
        return torch.tensor(ids, device=self.device), torch.tensor(pooled, device=self.device)

    def unframe(self, input_ids: Tensor, special: SpecialTokens) -> list[TokenIds]:
        """The tokens of each row without start, end and padding."""
        texts = []
        for row in input_ids.reshape(-1, input_ids.shape[-1]).tolist():
            while len(row) > 1 and row[0] == special.pad != special.end:  # padded on the left
                row = row[1:]
            row = row[1:] if row[0] == special.start else row
            texts.append(tuple(row[: row.index(special.end)] if special.end in row else row))
        return texts

    def image_features(self, pixel_values: Tensor, blocks: Sequence[int] = (), **options: Any) -> Tensor:
        return self.image_pass(pixel_values, blocks, **options)[0]

    def image_pass(self, pixel_values: Tensor, blocks: Sequence[int], **options: Any) -> tuple[Tensor, Any]:
        """Raw features and the tower's output. The pooled feature comes first, then the mean token of each block."""
        means, caller = [], threading.get_ident()

        def keep_mean(_: nn.Module, __: Any, tokens: Tensor) -> None:
            if threading.get_ident() == caller:  # a server's threads share the model
                means.append(mean_token(tokens))

        with ExitStack() as hooks:
            for block in blocks:
                hooks.enter_context(self.model.vision_model.encoder.layers[block - 1].register_forward_hook(keep_mean))
            pixel_values = pixel_values.to(self.device, self.model.vision_model.dtype)
            output = self.model.vision_model(pixel_values=pixel_values, return_dict=True, **options)
        return torch.cat([self.project_image(output.pooler_output), *means], 1), output

    def tower(self, blocks: Sequence[int]) -> ImageTower:
        return self.tower_class(self.model, blocks)

    def project_image(self, pooled: Tensor) -> Tensor:
        return pooled

    def vision_modules(self) -> list[nn.Module]:
        """Every module that an image feature depends on."""
        return [self.model.vision_model]

    def text_modules(self) -> list[nn.Module]:
        """Every module of the base model that a text feature depends on."""
        embeddings = self.text_model.embeddings
        others = [module for module in self.text_model.children() if module is not embeddings]
        return [self.token_table, embeddings.position_embedding, *others]
