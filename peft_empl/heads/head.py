"""The one scoring path: raw image features in, a logit for each name out."""

from collections.abc import Callable, Mapping, Sequence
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

    def forward(self, features: Tensor) -> Tensor:
        """(images, names), from raw image features."""
        with torch.autocast(features.device.type, enabled=False):
            features = precise(features).to(self.tuned.dtype)
            frozen, pooled = self.logits_by(self.frozen, features), features[:, : self.tuned.shape[1]]
            tuned = self.logits_by(self.tuned, features) if self.sampled is None else self.sampled(pooled) + self.bias
            return self.combine(features, frozen, tuned)

    def combine(self, features: Tensor, frozen: Tensor, tuned: Tensor) -> Tensor:
        """The scores, given the logits of the frozen and the tuned text."""
        return tuned

    def logits_by(self, texts: Tensor, features: Tensor) -> Tensor:
        return self.scale * unit(features[:, : texts.shape[1]]) @ texts.T + self.bias

    def probabilities(self, logits: Tensor) -> Tensor:
        return logits.softmax(-1)

    def novelty(self, features: Tensor) -> Tensor | None:
        """Higher the less an image is like every trained class, and above 0 for "none of these". None: unknown."""
        return None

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
    #: The names that are pairs, and (views, pairs): each one's class within each view.
    columns: Tensor
    indices: Tensor

    def __init__(
        self, names: Sequence[str], views: Sequence[Head], pairs: Mapping[int, Sequence[int]], by_name: Head | None
    ) -> None:
        """Where some names are no pairs, `by_name` scores them, and says what share all the pairs get together."""
        super().__init__()
        self.names, self.views, self.by_name = list(names), nn.ModuleList(views), by_name
        self.probabilities, device = views[0].probabilities, views[0].tuned.device
        self.register_buffer("columns", torch.tensor(list(pairs), device=device))
        self.register_buffer("indices", torch.tensor(list(pairs.values()), device=device).T)

    def forward(self, features: Tensor) -> Tensor:
        by_view = zip(self.views, self.indices, strict=True)
        pairs = torch.stack([view(features).log_softmax(1)[:, index] for view, index in by_view]).sum(0)
        if self.by_name is None:
            return pairs
        logits = self.by_name(features)
        level = logits[:, self.columns].logsumexp(1, keepdim=True)
        return logits.index_copy(1, self.columns, pairs.log_softmax(1) + level)

    def novelty(self, features: Tensor) -> Tensor | None:
        every = [view.novelty(features) for view in self.views if isinstance(view, Head)]
        known = [one for one in every if one is not None]
        return torch.stack(known).amax(0) if len(known) == len(every) else None

    def fits_none(self, features: Tensor, logits: Tensor) -> Tensor:
        views = [view for view in self.views if isinstance(view, Head)]
        pair_wins = (logits.argmax(1)[:, None] == self.columns).any(1)
        return pair_wins & torch.stack([view.fits_none(features, view(features)) for view in views]).any(0)
