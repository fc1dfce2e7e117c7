"""The terms of the loss. A new one is a function of a `Step` and a line in `loss_terms`."""

from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from ..backbones import TokenIds
from ..numerics import unit
from ..settings import fill_template, template_fields
from .energy import sampled_energy
from .step import Step, Term

ORTHOGONALITY_WEIGHT = 0.1
SUPPORT_WORDS = ["material", "animal", "food", "dress", "place", "vehicle", "plant", "object"]


def loss_terms(step: Step, task_loss: Callable[[Step], Tensor]) -> list[Term]:
    settings = step.settings
    terms = [
        Term("task", 1.0, task_loss),
        Term("orthogonality", ORTHOGONALITY_WEIGHT * (settings.learner == "proda"), orthogonality),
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


def anchor_loss(step: Step) -> Tensor:
    """KgCoOp's anchor loss: one minus the mean cosine between each name's tuned and frozen feature."""
    return 1 - torch.mean((step.texts * step.frozen([*step.names, *step.unseen])[:, None]).sum(-1))


def class_logits(images: Tensor, texts: Tensor, scale: float) -> Tensor:
    """(images, classes), from raw image features and the mean of each class's (prompts, size) unit features."""
    with torch.autocast(images.device.type, enabled=False):
        return scale * unit(images).to(texts.dtype) @ texts.mean(1).T


def proda_logits(images: Tensor, texts: Tensor, labels: Tensor, scale: float) -> Tensor:
    """Their cross-entropy is ProDA's upper bound on the expected one under each class's distribution of prompts."""
    deviations = texts - texts.mean(1, keepdim=True)
    squares = unit(images).to(texts.dtype).square()
    with torch.autocast(images.device.type, enabled=False):
        # Σ_k (δ_kc − δ_ky)², expanded, so that no (images, classes, prompts, size) tensor is formed.
        own = squares @ deviations.square().sum(1).T
        cross = (squares[:, None] * deviations.index_select(0, labels)).flatten(1) @ deviations.flatten(1).T
        spread = (own + own.gather(1, labels[:, None]) - 2 * cross) / (texts.shape[1] + 1)
    return class_logits(images, texts, scale) + scale**2 / 2 * spread


def orthogonality(step: Step) -> Tensor:
    """The mean absolute cosine between the features of different prompts, with no name in them."""
    (prompts,) = step.encode([()])
    cosines = (prompts[:, None] * prompts).sum(-1).abs()
    return (cosines.sum() - cosines.trace()) / max(len(prompts) * (len(prompts) - 1), 1)


def ranking_loss(scores: Tensor, present: Tensor) -> Tensor:
    """The hinge over each row's pairs of a present and an absent column, averaged over all such pairs."""
    row, column = present.nonzero(as_tuple=True)
    rows = scores.index_select(0, row)
    absent = ~present[row]
    hinges = F.relu(1 + rows - rows.gather(1, column[:, None]))
    return (hinges * absent).sum() / absent.sum().clamp(min=1)


def grounding_loss(step: Step, texts: Sequence[TokenIds], choices: Tensor | None = None) -> Tensor:
    """Both of Prompt Algebra's regularisers: pick the text that the frozen model picks, among each image's choices."""
    prompted = class_logits(step.images, step.encode(texts), step.scale)
    frozen = class_logits(step.images.detach(), step.frozen(texts)[:, None], step.scale)
    if choices is not None:
        prompted, frozen = prompted.gather(1, choices), frozen.gather(1, choices)
    return F.cross_entropy(prompted, frozen.argmax(-1))


def class_agnostic(step: Step) -> Tensor:
    words = step.encoder.tokenize(step.settings.regularizer_words or SUPPORT_WORDS)
    support = [word for word in dict.fromkeys(words) if word not in step.classes]
    if len(support) < 2:
        raise ValueError("The class-agnostic regulariser needs two or more `regularizer_words` that are not classes.")
    return grounding_loss(step, support)


def multi_view(step: Step) -> Tensor:
    """Each image chooses among its own class joined with a few labels of the other view: "young cat", "old cat"."""
    settings, tokenizer = step.settings, step.encoder.tokenizer
    if step.labels.ndim > 1:
        raise ValueError("The multi-view regulariser needs one label an image.")
    if tokenizer is None:
        raise ValueError("The multi-view regulariser needs a tokenizer, and the base model has none.")
    template = settings.pair_template or f"{{other view}} {{{settings.view}}}"
    if settings.view not in (fields := template_fields(template)):
        raise ValueError(f"`pair_template` {template!r} has no field for this adapter's view, {settings.view!r}.")

    words = list(dict.fromkeys(settings.regularizer_words or []))
    others = [words[index] for index in torch.randperm(len(words))[: settings.regularizer_samples].tolist()]
    present, own_row = step.labels.unique(return_inverse=True)
    pairs = [
        fill_template(template, dict.fromkeys(fields, other) | {settings.view: tokenizer.decode(step.names[label])})
        for label in present.tolist()
        for other in others
    ]
    own_pairs = own_row[:, None] * len(others) + torch.arange(len(others), device=own_row.device)
    return grounding_loss(step, step.encoder.tokenize(pairs), own_pairs)


REGULARIZERS = {"class_agnostic": class_agnostic, "multi_view": multi_view}
