"""Prompt Algebra's regularisers: with the context, the model should pick the text that it picks without."""

import torch.nn.functional as F
from torch import Tensor


def grounding_loss(prompted_logits: Tensor, frozen_logits: Tensor) -> Tensor:
    """Both are (images, choices)."""
    return F.cross_entropy(prompted_logits, frozen_logits.argmax(-1))
