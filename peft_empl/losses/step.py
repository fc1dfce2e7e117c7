"""One training step: the unseen names that it draws, and its tensors. Each loss term is a function of those."""

import re
from collections.abc import Callable, Sequence
from dataclasses import astuple, dataclass
from functools import cache, cached_property, lru_cache
from importlib.resources import files
from typing import NamedTuple

import torch
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from ..backbones import TokenIds
from ..backbones.encoder import TextState
from ..backbones.loading import tokenize
from ..messages import warn
from ..prompts.context import Context
from ..prompts.encoder import TextEncoder
from ..prompts.names import ClassName
from ..settings import Settings


@dataclass
class Step:
    encoder: TextEncoder
    settings: Settings
    context: Context
    images: Tensor  # (images, size): raw pooled features
    labels: Tensor  # (images,) indices of `names`, or (images, names) booleans
    #: A text of each class that the step took, its unseen names, and the prompts that it trains.
    names: list[TokenIds]
    unseen: list[TokenIds]
    prompts: list[int]
    #: The texts of all the classes, taken or not.
    classes: list[TokenIds]
    label_smoothing: float = 0.0

    @property
    def scale(self) -> float:
        return self.encoder.backbone.logit_scale

    @property
    def has_energy(self) -> bool:
        return bool(self.settings.empl_weight and self.unseen)

    @cached_property
    def state(self) -> TextState:
        """Of the names and then the unseen ones, before the last layer."""
        return self.context.before_last_layer(self.encoder, [*self.names, *self.unseen], self.prompts)

    @cached_property
    def texts(self) -> Tensor:
        """Unit features, (names and unseen names, prompts, size)."""
        if not (self.has_energy and self.encoder.backbone.has_plain_attention):
            return self.encode([*self.names, *self.unseen])
        features = self.context.last_layer(self.encoder, self.state, *self.context.last_layer_tensors)
        return features.unflatten(0, (-1, len(self.prompts)))

    def encode(self, names: Sequence[TokenIds]) -> Tensor:
        return self.context.encode(self.encoder, names, self.prompts)

    def frozen(self, names: Sequence[TokenIds]) -> Tensor:
        """The base model's features, after the words that the context started from."""
        return self.encoder.frozen(self.context.opening, names)


class Term(NamedTuple):
    name: str
    weight: float
    compute: Callable[[Step], Tensor]


def draw_step(
    encoder: TextEncoder,
    settings: Settings,
    context: Context,
    images: Tensor,
    classes: Sequence[ClassName],
    labels: Tensor,
    unseen_candidates: Sequence[TokenIds],
) -> Step:
    """`images` are raw features. `labels` index `classes`, or hold a 0 or 1 for each of them."""
    images = images[:, : encoder.backbone.feature_size]
    labels = _checked(labels.to(images.device), len(images), len(classes))
    taken, images, labels = _draw_classes(classes, images, labels, settings.classes_per_step)
    names = [name.texts[0] if len(name.texts) == 1 else draw(name.texts, 1)[0] for name in taken]
    prompts = sorted(torch.randperm(context.num_prompts)[: settings.prompts_per_step].tolist())
    if context.max_unseen_names:
        unseen_candidates = fixed_draw(unseen_candidates, max(context.max_unseen_names, settings.num_unseen))
    unseen = draw(unseen_candidates, settings.num_unseen) if settings.num_unseen else []
    every = [text for name in classes for text in name.texts]
    return Step(encoder, settings, context, images, labels, names, unseen, prompts, every)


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
    classes: Sequence[ClassName], images: Tensor, labels: Tensor, count: int | None
) -> tuple[Sequence[ClassName], Tensor, Tensor]:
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


def bundled_nouns() -> list[str]:
    lines = files(__package__).joinpath("nouns.txt").read_text(encoding="utf-8").splitlines()
    return [line for line in lines if not line.startswith("#")]


def overlaps(word: str, name: str) -> bool:
    """Whether a word could mean a class: "wildcat" and "cat food" for "cat", or "lake" for "sea or lake"."""
    word, name = _letters(word), _letters(name)
    return (len(name) >= 3 and name in word) or f" {name} " in f" {word} " or f" {word} " in f" {name} "


@cache
def _letters(text: str) -> str:
    return " ".join(re.findall(r"[^\W_]+", text.lower()))


def unseen_candidates(
    encoder: TextEncoder, settings: Settings, classes: Sequence[TokenIds], excluded: Sequence[str]
) -> list[TokenIds]:
    """The names that may be drawn: none is like a class, or like one of `excluded`."""
    if encoder.tokenizer is not None:
        known = (*settings.excluded_words, *excluded)
        candidates = _words_unlike(encoder.tokenizer, tuple(settings.unseen_words or ()), tuple(classes), known)
    elif settings.unseen_words:
        raise ValueError("`unseen_words` needs a tokenizer, and the base model has none.")
    else:
        if settings.num_unseen:
            warn("The base model has no tokenizer, so unseen names come from its token table.")
        taken = {token for name in classes for token in name} | set(astuple(encoder.special))
        candidates = [(token,) for token in range(len(encoder.backbone.token_table.weight)) if token not in taken]
    if len(candidates) < settings.num_unseen:
        raise ValueError(
            f"`num_unseen` is {settings.num_unseen}, but only {len(candidates)} of the unseen words differ from the "
            "classes."
        )
    return candidates


def draw(candidates: Sequence[TokenIds], count: int, generator: torch.Generator | None = None) -> list[TokenIds]:
    return [candidates[index] for index in torch.randperm(len(candidates), generator=generator)[:count].tolist()]


def fixed_draw(candidates: Sequence[TokenIds], count: int) -> list[TokenIds]:
    return draw(candidates, count, torch.Generator().manual_seed(0))


@lru_cache(2)  # every step asks for the same
def _words_unlike(
    tokenizer: PreTrainedTokenizerBase, words: tuple[str, ...], classes: tuple[TokenIds, ...], known: tuple[str, ...]
) -> list[TokenIds]:
    names = {*map(tokenizer.decode, classes), *known}
    unlike = [word for word in words or bundled_nouns() if not any(overlaps(word, name) for name in names)]
    taken = {(), *classes}
    return [ids for ids in dict.fromkeys(tokenize(tokenizer, unlike)) if ids not in taken]
