"""The terms of the loss. A new one is a function of a `Step` and a line in `loss_terms`."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from .energy import sampled_energy
from .grounding import REGULARIZERS
from .learners import class_logits, orthogonality, proda_logits, ranking_loss
from .step import Step, Term

ORTHOGONALITY_WEIGHT = 0.1


def loss_terms(step: Step, task_loss: Callable[[Step], Tensor]) -> list[Term]:
    settings = step.settings
    terms = [
        Term("task", 1.0, task_loss),
        Term("orthogonality", ORTHOGONALITY_WEIGHT * (settings.learner == "proda"), prompt_orthogonality),
        Term("energy", -settings.empl_weight * step.has_energy, sampled_energy),
        Term("pull", settings.anchor_weight, anchor_loss),
    ]
    if settings.regularizer:
        terms.append(Term("regularizer", settings.regularizer_weight, REGULARIZERS[settings.regularizer]))
    return [term for term in terms if term.weight]


def cross_entropy(step: Step) -> Tensor:
    """CoOp's or ProDA's. The unseen names join the softmax, but get no share of a smoothed label."""
    if step.settings.learner == "proda":
        logits = proda_logits(step.images, step.texts, step.labels, step.scale)
    else:
        logits = class_logits(step.images, step.texts, step.scale)
    loss, smoothing = F.cross_entropy(logits, step.labels), step.label_smoothing
    return (1 - smoothing) * loss - smoothing * logits.log_softmax(1)[:, : len(step.names)].mean()


def ranking(step: Step) -> Tensor:
    """Ranking tags alone leaves each image's level free, and then no threshold serves all images."""
    scores, present = class_logits(step.images, step.texts, step.scale), F.pad(step.labels, (0, len(step.unseen)))
    return ranking_loss(scores, present) + ranking_loss(scores.T, present.T)


def prompt_orthogonality(step: Step) -> Tensor:
    return orthogonality(step.encode([()])[0])


def anchor_loss(step: Step) -> Tensor:
    """KgCoOp's anchor loss: one minus the mean cosine between each name's tuned and frozen feature."""
    return 1 - torch.mean((step.texts * step.frozen([*step.names, *step.unseen])[:, None]).sum(-1))
