"""Going on from an adapter: what it keeps of its earlier runs, and a new view beside its own."""

from dataclasses import replace
from typing import Any

from ..adapter.adapter import Adapter
from ..adapter.model import AdaptedModel
from ..adapter.parts import Part
from ..prompts.kinds import has_input_tokens, new_context
from ..settings import INPUT_TOKEN_SETTINGS, changed, checked_settings, preset, warn_of_idle

FIXED_BY_THE_CONTEXT = (
    *("init_text", "prefix_text", "num_virtual_tokens", "num_prompts", "class_position", "vocab_energy"),
    *("deep_layers", "deep_tokens"),
)
#: In the history of a run that kept no statistics.
WITHOUT_STATISTICS = {"class_statistics": "left out"}


def with_settings(adapter: Adapter, changes: dict[str, Any]) -> Adapter:
    before = adapter.settings
    has_tokens = has_input_tokens(part.context for part in adapter.parts)
    for name in (*FIXED_BY_THE_CONTEXT, *(() if has_tokens else INPUT_TOKEN_SETTINGS)):
        if name in changes and changes[name] != getattr(before, name):
            kind = "" if has_tokens else "deep context, with "
            raise ValueError(f"`{name}` cannot change with `--from`: the adapter has {kind}{getattr(before, name)!r}.")
    settings = checked_settings(changed(vars(before), changes))
    warn_of_idle(settings, before)
    return replace(adapter, settings=settings)


def keeps_statistics(start: Adapter | None, view: str) -> bool:
    """Not where the view's classes were learned without them."""
    if start is None or any(part.images and part.view == view for part in start.parts):
        return True
    learned_bare = any(part.is_bare_prompt and part.classes for part in start.parts) and not start.images
    return not (learned_bare or WITHOUT_STATISTICS.items() <= start.history.items())


def start_view(model: AdaptedModel, view: str) -> None:
    """Make it the view that trains. One that is new, or has no context, gets an untrained one of the adapter's kind."""
    adapter = replace(model.adapter, settings=replace(model.adapter.settings, view=view))
    if any(part.view == view and part.weight for part in adapter.parts):
        model.store(adapter)
        return
    others = [part for part in adapter.parts if part.classes or part.is_bare_prompt]
    has_other_views = any(part.view != view for part in others)
    if has_other_views:
        adapter.task.check_one_label(f"Tags cannot be one view of a product; train {view!r} apart.")
    if layouts := [part.context.layout for part in adapter.parts if part.context]:
        context = layouts[0].untrained(model.backbone)
    else:
        settings = checked_settings(vars(adapter.settings) | preset("deep"))
        context = new_context(model.backbone, settings, adapter.base.special_tokens, model.text.tokenizer)
        adapter = replace(adapter, settings=replace(settings, **context.layout.settings))
    weight = max(part.weight for part in adapter.parts) or 1.0
    adapter = replace(adapter, separate_views=has_other_views)
    model.store(adapter.with_parts([*others, Part(None, view, (), context, weight)]))
