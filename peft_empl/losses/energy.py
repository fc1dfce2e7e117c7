"""EMPL's energy and its Langevin sampler on a text tower: the gradient of Algorithm 1, and sampled prediction."""

from collections.abc import Callable, Iterator, Sequence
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
from .step import Step

# The most pairs of an image and a text that are in one graph. With many classes the images take turns.
PAIRS_AT_ONCE = 1500
IMAGES_AT_ONCE = 16
UNSEEN_IN_PREDICTION = 4


def energy(images: Tensor, texts: Tensor, num_unseen: int, scale: float) -> Tensor:
    """E = log Σ_{c∈U} P(c | x, h) for each image. `texts` is (images, classes, size) and ends with the unseen names."""
    logits = scale * (unit(images)[:, None] * texts).sum(-1)
    return logits[:, -num_unseen:].logsumexp(-1) - logits.logsumexp(-1)


@dataclass
class Chain:
    """A sampler over the image feature `x`, (images, size), and the hidden state `h`, (images, texts, width)."""

    #: From `h` and the tensors that all images share (such as keys and values) to (images, classes, size) features.
    text_features: Callable[..., Tensor]
    num_unseen: int
    scale: float
    settings: Settings

    def energy(self, x: Tensor, texts: Tensor) -> Tensor:
        # Images do not interact, so the gradient of the sum gives each image its own.
        return energy(x, texts, self.num_unseen, self.scale).sum()

    def sample(
        self, x: Tensor, h: Tensor, shared: Sequence[Tensor], normal: Callable[[Tensor], Tensor], move_x: bool = True
    ) -> Iterator[tuple[Tensor, Tensor]]:
        """The state after each step, with no graph. `normal` draws noise for the tensor that it is given."""
        shared = [tensor.detach() for tensor in shared]
        for _ in range(self.settings.chain_steps):
            with torch.enable_grad():
                x, h = x.detach().requires_grad_(), h.detach().requires_grad_()
                texts = self.text_features(h, *shared)
                if move_x:
                    x = self._descend(x, self.energy(x, texts.detach()), normal)
                h = self._descend(h, self.energy(x.detach(), texts), normal)
            yield x.detach(), h

    def mean_energy(self, x: Tensor, h: Tensor, shared: Sequence[Tensor], normal: Callable[[Tensor], Tensor]) -> Tensor:
        """The energy at the samples, averaged over steps and images. Its gradient reaches `h` and `shared`.

        Here `h` is (texts, width): every image starts from the same state.
        """
        leaves = [
            h.detach().requires_grad_(),
            *(tensor.detach().requires_grad_(tensor.requires_grad) for tensor in shared),
        ]
        total = h.new_zeros(())
        for group in x.detach().split(max(PAIRS_AT_ONCE // len(h), 1)):
            start = h.detach().expand(len(group), -1, -1)
            states = [(group, start), *self.sample(group, start, shared, normal)]
            total += self._sweep_back(states, leaves)
        # Worth zero, and has the gradient that the sweeps found.
        linear = h.new_zeros(())
        for tensor, leaf in zip((h, *shared), leaves, strict=True):
            if leaf.grad is not None:
                linear = linear + (tensor * leaf.grad).sum()
        return (total + (linear - linear.detach())) / (self.settings.chain_steps * len(x))

    def _descend(self, state: Tensor, energy: Tensor, normal: Callable[[Tensor], Tensor]) -> Tensor:
        (slope,) = torch.autograd.grad(energy, state)
        return state.detach() - self.settings.chain_step_size / 2 * slope + self.settings.chain_noise * normal(state)

    @torch.enable_grad()
    def _sweep_back(self, states: list[tuple[Tensor, Tensor]], leaves: Sequence[Tensor]) -> Tensor:
        """Σ_t E_t, whose gradient is added to the leaves': one Hessian-vector product a step, one graph at a time."""
        start, *shared = leaves
        total = states[0][1].new_zeros(())
        to_h = torch.zeros_like(states[0][1])

        for step in reversed(range(0 if self.settings.second_order else 1, len(states))):
            x, h = states[step]
            h = h.detach().requires_grad_()
            texts = self.text_features(h, *shared)
            objective = (to_h * h).sum()  # the identity in I − (α/2)·H
            if step > 0:
                step_energy = self.energy(x, texts)
                total += step_energy.detach()
                objective = objective + step_energy
            if self.settings.second_order and step < self.settings.chain_steps:
                next_x = states[step + 1][0]  # x moves first, so h's update saw the next x
                (slope,) = torch.autograd.grad(self.energy(next_x, texts), h, create_graph=True)
                objective = objective - self.settings.chain_step_size / 2 * (to_h * slope).sum()
            objective.backward(inputs=[h, *(tensor for tensor in shared if tensor.requires_grad)])
            assert h.grad is not None
            to_h = h.grad
        start.backward(to_h.sum(0))
        return total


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
    return Chain(text_features, num_unseen, scale, settings), moving.hidden, [moving.keys, moving.values, *learned]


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
        # The noise is drawn on the CPU, so that a seed means the same on every device.
        return chain.mean_energy(x, h, shared, lambda like: torch.randn(like.shape).to(like))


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
        # It is the classes' prompts that are sampled.
        settings = replace(self.settings, chain_moves="all", chain_steps=self.samples)
        with torch.inference_mode(False), torch.no_grad():
            state = self.context.before_last_layer(self.encoder, [*texts, *unseen])
            self.chain, self.start, self.shared = chain_over(
                self.encoder, settings, self.context, state, self.context.num_prompts, len(unseen)
            )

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
