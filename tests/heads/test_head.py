"""The head, against cases worked by hand and against scikit-learn."""

import math
import pickle
from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from sklearn.linear_model import LogisticRegression, Ridge

from peft_empl.backbones.layers import POOLED, Layers
from peft_empl.heads.classes import ClassHead, ClassModel
from peft_empl.heads.copies import copy_groups
from peft_empl.heads.fitting import PRIOR, fit_class_weights, usual_weights
from peft_empl.heads.head import Head, NameFeatures
from peft_empl.heads.left_out import LeftOut, left_out_outputs
from peft_empl.heads.logistic import fit_logistic
from peft_empl.heads.regression import regress
from peft_empl.heads.statistics import measure, truncate
from peft_empl.heads.weights import ClassWeights

SIZE, SCALE = 16, 20.0
CENTRES = F.normalize(torch.randn(6, SIZE, generator=torch.Generator().manual_seed(0)).double())


def sample(shots, classes=3, seed=0, noise=0.15):
    labels = torch.arange(classes).repeat_interleave(shots)
    draws = torch.randn(len(labels), SIZE, generator=torch.Generator().manual_seed(seed + 1)).double()
    return F.normalize(CENTRES[labels] + noise * draws), labels


def texts(frozen, tuned=None):
    return NameFeatures(frozen if tuned is None else tuned, frozen, SCALE, -3.0)


def fitted(features, labels, frozen):
    return fit_class_weights(features, labels, texts(frozen), POOLED, ())[0]


def ridge(features, labels, queries):
    return torch.tensor(Ridge(alpha=0.04).fit(features, F.one_hot(labels)).predict(queries))


def test_without_statistics_the_head_is_the_tuned_prompt():
    queries, _ = sample(2)
    head = Head("abc", texts(CENTRES[3:], CENTRES[:3]))
    torch.testing.assert_close(head(5 * queries), SCALE * queries @ CENTRES[:3].T - 3)


def test_trained_classes_and_a_new_name_by_the_formula():
    (features, labels), (queries, _) = sample(5), sample(2, 4, seed=1)
    weights = replace(usual_weights((), 5, 3, False), prompt_weight=0.4, statistics_weight=9.0, usual_output=0.8)
    model = ClassModel(measure([(features, labels)], 3), POOLED, weights)
    frozen, tuned = CENTRES[[4, 5, 0, 3]], CENTRES[[0, 1, 2, 5]]
    head = pickle.loads(pickle.dumps(ClassHead("abcd", texts(frozen, tuned), model, [0, 1, 2, None])))

    outputs, means = ridge(features, labels, queries), features.view(3, 5, -1).mean(1)
    named = SCALE * (queries - 0.7 * means.mean(0)) @ ((frozen + tuned) / 2)[:3].T
    by_name = SCALE * queries @ frozen.T
    usual = ((features - means[labels]).square().sum() + 0.2) / (15 - 3 + 1) * (1 + 1 / 5)
    distance = torch.cdist(queries, means).square().amin(1) / usual
    odds = 0.6 * (by_name[:, :3].logsumexp(1) - by_name[:, 3]) + 4.5 * (outputs.amax(1) - 0.56) - 2.5 * distance.log()
    trained = odds.sigmoid()[:, None]
    expected = torch.cat([trained * (0.4 * named + 9 * outputs).softmax(1), 1 - trained], 1)
    torch.testing.assert_close(head(queries).softmax(1), expected)


@pytest.mark.parametrize("shots", [2, 4, 20], ids=["fewer rows than features", "about as many", "more"])
def test_left_out_outputs_are_those_of_refitting(shots):
    features, labels = sample(shots)
    weights, groups, targets = torch.rand(len(labels)) + 0.5, torch.arange(len(labels)), F.one_hot(labels).double()
    groups[1] = 0
    design = F.pad(features - weights.double() @ features / weights.sum(), (0, 1), value=1.0)
    found = LeftOut(features, weights, 0.04, groups)(targets)
    for row in range(len(labels)):
        rest = groups != groups[row]
        refitted = Ridge(alpha=0.04, fit_intercept=False).fit(design[rest], targets[rest], weights[rest])
        np.testing.assert_allclose(found[row], refitted.predict(design[[row]])[0], atol=1e-3)


def test_the_weights_minimise_the_left_out_cross_entropy_with_its_prior():
    features, labels = sample(8, 4, noise=0.35)
    frozen = F.normalize(CENTRES[:4] + CENTRES[[4, 5, 4, 5]])
    fit, usual = fitted(features, labels, frozen), usual_weights((), 8, 4, False)
    named = SCALE * (features - 0.7 * features.mean(0)) @ frozen.T
    outputs = LeftOut(features, torch.ones(32), 0.04, copy_groups(features, labels))(F.one_hot(labels))
    logs = torch.tensor([fit.prompt_weight, fit.statistics_weight]).double().log().requires_grad_()
    prior = (logs - torch.tensor([usual.prompt_weight, usual.statistics_weight]).log()).square().sum()
    loss = F.cross_entropy(logs[0].exp() * named + logs[1].exp() * outputs, labels, reduction="sum") + PRIOR * prior
    assert torch.autograd.grad(loss, logs)[0].abs().max() < 0.05


@pytest.mark.parametrize("shots", [1, 4])
def test_names_that_mislead_lose_their_weight(shots):
    features, labels = sample(shots, 6)
    right, wrong = (fitted(features, labels, one) for one in (CENTRES, CENTRES.roll(1, 0)))
    assert wrong.prompt_weight / wrong.statistics_weight < right.prompt_weight / right.statistics_weight / 4


def test_none_of_these_raises_about_one_false_alarm_in_eight():
    """One draw of 120 images sets the limit only to about 3 points, so the rate is the mean of ten."""
    (queries, kinds), rates = sample(400, 5, seed=100), []
    for features, labels in (sample(40, seed=seed) for seed in range(10)):
        model = ClassModel(measure([(features, labels)], 3), POOLED, fitted(features, labels, CENTRES[:3]))
        head = ClassHead("abc", texts(CENTRES[:3]), model, range(3))
        none = head.fits_none(queries, head(queries)).double()
        rates.append([none[kinds < 3].mean(), none[kinds >= 3].mean()])
    false_alarms, caught = torch.tensor(rates).mean(0)
    assert 0.09 < false_alarms < 0.15
    assert caught > 0.95


def test_near_copies_cannot_vouch_for_each_other():
    features, labels = sample(6, noise=10)  # pure noise
    twins = torch.cat([features, F.normalize(features + 0.01 * sample(6, seed=5)[0])])
    assert copy_groups(twins, labels.repeat(2)).tolist() == list(range(18)) * 2
    outputs = left_out_outputs(twins, labels.repeat(2), 3, 0.04, copy_groups(twins, labels.repeat(2)))
    assert (outputs.argmax(1) == labels.repeat(2)).float().mean() < 0.6


def test_each_block_has_its_length():
    scaled = Layers((1, 2), 2, 0.5).scaled(torch.tensor([[3.0, 4.0, 0.0, 7.0, 9.0, 0.0]]), 2)
    torch.testing.assert_close(scaled, torch.tensor([[0.6, 0.8, 0.0, 0.5, 0.5, 0.0]]))


def test_a_composites_weights_weighs_its_parts_by_their_classes():
    small, large = (
        replace(usual_weights((), 4, count, False), prompt_weight=0.1 * count, usual_output=0.5) for count in (2, 6)
    )
    mean = ClassWeights.mean([small, large], 8)
    assert mean == ClassWeights.mean([large, small], 8)
    assert mean.prompt_weight == pytest.approx((2 * 0.2 + 6 * 0.6) / 8)
    assert mean.usual_output == pytest.approx((2 / 3 + 6 / (1 + math.sqrt(8 / 6))) / 8)


def test_the_logistic_fit_is_scikit_learns():
    generator = torch.Generator().manual_seed(0)
    signs = torch.randn(50, 3, 2, generator=generator).double()
    targets = (signs @ signs.new_tensor([2.0, -1.0]) + torch.arange(3) + torch.randn(50, 3, generator=generator)) > 0
    weights, offsets = fit_logistic(
        signs, targets.double(), torch.ones(50, 3).double(), torch.zeros(()), (0, 0), (1, 1)
    )
    design = torch.cat([signs, torch.eye(3).expand(50, 3, 3)], -1).flatten(0, 1)
    expected = LogisticRegression(C=1, fit_intercept=False, tol=1e-10).fit(design, targets.flatten()).coef_[0]
    np.testing.assert_allclose([*weights, *offsets], expected, atol=1e-4)


def test_where_names_say_nothing_the_fitted_gate_trusts_the_images():
    (features, labels), (queries, kinds) = sample(16, 5), sample(100, 6, seed=1)
    frozen = F.normalize(torch.randn(6, SIZE, generator=torch.Generator().manual_seed(3)).double())
    weights = fitted(features, labels, frozen[:5])
    gate = ("gate_name_weight", "gate_output_weight", "gate_distance_weight", "gate_bias")

    def gate_is_right(weights):
        model = ClassModel(measure([(features, labels)], 5), POOLED, weights)
        is_new = ClassHead("abcdef", texts(frozen), model, [*range(5), None])(queries).argmax(1) == 5
        return (is_new[kinds == 5].double().mean() + 1 - is_new[kinds < 5].double().mean()) / 2

    usual = replace(weights, **{name: getattr(ClassWeights, name) for name in gate})
    assert gate_is_right(weights) > max(gate_is_right(usual) + 0.03, 0.9)


def test_with_many_images_the_rank_follows_the_data():
    """A hundred strong directions of noise hide the classes, and 32 eigenvectors cannot take them out."""
    generator = torch.Generator().manual_seed(0)
    centres, noise = 0.1 * torch.randn(4, 200, generator=generator), torch.randn(100, 200, generator=generator) / 10

    def draw(count):
        labels = torch.arange(count) % 4
        spread = torch.randn(count, 100, generator=generator) @ noise + 0.1 * torch.randn(
            count, 200, generator=generator
        )
        return F.normalize(centres[labels] + spread).double(), labels

    (features, labels), (queries, truth) = draw(800), draw(2000)
    weights, rank = fit_class_weights(features, labels, texts(F.normalize(torch.ones(4, 200))), POOLED, ())

    def accuracy(rank):
        weight, offset = regress(truncate(measure([(features, labels)], 4), [200], rank), weights.ridge)
        return ((queries @ weight.T + offset).argmax(1) == truth).double().mean()

    assert accuracy(rank) > accuracy(32) + 0.03
    assert accuracy(rank) > (ridge(features, labels, queries).argmax(1) == truth).double().mean() - 0.01
