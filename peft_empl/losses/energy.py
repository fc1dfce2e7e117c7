"""The Langevin chain on a text tower: EMPL's energy term, and its sampled prediction."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ..backbones import TokenIds
from ..backbones.encoder import TextState
from ..numerics import unit
from ..prompts.context import Context
from ..prompts.encoder import TextEncoder, mean_over_texts
from ..prompts.names import ClassName
from ..settings import Settings
from .langevin import Chain, energy
from .step import Step

IMAGES_AT_ONCE = 16
UNSEEN_IN_PREDICTION = 4


def chain_over(
    encoder: TextEncoder, settings: Settings, context: Context, state: TextState, num_prompts: int, num_unseen: int
) -> tuple[Chain, Tensor, list[Tensor]]:
    """The chain, the hidden states that it moves, and the tensors that all images share. Unseen names come last."""
    state = TextState(*map(_outside_inference, state))
    learned = list(map(_outside_inference, context.last_layer_tensors))

    def finish(state: TextState, *learned: Tensor) -> Tensor:
        return context.last_layer(encoder, state, *learned).unflatten(-2, (-1, num_prompts)).mean(-2)

    first_moving = 0 if settings.chain_moves == "all" else len(state.hidden) - num_unseen * num_prompts
    moving, fixed = TextState(*(field[first_moving:] for field in state)), None
    if first_moving:
        with torch.no_grad():
            fixed = finish(TextState(*(field[:first_moving] for field in state)), *learned)

    def text_features(hidden: Tensor, keys: Tensor, values: Tensor, *learned: Tensor) -> Tensor:
        features = finish(TextState(hidden, keys, values, moving.visible), *learned)
        return features if fixed is None else torch.cat([fixed.expand(len(hidden), -1, -1), features], 1)

    scale = encoder.backbone.logit_scale / settings.energy_temperature
    chain = Chain(
        text_features, num_unseen, scale, settings.chain_steps, settings.chain_step_size, settings.chain_noise
    )
    return chain, moving.hidden, [moving.keys, moving.values, *learned]


def sampled_energy(step: Step) -> Tensor:
    """EMPL's energy term. Its chain runs on a few of the images."""
    settings = step.settings
    if not (settings.chain_step_size or settings.chain_noise):  # a chain that stands still needs no pass of its own
        scale = step.scale / settings.energy_temperature
        return energy(step.images.detach(), step.texts.mean(1), len(step.unseen), scale).mean()
    state, wants_gradient = step.state, torch.is_grad_enabled()
    with torch.inference_mode(False), torch.set_grad_enabled(wants_gradient):  # the sampler needs gradients of its own
        chain, h, shared = chain_over(step.encoder, settings, step.context, state, len(step.prompts), len(step.unseen))
        x = step.images.detach()[torch.randperm(len(step.images))[: settings.chain_images]].to(h.dtype)
        return chain.mean_energy(x, h, shared, _normal, settings.second_order)


@dataclass
class SampledLogits:
    """From raw pooled features to logits, (images, names), by the prompts that a chain draws for each image."""

    encoder: TextEncoder
    settings: Settings
    context: Context
    names: Sequence[ClassName]
    unseen: Sequence[TokenIds]
    samples: int
    #: Average the samples' probabilities, as for CoOp, and not their logits.
    mean_of_probabilities: bool

    def __post_init__(self) -> None:
        texts = [text for name in self.names for text in name.texts]
        unseen = [name for name in self.unseen if name not in texts][: self.settings.num_unseen or UNSEEN_IN_PREDICTION]
        if not unseen:
            raise ValueError(
                "Sampled prediction needs an unseen name, and all of this adapter's are among the classes."
            )
        settings = replace(self.settings, chain_moves="all")  # it is the classes' prompts that are sampled
        with torch.inference_mode(False), torch.no_grad():
            state = self.context.before_last_layer(self.encoder, [*texts, *unseen])
            self.chain, self.start, self.shared = chain_over(
                self.encoder, settings, self.context, state, self.context.num_prompts, len(unseen)
            )
        self.chain.steps = self.samples

    def __call__(self, images: Tensor) -> Tensor:
        return torch.cat([self._logits(batch) for batch in images.split(IMAGES_AT_ONCE)])

    def _logits(self, images: Tensor) -> Tensor:
        logits = self.encoder.backbone.logit_scale * (unit(images)[:, None, None] * self._features(images)).sum(-1)
        if not self.mean_of_probabilities:
            return logits.mean(1)
        level = logits.logsumexp(-1, keepdim=True)  # the result stays at the level of the samples' logits
        return (logits - level).logsumexp(1) - logits.new_tensor(self.samples).log() + level.mean(1)

    @torch.inference_mode(False)
    @torch.no_grad()
    def _features(self, images: Tensor) -> Tensor:
        """(images, samples, names, size), along a chain in which x is fixed."""
        chain, generator, start = self.chain, torch.Generator().manual_seed(0), self.start.expand(len(images), -1, -1)

        def same_for_all(hidden: Tensor) -> Tensor:
            # One draw a step serves every image and name, so a score depends on neither the batch nor the names' order.
            return torch.randn(hidden.shape[-1], generator=generator).to(hidden)

        states = chain.sample(images.to(start, copy=True), start, self.shared, same_for_all, move_x=False)
        texts = torch.stack([chain.text_features(h, *self.shared)[:, : -chain.num_unseen] for _, h in states], 1)
        return mean_over_texts(self.names, lambda _: texts.movedim(2, 0)).movedim(0, 2)


def _outside_inference(tensor: Tensor) -> Tensor:
    return tensor.clone() if tensor.is_inference() else tensor


def _normal(like: Tensor) -> Tensor:
    # Drawn on the CPU, so that a seed means the same on every device.
    return torch.randn(like.shape).to(like)
