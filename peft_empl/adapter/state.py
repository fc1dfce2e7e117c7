"""All that an adapter knows."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor

from ..backbones import SpecialTokens, TokenId, TokenIds
from ..backbones.layers import MAX_WIDTH, POOLED, Layers
from ..bounds import Flag, Number, within
from ..heads.head import Knowledge
from ..heads.recipe import Recipe, format_1_recipe, mean_recipe
from ..heads.statistics import merge
from ..prompts.names import ClassList, are_codes
from ..settings import MAX_CLASSES, Settings
from .parts import Evidence, Part

MAX_PARTS = 1000
Probe = Annotated[tuple[Number, ...], Field(max_length=64)]


@dataclass(frozen=True)
class BaseRecord:
    """Facts about the base model and its tokenizer, so that loading needs no tokenizer."""

    width: Annotated[int, within(1, MAX_WIDTH)]
    vocab_size: Annotated[int, within(1, 2**24)]
    text_probe: Probe
    vision_probe: Probe | None
    projector_rank: Annotated[int, within(1, MAX_WIDTH)] | None
    special_tokens: SpecialTokens
    #: The tokenizer spells a word differently after a space, as SigLIP 2's does.
    keeps_spaces: Flag
    prefix_ids: tuple[TokenId, ...]
    init_ids: tuple[TokenId, ...]


@dataclass(frozen=True)
class Origin:
    """Where the base model is found, under PEFT's names."""

    base_model_name_or_path: str | None = None
    revision: str | None = None
    auto_mapping: dict[str, str] | None = None


@dataclass(frozen=True, eq=False)
class AdapterState:
    settings: Settings
    origin: Origin
    base: BaseRecord
    parts: tuple[Part, ...]
    contexts: Tensor  # (parts, prompts, tokens, width)
    #: For each view that has statistics. `with_parts` keeps them in step with the parts.
    recipes: Mapping[str, Recipe] = field(default_factory=dict)
    #: The unseen names of sampled prediction.
    sampling_ids: tuple[TokenIds, ...] = ()
    #: Whether each view keeps its own context.
    separate_views: bool = False
    multi_label: bool = False
    label_threshold: float | None = None
    #: How the adapter was made, for its card.
    history: Mapping[str, str | int | float] = field(default_factory=dict)

    @cached_property
    def views(self) -> dict[str, ClassList]:
        views = dict.fromkeys(part.view for part in self.parts)
        return {view: ClassList(name for part in self.parts_of(view) for name in part.classes) for view in views}

    def parts_of(self, view: str) -> list[Part]:
        if not (parts := [part for part in self.parts if part.view == view]):
            raise ValueError(f"The adapter has no view {view!r}; it has {', '.join(map(repr, self.views))}.")
        return parts

    @property
    def evidence(self) -> list[Evidence]:
        return [part.evidence for part in self.parts if part.evidence]

    @property
    def layers(self) -> Layers:
        """The earlier layers that some part's statistics describe."""
        return max((evidence.layers for evidence in self.evidence), default=POOLED)

    @property
    def image_ids(self) -> Tensor:
        return torch.cat([torch.empty(0, dtype=torch.long), *(evidence.image_ids for evidence in self.evidence)])

    def counts(self, view: str) -> Tensor:
        """The labelled images of each class."""
        counts = torch.zeros(len(self.views[view].names), dtype=torch.float64)
        for part in self.parts_of(view):
            if not part.is_pool:
                counts.index_add_(0, self.places(part), part.counts)
        return counts

    def places(self, part: Part) -> Tensor:
        """The index of each of the part's classes in its view."""
        return torch.tensor([self.views[part.view].index(name) for name in part.classes], dtype=torch.long)

    def knowledge(self, view: str, pooled_only: bool = False) -> Knowledge | None:
        """The statistics of a view's parts together, with a row for each of its classes."""
        if view in self.recipes and (view, pooled_only) not in self._knowledge:
            with torch.inference_mode(False):  # a later call may want gradients
                self._knowledge[view, pooled_only] = self._merged(view, pooled_only)
        return self._knowledge.get((view, pooled_only))

    def _merged(self, view: str, pooled_only: bool) -> Knowledge:
        evidence = {part: part.evidence for part in self.parts_of(view) if part.evidence}
        layers = POOLED if pooled_only else min(one.layers for one in evidence.values())
        pieces = {part: one.statistics.first(one.pooled_size + layers.size) for part, one in evidence.items()}
        places, count = [self.places(part) for part in pieces], len(self.views[view].names)
        labelled = None
        if any(part.is_pool for part in pieces):
            without_pool = [one.scaled(0.0) if part.is_pool else one for part, one in pieces.items()]
            recipe = self.without_pool(view).recipes.get(view, self.recipes[view])
            labelled = Knowledge(merge(without_pool, places, count), layers, recipe)
        return Knowledge(merge(list(pieces.values()), places, count), layers, self.recipes[view], labelled)

    def without_pool(self, view: str) -> "AdapterState":
        kept = [index for index, part in enumerate(self.parts) if not (part.view == view and part.is_pool)]
        return (
            self
            if len(kept) == len(self.parts)
            else self.with_parts([self.parts[index] for index in kept], self.contexts[kept])
        )

    @cached_property
    def _knowledge(self) -> dict[tuple[str, bool], Knowledge]:
        return {}

    def with_parts(self, parts: Sequence[Part], contexts: Tensor | None = None) -> "AdapterState":
        check_size(len(parts), sum(len(part.classes) for part in parts))
        state = replace(self, parts=tuple(parts), contexts=self.contexts if contexts is None else contexts)
        return replace(state, recipes={view: recipe for view in state.views if (recipe := state._recipe_of(view))})

    def _recipe_of(self, view: str) -> Recipe | None:
        parts = self.parts_of(view)
        if not any(part.evidence for part in parts):
            return None
        # A pool's recipe stands for the parts whose classes it covers, and a part without images has fitted nothing.
        pooled = {name.identity for part in parts if part.is_pool for name in part.classes}
        fitted = [
            part
            for part in parts
            if part.is_pool or (part.counts.any() and not pooled >= {name.identity for name in part.classes})
        ]
        if not (
            recipes := [part.evidence.recipe for part in fitted or parts if part.evidence and part.evidence.recipe]
        ):
            return format_1_recipe(self.counts(view), are_codes(self.views[view].names))
        with_images = {index for part in parts for index in self.places(part)[part.counts > 0].tolist()}
        recipe = mean_recipe(recipes, max(len(with_images), 1))
        recipe = replace(recipe, pool_row_weight=min(one.pool_row_weight for one in recipes))
        # All that a bare prompt has learned of its classes is in the tuned text.
        return replace(recipe, tuned_share_of_new=1.0) if any(part.evidence is None for part in parts) else recipe


def check_size(num_parts: int, num_classes: int) -> None:
    if num_parts > MAX_PARTS or num_classes > MAX_CLASSES:
        raise ValueError(f"An adapter may have at most {MAX_PARTS:,} parts and {MAX_CLASSES:,} classes.")
