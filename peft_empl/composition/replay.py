"""Replay: draws from the parts' class statistics stand in for their images."""

import copy
import tempfile
from collections.abc import Sequence
from typing import Any

import torch
from datasets import Dataset
from torch import Tensor

from ..adapter.combining import CONTEXT_FIELDS, Source
from ..adapter.prompts import Adapter, active_adapter
from ..adapter.records import classes_by_view
from ..adapter.statistics import check_fresh, merged_statistics
from ..adapter.views import names_by_view, view_of
from ..algebra.discriminant import draw_features
from ..backbones import TokenIds
from ..data.features import Encoded
from ..data.labelled import LabelledImages
from ..data.names import class_records
from ..hub.saved import SavedAdapter
from ..inference import PromptClassifier
from ..objectives.learners import coop_loss
from ..training import EMPLTrainer, EMPLTrainingArguments

DRAWS_PER_CLASS = 200
WEIGHT_STEPS = 12
WEIGHT_LEARNING_RATE = 0.3


def with_one_shape(sources: Sequence[Source]) -> list[Source]:
    """Replay needs a context only to start from. Where the parts' differ in shape, the longest serves for all."""
    longest = max(sources, key=lambda source: source.config.num_virtual_tokens or 0)
    reshaped = []
    for name, config, tensors in sources:
        fields = (*CONTEXT_FIELDS, "prefix_text")
        if any(getattr(config, field) != getattr(longest.config, field) for field in fields):
            parts, config = config.parts, copy.copy(longest.config)
            config.parts = parts
            tensors = {**tensors, "empl_context": longest.tensors["empl_context"][:1].repeat(len(parts), 1, 1, 1)}
        reshaped.append(Source(name, config, tensors))
    return reshaped


def fit_context(composite: SavedAdapter, base: Any, processor: Any, seed: int) -> SavedAdapter:
    """One plain context, trained on draws as the default recipe would train it on images."""
    views = classes_by_view(composite.config.parts)
    if len(views) > 1:
        raise ValueError(f"Replay unites the classes of one view, but the parts have several: {', '.join(views)}.")
    ((view, classes),) = views.items()
    model = composite.attach_to(base)
    features, labels = _draws(active_adapter(model), view, seed)
    start = active_adapter(model).context().detach().cpu()
    model.unload()

    config = copy.deepcopy(composite.config)
    names = [str(part["name"]) for part in config.parts]
    shots = sum(sum(record["counts"]) for part in config.parts if (record := part["statistics"])) / len(classes)
    config.parts = [{"name": None, "weight": 1.0, "view": view, "classes": classes, "statistics": None}]
    model = SavedAdapter(config, {"empl_context": start[None]}).attach_to(base, trainable=True)

    class ReplayTrainer(EMPLTrainer):
        def encode(self, data: LabelledImages) -> Encoded:
            return Encoded(features, torch.arange(len(features)))

    data = LabelledImages(Dataset.from_dict({}), [record["label"] for record in classes], labels, labels)
    with tempfile.TemporaryDirectory() as folder:
        args = EMPLTrainingArguments(folder, seed=seed, class_statistics=False, use_cpu=base.device.type == "cpu")
        ReplayTrainer(model, args.for_shots(shots), train_dataset=data, processing_class=processor).train()
    result = SavedAdapter.of_model(model)
    result.recipe = {"method": "replay", "replayed_parts": ", ".join(names), "seed": seed}
    model.unload()
    return result


def fit_weights(composite: SavedAdapter, base: Any, processor: Any, dataset: Any, seed: int) -> list[float]:
    """The weight of each original part at which the summed context has the lowest cross-entropy."""
    model = composite.attach_to(base)
    adapter, config = active_adapter(model), composite.config
    tasks: list[tuple[list[TokenIds], Tensor, Tensor]] = []
    if dataset is None:
        tasks += [(names, *_draws(adapter, view, seed)) for view, names in names_by_view(config).items()]
    else:
        data = LabelledImages.of(dataset)
        if data.multi_label:
            raise ValueError("Automatic weights need one label an image.")
        names = [
            tuple(record["token_ids"]) for record in class_records(processor.tokenizer, data.classes, adapter.room)
        ]
        tasks.append(
            (names, PromptClassifier(model, processor).encoder.encode_cached(data.images).features, data.labels)
        )

    contexts, device = adapter.tensors["empl_context"].detach(), adapter.backbone.device
    scores = torch.zeros(len(contexts), device=device, requires_grad=True)
    optimizer, tried = torch.optim.Adam([scores], WEIGHT_LEARNING_RATE), []
    for _ in range(WEIGHT_STEPS):
        loss = torch.zeros((), device=device)
        for names, features, labels in tasks:
            view = view_of(config, names)
            others = torch.tensor([view not in (None, part["view"]) for part in config.parts], device=device)
            context = adapter.project(torch.tensordot(scores.masked_fill(others, -torch.inf).softmax(0), contexts, 1))
            texts = adapter.features(names, context)
            loss = loss + coop_loss(features.to(device), texts, labels.to(device), adapter.backbone.logit_scale)
        tried.append((loss.item(), scores.softmax(0).tolist()))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    model.unload()
    return min(tried)[1]


def _draws(adapter: Adapter, view: str, seed: int) -> tuple[Tensor, Tensor]:
    for part in adapter.config.parts:
        if not part["statistics"] or not all(part["statistics"]["counts"]):
            raise ValueError(f"The part {part['name']!r} lacks the class statistics to replay.")
    check_fresh(adapter)
    statistics = merged_statistics(adapter.config, adapter.tensors, view)
    assert statistics is not None
    units, labels = draw_features(statistics, DRAWS_PER_CLASS, torch.Generator().manual_seed(seed))
    # The Langevin chain's step is meant for features of the vision tower's own length.
    size = adapter.backbone.model.config.vision_config.image_size
    with torch.no_grad():
        length = adapter.backbone.image_features(torch.zeros(1, 3, size, size)).float().norm().item()
    return length * units.float(), labels
