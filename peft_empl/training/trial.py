"""How much the tuned text should count beside the frozen one, told by a trial run that holds some images out."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from ..adapter.model import AdaptedModel, step_loss
from ..data.features import FeatureSet
from ..heads.classes import ClassHead, ClassModel
from ..heads.folds import even_sample, fold_without, held_out_rows, joined_groups
from ..heads.logistic import fit_softmax
from ..heads.weights import ClassWeights
from ..prompts.deep import TEXTS_AT_ONCE
from ..prompts.names import ClassName
from .arguments import EMPLTrainingArguments

MAX_ROWS, FOLDS = 2048, 3
#: The prior's standard deviations: of the weight of the logits without the tuned text, and of that text's share.
SPREADS = (0.3, 0.25)


def fit_tuned_share(
    model: AdaptedModel, view: str, names: Sequence[ClassName], data: FeatureSet, args: EMPLTrainingArguments
) -> None:
    """Before the steps, on an adapter that has counted `data`.

    Only an untrained deep context gets a trial: one that is trained may have seen the images, and input tokens would
    take as long again as their whole run.
    """
    learned = model.adapter.model_of(view, model.has_pooled_only(data.features))
    if not (isinstance(learned, ClassModel) and model.context(view).is_untrained and args.max_steps > 0):
        return
    data, size = data.select(even_sample(data.labels, MAX_ROWS)), model.backbone.feature_size
    x = learned.layers.scaled(data.features, size)
    groups = joined_groups(x, data.labels, model.adapter.groups_of(data))
    if not (folds := held_out_rows(data.labels, groups, FOLDS)):
        return
    rows, statistics = fold_without(folds[0], x, data.labels, len(names), learned.layers.block_sizes(size))
    rest = data.select(torch.ones(len(data), dtype=torch.bool).index_fill(0, rows, False))
    frozen = model.frozen_features(names, learned.weights.opening_ids).cpu()
    texts = model.name_features(trial_texts(model, view, names, rest, args).cpu(), frozen)

    def logits(share: float) -> Tensor:
        weights = replace(learned.weights, tuned_share=share)
        return ClassHead.among_all(texts, ClassModel(statistics, learned.layers, weights))(x[rows]).double()

    terms = torch.stack([logits(0.0), logits(1.0) - logits(0.0)], -1)
    (whole, of_tuned), _ = fit_softmax(terms, data.labels[rows], (1.0, ClassWeights.tuned_share), SPREADS)
    share = of_tuned / max(whole, of_tuned, 1e-6)
    parts = [
        replace(part, images=replace(part.images, head_weights=replace(part.images.head_weights, tuned_share=share)))
        if part.view == view and part.images
        else part
        for part in model.adapter.parts
    ]
    model.store(model.adapter.with_parts(parts))


def trial_texts(
    model: AdaptedModel, view: str, names: Sequence[ClassName], data: FeatureSet, args: EMPLTrainingArguments
) -> Tensor:
    """The names' features after the run's steps on a copy of the context."""
    start = model.context(view)
    tensor = start.tensors[0].detach().to(model.backbone.device, copy=True).requires_grad_()
    context, images = start.layout.context(tensor), data.features.to(model.backbone.device)
    optimizer = torch.optim.Adam([tensor], args.learning_rate or 0.0)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, args.max_steps)
    for _ in range(args.max_steps):
        loss, _ = step_loss(model.draw_step(context, images, names, data.labels))
        (tensor.grad,) = torch.autograd.grad(loss, tensor)
        torch.nn.utils.clip_grad_norm_(tensor, args.max_grad_norm or torch.inf)
        optimizer.step()
        schedule.step()
    # With a graph, the stock passes stay for the run that follows. One graph of all names would hold gigabytes.
    chunks = (names[first : first + TEXTS_AT_ONCE] for first in range(0, len(names), TEXTS_AT_ONCE))
    return torch.cat([model.tuned_features(chunk, context, differentiable=True).detach() for chunk in chunks])
