"""The image tower and a head, joined and written as ONNX."""

from pathlib import Path

import torch
from torch import Tensor, nn

from ..backbones.graphs import write_onnx
from ..backbones.tower import ImageTower
from ..heads.head import Head, ProductHead


class Graph(nn.Module):
    def __init__(self, tower: ImageTower, head: Head | ProductHead, allow_none: bool) -> None:
        super().__init__()
        self.tower, self.head, self.allow_none = tower, head, allow_none

    def forward(self, pixel_values: Tensor) -> tuple[Tensor, ...]:
        logits = self.head(features := self.tower(pixel_values))
        return self.head.probabilities(logits), *([self.head.fits_none(features, logits)] if self.allow_none else [])

    @torch.no_grad()
    def write(self, file: Path) -> None:
        side = self.tower.vision.config.image_size
        example = torch.zeros(2, 3, side, side, device=self.tower.vision.device)
        self(example)  # so that a head's own error is not wrapped in the exporter's
        write_onnx(self, example, ["probabilities", "none"][: 1 + self.allow_none], file)
