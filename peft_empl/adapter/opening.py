"""Putting an adapter on its base model: a new one records the model, and a saved one is checked against it."""

import os
from dataclasses import replace
from typing import Any, NamedTuple

from torch import nn
from transformers import PreTrainedModel, PreTrainedTokenizerBase, ProcessorMixin

from ..backbones import Backbone, backbone_of
from ..backbones.engines import choose_engine
from ..backbones.identity import probe, probes_agree, text_fingerprint_by_files
from ..backbones.loading import Device, Precision, commit_of, load_base_model, tokenize
from ..backbones.tuned import tower_of
from ..data.features import ImageEncoder
from ..losses.step import fixed_draw
from ..prompts.kinds import check_fits, new_context
from ..settings import Settings, preset
from .adapter import Adapter
from .model import AdaptedModel
from .parts import Part
from .storage.config import records_of
from .storage.files import CONFIG_FILE, find_file
from .storage.records import BaseRecord, Origin, Records

#: A folder, a Hub id, `ID@REVISION`, an adapted model, a classifier, or a result of `compose`, `add` or `edit`.
AnyAdapter = Any

MODEL_CONFIG_FILE = "config.json"
#: Sampled prediction keeps spare unseen names, to replace those that turn out to be candidate classes.
SPARE_NAMES = 12


def as_adapter(source: AnyAdapter, revision: str | None = None) -> Adapter:
    if isinstance(source, str | os.PathLike):
        return Adapter.load(source, revision)
    if isinstance(source, nn.Module):
        if (model := getattr(backbone_of(source).token_embedding, "active", None)) is None:
            raise ValueError("The model has no active prompt adapter; add one with `get_peft_model`.")
        return model.snapshot()
    if not isinstance(source, Adapter) and not hasattr(source, "_snapshot"):
        raise TypeError(f"An adapter is a folder, a Hub id, a model, a classifier or a result, not {source!r:.60}.")
    return source if isinstance(source, Adapter) else source._snapshot()


def adapter_unless_base_model(source: AnyAdapter, revision: str | None = None) -> Adapter | None:
    """None where the folder or Hub id is a model's, with no adapter."""
    if isinstance(source, str | os.PathLike):
        try:
            find_file(os.fspath(source), CONFIG_FILE, revision)
        except FileNotFoundError as no_adapter:
            try:
                find_file(os.fspath(source), MODEL_CONFIG_FILE, revision)
            except FileNotFoundError:
                raise no_adapter from None
            return None
    return as_adapter(source, revision)


class Loaded(NamedTuple):
    #: None where the source is a base model.
    adapter: Adapter | None
    base: PreTrainedModel
    processor: ProcessorMixin
    #: Of the image tower: the one asked for, or else the adapter's default.
    dtype: Precision


def load(
    source: AnyAdapter,
    device: Device = None,
    dtype: Precision = None,
    base_model: str | os.PathLike[str] | None = None,
    *,
    revision: str | None = None,
    text_layers: bool = True,
    is_base_model: bool = False,
) -> Loaded:
    """An adapter with the model that it names, or with the copy `base_model`; or a base model alone."""
    if is_base_model or (adapter := adapter_unless_base_model(source, revision)) is None:
        if base_model:
            raise ValueError(f"{str(source)!r} is a base model itself, so `base_model` has no use.")
        return Loaded(None, *load_base_model(os.fspath(source), device, dtype, revision), dtype)
    if not (name := base_model or adapter.origin.base_model_name_or_path):
        raise ValueError("The adapter does not name its base model; pass `base_model`.")
    revision = None if base_model else adapter.origin.revision
    base, processor = load_base_model(os.fspath(name), device, dtype, revision, text_layers)
    if adapter.tower:
        adapter.tower.merge_into(base)
    return Loaded(adapter, base, processor, dtype or adapter.default_dtype)


def open_model(
    source: AnyAdapter,
    device: Device = None,
    dtype: Precision = None,
    base_model: str | os.PathLike[str] | None = None,
    backend: str | None = None,
    text_layers: bool = True,
    is_base_model: bool = False,
) -> tuple[AdaptedModel, ImageEncoder]:
    """An adapter on its base model, or a base model under an untrained one, and what encodes images for it."""
    adapter, base, processor, dtype = load(
        source, device, dtype, base_model, text_layers=text_layers, is_base_model=is_base_model
    )
    if adapter is None:
        model = zero_shot_model(backbone_of(base), processor.tokenizer)
    else:
        model = on_base(adapter, base, processor.tokenizer)
        known = text_fingerprint_by_files(model.backbone, commit_of(base), str(adapter.base.text_probe))
        model.text.use_fingerprint(known)
    engine = choose_engine(model.backbone, dtype, backend)
    return model, ImageEncoder(model.backbone, model.image_processor(processor.image_processor), model.layers, engine)


def on_base(adapter: Adapter, base: PreTrainedModel, tokenizer: PreTrainedTokenizerBase) -> AdaptedModel:
    backbone = backbone_of(base)
    check_base(backbone, adapter.origin, records_of(adapter.config))
    origin = Origin(base.name_or_path or None, commit_of(base))  # it may be a copy, or have moved
    model = AdaptedModel(backbone, replace(adapter, origin=origin))
    model.text.use_tokenizer(tokenizer)
    return model


def zero_shot_model(backbone: Backbone, tokenizer: PreTrainedTokenizerBase) -> AdaptedModel:
    settings = Settings(**preset("deep" if backbone.has_plain_attention else "empl"))
    return new_model(backbone, settings, Origin(backbone.model.name_or_path or None), tokenizer)


def new_model(
    backbone: Backbone, settings: Settings, origin: Origin, tokenizer: PreTrainedTokenizerBase | None
) -> AdaptedModel:
    """Under an adapter that knows no class, and whose context is untrained."""
    base = BaseRecord(
        width=backbone.token_table.weight.shape[1],
        text_probe=probe(backbone.text_model),
        vision_probe=probe(backbone.model.vision_model) if backbone.is_dual else None,
        special_tokens=backbone.special_tokens(tokenizer),
        keeps_spaces=tokenizer is not None and tokenize(tokenizer, ["a"]) != tokenize(tokenizer, ["a"], True),
    )
    context = new_context(backbone, settings, base.special_tokens, tokenizer)
    adapter = Adapter(
        base=base,
        settings=replace(settings, **context.layout.settings),
        origin=replace(origin, revision=origin.revision or commit_of(backbone.model)),
        parts=(Part(None, settings.view, (), context, 1.0),),
        tower=tower_of(backbone.model),
    )
    model = AdaptedModel(backbone, adapter)
    model.text.tokenizer = tokenizer
    draw_sampling_names(model)
    return model


def draw_sampling_names(model: AdaptedModel) -> None:
    """The unseen names of sampled prediction are saved: they must not depend on chance or on a tokenizer."""
    names = fixed_draw(model.unseen_candidates([]), model.adapter.settings.num_unseen + SPARE_NAMES)
    model.store(replace(model.adapter, sampling_ids=tuple(names)))


def check_base(backbone: Backbone, origin: Origin, records: Records) -> None:
    base, table = records.base, backbone.token_table.weight
    if not (
        base.width == table.shape[1]
        and probes_agree(base.text_probe, probe(backbone.text_model) if backbone.text_model.encoder.layers else None)
        and probes_agree(base.vision_probe, probe(backbone.model.vision_model) if backbone.is_dual else None)
    ):
        raise ValueError(
            f"The adapter was made for another base model ({origin.base_model_name_or_path or 'unnamed'}): "
            "this one's weights differ."
        )
    tower = tower_of(backbone.model)
    if records.tower_key != (tower.key if tower else None):
        raise ValueError(
            "The adapter and this model have different image towers, as one of them was tuned. "
            "Open the adapter with `PromptClassifier.from_pretrained`, whose `model` has the right one."
        )

    special, layouts = base.special_tokens, [part.context for part in records.parts if part.context]
    heads = [*records.recipes.values(), *(one.head for one in records.statistics)]
    texts = [(special.start or 0, special.end, special.pad), *records.sampling_ids]
    texts += [text for part in records.parts for name in part.classes for text in name.texts]
    texts += [*(one.opening_ids for one in heads), *(one.opening_ids for one in layouts)]
    if (largest := max(max(text, default=0) for text in texts)) >= len(table):
        raise ValueError(f"The adapter uses the token id {largest}, but the base model has {len(table)} tokens.")
    for layout in layouts:
        check_fits(layout, backbone, special)
    for statistics in records.statistics if backbone.is_dual else []:
        tower, layers = backbone.model.config.vision_config, statistics.layers
        in_tower = not layers.blocks or (
            layers.blocks[-1] <= tower.num_hidden_layers and layers.width == tower.hidden_size
        )
        if statistics.feature_size != backbone.feature_size or not in_tower:
            raise ValueError("The adapter's statistics describe features that this base model does not give.")
