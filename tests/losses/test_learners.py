import math
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from sklearn.metrics import log_loss

from peft_empl.losses.terms import class_logits, grounding_loss, orthogonality, proda_logits, ranking_loss
from peft_empl.numerics import unit


@pytest.fixture
def case():
    torch.manual_seed(0)
    return 3 * torch.randn(5, 6).double(), unit(torch.randn(3, 4, 6).double()), torch.tensor([0, 2, 1, 1, 2])


def test_coop_is_the_log_loss_of_scaled_cosines(case):
    images, texts, labels = case
    cosines = F.cosine_similarity(images[:, None], texts[:, 0], dim=-1)
    assert F.cross_entropy(class_logits(images, texts[:, :1], 7), labels).item() == pytest.approx(
        log_loss(labels, (7 * cosines).softmax(1))
    )


def test_proda_follows_its_formula_term_by_term(case):
    images, texts, labels = case
    means, losses = texts.mean(1), []
    deviations = texts - means[:, None]
    for z, y in zip(unit(images), labels, strict=True):
        spreads = [sum(z**2 @ (deviations[c, k] - deviations[y, k]) ** 2 for k in range(4)) / 5 for c in range(3)]
        losses.append(-(7 * means @ z + 49 / 2 * torch.stack(spreads)).log_softmax(0)[y])
    torch.testing.assert_close(
        F.cross_entropy(proda_logits(images, texts, labels, 7), labels), torch.stack(losses).mean()
    )


def test_orthogonality_is_the_mean_absolute_cosine_between_prompts():
    prompts = torch.tensor([[1.0, 0.0], [0.0, 1.0], [-0.6, 0.8]])
    step = SimpleNamespace(encode=lambda names: prompts[None])
    assert orthogonality(step).item() == pytest.approx((0 + 0.6 + 0.8) / 3)


def test_ranking_averages_the_hinge_over_pairs():
    scores = torch.tensor([[2.0, 1.5, 0.0], [0.0, 1.0, 3.0]])
    present = torch.tensor([[True, False, False], [True, False, True]])
    assert ranking_loss(scores, present).item() == pytest.approx((0.5 + 0 + 2 + 0) / 4)


def test_grounding_takes_the_frozen_models_choice_as_the_label():
    prompted, frozen = torch.tensor([[[0.0]], [[math.log(3)]]]), torch.tensor([[5.0], [4.0]])
    step = SimpleNamespace(images=torch.ones(1, 1), scale=1, encode=lambda _: prompted, frozen=lambda _: frozen)
    assert grounding_loss(step, [(5,), (6,)]).item() == pytest.approx(math.log(4))
