"""The records of `adapter_config.json`, as types with bounds. `docs/format.md` describes them.

A file may come from a stranger, so they are checked before anything is allocated.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Annotated, Literal

from pydantic import Field

from ...backbones import SpecialTokens
from ...backbones.layers import MAX_WIDTH, POOLED, Layers
from ...bounds import Flag, Number, Weight, within
from ...heads.weights import HeadWeights, TagWeights
from ...prompts.kinds import Layout
from ...prompts.names import ClassList, ClassName, Tokens
from ...settings import MAX_CLASSES

FORMAT_VERSION = 4
MAX_PARTS, MAX_IMAGES = 1000, 10**8

Probe = Annotated[tuple[Number, ...], Field(max_length=64)]
Count = Annotated[float, within(0, MAX_IMAGES)]


@dataclass(frozen=True)
class BaseRecord:
    """Facts about the base model and its tokenizer, so that loading needs no tokenizer."""

    width: Annotated[int, within(1, MAX_WIDTH)]
    text_probe: Probe
    vision_probe: Probe | None
    special_tokens: SpecialTokens
    #: The tokenizer spells a word differently after a space, as SigLIP 2's does.
    keeps_spaces: Flag


@dataclass(frozen=True)
class StatisticsRecord:
    counts: tuple[Count, ...]
    feature_size: Annotated[int, within(1, MAX_WIDTH)]
    rank: Annotated[int, within(0, MAX_WIDTH)]
    layers: Layers
    #: For the pooled feature, and then for each of the layers.
    residuals: tuple[Count, ...]
    response: Annotated[tuple[Annotated[float, within(-1, 1)], ...], Field(max_length=1024)]
    head: HeadWeights
    images: Annotated[int, within(0, MAX_IMAGES)]
    has_image_labels: Flag = True
    tag_offsets: tuple[Number, ...] = ()
    pseudo_labels_from: str | None = None
    redundant: Flag = False

    def __post_init__(self) -> None:
        is_pool, weight = self.pseudo_labels_from is not None, self.layers.weight
        if not (is_pool or all(float(count).is_integer() and count <= self.images for count in self.counts)):
            raise ValueError("`counts` must be whole numbers, and no more than the `images`.")
        if len(self.residuals) != 1 + len(self.layers.blocks):
            raise ValueError("`residuals` must have a number for the pooled feature and for each block of `layers`.")
        if self.of_tags and (is_pool or not self.has_image_labels or len(self.tag_offsets) != len(self.counts)):
            raise ValueError("The `statistics` of tags must have each image's tags and each tag's offset.")
        # Features of length 1 scatter by less than their number.
        pooled, *others = self.residuals
        spreads = [pooled * self.feature_size, *(one * self.layers.width / weight**2 for one in others)]
        if max(spreads) > 2 * max(sum(self.counts), self.images):
            raise ValueError("`residuals` are larger than the counted images can give.")

    @property
    def of_tags(self) -> bool:
        return isinstance(self.head, TagWeights)


@dataclass(frozen=True)
class PartRecord:
    name: str | None
    weight: Weight
    view: str
    classes: tuple[ClassName, ...]
    context: Layout | None
    statistics: StatisticsRecord | None
    label_column: str | None = None

    def __post_init__(self) -> None:
        if self.statistics and not 0 < len(self.statistics.counts) == len(self.classes):
            raise ValueError("A part's `statistics` must have a count for each of its classes.")
        if len(ClassList(self.classes).names) < len(self.classes):
            raise ValueError("A part's `classes` list one class twice.")


@dataclass(frozen=True, kw_only=True, eq=False)
class AdapterRecord:
    """What an adapter holds in the very form in which it is saved."""

    base: BaseRecord
    #: For each view that has statistics.
    recipes: Mapping[str, HeadWeights] = field(default_factory=dict)
    #: The unseen names of sampled prediction.
    sampling_ids: tuple[Tokens, ...] = ()
    #: Whether each view keeps its own context.
    separate_views: Flag = False
    multi_label: Flag = False
    #: For tags by the prompt alone: the logit above which one is present.
    label_threshold: Number | None = None
    #: The precision of the image tower where none is asked for. None is the fastest that is safe.
    default_dtype: Literal["float32"] | None = None
    #: Whether an image is squeezed into the square, where the base model's processor would crop it.
    whole_images: Flag = False
    #: For the card: how the adapter was made, and entries of its header, such as `license`.
    history: Mapping[str, str | int | Number] = field(default_factory=dict)
    card_header: Mapping[str, str | list[str]] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True, eq=False)
class Records(AdapterRecord):
    format_version: Annotated[int, within(FORMAT_VERSION, FORMAT_VERSION)] = FORMAT_VERSION
    parts: Annotated[tuple[PartRecord, ...], Field(min_length=1)]
    #: The key of the tuned image tower in `tower/`.
    tower_key: Annotated[str, Field(pattern="^[0-9a-f]{32}$")] | None = None

    def __post_init__(self) -> None:
        check_size(len(self.parts), sum(len(part.classes) for part in self.parts))
        statistics, layouts = self.statistics, [part.context for part in self.parts if part.context]
        if len({one.feature_size for one in statistics}) > 1 or len({one.layers for one in statistics} - {POOLED}) > 1:
            raise ValueError("The parts' statistics describe different features.")
        if len({str(layout.must_agree) for layout in layouts}) > len({layout.kind for layout in layouts}):
            raise ValueError("The parts' contexts cannot be combined.")
        counted = {part.view for part in self.parts if part.statistics and not part.statistics.redundant}
        if set(self.recipes) != counted:
            raise ValueError("`recipes` must have an entry for each view with statistics.")
        heads = [*self.recipes.values(), *(one.head for one in statistics)]
        if any(isinstance(head, TagWeights) != self.multi_label for head in heads):
            raise ValueError("`multi_label` does not fit the adapter's statistics.")

    @property
    def statistics(self) -> list[StatisticsRecord]:
        return [part.statistics for part in self.parts if part.statistics]


@dataclass(frozen=True)
class Origin:
    """Where the base model is found, under PEFT's names."""

    base_model_name_or_path: str | None = None
    revision: str | None = None
    auto_mapping: dict[str, str] | None = None


def check_size(num_parts: int, num_classes: int) -> None:
    if num_parts > MAX_PARTS or num_classes > MAX_CLASSES:
        raise ValueError(f"An adapter may have at most {MAX_PARTS:,} parts and {MAX_CLASSES:,} classes.")
