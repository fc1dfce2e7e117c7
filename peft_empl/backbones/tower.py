"""The image tower as a module of its own, which can be copied to another dtype, converted or exported."""

import copy
from collections.abc import Sequence
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import PreTrainedModel


class ImageTower(nn.Module):
    """From pixels to the raw features that `Backbone.image_features` gives. It shares the model's weights."""

    def __init__(self, model: PreTrainedModel, blocks: Sequence[int]) -> None:
        super().__init__()
        self.vision, self.blocks = model.vision_model, tuple(blocks)

    def embed(self, pixel_values: Tensor) -> Tensor:
        return self.vision.embeddings(pixel_values)

    def last_block(self, tokens: Tensor) -> Tensor:
        """A family may leave out the tokens that `pool` does not read."""
        return self.vision.encoder.layers[-1](tokens, None)

    def pool(self, tokens: Tensor) -> Tensor:
        raise NotImplementedError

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


def attend_once(query: Tensor, keys: Tensor, values: Tensor, heads: int) -> Tensor:
    """Attention of one query an image, (images or 1, 1, width), over (images, tokens, width)."""
    query, keys, values = (one.unflatten(-1, (heads, -1)).transpose(1, 2) for one in (query, keys, values))
    weights = (query * query.shape[-1] ** -0.5 @ keys.transpose(2, 3)).softmax(-1)
    return (weights @ values).transpose(1, 2).flatten(2)
