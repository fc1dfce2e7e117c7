"""From a head's scores to answers."""

from itertools import compress
from typing import Any

import torch
from torch import Tensor

from ..adapter.model import AdaptedModel
from ..heads.head import Head, ProductHead


@torch.no_grad()
def answers_of(
    model: AdaptedModel,
    head: Head | ProductHead,
    features: Tensor,
    allow_none: bool = False,
    top_k: int | None = None,
    min_score: float | None = None,
) -> list[dict[str, Any]]:
    """For each raw image feature its `label`, its `scores` and, from a multi-label adapter, its `labels`."""
    logits, task, device = model.run(head, features), model.adapter.task, model.backbone.device
    answers = [task.answer(head.names, row, top_k, min_score or 0.0) for row in head.probabilities(logits)]
    if (allow_none or head.answers_none) and task.answer_key == "label":  # no tag at all is an answer already
        for answer in compress(answers, head.fits_none(features.to(device), logits.to(device)).tolist()):
            answer["label"] = None
    return answers
