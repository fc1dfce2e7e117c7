"""One class is a filter: it has no rival, so an image is of that class or of none. See `docs/search.md`."""

import math

from torch import Tensor

from .classes import ClassHead
from .head import Head, NameFeatures, ProductHead
from .tags import TagHead

#: At so many images, the log-odds are half as steep as with very many.
HALF_SURE_AT = 1.5


class FilterHead(Head):
    """Its one logit is the log-odds of the class. It reads the class's mean and spread, and its frozen text."""

    answers_none = True
    prototype: Tensor

    def __init__(self, among: ClassHead) -> None:
        """From the head of one class that has images."""
        super().__init__(among.names, NameFeatures(among.frozen, among.frozen, among.scale, among.bias))
        self.weights, self.layers, self.usual_distance = among.weights, among.layers, among.usual_distances.item()
        self.keep(prototype=among.prototypes[0])
        self.usual_logit = self.scale * (self.frozen[0] @ self.prototype[: self.frozen.shape[1]]).item() + self.bias
        self.slope = self.weights.filter_slope * (count := among.counts.item()) / (count + HALF_SURE_AT)

    def combine(self, features: Tensor, frozen: Tensor, tuned: Tensor) -> Tensor:
        offsets = self.layers.scaled(features, self.frozen.shape[1]) - self.prototype
        distance = (offsets.square().sum(1, keepdim=True) / self.usual_distance).clamp(min=1e-2)
        # The name can only count against an image, so one that says nothing lets no stranger in.
        shortfall = self.weights.filter_name_weight * (self.usual_logit - frozen).clamp(min=0)
        return self.slope * (math.log(self.weights.filter_limit) - distance.log() - shortfall)

    def probabilities(self, logits: Tensor) -> Tensor:
        return logits.sigmoid()

    def novelty(self, features: Tensor) -> Tensor:
        return -self(features)[:, 0]

    def fits_none(self, features: Tensor, logits: Tensor) -> Tensor:
        return logits[:, 0] < 0


def as_filter(head: Head | ProductHead) -> FilterHead | None:
    """The filter that this head stands for, if it is of one class with labelled images."""
    if not isinstance(head, ClassHead) or len(head.names) > 1 or not head.weights.filters:
        return None
    head = head.labelled or head  # a pool may hold images of no class
    return FilterHead(head) if len(head.columns) and (head.knows_spread or head.weights.spread_prior) else None


def answering(head: Head | ProductHead) -> Head | ProductHead:
    """The head whose answers a user gets. A softmax over one name would give 1 for every image."""
    if len(head.names) > 1 or isinstance(head, TagHead):
        return head
    if isinstance(head, ClassHead) and len(head.columns) and not head.weights.filters:
        return head
    if (found := as_filter(head)) is None:
        raise ValueError(
            f"The one name {head.names[0]!r} would be the answer for every image, as it has no class statistics of "
            "its own to filter by. Give two names or more, or rank the images by it with `search`."
        )
    return found
