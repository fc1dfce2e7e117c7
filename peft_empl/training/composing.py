import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

from ..adapter.combining import Source, check_same_base, check_weights, combine, without_parts
from ..adapter.state import AdapterState
from ..backbones.engines import choose_engine
from ..classifier import PromptClassifier
from ..data.features import ImageEncoder
from ..tuner.saved import SavedAdapter

METHODS = ("statistics", "linear", "replay")

Adapter = str | os.PathLike[str] | SavedAdapter | PromptClassifier | Source


def compose(
    adapters: Sequence[Adapter],
    weights: Sequence[float] | Literal["auto"] | None = None,
    method: Literal["statistics", "linear", "replay"] = "statistics",
    *,
    remove: Sequence[str] = (),
    pair_template: str | None = None,
    dataset: Any = None,
    base_model: str | os.PathLike[str] | None = None,
    device: Any = None,
    dtype: Any = None,
    seed: int = 0,
    backend: str | None = None,
) -> SavedAdapter:
    """Combine adapters without their images: each a folder, a Hub id, `id@revision`, a classifier or an earlier result.

        compose(["out/animals", "user/vehicles"]).save_pretrained("both")

    - "statistics" sums the contexts and merges the class statistics; each view of a product keeps its own.
    - "linear" is Prompt Algebra's sum of contexts, and nothing else.
    - "replay" trains one context on draws from the class statistics.

    `weights="auto"` fits the weights on `dataset`, or on such draws. Only that and replay load the base model.
    `remove` names parts to take out of the composites among `adapters`.
    """
    if isinstance(adapters, str | os.PathLike):
        raise TypeError("`adapters` must be a list.")
    if method not in METHODS:
        raise ValueError(f"There is no method {method!r}; choose from {', '.join(METHODS)}.")
    automatic = isinstance(weights, str)
    if automatic and weights != "auto":
        raise ValueError(f"`weights` must be numbers or 'auto', not {weights!r}.")
    if dataset is not None and not automatic:
        raise ValueError("`dataset` is used only to fit the weights; pass `weights='auto'` with it.")
    numbers = None if weights is None or isinstance(weights, str) else [float(weight) for weight in weights]
    sources = [source_of(adapter, f"part-{position}") for position, adapter in enumerate(adapters, 1)]
    check_weights(sources, numbers)
    check_same_base(sources)

    def merged(method: str) -> AdapterState:
        return without_parts(combine(sources, numbers, method, pair_template), remove)

    if method != "replay" and not automatic:
        return SavedAdapter.of(merged(method))

    from . import replay  # it imports the Trainer, which takes longer than the rest of a composition

    if method == "replay":
        if automatic:
            raise ValueError("Replay fits the context itself, so it has no use for automatic weights.")
        sources = replay.with_one_shape(sources)
    composite = merged("statistics")
    base, processor = SavedAdapter.of(composite).load_base_model(base_model, device, dtype)
    if method == "replay":
        return SavedAdapter.of(replay.fit_context(composite, base, processor, seed))

    composite = replace(composite, separate_views=composite.separate_views and method == "statistics")
    adapter = replay.on_base(composite, base, processor)
    engine = choose_engine(adapter.backbone, SavedAdapter.of(composite).dtype_for(dtype), backend)
    fitted = replay.fit_weights(
        adapter, ImageEncoder(adapter.backbone, processor.image_processor, None, engine), dataset, seed
    )
    parts = [replace(part, weight=weight) for part, weight in zip(composite.parts, fitted, strict=True)]
    composite = combine([Source("", composite.with_parts(parts))], None, method)
    return SavedAdapter.of(replace(composite, history={"method": method, "weights": "auto"}))


def source_of(adapter: Adapter, name: str = "part") -> Source:
    """`name` is for an adapter in memory. A folder goes by its last name, so that no local path is published."""
    if isinstance(adapter, Source):
        return adapter
    if isinstance(adapter, SavedAdapter | PromptClassifier):
        return Source(name, (adapter if isinstance(adapter, SavedAdapter) else adapter.saved()).state)
    folder = Path(adapter).expanduser()
    return Source(folder.resolve().name if folder.is_dir() else os.fspath(adapter), SavedAdapter.load(adapter).state)
