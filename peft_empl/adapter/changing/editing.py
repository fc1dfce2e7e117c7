"""Renaming, describing, merging and dropping classes, with no images."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from ...data.descriptions import read_descriptions
from ...data.words import read_as_words
from ...heads.weights import ClassWeights
from ...messages import counted, some, warn
from ...prompts.names import ClassList, ClassName, check_distinct, is_code
from ..adapter import Adapter
from ..opening import AnyAdapter, as_adapter, open_model
from ..parts import Part

#: A class, by its view and its index there.
Place = tuple[str, int]


def edit(
    adapter: AnyAdapter,
    *,
    rename: Mapping[str, str] | None = None,
    describe: Any = None,
    drop: Sequence[str] = (),
    view: str | None = None,
    base_model: str | os.PathLike[str] | None = None,
) -> Adapter:
    """Rename classes, all at once, describe them, and drop others.

        edit("pets", rename={"kiten": "kitten"}, drop=["blurry"]).save_pretrained("pets")

    Args:
        adapter: A folder, a Hub id, a classifier, or a result of `compose`, `add` or `edit`.
        rename: From old labels to new ones. A class that is renamed onto another merges with it, and one that is
            renamed to a code keeps its words as its text.
        describe: From labels, as they are after `rename`, to the text or texts that the model reads for each; or a
            file of those.
        drop: The labels of classes to take out.
        view: The view to edit, if several have a class of that label.
        base_model: A copy of the adapter's base model, if it has moved.
    """
    if isinstance(drop, str):
        raise TypeError(f"`drop` must be a list of names, not the one string {drop!r}.")
    rename, descriptions = rename or {}, read_descriptions(describe) if describe else {}
    if not (rename or drop or descriptions):
        raise ValueError("There is nothing to edit: give classes to rename, to describe or to drop.")
    adapter = as_adapter(adapter)
    places = [_find(adapter, label, view) for label in (*rename, *drop)]
    if len(set(places)) < len(places):
        raise ValueError("A class is named twice among those to rename and to drop.")
    if rename or descriptions:  # only the tokenizer is needed, and how much of a text is left for a name
        model, _ = open_model(adapter, "cpu", base_model=base_model, text_layers=False)

    changes: dict[Place, ClassName | None] = dict.fromkeys(places)
    for (own_view, index), label in zip(places, rename.values(), strict=False):
        old = adapter.views[own_view].names[index]
        texts = (
            [one.text for one in old.wordings] if old.descriptions or (is_code(label) and not old.is_bare_code) else []
        )
        changes[own_view, index] = model.class_names([label], {label: descriptions.get(label, texts)})[0]
    adapter = _changed(adapter, changes)

    changes = {_find(adapter, label, view): None for label in descriptions}
    for (own_view, index), texts in zip(list(changes), descriptions.values(), strict=True):
        label = adapter.views[own_view].names[index].label
        changes[own_view, index] = model.class_names([label], {label: texts})[0]
    adapter = _changed(adapter, changes) if changes else adapter
    for name, classes in adapter.views.items():
        if not classes.names:
            raise ValueError(f"No class of {name!r} would be left.")
        check_distinct(classes.names, (adapter.counts(name) > 0).tolist())
    return adapter


def with_descriptions(adapter: Adapter, view: str, names: Sequence[ClassName]) -> Adapter:
    """Those of the names that are classes of the view give them their descriptions."""
    known = adapter.views[view]
    changes = {
        (view, index): replace(known.names[index], descriptions=name.descriptions)
        for name in names
        if (index := known.index(name)) is not None and known.names[index].descriptions != name.descriptions
    }
    return _changed(adapter, changes) if changes else adapter


def _find(adapter: Adapter, label: str, view: str | None) -> Place:
    views = {view: adapter.views[adapter.parts_of(view)[0].view]} if view else adapter.views
    classes = [((name, index), one) for name, known in views.items() for index, one in enumerate(known.names)]
    found = [place for place, one in classes if one.label == label]
    found = found or [place for place, one in classes if one.text == read_as_words(label)]
    if not found:
        raise ValueError(f"The adapter has no class {label!r}; it has {some((one.label for _, one in classes), 20)}.")
    if len(found) > 1:
        raise ValueError(f"{label!r} is a class of {some(name for name, _ in found)}; say which with `--view`.")
    return found[0]


def _changed(adapter: Adapter, changes: Mapping[Place, ClassName | None]) -> Adapter:
    """Each of these classes gets its new name, or with None is dropped."""

    def edited(part: Part) -> Part:
        known = zip(adapter.places(part).tolist(), part.classes, strict=True)
        names = [changes.get((part.view, index), name) for index, name in known]
        classes = ClassList(filter(None, names))
        places = torch.tensor([-1 if name is None else classes.index(name) for name in names], dtype=torch.long)
        if part.images and not part.is_pool and (part.images.labels < 0).any() and part.counts[places < 0].any():
            warn(
                "The adapter did not record each image's class, so the hashes of "
                f"{counted(round(part.counts[places < 0].sum().item()), 'dropped image')} stay, "
                "and `add` will take those images for counted."
            )
        worded = [
            old.is_bare_code and not new.is_bare_code for old, new in zip(part.classes, names, strict=True) if new
        ]
        return _trusting_words(part.regrouped(classes.names, places), sum(worded) / max(len(worded), 1))

    parts = [edited(part) for part in adapter.parts]
    return adapter.with_parts([part for part in parts if part.classes or part.context] or parts[:1])


def _trusting_words(part: Part, share: float) -> Part:
    """The text's weights were fitted on codes. As far as words have taken their place, the prior's return."""
    if not (share and part.images and isinstance(old := part.images.head_weights, ClassWeights)):
        return part
    names = ("prompt_weight", "centring", "gate_name_weight", "gate_output_weight", "gate_distance_weight", "gate_bias")
    restored = {name: (1 - share) * getattr(old, name) + share * getattr(ClassWeights, name) for name in names}
    novelty = None if old.novelty and old.novelty.name_weight else old.novelty  # its limit was set on the old logits
    weights = replace(old, **restored, novelty=novelty)
    return replace(part, images=replace(part.images, head_weights=weights))
