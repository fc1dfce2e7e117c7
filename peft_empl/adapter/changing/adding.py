"""Teaching an adapter new classes or images with no gradient step."""

import os
import sys
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from ...backbones.loading import Device, Precision
from ...data.descriptions import Descriptions, read_descriptions
from ...data.sources import describe, read_training_rows
from ...data.splits import ReadOptions, Source
from ...data.unlabelled import encode_pool, read_pool
from ...messages import some, warn
from ...settings import Settings
from ..adapter import Adapter
from ..model import Scoring
from ..opening import AnyAdapter, adapter_unless_base_model, open_model
from . import intake
from .learning import add_names, check_can_pool, fit_label_threshold, set_pool


def add(
    adapter: AnyAdapter,
    dataset: Source | None = None,
    *,
    names: Sequence[str] | None = None,
    descriptions: Descriptions | None = None,
    unlabelled: object = None,
    classes: Sequence[str] | None = None,
    view: str | None = None,
    base_model: str | os.PathLike[str] | None = None,
    device: Device = None,
    dtype: Precision = None,
    backend: str | None = None,
    label_column: str | Sequence[str] | None = None,
    log: Callable[[str], None] = lambda line: print(line, file=sys.stderr),
    **reading: Any,
) -> Adapter:
    """An adapter with more labelled images, classes that have only a name, or unlabelled images.

        add("pets", "new-photos", names=["lynx"]).save_pretrained("more-pets")

    Args:
        adapter: A folder, a Hub id, a model from `get_peft_model`, a classifier or an earlier result; it is not
            changed. A base model starts a new adapter.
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
        label_column: The column of labels or, for a product, one for each of several views.
        log: Takes each line that says what was added.
        reading: How the dataset is read: `image_column`, `image_dir`, `label_separator` and `dataset_config`.
    """
    texts = read_descriptions(descriptions or {})
    if dataset is None and not names and unlabelled is None and not texts:
        raise ValueError("There is nothing to add: give a dataset, names, descriptions or unlabelled images.")
    for name, value in {"label_column": label_column, **reading, "classes": classes}.items():
        if value is not None and dataset is None:
            warn(f"`--{name}` is ignored without `--dataset`.")
    start = adapter_unless_base_model(adapter)
    columns = intake.columns_by_view(start, view, label_column, every_view=not names and unlabelled is None)
    views = list(start.views) if start else [Settings.view]
    if missing := [one for one in columns if one not in views]:
        raise ValueError(f"The adapter has no view {missing[0]!r}; it has {some(views)}. `train --from` makes one.")
    if names and len(columns) > 1:
        raise ValueError("`names` go to one view; say with `--view` which.")
    options = ReadOptions(**reading, as_tags=bool(start and start.multi_label))
    pool_images = None if unlabelled is None else read_pool(unlabelled)
    rows = {
        view: read_training_rows(dataset, replace(options, label_column=column), classes).without_empty_classes()
        for view, column in columns.items()
        if dataset is not None
    }
    labels = [
        label
        for view in columns
        for label in dict.fromkeys([*intake.labels_in(start, view, rows.get(view)), *(names or [])])
    ]
    matched = intake.match_descriptions(texts, labels)
    model, encoder = open_model(start or adapter, device, dtype, base_model, backend)
    model.check_fresh()
    by_name = model.class_names(names, matched) if names else []
    for view, own in rows.items():
        intake.checked_names(model, view, own, matched)
        intake.choose_cropping(model, encoder, own)

    for view in columns:
        if pool_images is not None:
            model.store(model.adapter.without_pool(view))
        intake.describe_classes(model, view, matched)
        if view in rows:
            print(describe({"train": rows[view]}), file=sys.stderr)
            data, outcome = intake.take_in(model, view, rows[view], rows[view].encode(encoder), matched)
            log(str(outcome))
            if model.adapter.label_threshold is None:
                fit_label_threshold(model, data)
        if by_name:
            before = len(model.labels(view))
            add_names(model, view, by_name)
            intake.check_pairs(model.adapter)
            log(f"Added {len(model.labels(view)) - before} of the {len(by_name)} names as new classes.")
        if pool_images is not None:
            check_can_pool(model.adapter, view)
            dropped = rows[view].dropped if rows else frozenset()
            log(set_pool(model, view, encode_pool(encoder, pool_images, dropped=dropped)[1]))
        model.head_for(scoring=Scoring(view=view))  # names that cannot be told apart are refused now, not in use
    return model.snapshot()
