"""Heads that a classifier has built, kept until what they were built from changes."""

from collections.abc import Sequence
from functools import lru_cache

import torch

from ..adapter.model import Adapter
from ..adapter.naming import class_names
from ..adapter.prediction import Scoring, head_of
from ..adapter.state import AdapterState
from ..backbones.identity import revision_stamp
from ..cache import digest
from ..heads.head import Head, ProductHead

CLASS_LISTS = 16


class RememberedHeads:
    def __init__(self) -> None:
        self._head = lru_cache(CLASS_LISTS)(_new_head)

    def get(self, adapter: Adapter, labels: Sequence[str], scoring: Scoring) -> Head | ProductHead:
        backbone, state = adapter.backbone, adapter.state
        towers = revision_stamp([*backbone.text_modules(), *backbone.vision_modules()])
        return self._head(adapter, tuple(labels), scoring, state, digest([state.contexts]), towers)


@torch.inference_mode(False)
@torch.no_grad()
def _new_head(
    adapter: Adapter, labels: tuple[str, ...], scoring: Scoring, state: AdapterState, contexts: str, towers: object
) -> Head | ProductHead:
    """The last three arguments are only the cache's key."""
    return head_of(adapter, class_names(adapter, labels), scoring)
