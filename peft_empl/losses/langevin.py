"""EMPL's energy, its Langevin sampler, and the gradient of Algorithm 1."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ..numerics import unit

# The most pairs of an image and a text that are in one graph. With many classes the images take turns.
PAIRS_AT_ONCE = 1500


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
    steps: int
    step_size: float
    noise: float

    def energy(self, x: Tensor, texts: Tensor) -> Tensor:
        # Images do not interact, so the gradient of the sum gives each image its own.
        return energy(x, texts, self.num_unseen, self.scale).sum()

    def sample(
        self, x: Tensor, h: Tensor, shared: Sequence[Tensor], normal: Callable[[Tensor], Tensor], move_x: bool = True
    ) -> Iterator[tuple[Tensor, Tensor]]:
        """The state after each step, with no graph. `normal` draws noise for the tensor that it is given."""
        shared = [tensor.detach() for tensor in shared]
        for _ in range(self.steps):
            with torch.enable_grad():
                x, h = x.detach().requires_grad_(), h.detach().requires_grad_()
                texts = self.text_features(h, *shared)
                if move_x:
                    x = self._descend(x, self.energy(x, texts.detach()), normal)
                h = self._descend(h, self.energy(x.detach(), texts), normal)
            yield x.detach(), h

    def mean_energy(
        self, x: Tensor, h: Tensor, shared: Sequence[Tensor], normal: Callable[[Tensor], Tensor], second_order: bool
    ) -> Tensor:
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
            total += self._sweep_back(states, leaves, second_order)
        # Worth zero, and has the gradient that the sweeps found.
        linear = h.new_zeros(())
        for tensor, leaf in zip((h, *shared), leaves, strict=True):
            if leaf.grad is not None:
                linear = linear + (tensor * leaf.grad).sum()
        return (total + (linear - linear.detach())) / (self.steps * len(x))

    def _descend(self, state: Tensor, energy: Tensor, normal: Callable[[Tensor], Tensor]) -> Tensor:
        (slope,) = torch.autograd.grad(energy, state)
        return state.detach() - self.step_size / 2 * slope + self.noise * normal(state)

    @torch.enable_grad()
    def _sweep_back(self, states: list[tuple[Tensor, Tensor]], leaves: Sequence[Tensor], second_order: bool) -> Tensor:
        """Σ_t E_t, whose gradient is added to the leaves': one Hessian-vector product a step, one graph at a time."""
        start, *shared = leaves
        total = states[0][1].new_zeros(())
        to_h = torch.zeros_like(states[0][1])

        for step in reversed(range(0 if second_order else 1, len(states))):
            x, h = states[step]
            h = h.detach().requires_grad_()
            texts = self.text_features(h, *shared)
            objective = (to_h * h).sum()  # the identity in I − (α/2)·H
            if step > 0:
                step_energy = self.energy(x, texts)
                total += step_energy.detach()
                objective = objective + step_energy
            if second_order and step < self.steps:
                next_x = states[step + 1][0]  # x moves first, so h's update saw the next x
                (slope,) = torch.autograd.grad(self.energy(next_x, texts), h, create_graph=True)
                objective = objective - self.step_size / 2 * (to_h * slope).sum()
            objective.backward(inputs=[h, *(tensor for tensor in shared if tensor.requires_grad)])
            assert h.grad is not None
            to_h = h.grad
        start.backward(to_h.sum(0))
        return total
