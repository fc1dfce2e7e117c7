"""Putting an adapter on its base model: a new one records the model, and a saved one is checked against it."""

import os
from dataclasses import replace
from typing import Any

from ..backbones import Backbone, backbone_of
from ..backbones.engines import choose_engine
from ..backbones.identity import probe, probes_agree, text_fingerprint_by_files
from ..backbones.loading import commit_of, load_base_model, tokenize
from ..data.features import ImageEncoder
from ..prompts.kinds import check_fits, new_context
from ..prompts.unseen import fixed_draw
from ..settings import Settings, preset
from .adapter import Adapter
from .model import AdaptedModel
from .parts import Part
from .storage.config import records_of
from .storage.files import CONFIG_FILE, find_file
from .storage.records import BaseRecord, Origin, Records

#: A folder, a Hub id, `ID@REVISION`, a classifier, or a result of `compose`, `add` or `edit`.
AnyAdapter = Any

MODEL_CONFIG_FILE = "config.json"
#: Sampled prediction keeps spare unseen names, to replace those that turn out to be candidate classes.
SPARE_NAMES = 12


def as_adapter(source: AnyAdapter, revision: str | None = None) -> Adapter:
    if isinstance(source, str | os.PathLike):
        return Adapter.load(source, revision)
    if not isinstance(source, Adapter) and not hasattr(source, "_snapshot"):
        raise TypeError(f"An adapter is a folder, a Hub id, a classifier or an earlier result, not {source!r:.60}.")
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


def load_base_of(adapter: Adapter, copy: Any, device: Any, dtype: Any, text_layers: bool = True) -> tuple[Any, Any]:
    """The model that the adapter names, or the copy of it that is given, and its processor."""
    name, revision = (
        (os.fspath(copy), None) if copy else (adapter.origin.base_model_name_or_path, adapter.origin.revision)
    )
    if not name:
        raise ValueError("The adapter does not name its base model; pass `base_model`.")
    return load_base_model(name, device, dtype, revision, text_layers)


def open_model(
    source: AnyAdapter,
    device: Any = None,
    dtype: Any = None,
    base_model: Any = None,
    backend: str | None = None,
    text_layers: bool = True,
    is_base_model: bool = False,
) -> tuple[AdaptedModel, ImageEncoder]:
    """An adapter on its base model, or a base model under an untrained one, and what encodes images for it."""
    if not is_base_model and (adapter := adapter_unless_base_model(source)):
        base, processor = load_base_of(adapter, base_model, device, dtype, text_layers)
        model, dtype = on_base(adapter, base, processor.tokenizer), dtype or adapter.default_dtype
        known = text_fingerprint_by_files(model.backbone, commit_of(base), str(adapter.base.text_probe))
        model.text.use_fingerprint(known)
    elif base_model:
        raise ValueError(f"{str(source)!r} is a base model itself, so `base_model` has no use.")
    else:
        base, processor = load_base_model(os.fspath(source), device, dtype)
        model = zero_shot_model(backbone_of(base), processor.tokenizer)
    engine = choose_engine(model.backbone, dtype, backend)
    return model, ImageEncoder(model.backbone, processor.image_processor, model.layers, engine)


def on_base(adapter: Adapter, base: Any, tokenizer: Any) -> AdaptedModel:
    backbone = backbone_of(base)
    check_base(backbone, adapter.origin, records_of(adapter.config))
    origin = Origin(base.name_or_path or None, commit_of(base))  # it may be a copy, or have moved
    model = AdaptedModel(backbone, replace(adapter, origin=origin))
    model.text.use_tokenizer(tokenizer)
    return model


def zero_shot_model(backbone: Backbone, tokenizer: Any) -> AdaptedModel:
    settings = Settings(**preset("deep" if backbone.has_plain_attention else "empl"))
    return new_model(backbone, settings, Origin(backbone.model.name_or_path or None), tokenizer)


def new_model(backbone: Backbone, settings: Settings, origin: Origin, tokenizer: Any | None) -> AdaptedModel:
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
