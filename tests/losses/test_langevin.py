import math

import pytest
import torch
import torch.nn.functional as F
from tiny import context_of

from peft_empl.backbones.encoder import embedding_by
from peft_empl.losses.energy import chain_over, energy
from peft_empl.tuner.live import active_model

NAMES = [(5,), (6, 7), (8, 9, 10), (11,), (12, 13)]
UNSEEN = 2


def test_energy_is_the_log_probability_of_the_unseen_names():
    texts = torch.tensor([[[1.0, 0.0], [0.0, 1.0], [-1.0, 0.0]]])
    expected = math.log((1 + math.exp(-2)) / (math.exp(2) + 1 + math.exp(-2)))
    assert energy(torch.tensor([[5.0, 0.0]]), texts, 2, 2.0).item() == pytest.approx(expected)


def chain_of(model):
    context = model.context()
    state = context.before_last_layer(model.text, NAMES)
    return chain_over(model.text, model.adapter.settings, context, state, 1, UNSEEN)


def unrolled_on_the_stock_layer(base, model, images, noises, moves, second_order):
    """The mean energy by plain autograd, with transformers' own last layer run at every position."""
    adapter, bare = active_model(model), model.get_base_model()
    tower, config = bare.text_model, adapter.config
    ids, pooled, embed = adapter.context().frame(adapter.text, NAMES)
    with embedding_by(adapter.backbone, lambda: embed(ids)):
        before_last = type(tower).forward(tower, ids.clamp(min=0), output_hidden_states=True).hidden_states[-2]
    is_pooled = (torch.arange(ids.shape[1]) == pooled[:, None])[..., None]
    mask = torch.full((1, 1, ids.shape[1], ids.shape[1]), -torch.inf).double().triu(1) if base.is_clip else None
    first = 0 if moves == "all" else len(NAMES) - UNSEEN

    def energy_at(x, h):
        whole = torch.cat(
            [before_last.detach()[:first], torch.where(is_pooled[first:], h[:, None], before_last[first:])]
        )
        states = tower.final_layer_norm(tower.encoder.layers[-1](whole, mask))[torch.arange(len(ids)), pooled]
        texts = bare.text_projection(states) if base.is_clip else tower.head(states)
        logits = bare.logit_scale.exp() / config.energy_temperature * F.cosine_similarity(x[None], texts)
        return logits.softmax(0)[-UNSEEN:].sum().log()

    energies = []
    for row, x in enumerate(images):
        h = before_last[torch.arange(len(ids)), pooled][first:]
        for x_noise, h_noise in zip(noises[::2], noises[1::2], strict=True):
            x = x.detach().requires_grad_()
            (slope,) = torch.autograd.grad(energy_at(x, h), x)
            x = x.detach() - config.chain_step_size / 2 * slope + config.chain_noise * x_noise[row]
            (slope,) = torch.autograd.grad(energy_at(x, h), h, create_graph=second_order)
            h = h - config.chain_step_size / 2 * slope + config.chain_noise * h_noise[row]
            energies.append(energy_at(x, h))
    return torch.stack(energies).mean()


@pytest.mark.parametrize(("moves", "second_order"), [("all", True), ("unseen", True), ("all", False)])
def test_the_gradient_equals_autograd_through_the_unrolled_chain(base, moves, second_order):
    settings = {"chain_moves": moves, "chain_step_size": 1.5, "chain_noise": 0.01, "energy_temperature": 2.0}
    model = base.adapted(torch.float64, chain_steps=4, second_order=second_order, **settings)
    adapter, context = active_model(model), context_of(model)
    context.data = context.data.double()
    images, noises = torch.randn(2, adapter.backbone.feature_size).double(), []

    def normal(like):
        noises.append(torch.randn_like(like))
        return noises[-1]

    chain, hidden, shared = chain_of(adapter)
    ours = chain.mean_energy(images, hidden, shared, normal)
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):  # the others have no second derivative
        oracle, other_order = (
            unrolled_on_the_stock_layer(base, model, images, noises, moves, order)
            for order in (second_order, not second_order)
        )
    gradient, expected, other = (torch.autograd.grad(value, context)[0] for value in (ours, oracle, other_order))

    torch.testing.assert_close(ours, oracle, atol=1e-9, rtol=0)
    torch.testing.assert_close(gradient, expected, atol=1e-6, rtol=0)
    assert (gradient - other).abs().max() > 1e-3


def test_the_graph_held_does_not_grow_with_the_steps(base):
    def most_bytes_held(steps):
        held = [0, 0]

        class Saved:
            def __init__(self, tensor):
                self.tensor = tensor.detach()
                held[0] += tensor.nbytes
                held[1] = max(held)

            def __del__(self):
                held[0] -= self.tensor.nbytes

        model = base.adapted(chain_steps=steps, second_order=True)
        with torch.autograd.graph.saved_tensors_hooks(Saved, lambda saved: saved.tensor):
            model(**base.inputs(), labels=torch.arange(3)).loss.backward()
        return held[1]

    assert 0 < most_bytes_held(25) <= 1.1 * most_bytes_held(2)


def test_images_that_take_turns_give_the_same_energy_and_gradient(base, monkeypatch):
    model = base.adapted(torch.float64)
    adapter = active_model(model)
    images = torch.randn(3, adapter.backbone.feature_size).double()

    def energy_and_gradient():
        chain, hidden, shared = chain_of(adapter)
        value = chain.mean_energy(images, hidden, shared, torch.zeros_like)
        return value, torch.autograd.grad(value, context_of(model))

    together = energy_and_gradient()
    monkeypatch.setattr("peft_empl.losses.energy.PAIRS_AT_ONCE", 2 * len(NAMES))
    torch.testing.assert_close(energy_and_gradient(), together)
