"""Taking a pool of unlabelled images into an adapter, as one removable part."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from ..heads.fitting import usual_recipe
from ..heads.pool import OUTPUT_WEIGHT, soft_labels
from ..heads.statistics import measure, truncate
from ..prompts.names import are_codes
from .learning import ROWS_AT_ONCE, frozen_opening
from .model import Adapter
from .parts import Evidence, Part
from .prediction import Scoring, view_head
from .state import AdapterState

POOL_NAME = "unlabelled"


def check_can_pool(state: AdapterState, view: str) -> None:
    if state.multi_label:
        raise ValueError("Unlabelled images go into class statistics, and a multi-label adapter has none.")
    if len(state.views[view].names) < 2:
        raise ValueError("Unlabelled images need two classes or more to choose among: give labelled images or names.")


@torch.no_grad()
def set_pool(adapter: Adapter, view: str, features: Tensor, ids: Tensor) -> str:
    """Replace the view's pool. Images that are labelled, or given twice, are passed over. Returns what was done."""
    state = adapter.state
    check_can_pool(state, view)
    rows = torch.from_numpy(np.unique(ids.numpy(), return_index=True)[1]).sort().values
    rows = rows[~torch.isin(ids[rows], state.image_ids)]
    if len(rows) < 2:
        raise ValueError(
            f"Of the {len(ids)} unlabelled images, fewer than two are new: the rest are labelled or copies."
        )

    def batches() -> Iterator[Tensor]:  # a copy of all the rows would double a large pool's memory
        return (features[some] for some in rows.split(ROWS_AT_ONCE))

    replaced = any(part.is_pool for part in state.parts_of(view))
    adapter.store(state.without_pool(view))
    adapter.check_fresh()

    state, size = adapter.state, adapter.backbone.feature_size
    names, knowledge = state.views[view].names, state.knowledge(view)
    usual = replace(usual_recipe(frozen_opening(adapter), 1, len(names), are_codes(names)), tuned_share_of_new=1.0)
    layers, recipe = (knowledge.layers, knowledge.recipe) if knowledge else (adapter.layers, usual)
    soft = soft_labels(
        batches(),
        _first_logits(adapter, view, batches()),
        layers,
        size,
        knowledge.statistics if knowledge else None,
        recipe.ridge,
    )

    chunks = zip(batches(), soft.probabilities.split(ROWS_AT_ONCE), strict=True)
    statistics = measure(((layers.scaled(x, size), soft.row_weight * labels) for x, labels in chunks), len(names))
    recipe = replace(
        recipe,
        prompt_weight=recipe.prompt_weight / 2,
        statistics_weight=recipe.statistics_weight / 2 + OUTPUT_WEIGHT,
        usual_output=min(max(soft.usual_output, 0.01), 0.99),
        usual_output_among=len(names),
        novelty=None,
        pool_row_weight=soft.row_weight,
    )
    no_ids = ids[:0]
    evidence = Evidence(
        truncate(statistics, layers.block_sizes(size)), layers, recipe, no_ids, no_ids, adapter.response(), pool=True
    )
    name = POOL_NAME if len(state.views) == 1 else f"{POOL_NAME}-{view}"
    contexts = torch.cat([state.contexts, state.contexts[-1:]])  # its weight is 0
    adapter.store(state.with_parts([*state.parts, Part(name, 0.0, view, tuple(names), evidence)], contexts))
    return (
        f"Took in {len(rows)} unlabelled images"
        + (", in place of the earlier ones" if replaced else "")
        + (f"; {len(ids) - len(rows)} were labelled or copies." if len(rows) < len(ids) else ".")
    )


def _first_logits(adapter: Adapter, view: str, batches: Iterable[Tensor]) -> Tensor:
    """The head's. Where only some classes have images it leans toward those, so the text alone has half the say."""
    head = view_head(adapter, adapter.state.views[view].names, Scoring(samples=0, view=view))

    def logits(chunk: Tensor) -> Tensor:
        whole = head(chunk)
        if head.trained is None or not len(head.trained.others):
            return whole
        return (whole.log_softmax(1) + head.logits_by(head.frozen, chunk).log_softmax(1)) / 2

    return torch.cat([logits(batch.to(adapter.backbone.device)).float().cpu() for batch in batches])
