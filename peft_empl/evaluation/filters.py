"""A filter's figures: its class against all the others, which count as one."""

from dataclasses import replace

import torch
import torch.nn.functional as F

from ..adapter.model import AdaptedModel, Scoring
from ..data.answers import NONE_OF_THESE
from ..data.features import FeatureSet
from ..heads.filter import as_filter
from .report import ClassScores


def filter_scores(model: AdaptedModel, data: FeatureSet, scoring: Scoring) -> ClassScores | None:
    """None unless the adapter is a filter, and the data has its class."""
    if data.multi_label or len(model.labels(scoring.view)) != 1:
        return None
    head = as_filter(model.head_for(None, replace(scoring, pooled_only=model.has_pooled_only(data.features))))
    own = model.adapter.views[scoring.view or min(model.adapter.views)].find(model.class_names(data.classes))
    if head is None or 0 not in own:
        return None
    is_other = data.labels != own.index(0)
    if is_other.all() or not is_other.any():
        raise ValueError(
            f"Testing a filter needs new images of {head.names[0]!r} and of others; the data lacks one kind."
        )

    # The base model has no threshold, so it is given the one at which it keeps as many images as the class has.
    by_name = model.zero_shot_logits(data.features, head.names, scoring.view)
    threshold = by_name[:, 0].topk(int((~is_other).sum()) + 1).values[-2:].mean()
    logits = (F.pad(log_odds, (0, 1)) for log_odds in (model.run(head, data.features), by_name - threshold))
    return ClassScores(replace(data, labels=is_other.to(torch.long), classes=[*head.names, NONE_OF_THESE]), *logits)
