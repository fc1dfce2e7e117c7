"""The features that class statistics describe: the pooled one, and those of some earlier layers."""

from dataclasses import dataclass
from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor
from transformers import PreTrainedConfig

from ..bounds import within
from ..numerics import unit

MAX_WIDTH = 16_384
LAYER_WEIGHT = 0.8


@dataclass(frozen=True, order=True)
class Layers:
    """A raw feature is the pooled one followed by the mean token after each of these blocks of the vision tower."""

    blocks: Annotated[tuple[Annotated[int, within(1, 1000)], ...], Field(max_length=8)] = ()
    width: Annotated[int, within(0, MAX_WIDTH)] = 0
    #: The length of each block's feature, beside the pooled one's 1.
    weight: Annotated[float, within(0, 4)] = 0.0

    def __post_init__(self) -> None:
        are_rising = list(self.blocks) == sorted(set(self.blocks))
        if not are_rising or len({not self.blocks, not self.width, self.weight < 0.01}) > 1:
            raise ValueError("`layers` must have rising `blocks`, a `width` and a `weight`, or none of them.")

    @classmethod
    def of_model(cls, config: PreTrainedConfig) -> "Layers":
        """Half and three quarters of the way up its vision tower."""
        depth, width = config.vision_config.num_hidden_layers, config.vision_config.hidden_size
        return cls(tuple(sorted({max(depth // 2, 1), max(3 * depth // 4, 1)})), width, LAYER_WEIGHT)

    @property
    def size(self) -> int:
        return len(self.blocks) * self.width

    def block_sizes(self, pooled_size: int) -> list[int]:
        return [pooled_size, *[self.width] * len(self.blocks)]

    def scaled(self, features: Tensor, pooled_size: int) -> Tensor:
        """Raw features with each block at its length. Columns beyond these layers' are dropped."""
        pooled, *earlier = features[:, : pooled_size + self.size].split(self.block_sizes(pooled_size), 1)
        return torch.cat([unit(pooled), *(self.weight * unit(block) for block in earlier)], 1)


POOLED = Layers()
