"""Between a state and its saved form: the values of a config, and tensors that list the parts one after another.

Format 2 only adds to format 1, so one reader serves both.
"""

import json
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

import torch
from torch import Tensor

from ..bounds import check
from ..heads.statistics import ClassStatistics
from ..settings import Settings, checked_settings
from .parts import UNKNOWN_CLASS, Evidence, Part, one_class_for_equal_tokens
from .records import FORMAT_VERSION, PartRecord, Records, StatisticsRecord, checked_records
from .state import AdapterState, Origin

Tensors = dict[str, Tensor]

CONTEXT = "empl_context"
DTYPES = {
    CONTEXT: torch.float32,
    "empl_means": torch.float32,
    "empl_scatter": torch.float32,
    "empl_image_ids": torch.int64,
    "empl_image_classes": torch.int32,
    "empl_layer_means": torch.float32,
    "empl_layer_scatter": torch.float32,
}
#: Where the tensors are in a dual model. Files use it whatever model they were saved from.
SAVED_PREFIX = "base_model.model.text_model.embeddings.token_embedding."
LARGEST_VALUE = 1e6


def read(values: Mapping[str, Any], tensors: Tensors) -> AdapterState:
    """The state keeps the context's tensor itself, so that it follows an optimiser."""
    records = checked_records(values)
    if records.base is None or not records.parts:
        raise ValueError("The config belongs to no model yet; pass it to `get_peft_model` first.")
    starts, parts = dict.fromkeys(DTYPES, 0), []
    for part in records.parts:
        pieces = {}
        for name, (length, *_) in _part_shapes(part.statistics, records.format_version).items():
            pieces[name] = tensors[name].detach()[starts[name] : starts[name] + length].to("cpu", copy=True)
            starts[name] += length
        evidence = _read_evidence(part.statistics, pieces) if part.statistics else None
        parts.append(Part(part.name, part.weight, part.view, part.classes, evidence))

    state = AdapterState(
        settings=checked_settings(values),
        origin=check(Origin, values),
        base=records.base,
        parts=tuple(parts),
        contexts=tensors[CONTEXT],
        recipes=records.recipes,
        sampling_ids=records.sampling_ids,
        separate_views=records.separate_views,
        multi_label=records.multi_label,
        label_threshold=records.label_threshold,
        history=records.history,
    )
    return state.with_parts(one_class_for_equal_tokens(parts)) if records.format_version == 1 else state


def write(state: AdapterState) -> tuple[dict[str, Any], Tensors]:
    """In the newest format."""
    records = Records(
        format_version=FORMAT_VERSION,
        base=state.base,
        parts=tuple(
            PartRecord(
                part.name, part.weight, part.view, part.classes, _record_of(part.evidence) if part.evidence else None
            )
            for part in state.parts
        ),
        sampling_ids=state.sampling_ids,
        separate_views=state.separate_views,
        multi_label=state.multi_label,
        label_threshold=state.label_threshold,
        recipes=dict(state.recipes),
        history=dict(state.history),
    )
    values = json.loads(json.dumps(asdict(state.settings) | asdict(state.origin) | asdict(records)))  # tuples to lists
    pieces = [_tensors_of(evidence) for evidence in state.evidence]
    columns = {name: [piece[name] for piece in pieces if name in piece] for name in DTYPES}
    tensors = {name: torch.cat(column).to(DTYPES[name]) for name, column in columns.items() if column}
    return values, {CONTEXT: state.contexts, **tensors}


def shapes(settings: Settings, records: Records) -> dict[str, tuple[int, ...]]:
    assert records.base is not None
    whole: dict[str, tuple[int, ...]] = {
        CONTEXT: (len(records.parts), settings.num_prompts, settings.num_virtual_tokens or 0, records.base.width)
    }
    for record in records.statistics:
        for name, (length, *rest) in _part_shapes(record, records.format_version).items():
            whole[name] = (whole.get(name, (0,))[0] + length, *rest)
    return whole


def by_short_name(saved: Mapping[str, Tensor]) -> Tensors:
    return {key.rpartition(".")[2]: tensor for key, tensor in saved.items()}


def checked_tensors(values: Mapping[str, Any], saved: Mapping[str, Tensor]) -> Tensors:
    """The tensors of a file or state dict by their short names, refused unless they are what the config describes."""
    found, expected = by_short_name(saved), shapes(checked_settings(values), checked_records(values))
    for name, shape in expected.items():
        if name not in found:
            raise ValueError(f"The adapter lacks its tensor {name!r}.")
        if (tensor := found[name]).shape != shape:
            raise ValueError(f"The adapter's {name!r} has shape {tuple(tensor.shape)}; its config says {shape}.")
        if tensor.dtype != DTYPES[name] and not (tensor.is_floating_point() and DTYPES[name].is_floating_point):
            raise ValueError(f"The adapter's {name!r} is of type {tensor.dtype}, not {DTYPES[name]}.")
        if tensor.is_floating_point() and not (tensor.float().abs() <= LARGEST_VALUE).all():
            raise ValueError(f"The adapter's {name!r} holds values that are not finite, or far too large.")
    return {name: found[name] for name in expected}


def _part_shapes(record: StatisticsRecord | None, version: int) -> dict[str, tuple[int, ...]]:
    if record is None:
        return {}
    part: dict[str, tuple[int, ...]] = {
        "empl_means": (len(record.counts), record.feature_size),
        "empl_scatter": (record.rank, record.feature_size),
        "empl_image_ids": (record.images,),
    }
    if version > 1:
        part["empl_image_classes"] = (record.images,)
    if size := record.layers.size:
        part |= {"empl_layer_means": (len(record.counts), size), "empl_layer_scatter": (record.rank, size)}
    return part


def _read_evidence(record: StatisticsRecord, pieces: Tensors) -> Evidence:
    means, factors = (
        torch.cat([pieces[name].double() for name in (f"empl_{kind}", f"empl_layer_{kind}") if name in pieces], 1)
        for kind in ("means", "scatter")
    )
    residuals = torch.tensor([record.residual, *record.layer_residuals], dtype=torch.float64)
    residual = residuals.repeat_interleave(torch.tensor(record.layers.block_sizes(record.feature_size)))
    statistics = ClassStatistics(torch.tensor(record.counts, dtype=torch.float64), means, factors, residual)
    ids = pieces["empl_image_ids"]
    classes = pieces.get("empl_image_classes", torch.full_like(ids, UNKNOWN_CLASS)).long()
    if ((classes < UNKNOWN_CLASS) | (classes >= len(record.counts))).any():
        raise ValueError("The adapter's 'empl_image_classes' names a class that it does not have.")
    return Evidence(statistics, record.layers, record.recipe, ids, classes, record.response, record.pool)


def _record_of(evidence: Evidence) -> StatisticsRecord:
    statistics, size = evidence.statistics, evidence.pooled_size
    residual, *others = (block[0].item() for block in statistics.residual.split(evidence.layers.block_sizes(size)))
    counts = statistics.counts if evidence.pool else statistics.counts.round().long()
    return StatisticsRecord(
        counts=tuple(counts.tolist()),
        feature_size=size,
        rank=len(statistics.factors),
        residual=residual,
        response=evidence.response,
        layers=evidence.layers,
        layer_residuals=tuple(others),
        recipe=evidence.recipe,
        pool=evidence.pool,
        stray_ids=0 if evidence.pool else len(evidence.image_ids) - int(counts.sum()),
    )


def _tensors_of(evidence: Evidence) -> Tensors:
    pieces, size = (
        {"empl_image_ids": evidence.image_ids, "empl_image_classes": evidence.image_classes},
        evidence.pooled_size,
    )
    for kind, tensor in {"means": evidence.statistics.means, "scatter": evidence.statistics.factors}.items():
        pieces[f"empl_{kind}"] = tensor[:, :size]
        if evidence.layers.size:
            pieces[f"empl_layer_{kind}"] = tensor[:, size:]
    return pieces
