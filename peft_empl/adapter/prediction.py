"""An adapter's head for a list of names: it finds the names' classes and text features, and calls `build_head`."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ..backbones import TokenIds
from ..backbones.loading import ZERO_SHOT_TEXT, tokenize
from ..heads.head import Head, NameFeatures, ProductHead, build_head
from ..prompts.names import ClassName
from ..settings import MAX_SAMPLES
from .model import Adapter
from .naming import read_alike
from .sampling import SampledLogits
from .views import split_pairs, view_of


@dataclass(frozen=True)
class Scoring:
    """How to score."""

    prompt_only: bool = False
    #: None: as the adapter's settings say.
    samples: int | None = None
    view: str | None = None
    #: The images' features lack the earlier layers.
    pooled_only: bool = False
    #: Encode the tuned text anew, so that a gradient can reach the context.
    differentiable: bool = False

    def __post_init__(self) -> None:
        if self.samples is not None and (isinstance(self.samples, bool) or self.samples not in range(MAX_SAMPLES + 1)):
            raise ValueError(f"`samples` must be a whole number from 0 to {MAX_SAMPLES:,}, not {self.samples!r}.")


def head_of(
    adapter: Adapter, names: Sequence[ClassName], scoring: Scoring, tuned: Tensor | None = None
) -> Head | ProductHead:
    """`tuned`, (names, size), spares the text pass where the caller has made it."""
    state = adapter.state
    if scoring.view is None and (pairs := split_pairs(state, names)):
        heads = [view_head(adapter, known.names, replace(scoring, view=view)) for view, known in state.views.items()]
        return ProductHead([name.label for name in names], heads, torch.tensor(pairs).T)
    return view_head(adapter, names, scoring, tuned)


def view_head(adapter: Adapter, names: Sequence[ClassName], scoring: Scoring, tuned: Tensor | None = None) -> Head:
    state, backbone, tokens = adapter.state, adapter.backbone, [name.token_ids for name in names]
    own_view = view_of(state, names) if scoring.view is None else state.parts_of(scoring.view)[0].view
    view, context = own_view or min(state.views), adapter.context(own_view if state.separate_views else None)
    samples = state.settings.prediction_samples if scoring.samples is None else scoring.samples

    knowledge, rows = (
        None if scoring.prompt_only else state.knowledge(view, scoring.pooled_only),
        state.views[view].find(names),
    )
    counts = knowledge.statistics.counts.tolist() if knowledge else []
    with_images = [bool(counts and row is not None and counts[row]) for row in rows]
    check_distinct(names, with_images)
    if any(with_images):
        adapter.check_fresh()
    if knowledge and samples and knowledge.recipe.tuned_share_of_new < 1:  # sampling is of the prompt, for every name
        knowledge = replace(knowledge, recipe=replace(knowledge.recipe, tuned_share_of_new=1.0))

    recipe = knowledge.recipe if knowledge else None
    frozen = adapter.frozen_features(tokens, recipe.opening_ids) if recipe and recipe.reads_frozen_text else None
    if tuned is None and scoring.differentiable:
        tuned = adapter.features(tokens, context).mean(1)
    elif tuned is None and recipe and frozen is not None:
        counts_for_nothing = not (any(with_images) or recipe.tuned_share_of_new)
        tuned = frozen if counts_for_nothing or adapter.spells(context, recipe.opening_ids) else None
    tuned = adapter.tuned_features(tokens, context) if tuned is None else tuned

    texts = NameFeatures(tuned, tuned if frozen is None else frozen, backbone.logit_scale, backbone.logit_bias)
    threshold = (state.label_threshold or 0.0) if state.multi_label else None
    head = build_head([name.label for name in names], texts, knowledge, rows, threshold)
    if samples:
        head.sampled = SampledLogits(adapter, tokens, context, samples)
    return head


def has_pooled_only(adapter: Adapter, features: Tensor) -> bool:
    """Whether raw image features lack the earlier layers."""
    size = adapter.backbone.feature_size
    if features.ndim != 2 or features.shape[1] not in (size, size + adapter.layers.size):
        raise ValueError(f"Image features must have the shape (images, {size}), not {tuple(features.shape)}.")
    return features.shape[1] == size


def zero_shot_head(adapter: Adapter, names: Sequence[ClassName]) -> Head:
    """The base model's, for "a photo of a NAME"."""
    texts = adapter.frozen_features([name.token_ids for name in names], zero_shot_opening(adapter))
    features = NameFeatures(texts, texts, adapter.backbone.logit_scale, adapter.backbone.logit_bias)
    return build_head([name.label for name in names], features)


def zero_shot_opening(adapter: Adapter) -> TokenIds:
    return tokenize(adapter.tokenizer, [ZERO_SHOT_TEXT], opening=True)[0]


def check_distinct(names: Sequence[ClassName], with_images: Sequence[bool]) -> None:
    """Only their images can tell apart two names of the same tokens."""
    first: dict[TokenIds, int] = {}
    for index, name in enumerate(names):
        earlier = first.setdefault(name.token_ids, index)
        if earlier != index and name.label and not (with_images[earlier] and with_images[index]):
            raise read_alike(names[earlier], name)


def warn_of_ties(adapter: Adapter, names: Sequence[ClassName]) -> None:
    """For names that are known by their tokens alone."""
    for classes in adapter.state.views.values():
        if alike := next((same for name in names if len(same := classes.by_tokens.get(name.token_ids, [])) > 1), None):
            labels = " and ".join(repr(classes.names[index].label) for index in alike)
            warnings.warn(f"{labels} have the same token ids; only `PromptClassifier` tells them apart.", stacklevel=2)
