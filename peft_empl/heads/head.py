"""The one scoring path: raw image features in, a logit for each name out."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from ..numerics import precise, unit


@dataclass(frozen=True)
class NameFeatures:
    """The names' text features, each (names, size), and how the base model turns a cosine into a logit."""

    tuned: Tensor
    frozen: Tensor
    scale: float
    bias: float
    #: (size,): of the frozen features of all the classes with images, whether or not they are among the names.
    mean_of_trained: Tensor | None = None

    def mixed(self, tuned_share: float) -> Tensor:
        return self.frozen + tuned_share * (self.tuned - self.frozen)


class Head(nn.Module):
    """Scores among fixed names by the prompt alone. It holds no tower, cache or config."""

    #: Whether "none of these" is an answer without being asked for.
    answers_none = False
    tuned: Tensor
    frozen: Tensor

    def __init__(self, names: Sequence[str], texts: NameFeatures) -> None:
        super().__init__()
        self.names, self.scale, self.bias = list(names), texts.scale, texts.bias
        self.register_buffer("tuned", texts.tuned)
        self.register_buffer("frozen", texts.frozen)
        #: EMPL's sampled prediction, in place of the tuned text's logits. It alone runs a tower.
        self.sampled: Callable[[Tensor], Tensor] | None = None

    def forward(self, features: Tensor, left_out: Tensor | None = None) -> Tensor:
        """(images, names), from raw image features.

        For training images, `left_out` holds the regression's outputs as they would be without them, (images, names).
        """
        with torch.autocast(features.device.type, enabled=False):
            features = precise(features).to(self.tuned.dtype)
            frozen, pooled = self.logits_by(self.frozen, features), features[:, : self.tuned.shape[1]]
            tuned = self.logits_by(self.tuned, features) if self.sampled is None else self.sampled(pooled) + self.bias
            return self.combine(features, frozen, tuned, left_out)

    def combine(self, features: Tensor, frozen: Tensor, tuned: Tensor, left_out: Tensor | None) -> Tensor:
        """The scores, given the logits of the frozen and the tuned text."""
        return tuned

    def logits_by(self, texts: Tensor, features: Tensor) -> Tensor:
        return self.scale * unit(features[:, : texts.shape[1]]) @ texts.T + self.bias

    def probabilities(self, logits: Tensor) -> Tensor:
        return logits.softmax(-1)

    def fits_none(self, features: Tensor, logits: Tensor) -> Tensor:
        """Whether each image is unlike every trained class, and is not claimed by a name without images."""
        raise ValueError('The answer "none of these" needs class statistics, and none of these classes has any.')

    def keep(self, **tensors: Tensor) -> None:
        """As buffers beside the texts. They are narrowed on the CPU: Apple's GPUs have no float64."""
        for name, tensor in tensors.items():
            narrowed = tensor.to(self.tuned.dtype) if tensor.is_floating_point() else tensor
            self.register_buffer(name, narrowed.to(device=self.tuned.device))


class ProductHead(nn.Module):
    """Scores pairs of views, such as "red shoe": a pair's log-probability is the sum of its views'."""

    answers_none = False
    indices: Tensor

    def __init__(self, names: Sequence[str], views: Sequence[Head], indices: Tensor) -> None:
        """`indices` is (views, names): each name's class within each view."""
        super().__init__()
        self.names, self.views, self.probabilities = list(names), nn.ModuleList(views), views[0].probabilities
        self.register_buffer("indices", indices.to(views[0].tuned.device))

    def forward(self, features: Tensor) -> Tensor:
        pairs = zip(self.views, self.indices, strict=True)
        return torch.stack([view(features).log_softmax(1)[:, index] for view, index in pairs]).sum(0)

    def fits_none(self, features: Tensor, logits: Tensor) -> Tensor:
        views = [view for view in self.views if isinstance(view, Head)]
        return torch.stack([view.fits_none(features, view(features)) for view in views]).any(0)
