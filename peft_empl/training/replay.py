"""Replay: draws from the parts' class statistics stand in for their images."""

import tempfile
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from transformers import set_seed

from ..adapter.adapter import Adapter
from ..adapter.changing.combining import Source
from ..adapter.model import AdaptedModel
from ..adapter.opening import Loaded, new_model, on_base
from ..adapter.parts import Part
from ..data.features import FeatureSet, ImageEncoder
from ..data.labelled import LabelledImages
from ..heads.classes import ClassModel
from ..heads.statistics import draw_features
from ..heads.tasks import task_of
from ..losses.terms import class_logits
from ..prompts.kinds import combine, has_input_tokens
from ..prompts.names import ClassName
from ..settings import Settings, preset
from ..tuner.live import active_model, attach
from .arguments import EMPLTrainingArguments
from .steps import own_state
from .trainer import EMPLTrainer

DRAWS_PER_CLASS = 200
WEIGHT_STEPS = 12
WEIGHT_LEARNING_RATE = 0.3


def without_misfits(sources: Sequence[Source]) -> list[Source]:
    """Replay needs a context only to start from. Where input tokens differ in shape, the longest alone serve."""
    layouts = [part.context.layout for _, one in sources for part in one.parts if part.context]
    longest = max((one for one in layouts if one.must_agree), key=lambda one: (one.tokens, str(one)), default=None)

    def fitting(part: Part) -> Part:
        is_misfit = longest and part.context and part.context.layout.must_agree not in ({}, longest.must_agree)
        return replace(part, context=None, weight=0.0) if is_misfit else part

    return [Source(name, replace(one, parts=tuple(map(fitting, one.parts)))) for name, one in sources]


@own_state()
def fit_context(composite: Adapter, loaded: Loaded, preset_name: str | None, seed: int) -> Adapter:
    """One plain context, trained on draws as the preset would train it on images. By default it is the parts' kind."""
    if len(composite.views) > 1:
        views = ", ".join(composite.views)
        raise ValueError(f"Replay unites the classes of one view, but the parts have several: {views}.")
    ((view, classes),) = composite.views.items()
    base, processor = loaded.base, loaded.processor
    model = on_base(composite, base, processor.tokenizer)
    set_seed(seed)
    features, labels = _draws(model, view, seed)
    draws = FeatureSet(features, torch.arange(len(labels)), labels, [name.label for name in classes.names])

    settings, has_tokens = composite.settings, has_input_tokens(model.contexts())
    if preset_name or not has_tokens or settings.is_deep:
        own = {name: getattr(settings, name) for name in ("view", "excluded_words", "unseen_words")}
        is_own_kind = not (preset_name or has_tokens) and settings.is_deep
        settings = settings if is_own_kind else Settings(**preset(preset_name or "deep", **own))
        start = new_model(model.backbone, settings, model.adapter.origin, processor.tokenizer).adapter
        context = start.parts[0].context
    else:  # input tokens go on from their mean
        start, context = replace(model.adapter, sampling_ids=composite.sampling_ids), model.context()
    start = replace(start, card_header=composite.card_header).with_parts(
        [Part(None, view, tuple(classes.names), context, 1.0)]
    )
    peft_model = attach(start, base, trainable=True)

    with tempfile.TemporaryDirectory() as folder:
        options = {"seed": seed, "class_statistics": False, "use_cpu": base.device.type == "cpu"}
        args = EMPLTrainingArguments.from_preset(preset_name or "empl", folder, **options)
        args = args.for_shots(composite.counts(view).mean().item(), start.settings.is_deep)
        EMPLTrainer(peft_model, args, train_dataset=draws, processing_class=processor).train()
    part_names = ", ".join(str(part.name) for part in composite.parts)
    history = {"method": "replay", "replayed_parts": part_names, "seed": seed}
    result = replace(active_model(peft_model).snapshot(), history=history)  # type: ignore[arg-type]
    peft_model.unload()
    return result


@own_state()
def fit_weights(model: AdaptedModel, encoder: ImageEncoder, dataset: Any, seed: int) -> list[float]:
    """The weight of each original part at which the combined context has the lowest cross-entropy."""
    adapter, backbone = model.adapter, model.backbone
    tasks: list[tuple[list[ClassName], str | None, Tensor, Tensor]] = []
    if dataset is None:
        tasks += [(known.names, view, *_draws(model, view, seed)) for view, known in adapter.views.items()]
    else:
        rows = LabelledImages.of(dataset)
        task_of(rows.labels).check_one_label("Automatic weights need one label an image.")
        (names, view), data = model.described(model.class_names(rows.classes), None), rows.encode(encoder)
        tasks.append((names, view, data.features[:, : backbone.feature_size], data.labels))

    logs = torch.zeros(len(adapter.parts), requires_grad=True)
    counts = torch.tensor([bool(part.context and not part.is_pool) for part in adapter.parts])
    optimizer, tried = torch.optim.Adam([logs], WEIGHT_LEARNING_RATE), []
    for _ in range(WEIGHT_STEPS):
        loss = torch.zeros((), device=backbone.device)
        for names, view, features, labels in tasks:
            own = torch.tensor([not adapter.separate_views or view in (None, part.view) for part in adapter.parts])
            context = combine(model.contexts(), list((logs.exp() * counts * own).to(backbone.device)), ())
            texts = model.tuned_features(names, context, differentiable=True)[:, None]
            logits = class_logits(features.to(backbone.device), texts, backbone.logit_scale)
            loss = loss + torch.nn.functional.cross_entropy(logits, labels.to(backbone.device))
        tried.append((loss.item(), (logs.exp() * counts).tolist()))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    return min(tried)[1]


def _draws(model: AdaptedModel, view: str, seed: int) -> tuple[Tensor, Tensor]:
    adapter, learned = model.adapter, model.adapter.model_of(view, pooled_only=True)
    for part in adapter.parts_of(view):
        if not (isinstance(learned, ClassModel) and part.images and adapter.counts(view)[adapter.places(part)].all()):
            raise ValueError(f"The part {part.name!r} lacks the class statistics to replay.")
    assert isinstance(learned, ClassModel)
    model.check_fresh()
    units, labels = draw_features(learned.statistics, DRAWS_PER_CLASS, torch.Generator().manual_seed(seed))
    # The Langevin chain's step is meant for features of the vision tower's own length.
    size = model.backbone.model.config.vision_config.image_size
    with torch.no_grad():
        length = model.backbone.image_features(torch.zeros(1, 3, size, size)).float().norm().item()
    return length * units.float(), labels
