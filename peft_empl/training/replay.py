"""Replay: draws from the parts' class statistics stand in for their images."""

import tempfile
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ..adapter.combining import CONTEXT_FIELDS, Source
from ..adapter.model import Adapter
from ..adapter.naming import class_names
from ..adapter.parts import Part
from ..adapter.starting import check_base
from ..adapter.state import AdapterState
from ..adapter.views import view_of
from ..backbones import backbone_of
from ..data.features import FeatureSet, ImageEncoder
from ..data.labelled import LabelledImages
from ..heads.regression import draw_features
from ..losses.learners import coop_loss
from ..prompts.names import ClassName
from ..tuner.live import snapshot
from ..tuner.saved import SavedAdapter
from . import EMPLTrainer, EMPLTrainingArguments

DRAWS_PER_CLASS = 200
WEIGHT_STEPS = 12
WEIGHT_LEARNING_RATE = 0.3


def with_one_shape(sources: Sequence[Source]) -> list[Source]:
    """Replay needs a context only to start from. Where the parts' differ in shape, the longest serves for all."""
    longest = max((state for _, state in sources), key=lambda state: (state.contexts.shape[2], str(state.settings)))

    def reshaped(state: AdapterState) -> AdapterState:
        fields = (*CONTEXT_FIELDS, "prefix_text")
        if all(getattr(state.settings, field) == getattr(longest.settings, field) for field in fields):
            return state
        return longest.with_parts(state.parts, longest.contexts[:1].repeat(len(state.parts), 1, 1, 1))

    return [Source(name, reshaped(state)) for name, state in sources]


def on_base(state: AdapterState, base: Any, processor: Any) -> Adapter:
    check_base(backbone_of(base), *SavedAdapter.of(state).config.checked())
    adapter = Adapter(backbone_of(base), state)
    adapter.use_tokenizer(processor.tokenizer)
    return adapter


def fit_context(composite: AdapterState, base: Any, processor: Any, seed: int) -> AdapterState:
    """One plain context, trained on draws as the default recipe would train it on images."""
    if len(composite.views) > 1:
        views = ", ".join(composite.views)
        raise ValueError(f"Replay unites the classes of one view, but the parts have several: {views}.")
    ((view, classes),), adapter = composite.views.items(), on_base(composite, base, processor)
    features, labels = _draws(adapter, view, seed)
    draws = FeatureSet(features, torch.arange(len(labels)), labels, [name.label for name in classes.names])
    start = composite.with_parts([Part(None, 1.0, view, tuple(classes.names))], adapter.context().cpu()[None])
    model = SavedAdapter.of(start).attach_to(base, trainable=True)

    with tempfile.TemporaryDirectory() as folder:
        args = EMPLTrainingArguments(folder, seed=seed, class_statistics=False, use_cpu=base.device.type == "cpu")
        args = args.for_shots(composite.counts(view).mean().item())
        trainer = EMPLTrainer(model, args, train_dataset=draws, processing_class=processor)
        trainer.train()
    parts = ", ".join(str(part.name) for part in composite.parts)
    result = replace(snapshot(trainer.adapter), history={"method": "replay", "replayed_parts": parts, "seed": seed})
    model.unload()
    return result


def fit_weights(adapter: Adapter, encoder: ImageEncoder, dataset: Any, seed: int) -> list[float]:
    """The weight of each original part at which the summed context has the lowest cross-entropy."""
    state, backbone, device = adapter.state, adapter.backbone, adapter.backbone.device
    tasks: list[tuple[list[ClassName], str | None, Tensor, Tensor]] = []
    if dataset is None:
        tasks += [(known.names, view, *_draws(adapter, view, seed)) for view, known in state.views.items()]
    else:
        rows = LabelledImages.of(dataset)
        if rows.multi_label:
            raise ValueError("Automatic weights need one label an image.")
        names, data = class_names(adapter, rows.classes), rows.encode(encoder)
        tasks.append((names, view_of(state, names), data.features[:, : backbone.feature_size], data.labels))

    contexts = state.contexts.to(device)
    scores = torch.tensor(
        [-torch.inf if part.is_pool else 0.0 for part in state.parts], device=device, requires_grad=True
    )
    optimizer, tried = torch.optim.Adam([scores], WEIGHT_LEARNING_RATE), []
    for _ in range(WEIGHT_STEPS):
        loss = torch.zeros((), device=device)
        for names, view, features, labels in tasks:
            others = torch.tensor([state.separate_views and view not in (None, part.view) for part in state.parts])
            weights = scores.masked_fill(others.to(device), -torch.inf).softmax(0)
            texts = adapter.features(
                [name.token_ids for name in names], adapter.project(torch.tensordot(weights, contexts, 1))
            )
            loss = loss + coop_loss(features.to(device), texts, labels.to(device), backbone.logit_scale)
        tried.append((loss.item(), scores.softmax(0).tolist()))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    return min(tried)[1]


def _draws(adapter: Adapter, view: str, seed: int) -> tuple[Tensor, Tensor]:
    state = adapter.state
    for part in state.parts_of(view):
        if part.evidence is None or not state.counts(view)[state.places(part)].all():
            raise ValueError(f"The part {part.name!r} lacks the class statistics to replay.")
    adapter.check_fresh()
    knowledge = state.knowledge(view, pooled_only=True)
    assert knowledge is not None
    units, labels = draw_features(knowledge.statistics, DRAWS_PER_CLASS, torch.Generator().manual_seed(seed))
    # The Langevin chain's step is meant for features of the vision tower's own length.
    size = adapter.backbone.model.config.vision_config.image_size
    with torch.no_grad():
        length = adapter.backbone.image_features(torch.zeros(1, 3, size, size)).float().norm().item()
    return length * units.float(), labels
