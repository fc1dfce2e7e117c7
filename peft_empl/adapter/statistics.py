"""An adapter's class statistics: taking in images, and serving the scoring path."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..algebra.discriminant import Discriminant, fit_discriminant
from ..algebra.statistics import ClassStatistics, measure, merge, truncate
from ..backbones import TokenIds
from ..backbones.identity import revision_stamp
from ..objectives.learners import unit
from .config import EMPLConfig
from .prompts import Adapter
from .records import ClassRecord, Part, are_codes, classes_by_view
from .tensors import NAMES, Tensors, concatenate, split_by_part
from .views import names_by_view

RESPONSE_SIZE = 64
# Half precision keeps the cosine between responses above 0.999.
RESPONSE_COSINE = 0.995


def merged_statistics(config: EMPLConfig, tensors: Tensors, view: str) -> ClassStatistics | None:
    """The statistics of a view's parts together, with a row for each of its classes."""
    index = {name: row for row, name in enumerate(names_by_view(config)[view])}
    parts, classes = [], []
    for part, piece in zip(config.parts, split_by_part(config, tensors), strict=True):
        if part["view"] == view and part["statistics"]:
            parts.append(_of_part(part, piece))
            classes.append(torch.tensor([index[tuple(record["token_ids"])] for record in part["classes"]]))
    return merge(parts, classes, len(index)) if parts else None


class KnownClasses(NamedTuple):
    """Those of a list of names that have statistics."""

    columns: Tensor  # in the list
    rows: Tensor  # in `statistics`
    statistics: ClassStatistics
    discriminant: Discriminant  # among these classes alone


def known_classes(adapter: Adapter, names: Sequence[TokenIds], view: str | None) -> KnownClasses | None:
    config = adapter.config
    view = view or config.parts[0]["view"]
    if not any(part["statistics"] for part in config.parts if part["view"] == view):
        return None
    stamp = revision_stamp([getattr(adapter.layer, name) for name in NAMES[1:]])
    if adapter.memo.get(("discriminant", view), (None,))[0] != stamp:
        with torch.inference_mode(False):
            statistics = merged_statistics(config, adapter.tensors, view)
            assert statistics is not None
            row_of = {name: row for row, name in enumerate(names_by_view(config)[view]) if statistics.counts[row]}
            discriminant = fit_discriminant(statistics, not are_codes(classes_by_view(config.parts)[view]))
            adapter.memo["discriminant", view] = (stamp, row_of, statistics, discriminant)
    _, row_of, statistics, discriminant = adapter.memo["discriminant", view]

    columns = [column for column, name in enumerate(names) if name in row_of]
    if not columns:
        return None
    check_fresh(adapter)
    rows = torch.tensor([row_of[names[column]] for column in columns])
    return KnownClasses(torch.tensor(columns), rows, statistics, discriminant.among(rows))


def add_classes(adapter: Adapter, view: str, classes: Sequence[ClassRecord]) -> Part:
    """Make the classes known. They join the view's last part, which is returned."""
    config = adapter.config
    parts = [part for part in config.parts if part["view"] == view]
    if not parts:
        raise ValueError(f"The adapter has no view {view!r}; it has {', '.join(map(repr, names_by_view(config)))}.")
    part, pieces = parts[-1], split_by_part(config, adapter.tensors)
    known = {tuple(record["token_ids"]) for record in part["classes"]}
    new = [record for record in classes if tuple(record["token_ids"]) not in known]
    part["classes"] += new
    if new and part["statistics"]:
        piece = pieces[_index_of(config, part)]
        part["statistics"]["counts"] += [0] * len(new)
        piece["empl_means"] = torch.nn.functional.pad(piece["empl_means"], (0, 0, 0, len(new)))
        _store(adapter, pieces)
    return part


def add_images(
    adapter: Adapter, view: str, classes: Sequence[ClassRecord], features: Tensor, labels: Tensor, image_ids: Tensor
) -> int:
    """Add labelled image features to the statistics, but for those that the view has counted. Returns how many."""
    check_fresh(adapter)
    config, part = adapter.config, add_classes(adapter, view, classes)
    pieces = split_by_part(config, adapter.tensors)
    rows = torch.from_numpy(np.unique(image_ids.numpy(), return_index=True)[1])
    for other, piece in zip(config.parts, pieces, strict=True):
        if other["view"] == view and other["statistics"]:
            rows = rows[~torch.isin(image_ids[rows], piece["empl_image_ids"].cpu())]
    if not len(rows):
        return 0

    index = {tuple(record["token_ids"]): row for row, record in enumerate(part["classes"])}
    in_part = torch.tensor([index[tuple(record["token_ids"])] for record in classes])
    statistics = measure(features, in_part[labels], len(index), rows)
    piece, image_ids = pieces[_index_of(config, part)], image_ids[rows]
    if part["statistics"]:
        statistics = merge([_of_part(part, piece), statistics], [torch.arange(len(index))] * 2, len(index))
        image_ids = torch.cat([piece["empl_image_ids"].cpu(), image_ids])
    statistics = truncate(statistics)

    part["statistics"] = {
        "counts": statistics.counts.long().tolist(),
        "feature_size": features.shape[1],
        "rank": len(statistics.factors),
        "residual": statistics.residual,
        "response": [round(number, 4) for number in _response(adapter).tolist()],
    }
    piece["empl_means"], piece["empl_scatter"] = statistics.means.float(), statistics.factors.float()
    piece["empl_image_ids"] = image_ids.sort().values  # sorted, so that an id does not give away its class
    _store(adapter, pieces)
    return len(rows)


def drop_statistics(adapter: Adapter) -> None:
    for part in adapter.config.parts:
        part["statistics"] = None
    for name in NAMES[1:]:
        if adapter.name in getattr(adapter.layer, name):
            del getattr(adapter.layer, name)[adapter.name]


def check_fresh(adapter: Adapter) -> None:
    for part in adapter.config.parts:
        if record := part["statistics"]:
            stored, response = torch.tensor(record["response"]), _response(adapter)
            if stored.shape != response.shape or not stored @ response >= RESPONSE_COSINE:
                raise ValueError(
                    "The vision tower has changed since the adapter's class statistics were measured. "
                    "Train a new adapter on it, or score with `prompt_only`."
                )


@torch.no_grad()
def _response(adapter: Adapter) -> Tensor:
    """Part of the feature of a fixed pattern of waves."""
    backbone = adapter.backbone
    stamp = revision_stamp(backbone.vision_modules())
    if adapter.memo.get("response", (None,))[0] != stamp:
        ramp = torch.linspace(0, 6, backbone.model.config.vision_config.image_size)
        waves = torch.stack([(ramp[:, None] * tone).sin() * (ramp * (4 - tone)).cos() for tone in (1, 2, 3)])
        with torch.autocast(backbone.device.type, enabled=False):
            adapter.memo["response"] = (
                stamp,
                unit(backbone.image_features(waves[None])[0, :RESPONSE_SIZE]).float().cpu(),
            )
    return adapter.memo["response"][1]


def _of_part(part: Part, piece: Tensors) -> ClassStatistics:
    record = part["statistics"]
    assert record is not None
    means, factors = (piece[name].detach().cpu().double() for name in ("empl_means", "empl_scatter"))
    return ClassStatistics(torch.tensor(record["counts"]).double(), means, factors, record["residual"])


def _index_of(config: EMPLConfig, part: Part) -> int:
    return next(index for index, other in enumerate(config.parts) if other is part)


def _store(adapter: Adapter, pieces: list[Tensors]) -> None:
    tensors = concatenate(pieces)
    del tensors["empl_context"]  # an optimiser may hold the present one
    adapter.layer.set_tensors(adapter.name, tensors)
    for view in names_by_view(adapter.config):
        adapter.memo.pop(("discriminant", view), None)
