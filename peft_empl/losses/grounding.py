"""Losses that keep a prompt near the frozen model."""

import torch.nn.functional as F
from torch import Tensor


def grounding_loss(prompted_logits: Tensor, frozen_logits: Tensor) -> Tensor:
    """Prompt Algebra's: with the context, pick the text that is picked without. Both are (images, choices)."""
    return F.cross_entropy(prompted_logits, frozen_logits.argmax(-1))


def pull_loss(tuned: Tensor, frozen: Tensor) -> Tensor:
    """KgCoOp's: one minus the mean cosine, of unit features (names, prompts, size) and (names, size)."""
    return 1 - (tuned * frozen[:, None]).sum(-1).mean()
