"""`compose`. It is here, above `adapter/changing/combining.py`, because two of its ways train."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

from ..adapter.adapter import Adapter
from ..adapter.changing.combining import Source, check_same_base, check_weights, combine
from ..adapter.changing.intake import check_pairs
from ..adapter.opening import AnyAdapter, as_adapter, load, open_model
from ..backbones.loading import Device, Precision

METHODS = ("statistics", "linear", "replay")


def compose(
    adapters: Sequence[AnyAdapter],
    weights: Sequence[float] | Literal["auto"] | None = None,
    method: Literal["statistics", "linear", "replay"] = "statistics",
    *,
    remove: Sequence[str] = (),
    pair_template: str | None = None,
    preset: str | None = None,
    dataset: Any = None,
    base_model: str | os.PathLike[str] | None = None,
    device: Device = None,
    dtype: Precision = None,
    seed: int = 0,
    backend: str | None = None,
) -> Adapter:
    """Combine adapters without their images. Only replay and automatic weights load the base model.

        compose(["out/animals", "user/vehicles"]).save_pretrained("both")

    Args:
        adapters: Each a folder, a Hub id, `ID@REVISION`, an adapted model, a classifier or an earlier result.
        weights: One for each adapter's context, or "auto" to fit them. None: each original part counts once.
        method: "statistics" combines the contexts and merges the class statistics. "linear" is Prompt Algebra's sum of
            contexts, and nothing else. "replay" trains one context on draws from the class statistics.
        remove: The names of parts to take out of the composites among `adapters`.
        pair_template: The text of a pair of views, such as "{color} coloured {object}".
        preset: For replay: what it trains, such as "deep" or "empl". None: the parts' kind, or deep if they differ.
        dataset: Labelled images on which to fit automatic weights. None: draws from the class statistics.
        base_model: A copy of the adapters' base model, if it has moved.
        device: Where the model runs. None: a GPU if there is one.
        dtype: The image tower's precision. None: the fastest that is safe.
        seed: Of the draws.
        backend: What runs the image tower: "torch" or "openvino".
    """
    if isinstance(adapters, str | os.PathLike) or isinstance(remove, str):
        raise TypeError("`adapters` and `remove` must be lists.")
    if method not in METHODS:
        raise ValueError(f"There is no method {method!r}; choose from {', '.join(METHODS)}.")
    automatic = isinstance(weights, str)
    if automatic and weights != "auto":
        raise ValueError(f"`weights` must be numbers or 'auto', not {weights!r}.")
    if dataset is not None and not automatic:
        raise ValueError("`dataset` is used only to fit the weights; pass `weights='auto'` with it.")
    if preset is not None and method != "replay":
        raise ValueError("`preset` chooses what replay trains; pass `method='replay'` with it.")
    numbers = None if weights is None or isinstance(weights, str) else [float(weight) for weight in weights]
    sources = [source_of(adapter, f"part-{position}") for position, adapter in enumerate(adapters, 1)]
    check_weights(sources, numbers)
    check_same_base(sources)
    if method != "replay" and not automatic:
        check_pairs(composite := combine(sources, numbers, method, pair_template, remove))
        return composite

    from . import replay  # it imports the Trainer, which takes longer than the rest of a composition

    if method == "replay":
        if automatic:
            raise ValueError("Replay fits the context itself, so it has no use for automatic weights.")
        composite = combine(replay.without_misfits(sources), numbers, "statistics", pair_template, remove)
        return replay.fit_context(composite, load(composite, device, dtype, base_model), preset, seed)

    composite = combine(sources, None, "statistics", pair_template, remove)
    check_pairs(composite)
    composite = replace(composite, separate_views=composite.separate_views and method == "statistics")
    fitted = replay.fit_weights(*open_model(composite, device, dtype, base_model, backend), dataset, seed)
    parts = tuple(replace(part, weight=weight) for part, weight in zip(composite.parts, fitted, strict=True))
    composite = combine([Source("", replace(composite, parts=parts))], None, method)
    return replace(composite, history={"method": method, "weights": "auto"})


def source_of(adapter: AnyAdapter, name: str = "part") -> Source:
    """`name` is for an adapter in memory. A folder goes by its last name, so that no local path is published."""
    if isinstance(adapter, Source):
        return adapter
    if isinstance(adapter, str | os.PathLike):
        name = folder.resolve().name if (folder := Path(adapter).expanduser()).is_dir() else os.fspath(adapter)
    return Source(name, as_adapter(adapter))
