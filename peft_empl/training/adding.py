"""Teaching an adapter new classes or images with no gradient step."""

import os
import sys
from collections.abc import Sequence
from typing import Any

from ..adapter.learning import add_images, add_names
from ..adapter.naming import class_names
from ..adapter.pooling import check_can_pool, set_pool
from ..adapter.prediction import Scoring
from ..classifier import PromptClassifier
from ..data.sources import describe, read_training_rows
from ..data.splits import ReadOptions
from ..data.unlabelled import encode_pool, read_pool
from ..tuner.live import snapshot
from ..tuner.saved import SavedAdapter


def add(
    adapter: str | os.PathLike[str] | SavedAdapter,
    dataset: Any = None,
    *,
    names: Sequence[str] | None = None,
    unlabelled: Any = None,
    classes: Sequence[str] | None = None,
    view: str | None = None,
    base_model: str | os.PathLike[str] | None = None,
    device: Any = None,
    dtype: Any = None,
    backend: str | None = None,
    **reading: Any,
) -> SavedAdapter:
    """An adapter, or a base model, with more labelled images, classes that have only a name, or unlabelled images.

    add("pets", "new-photos", names=["lynx"]).save_pretrained("more-pets")
    """
    saved, lines = added(
        adapter, dataset, names, unlabelled, classes, view, ReadOptions(**reading), base_model, device, dtype, backend
    )
    print(*lines, sep="\n", file=sys.stderr)
    return saved


def added(
    source: str | os.PathLike[str] | SavedAdapter,
    dataset: Any,
    names: Sequence[str] | None,
    unlabelled: Any,
    classes: Sequence[str] | None,
    view: str | None,
    reading: ReadOptions,
    base_model: str | os.PathLike[str] | None,
    device: Any,
    dtype: Any,
    backend: str | None,
) -> tuple[SavedAdapter, list[str]]:
    """Also returns lines that say what was done."""
    if dataset is None and not names and unlabelled is None:
        raise ValueError("There is nothing to add: give a dataset, names or unlabelled images.")
    pool_images = None if unlabelled is None else read_pool(unlabelled)
    rows = None if dataset is None else read_training_rows(dataset, reading, classes).without_empty_classes()
    classifier = PromptClassifier.from_pretrained(source, device, dtype, base_model=base_model, backend=backend)
    adapter, views, lines = classifier.adapter, list(classifier.views), []
    if view is None and len(views) > 1:
        raise ValueError(f"The adapter is a product of views; say with `--view` which to add to: {', '.join(views)}.")
    view = adapter.state.parts_of(view or views[0])[0].view
    by_name = class_names(adapter, names) if names else []

    if rows is not None:
        if rows.multi_label or classifier.multi_label:
            raise ValueError("Multi-label adapters have no class statistics; train with `--from` instead.")
        with_images = class_names(adapter, rows.classes)
        adapter.check_fresh()
        print(describe({"train": rows}), file=sys.stderr)
        data = rows.encode(classifier.encoder)
        lines.append(add_images(adapter, view, with_images, data.features, data.labels, data.ids).summary)
    if by_name:
        before = len(classifier.views[view])
        add_names(adapter, view, by_name)
        lines.append(f"Added {len(classifier.views[view]) - before} of the {len(by_name)} names as new classes.")
    if pool_images is not None:
        check_can_pool(adapter.state, view)
        pool = encode_pool(classifier.encoder, pool_images)[1]
        lines.append(set_pool(adapter, view, pool.features, pool.ids))
    classifier.head(
        scoring=Scoring(view=view)
    )  # names that cannot be told apart are refused now, not when someone predicts
    return SavedAdapter.of(snapshot(adapter)), lines
