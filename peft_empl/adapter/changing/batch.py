"""Labelled images on their way into an adapter's statistics."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

from torch import Tensor

from ...backbones import TokenIds
from ...backbones.layers import Layers
from ...heads.head import NameFeatures
from ...prompts.names import ClassName
from ..adapter import Adapter
from ..model import AdaptedModel
from ..parts import Part
from .combining import ADDED, free_name

ROWS_AT_ONCE = 2048
TUNED_SHARE_OF_NEW = 0.5


@dataclass(frozen=True)
class Outcome:
    """What became of the images."""

    added: int
    relabelled: int
    known: int

    def __str__(self) -> str:
        moved = f"; relabelled {self.relabelled}" if self.relabelled else ""
        return f"Added {self.added} images{moved}; {self.known} were already counted."


@dataclass(frozen=True)
class Batch:
    model: AdaptedModel
    view: str
    names: Sequence[ClassName]
    #: Raw, of all the given images; `rows` picks from them, so that they are never copied whole.
    features: Tensor
    layers: Layers
    rows: Tensor
    labels: Tensor
    ids: Tensor

    def __len__(self) -> int:
        return len(self.rows)

    def select(self, rows: Tensor) -> "Batch":
        return replace(self, rows=self.rows[rows], labels=self.labels[rows], ids=self.ids[rows])

    def by_id(self) -> "Batch":
        return self.select(self.ids.argsort())

    @property
    def all_features(self) -> Tensor:
        return self.features if len(self) == len(self.features) else self.features[self.rows]

    @property
    def block_sizes(self) -> list[int]:
        return self.layers.block_sizes(self.model.backbone.feature_size)

    def chunks(self) -> Iterator[tuple[Tensor, Tensor]]:
        """Features as statistics describe them, with their labels."""
        for rows, labels in zip(self.rows.split(ROWS_AT_ONCE), self.labels.split(ROWS_AT_ONCE), strict=True):
            yield self.layers.scaled(self.features[rows].double(), self.block_sizes[0]), labels

    def frozen_text(self) -> tuple[NameFeatures, TokenIds]:
        """The names' features with no context, and the words before them."""
        opening = self.model.frozen_opening(self.view)
        frozen = self.model.frozen_features(self.names, opening, own=True)
        if not frozen.isfinite().all():
            raise FloatingPointError("The base model gives features that are not finite; load it in float32.")
        return self.model.name_features(frozen, frozen), opening

    @property
    def tuned_share(self) -> float:
        """The tuned text's say in a new name. It has one only if the anchor loss holds it near the frozen text."""
        is_held = self.model.adapter.settings.anchor_weight and self.model.context(self.view).started_from_words
        return TUNED_SHARE_OF_NEW if is_held else 0.0


def own_parts(adapter: Adapter, view: str, fits: Callable[[Part], bool] = bool) -> tuple[list[Part], Part]:
    """The adapter's parts, and the one among them that takes what is new to a view.

    In a composite that is a part of its own, so that it stays when another is removed.
    """
    name = ADDED if len(adapter.views) == 1 else f"{ADDED}-{view}"
    for part in adapter.parts_of(view):
        if (part.name is None or (part.context is None and part.name.startswith(ADDED))) and fits(part):
            return list(adapter.parts), part
    return [*adapter.parts, own := Part(free_name(name, adapter.parts), view)], own
