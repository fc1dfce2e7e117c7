"""Reading a context back as words."""

from typing import Any

import torch

from ..adapter.model import Adapter
from ..numerics import unit


@torch.no_grad()
def nearest_words(adapter: Adapter, tokenizer: Any, count: int = 5) -> list[list[list[str]]]:
    """For each prompt and each of its context tokens, the vocabulary's nearest entries by cosine."""
    table = unit(adapter.backbone.token_table.weight[: len(tokenizer)])
    return [
        [tokenizer.convert_ids_to_tokens(row) for row in (unit(prompt) @ table.T).topk(count).indices.tolist()]
        for prompt in adapter.context()
    ]
