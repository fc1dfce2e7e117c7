"""In a product of views each view keeps its own context. Which one applies follows from the names asked for."""

from collections.abc import Sequence

from ..backbones import TokenIds
from .config import EMPLConfig
from .records import classes_by_view


def names_by_view(config: EMPLConfig) -> dict[str, list[TokenIds]]:
    views = classes_by_view(config.parts)
    return {view: [tuple(record["token_ids"]) for record in records] for view, records in views.items()}


def view_of(config: EMPLConfig, names: Sequence[TokenIds]) -> str | None:
    """The view that knows most of the names, or None where all the parts share one context."""
    if not config.separate_views:
        return None
    known = {view: len(set(names) & set(classes)) for view, classes in names_by_view(config).items()}
    best = max(sorted(known), key=known.__getitem__)
    return best if known[best] else None


def split_pairs(config: EMPLConfig, names: Sequence[TokenIds]) -> dict[str, list[int]] | None:
    """For each view, the index of its class within each name; None unless every name holds a class of every view."""
    views = names_by_view(config)
    if not config.separate_views or len(views) < 2 or any(set(names) & set(known) for known in views.values()):
        return None
    indices: dict[str, list[int]] = {view: [] for view in views}
    longest_first = sorted(
        ((view, index, words) for view, classes in views.items() for index, words in enumerate(classes)),
        key=lambda entry: -len(entry[2]),
    )
    for name in names:
        found: dict[str, int] = {}
        for view, index, words in longest_first:  # "navy blue" before "blue"
            starts = [start for start in range(len(name)) if name[start : start + len(words)] == words]
            if starts and view not in found:
                found[view] = index
                name = (*name[: starts[0]], -1, *name[starts[0] + len(words) :])
        if len(found) < len(views):
            return None
        for view, index in found.items():
            indices[view].append(index)
    return indices
