"""Every number that a head's scores depend on, besides the statistics. An adapter saves them all.

`docs/methods.md` has the formulas, and `benchmarks/tune_head.py` compares the defaults with other values.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field

from ..backbones import TokenId
from ..bounds import Flag, Number, Share, Weight, within

Opening = Annotated[tuple[TokenId, ...], Field(max_length=1024)]
Ridge = Annotated[float, within(1e-6, 1e6)]
ClassCount = Annotated[int, within(1, 100_000)]


@dataclass(frozen=True)
class Novelty:
    """Out-of-distribution detection: the weights of three hints that an image is of no class, and their sum's limit."""

    distance_weight: Weight
    output_weight: Weight
    name_weight: Weight
    threshold: Number
    #: The logit below which a name without images does not fit either.
    name_floor: Number


@dataclass(frozen=True)
class ClassWeights:
    #: The words before a name in the frozen model's text.
    opening_ids: Opening

    # Fitted on held-out images
    statistics_weight: Annotated[float, within(0, 1000)]  # β
    usual_output: Annotated[float, within(0.01, 0.99)]  # ℓ: the statistics' output for a new image's own class
    usual_output_among: ClassCount  # the number of classes at which ℓ was measured
    prompt_weight: Annotated[float, within(0, 100)] = 0.6  # α
    centring: Share = 0.5  # κ / α
    ridge: Ridge = 0.04
    novelty: Novelty | None = None
    #: Weights that were not fitted count in a composite only where no part has any that were.
    fitted: Flag = True

    # Among the classes with images
    #: The whitened cosine's share of the statistics' output. The rest is a ridge regression's.
    cosine_share: Share = 1.0
    tuned_share: Share = 0.25

    # Between those and the names without
    tuned_share_of_new: Share = 0.0
    #: The gate is fitted on the frozen text. The tuned one favours the classes that it was trained on.
    gate_tuned_share: Share = 0.0
    gate_name_weight: Weight = 0.6
    gate_output_weight: Weight = 4.5
    gate_output_share: Share = 0.7
    gate_distance_weight: Weight = 2.5
    gate_bias: Number = 0.0

    # Distances
    spread_prior: Annotated[float, within(0, 100)] = 0.2
    #: Without `novelty`, an image fits no class if it is this far from each, in squared distances of the usual size.
    far: Weight = 1.4
    #: What each unlabelled image adds to the soft counts.
    pool_row_weight: Annotated[float, within(1e-9, 1)] = 1.0

    # One class alone
    #: False where it is instead the answer for every image, as in an adapter of one class from before filters.
    filters: Flag = True
    filter_limit: Annotated[float, within(0.01, 100)] = 1.45
    filter_name_weight: Weight = 0.06
    filter_slope: Weight = 5.5
    task: Literal["classes"] = "classes"
    reads_mean_of_trained: ClassVar[bool] = False

    @property
    def reads_frozen_text(self) -> bool:
        return min(self.tuned_share, self.tuned_share_of_new) < 1 or self.novelty is not None

    def for_bare_prompt(self) -> Self:
        """Where all that is known of the names without images is in the tuned text."""
        return replace(self, tuned_share_of_new=1.0, gate_tuned_share=1.0)

    @classmethod
    def mean(cls, every: Sequence[Self], num_classes: int) -> Self:
        """For several parts' classes together. Each counts by the classes that it was fitted on."""
        row_weight = min(one.pool_row_weight for one in every)
        every = [one for one in every if one.fitted] or every
        shares = [one.usual_output_among for one in every]
        found = [(one.novelty, share) for one, share in zip(every, shares, strict=True) if one.novelty]
        novelty = _mean([one for one, _ in found], [share for _, share in found]) if found else None
        given = {"usual_output_among": num_classes, "novelty": novelty, "pool_row_weight": row_weight}
        return _mean([one._among(num_classes) for one in every], shares, **given)

    def _among(self, num_classes: int) -> Self:
        """The regression's odds fall as the square root of the number of classes. The cosine stays as it is."""
        before, output = self.usual_output_among, self.usual_output
        if num_classes == before:
            return self
        odds = output / (1 - output) * math.sqrt(before / num_classes)
        cosine = (output - 1 / before) / (1 - 1 / before) if before > 1 else output
        by_cosine = cosine + (1 - cosine) / num_classes
        output = self.cosine_share * by_cosine + (1 - self.cosine_share) * odds / (1 + odds)
        return replace(self, usual_output=min(max(output, 0.01), 0.99), usual_output_among=num_classes)


@dataclass(frozen=True)
class TagWeights:
    opening_ids: Opening
    # In the log-odds of a tag with images
    prompt_weight: Annotated[float, within(0, 100)]
    level_weight: Annotated[float, within(-100, 100)]
    statistics_weight: Annotated[float, within(0, 1000)]
    bias: Number
    # In those of a tag that has only a name
    name_weight: Annotated[float, within(0, 100)]
    name_level_weight: Annotated[float, within(-100, 100)]
    name_bias: Number
    fitted_tags: ClassCount

    ridge: Ridge = 0.3
    tuned_share: Share = 0.5
    tuned_share_of_new: Share = 0.0
    task: Literal["tags"] = "tags"
    reads_mean_of_trained: ClassVar[bool] = True

    @property
    def reads_frozen_text(self) -> bool:
        return True

    def for_bare_prompt(self) -> Self:
        return replace(self, tuned_share_of_new=1.0)

    @classmethod
    def mean(cls, every: Sequence[Self], num_classes: int) -> Self:
        return _mean(every, [one.fitted_tags for one in every], fitted_tags=num_classes)


HeadWeights = Annotated[ClassWeights | TagWeights, Field(discriminator="task")]


def _mean(records: Sequence[Any], shares: Sequence[float], **given: Any) -> Any:
    """Of what is no number, the least stands for all, so that their order cannot matter."""

    def mean(values: list[Any]) -> Any:
        if not isinstance(values[0], float):
            return min(values)
        weighted = math.fsum(value * share for value, share in zip(values, shares, strict=True))
        return min(max(weighted / math.fsum(shares), min(values)), max(values))  # rounding must not leave the bounds

    names = [field.name for field in fields(records[0]) if field.name not in given]
    return replace(records[0], **given, **{name: mean([getattr(one, name) for one in records]) for name in names})
