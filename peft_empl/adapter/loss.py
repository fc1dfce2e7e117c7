"""One training step's loss, for the Trainer and for `model(..., labels=)` alike."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from ..backbones import TokenIds
from ..losses.grounding import pull_loss
from ..losses.learners import class_logits, coop_loss, orthogonality, proda_loss, ranking_loss
from ..prompts.names import ClassName
from .model import Adapter
from .regularizers import class_agnostic_loss, multi_view_loss, starting_features
from .sampling import sampled_energy
from .unseen import draw_unseen
from .views import view_of

ORTHOGONALITY_WEIGHT = 0.1
JITTER_STD = 0.02


@dataclass
class Step:
    loss: Tensor
    #: Each term before its weight.
    terms: dict[str, Tensor]
    #: The classes' features, if the step happened to compute those that prediction uses.
    features: Tensor | None


def training_step(
    adapter: Adapter, images: Tensor, classes: Sequence[TokenIds], labels: Tensor, view: str | None = None
) -> Step:
    """`images` are raw features. `labels` index `classes`, or hold a 0 or 1 for each of them."""
    settings, scale = adapter.settings, adapter.backbone.logit_scale
    images = images[:, : adapter.backbone.feature_size]
    labels = _checked(labels.to(images.device), len(images), len(classes))
    names, images, labels = _draw_classes(classes, images, labels, settings.classes_per_step)
    prompts = sorted(torch.randperm(settings.num_prompts)[: settings.prompts_per_step].tolist())
    unseen = draw_unseen(adapter, classes, settings.num_unseen)
    clean_context = adapter.context(_own_view(adapter, classes, view))
    context = _perturbed(clean_context, settings.context_dropout if torch.is_grad_enabled() else 0.0)

    state = adapter.text_state([*names, *unseen], context, prompts) if settings.empl_weight and unseen else None
    if state and adapter.backbone.has_plain_attention:
        texts = adapter.finish(state, len(prompts))
    else:
        texts = adapter.features([*names, *unseen], context, prompts)

    if labels.ndim == 2:
        scores, present = class_logits(images, texts, scale), F.pad(labels, (0, len(unseen)))
        # Ranking labels alone leaves each image's level free, and then no threshold serves all images.
        loss = ranking_loss(scores, present) + ranking_loss(scores.T, present.T)
    elif settings.learner == "proda":
        loss = proda_loss(images, texts, labels, scale)
    else:
        loss = coop_loss(images, texts, labels, scale)
    terms = {"task": loss}

    if settings.learner == "proda":
        terms["orthogonality"] = orthogonality(adapter.features([()], context, prompts)[0])
        loss = loss + ORTHOGONALITY_WEIGHT * terms["orthogonality"]
    if state:
        terms["energy"] = sampled_energy(adapter, images, state, len(prompts), len(unseen))
        loss = loss - settings.empl_weight * terms["energy"]
    if settings.pull_weight:
        terms["pull"] = pull_loss(texts, starting_features(adapter, names, unseen))
        loss = loss + settings.pull_weight * terms["pull"]
    if settings.regularizer and settings.regularizer_weight:
        if settings.regularizer == "class_agnostic":
            terms["regularizer"] = class_agnostic_loss(adapter, images, classes, context, prompts)
        else:
            terms["regularizer"] = multi_view_loss(adapter, images, names, labels, context, prompts)
        loss = loss + settings.regularizer_weight * terms["regularizer"]

    whole = len(names) == len(classes) and len(prompts) == settings.num_prompts and context is clean_context
    return Step(loss, {name: term.detach() for name, term in terms.items()}, texts[: len(names)] if whole else None)


def _own_view(adapter: Adapter, classes: Sequence[TokenIds], view: str | None) -> str | None:
    if not adapter.state.separate_views:
        return None
    return view or view_of(adapter.state, [ClassName.of_tokens(name) for name in classes])


def _checked(labels: Tensor, num_images: int, num_classes: int) -> Tensor:
    if labels.shape == (num_images, num_classes):
        if not ((labels == 0) | (labels == 1)).all():
            raise ValueError("`labels` with a column per class must hold only 0 and 1.")
        return labels.bool()
    if labels.shape != (num_images,) or labels.is_floating_point():
        raise ValueError(
            f"`labels` must be {num_images} class indices, or zeros and ones of shape ({num_images}, {num_classes}); "
            f"got {labels.dtype} of shape {tuple(labels.shape)}."
        )
    if len(wrong := labels[(labels < 0) | (labels >= num_classes)]):
        raise ValueError(f"Label {int(wrong[0])} is out of range: the text holds {num_classes} class names.")
    return labels.long()


def _draw_classes(
    classes: Sequence[TokenIds], images: Tensor, labels: Tensor, count: int | None
) -> tuple[Sequence[TokenIds], Tensor, Tensor]:
    """Algorithm 2's subset of the classes, with their images. Classes that are in the batch come first."""
    if count is None or count >= len(classes):
        return classes, images, labels
    present = labels.any(0) if labels.ndim == 2 else torch.bincount(labels, minlength=len(classes)) > 0
    chosen = (present.cpu() + torch.rand(len(classes))).topk(count).indices.sort().values.to(labels.device)
    names = [classes[index] for index in chosen.tolist()]
    if labels.ndim == 2:
        return names, images, labels[:, chosen]
    rows = torch.isin(labels, chosen)
    return names, images[rows], torch.searchsorted(chosen, labels[rows])


def _perturbed(context: Tensor, dropout: float) -> Tensor:
    if torch.is_grad_enabled() and len(context) > 1 and (context == context[0]).all():
        # Prompts that start from the same words would get the same gradient for ever.
        context = context + JITTER_STD * torch.randn(context.shape).to(context)
    if dropout:
        context = context * F.dropout(torch.ones(context.shape), dropout).to(context)
    return context
