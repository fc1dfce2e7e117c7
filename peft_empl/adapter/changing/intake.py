"""Taking a dataset into an adapter: the steps that `add`, `fit` and the Trainer share, and what they refuse."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch

from ...data.columns import LABEL_COLUMNS, plain
from ...data.decisions import warn_of_counted
from ...data.features import FeatureSet, ImageEncoder
from ...data.images import loses_too_much
from ...data.labelled import LabelledImages
from ...data.labels import same_label
from ...data.words import read_as_words
from ...messages import some, warn
from ...prompts.names import ClassName, are_numbers, is_code
from ...settings import MAX_CLASSES, Settings
from ..adapter import Adapter
from ..model import AdaptedModel
from ..views import pairs_of
from .counting import Outcome
from .learning import add_images, add_names, drop_statistics, set_task

#: From labels to the texts that the model reads for each.
Texts = Mapping[str, Sequence[str]]

#: Like a code, each of these means something else in every column.
ANSWERS = ("yes", "no", "true", "false", "other", "none", "unknown")


def columns_by_view(
    adapter: Adapter | None, view: str | None, label_column: str | Sequence[str] | None, every_view: bool = False
) -> dict[str, str | None]:
    """Which column of labels goes to which view. With `every_view`, a product reads the columns of its views' names."""
    columns = [label_column] if isinstance(label_column, str) else list(label_column or [])
    views = list(adapter.views) if adapter else [Settings.view]
    if len(set(columns)) < len(columns):
        raise ValueError(f"A label column is named twice: {some(columns)}.")
    if len(columns) > 1 and view is not None:
        raise ValueError("`view` cannot be used with several label columns.")
    named = {one: name for name in views if adapter and name != Settings.view for one in _columns_of(adapter, name)}
    own: dict[str, str | None] = {one if one in views else named.get(plain(one), one): one for one in columns}
    if len(columns) > 1:
        return own
    if view is not None or len(views) == 1:
        return {view or views[0]: columns[0] if columns else None}
    if not ((own or every_view) and own.keys() <= set(views)):
        raise ValueError(f"The adapter is a product of views; say with `--view` which one: {', '.join(views)}.")
    return own or {name: name for name in views}


def with_view_named(adapter: Adapter, rows: Mapping[str, LabelledImages]) -> Adapter:
    """An adapter of one column has the default view. Beside other columns, that view takes its column's name."""
    default = Settings.view
    if len(rows) < 2 or default in rows or default not in adapter.views:
        return adapter
    columns, labels = _columns_of(adapter, default), [name.label for name in adapter.views[default].names]
    for view in (view for view in rows if view not in adapter.views):
        if plain(view) in columns or (not columns and None not in rows[view].find(labels)):
            parts = [replace(part, view=view) if part.view == default else part for part in adapter.parts]
            return replace(adapter, settings=replace(adapter.settings, view=view)).with_parts(parts)
    return adapter


def match_descriptions(texts: Texts, labels: Sequence[str]) -> dict[str, Sequence[str]]:
    """By the labels as the data spells them. `labels` has each once for every column that it is in."""
    typed = {same_label(key): key for key in texts.keys() - set(labels)}
    keys = {label: key for label in labels if (key := label if label in texts else typed.get(same_label(label)))}
    for label, columns in Counter(labels).items():
        if columns > 1 and label in keys and (is_code(label) or len(label) == 1 or label.lower() in ANSWERS):
            raise ValueError(
                f"{label!r} is a label in several columns, so its description could be of any. Train one column at a "
                "time, with `--from`, `--view` and that column's descriptions."
            )
    if unused := [key for key in texts if key not in keys.values()]:
        warn(f"These descriptions are of no class, and are not used: {some(unused)}.")
    return {label: texts[key] for label, key in keys.items()}


def labels_in(adapter: Adapter | None, view: str, rows: LabelledImages | FeatureSet | None) -> list[str]:
    """All that a description may be of: the view's labels and the data's, each once."""
    known = adapter.views[view].names if adapter and view in adapter.views else []
    given = [*rows.classes, *getattr(rows, "left_out", [])] if rows is not None else []
    return list(dict.fromkeys([*(name.label for name in known), *given]))


def checked_names(model: AdaptedModel, view: str, rows: LabelledImages | FeatureSet, texts: Texts) -> list[ClassName]:
    """The classes of the rows, after all that can be refused before an image is encoded."""
    set_task(model, rows.multi_label)
    names = model.class_names(rows.classes, texts) if rows.classes else []
    known = model.adapter.views.get(view)
    if not (names and known and known.names):
        return names
    counts = model.adapter.counts(view)
    places = [known.index(name) for name in names]
    if not counts.any() and set(places) == {None} and are_numbers(names) and not are_numbers(known.names):
        raise ValueError(
            f"The labels are numbers, but the adapter's classes are {some(model.labels(view), 3)}. Give the labels "
            "those names, as with `dataset.cast_column('label', ClassLabel(names=classes))`."
        )
    if rows.multi_label and counts.any():
        for label, place, count in zip(rows.classes, places, rows.counts.tolist(), strict=True):
            if count == len(rows) and (place is None or not counts[place]):
                raise ValueError(
                    f"Every image has the new tag {label!r}, so all images would get it. Give some without it too."
                )
    return names


def choose_cropping(model: AdaptedModel, encoder: ImageEncoder, rows: LabelledImages | FeatureSet) -> None:
    """Before the rows are encoded. An adapter that has learned nothing from images yet may read them whole."""
    adapter = model.adapter
    has_learned = adapter.images or any(part.is_bare_prompt and part.classes for part in adapter.parts)
    if has_learned or not isinstance(rows, LabelledImages) or rows.holds_features:
        return
    if loses_too_much(encoder.image_processor, rows.images):
        warn(
            "The base model's processor would crop much of these images away, so they are read whole. Pixels of your "
            "own must be made likewise, as the adapter's card shows."
        )
        model.store(replace(adapter, whole_images=True))
        encoder.image_processor = model.image_processor(encoder.image_processor)


def describe_classes(model: AdaptedModel, view: str, texts: Texts) -> None:
    if described := [label for label in model.labels(view) if label in texts]:
        add_names(model, view, model.class_names(described, texts))


def take_in(
    model: AdaptedModel,
    view: str,
    rows: LabelledImages | FeatureSet,
    data: FeatureSet,
    texts: Texts,
    with_statistics: bool = True,
) -> tuple[FeatureSet, Outcome | None]:
    """`data` holds the features of the rows. Returns those to learn from, and what became of them in the statistics."""
    names, outcome = checked_names(model, view, rows, texts), None
    columns, dropped = (rows.columns, rows.dropped) if isinstance(rows, LabelledImages) else ((), frozenset())
    if not data.multi_label:
        data = _without_contradictions(data)
        _check_column(model.adapter, view, names, data, columns[-1] if columns else None)
    describe_classes(model, view, texts)
    if with_statistics:
        outcome = add_images(model, view, names, data)
        warn_of_counted(dropped, data.ids, (one.images.ids for one in model.adapter.labellings(view).values()))
    else:
        if model.adapter.labellings(view):
            warn(f"This run keeps no class statistics, so those that {view!r} had are dropped.")
        drop_statistics(model, view)
        add_names(model, view, names)
    _note_column(model, view, columns)
    check_pairs(model.adapter)
    return data, outcome


def check_pairs(adapter: Adapter) -> None:
    """("light", "blue jeans") and ("light blue", "jeans") would be one class of a product."""
    count = math.prod(len(classes.names) for classes in adapter.views.values())
    if len(adapter.views) > 1 and count <= MAX_CLASSES and len(set(map(read_as_words, pairs_of(adapter)))) < count:
        template = " with ".join(f"{{{view}}}" for view in adapter.views)
        raise ValueError(
            f"Two pairs of labels spell the same name. Set them apart with `--pair_template {template!r}`."
        )


def _note_column(model: AdaptedModel, view: str, columns: Sequence[str]) -> None:
    """So that composing can tell two attributes that were given one view. `columns` begins with the images'."""
    if len(columns) == 2:
        column, adapter = "label" if plain(columns[1]) in LABEL_COLUMNS else plain(columns[1]), model.adapter
        own = [part for part in adapter.parts_of(view) if part.name is None and part.label_column is None]
        parts = tuple(replace(part, label_column=column) if part in own else part for part in adapter.parts)
        model.store(replace(adapter, parts=parts))


def _without_contradictions(data: FeatureSet) -> FeatureSet:
    """An image under two labels teaches neither. Encoding has named it in a warning."""
    ids, labels = torch.stack([data.ids, data.labels]).unique(dim=1)[0].unique(return_counts=True)
    stays = ~torch.isin(data.ids, ids[labels > 1])
    if not stays.any():
        raise ValueError("Every image stands under two labels or more. If they are tags, give them in a table.")
    return data if stays.all() else data.select(stays)


def _columns_of(adapter: Adapter, view: str) -> set[str]:
    """Those that the view was learned from, but for such as "label", which say nothing of an attribute."""
    return {part.label_column for part in adapter.parts_of(view) if part.label_column} - set(LABEL_COLUMNS)


def _check_column(
    adapter: Adapter, view: str, names: Sequence[ClassName], data: FeatureSet, column: str | None
) -> None:
    """An image has one label in a view, so another attribute's would take it out of its class."""
    own, given = _columns_of(adapter, view), {plain(column or "label")} - set(LABEL_COLUMNS)
    labellings = adapter.labellings(view).values()
    if not labellings or own == given or own & given:
        return
    comes_back = torch.isin(torch.cat([one.images.ids for one in labellings]), data.ids)
    shares_a_class = any(adapter.views[view].index(name) is not None for name in names)
    if (own and given and comes_back.any()) or (not shares_a_class and comes_back.float().mean() > 0.5):
        raise ValueError(
            f"The adapter has these images under the labels of the column {some(sorted(own) or ['label'])}, "
            f"which those of {column!r} would replace. For an answer in each, use `train --from` with a new `--view`; "
            "to correct labels, keep the column's name."
        )
