"""Renaming, merging and dropping classes, with no images."""

import os
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch

from ..adapter.naming import class_names
from ..adapter.parts import UNKNOWN_CLASS, Part
from ..adapter.prediction import check_distinct
from ..adapter.state import AdapterState
from ..classifier import PromptClassifier
from ..data.words import read_as_words
from ..heads.statistics import ClassStatistics
from ..messages import counted, some
from ..prompts.names import ClassList, ClassName
from ..tuner.saved import SavedAdapter

#: A class, by its view and its index there.
Place = tuple[str, int]


def edit(
    adapter: str | os.PathLike[str] | SavedAdapter,
    *,
    rename: Mapping[str, str] | None = None,
    drop: Sequence[str] = (),
    view: str | None = None,
    base_model: str | os.PathLike[str] | None = None,
) -> SavedAdapter:
    """Rename classes, all at once, and drop others. A class that is renamed onto another merges with it.

    edit("pets", rename={"kiten": "kitten"}, drop=["blurry"]).save_pretrained("pets")
    """
    if isinstance(drop, str):
        raise TypeError(f"`drop` must be a list of names, not the one string {drop!r}.")
    if not (rename or drop):
        raise ValueError("There is nothing to edit: give classes to rename or to drop.")
    saved = adapter if isinstance(adapter, SavedAdapter) else SavedAdapter.load(adapter)
    state = saved.state
    places = [_find(state, label, view) for label in (*(rename or {}), *drop)]
    if len(set(places)) < len(places):
        raise ValueError("A class is named twice among those to rename and to drop.")
    new_names: dict[Place, ClassName | None] = dict.fromkeys(places)
    if rename:  # only the base model's tokenizer is needed, and how much of its text is left for a name
        on_base = PromptClassifier.from_pretrained(saved, "cpu", base_model=base_model).adapter
        new_names |= {
            place: class_names(on_base, [label])[0] for place, label in zip(places, rename.values(), strict=False)
        }

    def edited(part: Part) -> Part:
        known = zip(state.places(part).tolist(), part.classes, strict=True)
        names = [new_names.get((part.view, index), name) for index, name in known]
        kept = [name for name in names if name is not None]
        classes = ClassList(kept)
        part = _without(part, torch.tensor([name is not None for name in names], dtype=torch.bool))
        return part.regrouped(classes.names, torch.tensor([classes.index(name) for name in kept], dtype=torch.long))

    state = state.with_parts([edited(part) for part in state.parts])
    for name, classes in state.views.items():
        if not classes.names:
            raise ValueError(f"No class of {name!r} would be left.")
        check_distinct(classes.names, (state.counts(name) > 0).tolist())
    return SavedAdapter.of(state)


def _find(state: AdapterState, label: str, view: str | None) -> Place:
    views = {view: state.views[state.parts_of(view)[0].view]} if view else state.views
    classes = [((name, index), one) for name, known in views.items() for index, one in enumerate(known.names)]
    found = [place for place, one in classes if one.label == label]
    found = found or [place for place, one in classes if one.text == read_as_words(label)]
    if not found:
        raise ValueError(f"The adapter has no class {label!r}; it has {some((one.label for _, one in classes), 20)}.")
    if len(found) > 1:
        raise ValueError(f"{label!r} is a class of {some(name for name, _ in found)}; say which with `--view`.")
    return found[0]


def _without(part: Part, kept: torch.Tensor) -> Part:
    """The dropped classes' share of the scatter cannot be taken out, so the scatter shrinks to the images left."""
    classes = tuple(name for name, keep in zip(part.classes, kept, strict=True) if keep)
    if kept.all() or (evidence := part.evidence) is None:
        return replace(part, classes=classes)
    old = evidence.statistics
    if evidence.recipe is None and not old.counts[kept].any():
        return replace(part, classes=classes, evidence=None)
    sizes = old.counts if evidence.pool else (old.counts - 1).clamp(min=0)
    share = sizes[kept].sum() / sizes.sum().clamp(min=1e-12)
    statistics = ClassStatistics(old.counts[kept], old.means[kept], old.factors * share.sqrt(), old.residual * share)

    stays = torch.cat([kept, torch.tensor([True])])[evidence.image_classes]
    image_classes = torch.cat([kept.cumsum(0) - 1, torch.tensor([UNKNOWN_CLASS])])[evidence.image_classes[stays]]
    if not evidence.pool and (strays := round(old.counts[~kept].sum().item()) - int((~stays).sum())):
        warnings.warn(
            f"Format 1 did not record each image's class, so the hashes of {counted(strays, 'dropped image')} stay, "
            "and `add` will take those images for counted.",
            stacklevel=2,
        )
    evidence = replace(
        evidence, statistics=statistics, image_ids=evidence.image_ids[stays], image_classes=image_classes
    )
    return replace(part, classes=classes, evidence=evidence)
