"""The Langevin chain on a model's text tower, for training and for sampled prediction."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..backbones import TokenIds
from ..backbones.encoder import TextState
from ..losses.langevin import Chain
from ..numerics import unit
from .model import Adapter

IMAGES_AT_ONCE = 16


def chain_over(
    adapter: Adapter, state: TextState, num_prompts: int, num_unseen: int, steps: int, moves: str | None = None
) -> tuple[Chain, TextState]:
    """The chain, and the part of `state` that it moves. The state's last names are the unseen ones."""
    settings = adapter.settings
    first_moving = 0 if (moves or settings.chain_moves) == "all" else len(state.hidden) - num_unseen * num_prompts
    moving = TextState(*(field[first_moving:] for field in state))
    fixed = None
    if first_moving:
        with torch.no_grad():
            fixed = adapter.finish(TextState(*(field[:first_moving] for field in state)), num_prompts).mean(-2)

    def text_features(hidden: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        features = adapter.finish(TextState(hidden, keys, values, moving.visible), num_prompts).mean(-2)
        return features if fixed is None else torch.cat([fixed.expand(len(hidden), -1, -1), features], 1)

    scale = adapter.backbone.logit_scale / settings.energy_temperature
    return Chain(text_features, num_unseen, scale, steps, settings.chain_step_size, settings.chain_noise), moving


@torch.inference_mode(False)  # the sampler needs gradients even where the caller wants none
def sampled_energy(adapter: Adapter, images: Tensor, state: TextState, num_prompts: int, num_unseen: int) -> Tensor:
    """EMPL's energy term, on a few of the images."""
    settings = adapter.settings
    state = TextState(*(field.clone() if field.is_inference() else field for field in state))
    chain, moving = chain_over(adapter, state, num_prompts, num_unseen, settings.chain_steps)
    x = images.detach()[torch.randperm(len(images))[: settings.chain_images]].to(state.hidden.dtype)
    return chain.mean_energy(x, moving.hidden, [moving.keys, moving.values], _normal, settings.second_order)


def sampling_state(adapter: Adapter, names: Sequence[TokenIds], context: Tensor) -> tuple[TextState, int]:
    """The state of the candidates followed by the adapter's fixed unseen names, and the number of those."""
    unseen = [ids for ids in adapter.state.sampling_ids if ids not in names]
    unseen = unseen[: adapter.settings.num_unseen or 4]
    if not unseen:
        raise ValueError("Sampled prediction needs an unseen name, and all of this adapter's are among the classes.")
    with torch.inference_mode(False), torch.no_grad():
        return adapter.text_state([*names, *unseen], context.clone()), len(unseen)


@torch.inference_mode(False)
@torch.no_grad()
def sampled_features(adapter: Adapter, images: Tensor, state: TextState, num_unseen: int, samples: int) -> Tensor:
    """(images, samples, classes, size): the candidates' features along a chain in which x is fixed."""
    chain, moving = chain_over(adapter, state, adapter.settings.num_prompts, num_unseen, samples)
    shared, generator = [moving.keys, moving.values], torch.Generator().manual_seed(0)

    def same_for_all(hidden: Tensor) -> Tensor:
        # One draw a step serves every image and name, so a score depends on neither the batch nor the names' order.
        return torch.randn(hidden.shape[-1], generator=generator).to(hidden)

    start = moving.hidden.expand(len(images), -1, -1)
    states = chain.sample(images.to(start, copy=True), start, shared, same_for_all, move_x=False)
    return torch.stack([chain.text_features(hidden, *shared)[:, :-num_unseen] for _, hidden in states], 1)


class SampledLogits:
    """From raw pooled features to logits, (images, names), by the prompts that a chain draws for each image."""

    def __init__(self, adapter: Adapter, names: Sequence[TokenIds], context: Tensor, samples: int) -> None:
        self.adapter, self.samples = adapter, samples
        self.state, self.num_unseen = sampling_state(adapter, names, context)

    def __call__(self, images: Tensor) -> Tensor:
        return torch.cat([self._logits(batch) for batch in images.split(IMAGES_AT_ONCE)])

    def _logits(self, images: Tensor) -> Tensor:
        adapter = self.adapter
        texts = sampled_features(adapter, images, self.state, self.num_unseen, self.samples)
        logits = adapter.backbone.logit_scale * (unit(images)[:, None, None] * texts).sum(-1)
        if adapter.settings.learner == "proda" or adapter.state.multi_label:
            return logits.mean(1)
        # The mean of the samples' probabilities, at the level of their logits.
        level = logits.logsumexp(-1, keepdim=True)
        return (logits - level).logsumexp(1) - logits.new_tensor(self.samples).log() + level.mean(1)


def _normal(like: Tensor) -> Tensor:
    # Drawn on the CPU, so that a seed means the same on every device.
    return torch.randn(like.shape).to(like)
