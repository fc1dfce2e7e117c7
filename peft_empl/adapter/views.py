"""In a product of views each view keeps its own context. Unless the caller says which, it follows from the names."""

import itertools
import math
from collections.abc import Sequence

from ..prompts.names import ClassName
from ..settings import MAX_CLASSES, fill_template, template_fields
from .adapter import Adapter


def view_of(adapter: Adapter, names: Sequence[ClassName]) -> str | None:
    """The view that knows most of the names, or None where all the parts share one context."""
    if not adapter.separate_views:
        return None
    known = {view: len(set(classes.find(names)) - {None}) for view, classes in adapter.views.items()}
    best = max(sorted(known), key=known.__getitem__)
    return best if known[best] else None


def pair_name(adapter: Adapter, labels: dict[str, str]) -> str:
    """The name of a product's class, from its label in each view."""
    template = _template(adapter)
    return " ".join(labels[view] for view in adapter.views) if template is None else fill_template(template, labels)


def pairs_of(adapter: Adapter) -> dict[str, tuple[int, ...]]:
    """Every class of a product by its name, with its index in each view."""
    views = {view: [name.label for name in classes.names] for view, classes in adapter.views.items()}
    if math.prod(map(len, views.values())) > MAX_CLASSES:
        raise ValueError(f"The views have over {MAX_CLASSES:,} combinations; name the classes or a view.")
    return {
        pair_name(adapter, {view: views[view][index] for view, index in zip(views, pair, strict=True)}): pair
        for pair in itertools.product(*(range(len(labels)) for labels in views.values()))
    }


def split_pairs(adapter: Adapter, names: Sequence[ClassName]) -> dict[int, tuple[int, ...]]:
    """The places of the names that hold a class of every view, each with those classes.

    It is empty where the list is rather one view's, as "navy blue" may be among colours.
    """
    views = list(adapter.views.values())
    if not adapter.separate_views or len(views) < 2:
        return {}
    exact = pairs_of(adapter) if math.prod(len(classes.names) for classes in views) <= MAX_CLASSES else {}
    pairs, of_one_view = {}, 0
    for place, name in enumerate(names):
        if name.label in exact:
            pairs[place] = exact[name.label]
        elif any(name.token_ids in classes.by_tokens for classes in views):
            of_one_view += 1
        elif pair := _classes_within(adapter, name.token_ids):
            pairs[place] = pair
    return pairs if len(pairs) > of_one_view else {}


def _classes_within(adapter: Adapter, tokens: tuple[int, ...]) -> tuple[int, ...]:
    """Longer classes first, so "navy blue" before "blue". Views that share a name take it in the pair's order."""
    views = {view: adapter.views[view].by_tokens for view in template_fields(_template(adapter) or "") or adapter.views}
    spans, taken = [], set[int]()
    for length in range(len(tokens), 0, -1):
        for start in range(len(tokens) - length + 1):
            words, places = tokens[start : start + length], range(start, start + length)
            if (owners := sum(words in classes for classes in views.values())) and taken.isdisjoint(places):
                taken.update(places)
                spans.append((start if owners > 1 else -length, words))
    found: dict[str, int] = {}
    for _, words in sorted(spans, key=lambda span: span[0]):
        if open_views := [view for view in views if view not in found and words in views[view]]:
            found[open_views[0]] = views[open_views[0]][words][0]
    return tuple(found[view] for view in adapter.views) if len(found) == len(views) else ()


def _template(adapter: Adapter) -> str | None:
    """A part's template may name views that this adapter lacks."""
    template = adapter.settings.pair_template
    return template if template and set(template_fields(template)) == set(adapter.views) else None
