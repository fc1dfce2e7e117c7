"""Teaching an adapter new classes or images with no gradient step."""

import os
import sys
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from ...data.decisions import warn_of_counted
from ...data.descriptions import read_descriptions
from ...data.labels import same_label
from ...data.sources import describe, read_training_rows
from ...data.splits import ReadOptions
from ...data.unlabelled import encode_pool, read_pool
from ...messages import some
from ..adapter import Adapter
from ..model import Scoring
from ..opening import AnyAdapter, adapter_unless_base_model, open_model
from .learning import add_images, add_names, fit_label_threshold, note_column, set_task
from .pooling import check_can_pool, set_pool


def add(
    adapter: AnyAdapter,
    dataset: Any = None,
    *,
    names: Sequence[str] | None = None,
    descriptions: Any = None,
    unlabelled: Any = None,
    classes: Sequence[str] | None = None,
    view: str | None = None,
    base_model: str | os.PathLike[str] | None = None,
    device: Any = None,
    dtype: Any = None,
    backend: str | None = None,
    **reading: Any,
) -> Adapter:
    """An adapter with more labelled images, classes that have only a name, or unlabelled images.

        add("pets", "new-photos", names=["lynx"]).save_pretrained("more-pets")

    Args:
        adapter: A folder, a Hub id, a classifier or an earlier result. A base model starts a new adapter.
        dataset: Labelled images, as for `fit`. One that comes back under another label moves.
        names: Classes that have only a name.
        descriptions: From labels to the text or texts that the model reads for each; or a file of those.
        unlabelled: A folder or `Dataset` of images without labels. They replace any earlier ones.
        classes: Keep only these classes' rows of the dataset.
        view: The view to add to, if the adapter has several and the dataset has no column named after each.
        base_model: A copy of the adapter's base model, if it has moved.
        device: Where the model runs. None: a GPU if there is one.
        dtype: The image tower's precision. None: the fastest that is safe.
        backend: What runs the image tower: "torch" or "openvino".
        reading: How the dataset is read: `label_column`, `image_column`, `image_dir`, `label_separator` and
            `dataset_config`.
    """
    given = dataset, names, descriptions, unlabelled, classes, view, reading
    return added(adapter, *given, (device, dtype, base_model, backend), partial(print, file=sys.stderr))


def added(
    source: AnyAdapter,
    dataset: Any,
    names: Sequence[str] | None,
    descriptions: Any,
    unlabelled: Any,
    classes: Sequence[str] | None,
    view: str | None,
    reading: Mapping[str, Any],
    opening: tuple[Any, ...],
    say: Callable[[str], None],
) -> Adapter:
    texts = read_descriptions(descriptions) if descriptions else {}
    if dataset is None and not names and unlabelled is None and not texts:
        raise ValueError("There is nothing to add: give a dataset, names, descriptions or unlabelled images.")
    start = adapter_unless_base_model(source)
    options = ReadOptions(**{**reading, "label_column": None}, as_tags=bool(start and start.multi_label))
    columns = columns_by_view(start, view, reading.get("label_column"), only_images=not (names or unlabelled))
    pool_images = None if unlabelled is None else read_pool(unlabelled)
    rows = {
        view: read_training_rows(dataset, replace(options, label_column=column), classes).without_empty_classes()
        for view, column in columns.items()
        if dataset is not None
    }
    model, encoder = open_model(start or source, *opening)
    model.check_fresh()
    own = {view: model.labels(view) for view in model.adapter.views}
    texts = match_descriptions(
        texts,
        [*(names or []), *(label for one in (*own.values(), *(one.classes for one in rows.values())) for label in one)],
    )

    for view in columns:
        if pool_images is not None:
            model.store(model.adapter.without_pool(view))
        by_name = model.class_names(names, texts) if names else []
        if described := [label for label in own[view] if label in texts]:
            add_names(model, view, model.class_names(described, texts))
        if view in rows:
            set_task(model, rows[view].multi_label)
            with_images = model.class_names(rows[view].classes, texts) if rows[view].classes else []
            print(describe({"train": rows[view]}), file=sys.stderr)
            data = rows[view].encode(encoder)
            say(add_images(model, view, with_images, data).summary)
            counted_ids = (one.images.ids for one in model.adapter.labellings(view).values())
            warn_of_counted(rows[view].dropped, data.ids, counted_ids)
            note_column(model, view, rows[view].columns)
            if model.adapter.label_threshold is None:
                fit_label_threshold(model, data)
        if by_name:
            before = len(model.labels(view))
            add_names(model, view, by_name)
            say(f"Added {len(model.labels(view)) - before} of the {len(by_name)} names as new classes.")
        if pool_images is not None:
            check_can_pool(model.adapter, view)
            dropped = rows[view].dropped if rows else frozenset()
            say(set_pool(model, view, encode_pool(encoder, pool_images, dropped=dropped)[1]))
        model.head_for(scoring=Scoring(view=view))  # names that cannot be told apart are refused now, not in use
    return model.snapshot()


def columns_by_view(
    adapter: Adapter | None, view: str | None, columns: str | Sequence[str] | None, only_images: bool
) -> dict[str, str | None]:
    """Which column of labels goes to which of the adapter's views."""
    views, columns = list(adapter.views) if adapter else ["label"], [columns] if isinstance(columns, str) else columns
    if view is None and len(views) > 1:
        if not only_images or not set(columns or views) <= set(views):
            raise ValueError(
                f"The adapter is a product of views; say with `--view` which to add to: {', '.join(views)}."
            )
        return {name: name for name in columns or views}
    if columns and len(columns) > 1:
        raise ValueError("Several label columns need an adapter with a view named after each; `train` makes one.")
    if view not in (None, *views):
        raise ValueError(f"The adapter has no view {view!r}; it has {some(views)}.")
    return {view or views[0]: columns[0] if columns else None}


def match_descriptions(texts: Mapping[str, list[str]], labels: Sequence[str]) -> dict[str, list[str]]:
    """By the labels as the data spells them."""
    typed = {same_label(key): key for key in texts.keys() - set(labels)}
    keys = {label: key for label in labels if (key := label if label in texts else typed.get(same_label(label)))}
    if unused := [key for key in texts if key not in keys.values()]:
        warnings.warn(f"These descriptions are of no class, and are not used: {some(unused)}.", stacklevel=2)
    return {label: texts[key] for label, key in keys.items()}
