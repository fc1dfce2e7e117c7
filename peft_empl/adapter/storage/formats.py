"""Between parts and their saved form: records, and tensors that list the parts one after another."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from ...heads.statistics import ClassStatistics
from ...heads.tags import TagStatistics
from ...heads.tasks import UNKNOWN_CLASS
from ...prompts.context import Context
from ...prompts.kinds import TENSOR_NAMES as CONTEXT_NAMES
from ..parts import CountedImages, Part
from .records import PartRecord, Records, StatisticsRecord

Tensors = dict[str, Tensor]
Shapes = dict[str, tuple[int, ...]]

DTYPES = {
    **dict.fromkeys(CONTEXT_NAMES, torch.float32),
    **dict.fromkeys(["empl_means", "empl_scatter", "empl_layer_means", "empl_layer_scatter"], torch.float32),
    "empl_image_ids": torch.int64,
    "empl_image_classes": torch.int32,
    "empl_image_tags": torch.int8,
}
#: Where the tensors are in a dual model. Files use it whatever model they were saved from.
SAVED_PREFIX = "base_model.model.text_model.embeddings.token_embedding."
LARGEST_VALUE = 1e6


def read_contexts(records: Records, tensors: Tensors) -> list[Context | None]:
    """They are views of the tensors, so they follow an optimiser, and a gradient reaches the tensors through them."""
    pieces = _pieces(records, {name: tensors[name] for name in CONTEXT_NAMES if name in tensors})
    return [
        part.context.context(own[part.context.tensor_name]) if part.context else None
        for part, own in zip(records.parts, pieces, strict=True)
    ]


def read_parts(records: Records, tensors: Tensors) -> tuple[Part, ...]:
    tensors = {name: tensor.detach() for name, tensor in tensors.items()}
    return tuple(
        Part(
            one.name,
            one.view,
            one.classes,
            context,
            one.weight,
            _read_images(one.statistics, own) if one.statistics else None,
            one.label_column,
        )
        for one, context, own in zip(
            records.parts, read_contexts(records, tensors), _pieces(records, tensors), strict=True
        )
    )


def write_parts(parts: Sequence[Part], width: int) -> tuple[tuple[PartRecord, ...], Tensors]:
    records, columns = [], {name: list[Tensor]() for name in DTYPES}
    for part in parts:
        layout = part.context.layout if part.context else None
        statistics, pieces = _write_images(part.images) if part.images else (None, {})
        if part.context and layout:
            pieces[layout.tensor_name] = part.context.tensors[0].detach().reshape(layout.saved_shape(width))
        records.append(
            PartRecord(part.name, part.weight, part.view, part.classes, layout, statistics, part.label_column)
        )
        for name, piece in pieces.items():
            columns[name].append(piece.to("cpu", DTYPES[name]))
    return tuple(records), {name: torch.cat(column) for name, column in columns.items() if column}


def shapes(records: Records) -> Shapes:
    whole: Shapes = {}
    for part in records.parts:
        for name, (length, *rest) in _part_shapes(part, records.base.width).items():
            whole[name] = (whole.get(name, (0,))[0] + length, *rest)
    return whole


def by_short_name(saved: Mapping[str, Tensor]) -> Tensors:
    return {key.rpartition(".")[2]: tensor for key, tensor in saved.items()}


def checked_tensors(records: Records, saved: Mapping[str, Tensor]) -> Tensors:
    """The tensors of a file or state dict by their short names, refused unless they are what the config describes."""
    found, expected = by_short_name(saved), shapes(records)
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


def _part_shapes(part: PartRecord, width: int) -> Shapes:
    own: Shapes = {part.context.tensor_name: part.context.saved_shape(width)} if part.context else {}
    if (record := part.statistics) is None:
        return own
    num_means = len(record.counts) + record.of_tags  # after the tags' means comes that of all the images
    own |= {"empl_means": (num_means, record.feature_size), "empl_scatter": (record.rank, record.feature_size)}
    if size := record.layers.size:
        own |= {"empl_layer_means": (num_means, size), "empl_layer_scatter": (record.rank, size)}
    if record.of_tags:
        own["empl_image_tags"] = (record.images * len(record.counts),)
    elif record.has_image_labels:
        own["empl_image_classes"] = (record.images,)
    return own | {"empl_image_ids": (record.images,)}


def _pieces(records: Records, tensors: Tensors) -> Iterator[Tensors]:
    starts = dict.fromkeys(tensors, 0)
    for part in records.parts:
        own = {}
        for name, (length, *_) in _part_shapes(part, records.base.width).items():
            if name in tensors:
                own[name] = tensors[name][starts[name] : starts[name] + length]
                starts[name] += length
        yield own


def _read_images(record: StatisticsRecord, pieces: Tensors) -> CountedImages:
    means, factors = (
        torch.cat([pieces[name].cpu() for name in (f"empl_{kind}", f"empl_layer_{kind}") if name in pieces], 1).double()
        for kind in ("means", "scatter")
    )
    counts, residuals = means.new_tensor(record.counts), means.new_tensor(record.residuals)
    residual = residuals.repeat_interleave(torch.tensor(record.layers.block_sizes(record.feature_size)))
    ids = pieces["empl_image_ids"].to("cpu", copy=True)
    statistics: ClassStatistics | TagStatistics
    if record.of_tags:
        whole = ClassStatistics(means.new_tensor([len(ids)]), means[-1:], factors, residual)
        statistics = TagStatistics(counts, means[:-1], whole, means.new_tensor(record.tag_offsets))
        labels = pieces["empl_image_tags"].cpu().view(len(ids), len(counts)) > 0
    else:
        statistics = ClassStatistics(counts, means, factors, residual)
        labels = pieces.get("empl_image_classes", torch.full_like(ids, UNKNOWN_CLASS)).cpu().long()
        if ((labels < UNKNOWN_CLASS) | (labels >= len(counts))).any():
            raise ValueError("The adapter's 'empl_image_classes' names a class that it does not have.")
    flags = record.pseudo_labels_from, record.redundant
    return CountedImages(statistics, record.layers, record.head, ids, labels, record.response, *flags)


def _write_images(images: CountedImages) -> tuple[StatisticsRecord, Tensors]:
    statistics, size, offsets = images.statistics, images.pooled_size, []
    counts = statistics.counts if images.pseudo_labels_from is not None else statistics.counts.round().long()
    pieces = {"empl_image_ids": images.ids}
    if isinstance(statistics, TagStatistics):
        pieces["empl_image_tags"], offsets = images.labels.flatten(), statistics.offsets.tolist()
        statistics = replace(statistics.whole, means=torch.cat([statistics.means, statistics.whole.means]))
    else:
        pieces["empl_image_classes"] = images.labels
    for kind, tensor in {"means": statistics.means, "scatter": statistics.factors}.items():
        pieces[f"empl_{kind}"] = tensor[:, :size]
        if images.layers.size:
            pieces[f"empl_layer_{kind}"] = tensor[:, size:]
    record = StatisticsRecord(
        counts=tuple(counts.tolist()),
        feature_size=size,
        rank=len(statistics.factors),
        layers=images.layers,
        residuals=tuple(block[0].item() for block in statistics.residual.split(images.block_sizes)),
        response=images.response,
        head=images.head_weights,
        images=len(images.ids),
        tag_offsets=tuple(offsets),
        pseudo_labels_from=images.pseudo_labels_from,
        redundant=images.redundant,
    )
    return record, pieces
