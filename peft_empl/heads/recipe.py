"""Every number that a head's scores depend on, besides the statistics. An adapter saves them all.

`docs/methods.md` has the formulas, and `benchmarks/tune_head.py` compares the defaults with other values.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from typing import Annotated, Any

from pydantic import Field
from torch import Tensor

from ..backbones import TokenId
from ..bounds import Number, Share, Weight, within


@dataclass(frozen=True)
class Novelty:
    """ "None of these": the weights of three signs that an image is of no trained class, and their sum's limit."""

    distance_weight: Weight
    output_weight: Weight
    name_weight: Weight
    threshold: Number
    #: The logit below which a name without images does not fit either.
    name_floor: Number


@dataclass(frozen=True)
class Recipe:
    #: The words before a name in the frozen model's text.
    opening_ids: Annotated[tuple[TokenId, ...], Field(max_length=1024)]

    # Fitted on left-out images
    prompt_weight: Annotated[float, within(0, 100)]  # α
    statistics_weight: Annotated[float, within(0, 1000)]  # β
    usual_output: Annotated[float, within(0.01, 0.99)]  # ℓ: the regression's output for a new image's own class
    usual_output_among: Annotated[int, within(1, 100_000)]  # the number of classes at which ℓ was measured
    novelty: Novelty | None

    # Among the classes with images
    ridge: Annotated[float, within(1e-6, 1e6)] = 0.04
    centring: Share = 0.7
    tuned_share: Share = 0.5

    # Between those and the names without
    tuned_share_of_new: Share = 0.0
    gate_name_weight: Weight = 0.6
    gate_output_weight: Weight = 4.5
    gate_output_share: Share = 0.7
    gate_distance_weight: Weight = 2.5

    # Distances
    spread_prior: Annotated[float, within(0, 100)] = 0.2
    #: Without `novelty`, an image fits no class if it is this far from each, in squared distances of the usual size.
    far: Weight = 1.4
    #: What each unlabelled image adds to the soft counts.
    pool_row_weight: Annotated[float, within(1e-9, 1)] = 1.0

    @property
    def reads_frozen_text(self) -> bool:
        return min(self.tuned_share, self.tuned_share_of_new) < 1 or self.novelty is not None


def format_1_recipe(counts: Tensor, names_are_codes: bool) -> Recipe:
    """The head of format 1, whose weights follow from the counts. Released adapters depend on each number here."""
    shots = harmonic_mean(counts)
    return Recipe(
        opening_ids=(),
        prompt_weight=min(max(2 / shots**0.5, 0.5), 1.0),
        statistics_weight=12.0 if names_are_codes else min(3 * shots ** (1 / 3), 12.0),
        usual_output=0.5,
        usual_output_among=1,
        novelty=None,
        ridge=0.04,
        centring=0.0,
        tuned_share=1.0,
        tuned_share_of_new=1.0,
        gate_name_weight=1.0,
        gate_output_weight=0.0,
        gate_output_share=0.0,
        gate_distance_weight=0.0,
        spread_prior=0.0,
        far=1.4,
    )


def mean_recipe(recipes: Sequence[Recipe], num_classes: int) -> Recipe:
    """The recipe for several parts' classes together. Each counts by the classes that it was fitted on."""
    weights = [recipe.usual_output_among for recipe in recipes]
    recipes = [_among(recipe, num_classes) for recipe in recipes]
    fitted = [(recipe.novelty, weight) for recipe, weight in zip(recipes, weights, strict=True) if recipe.novelty]
    novelty = _mean([one for one, _ in fitted], [weight for _, weight in fitted]) if fitted else None
    opening = min(recipe.opening_ids for recipe in recipes)
    return _mean(recipes, weights, opening_ids=opening, usual_output_among=num_classes, novelty=novelty)


def harmonic_mean(counts: Tensor) -> float:
    """Of the classes that have images. The smallest classes hold the most error."""
    return 1 / (1 / counts[counts > 0]).mean().item()


def _among(recipe: Recipe, num_classes: int) -> Recipe:
    """The odds of the usual output fall as the square root of the number of classes."""
    if num_classes == recipe.usual_output_among:
        return recipe
    odds = recipe.usual_output / (1 - recipe.usual_output) * math.sqrt(recipe.usual_output_among / num_classes)
    return replace(recipe, usual_output=min(max(odds / (1 + odds), 0.01), 0.99), usual_output_among=num_classes)


def _mean(records: Sequence[Any], weights: Sequence[float], **given: Any) -> Any:
    def mean(values: list[float]) -> float:
        weighted = math.fsum(value * weight for value, weight in zip(values, weights, strict=True))
        return min(max(weighted / math.fsum(weights), min(values)), max(values))  # rounding must not leave the bounds

    names = [field.name for field in fields(records[0]) if field.name not in given]
    return replace(records[0], **given, **{name: mean([getattr(one, name) for one in records]) for name in names})
