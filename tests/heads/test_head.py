"""The head, against cases worked by hand and against scikit-learn."""

import math
import pickle
from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from sklearn.linear_model import Ridge

from peft_empl.backbones.layers import POOLED, Layers
from peft_empl.heads.copies import copy_groups
from peft_empl.heads.fitting import PRIOR, fit_head, usual_recipe
from peft_empl.heads.head import Knowledge, NameFeatures, build_head
from peft_empl.heads.left_out import LeftOut
from peft_empl.heads.recipe import format_1_recipe, mean_recipe
from peft_empl.heads.statistics import measure

SIZE, SCALE = 16, 20.0
CENTRES = F.normalize(torch.randn(6, SIZE, generator=torch.Generator().manual_seed(0)).double())


def sample(shots, classes=3, seed=0, noise=0.15):
    labels = torch.arange(classes).repeat_interleave(shots)
    draws = torch.randn(len(labels), SIZE, generator=torch.Generator().manual_seed(seed + 1)).double()
    return F.normalize(CENTRES[labels] + noise * draws), labels


def texts(frozen, tuned=None):
    return NameFeatures(frozen if tuned is None else tuned, frozen, SCALE, -3.0)


def ridge(features, labels, queries):
    return torch.tensor(Ridge(alpha=0.04).fit(features, F.one_hot(labels)).predict(queries))


def test_without_knowledge_the_head_is_the_tuned_prompt():
    queries, _ = sample(2)
    head = build_head("abc", texts(CENTRES[3:], CENTRES[:3]))
    torch.testing.assert_close(head(5 * queries), SCALE * queries @ CENTRES[:3].T - 3)


def test_trained_classes_and_a_new_name_by_the_formula():
    (features, labels), (queries, _) = sample(5), sample(2, 4, seed=1)
    recipe = replace(usual_recipe((), 5, 3, False), prompt_weight=0.4, statistics_weight=9.0, usual_output=0.8)
    knowledge = Knowledge(measure([(features, labels)], 3), POOLED, recipe)
    frozen, tuned = CENTRES[[4, 5, 0, 3]], CENTRES[[0, 1, 2, 5]]
    head = pickle.loads(pickle.dumps(build_head("abcd", texts(frozen, tuned), knowledge, [0, 1, 2, None])))

    outputs, means = ridge(features, labels, queries), features.view(3, 5, -1).mean(1)
    named = SCALE * (queries - 0.7 * means.mean(0)) @ ((frozen + tuned) / 2)[:3].T
    by_name = SCALE * queries @ frozen.T
    usual = ((features - means[labels]).square().sum() + 0.2) / (15 - 3 + 1) * (1 + 1 / 5)
    distance = torch.cdist(queries, means).square().amin(1) / usual
    odds = 0.6 * (by_name[:, :3].logsumexp(1) - by_name[:, 3]) + 4.5 * (outputs.amax(1) - 0.56) - 2.5 * distance.log()
    trained = odds.sigmoid()[:, None]
    expected = torch.cat([trained * (0.4 * named + 9 * outputs).softmax(1), 1 - trained], 1)
    torch.testing.assert_close(head(queries).softmax(1), expected)


@pytest.mark.parametrize(
    ("shots", "codes", "alpha", "beta"),
    [(1, False, 1, 3), (8, False, 0.5**0.5, 6), (125, False, 0.5, 12), (1, True, 1, 12)],
)
def test_format_1_divides_the_prompts_probability_among_the_trained_classes(shots, codes, alpha, beta):
    (features, labels), (queries, _) = sample(shots), sample(2, 4, seed=1)
    statistics = measure([(features, labels)], 3)
    knowledge = Knowledge(statistics, POOLED, format_1_recipe(statistics.counts, codes))
    found = build_head("abcd", texts(CENTRES[2:], CENTRES[:4]), knowledge, [0, 1, 2, None])(queries).softmax(1)
    prompt = SCALE * queries @ CENTRES[:4].T
    new = prompt.softmax(1)[:, 3:]
    shares = (alpha * prompt[:, :3] + beta * ridge(features, labels, queries)).softmax(1)
    torch.testing.assert_close(found, torch.cat([(1 - new) * shares, new], 1))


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
    fit, usual = fit_head(features, labels, texts(frozen), POOLED, ()), usual_recipe((), 8, 4, False)
    named = SCALE * (features - 0.7 * features.mean(0)) @ frozen.T
    outputs = LeftOut(features, torch.ones(32), 0.04, fit.groups)(F.one_hot(labels))
    logs = torch.tensor([fit.recipe.prompt_weight, fit.recipe.statistics_weight]).double().log().requires_grad_()
    prior = (logs - torch.tensor([usual.prompt_weight, usual.statistics_weight]).log()).square().sum()
    loss = F.cross_entropy(logs[0].exp() * named + logs[1].exp() * outputs, labels, reduction="sum") + PRIOR * prior
    assert torch.autograd.grad(loss, logs)[0].abs().max() < 0.05


@pytest.mark.parametrize("shots", [1, 4])
def test_names_that_mislead_lose_their_weight(shots):
    features, labels = sample(shots, 6)
    right, wrong = (fit_head(features, labels, texts(one), POOLED, ()).recipe for one in (CENTRES, CENTRES.roll(1, 0)))
    assert wrong.prompt_weight / wrong.statistics_weight < right.prompt_weight / right.statistics_weight / 4


def test_none_of_these_raises_about_one_false_alarm_in_eight():
    (features, labels), (queries, kinds) = sample(40), sample(400, 5, seed=1)
    recipe = fit_head(features, labels, texts(CENTRES[:3]), POOLED, ()).recipe
    head = build_head("abc", texts(CENTRES[:3]), Knowledge(measure([(features, labels)], 3), POOLED, recipe), range(3))
    none = head.fits_none(queries, head(queries)).double()
    assert 0.07 < none[kinds < 3].mean() < 0.15
    assert none[kinds >= 3].mean() > 0.95


def test_near_copies_cannot_vouch_for_each_other():
    features, labels = sample(6, noise=10)  # pure noise
    twins = torch.cat([features, F.normalize(features + 0.01 * sample(6, seed=5)[0])])
    assert copy_groups(twins, labels.repeat(2)).tolist() == list(range(18)) * 2
    fit = fit_head(twins, labels.repeat(2), texts(CENTRES[3:]), POOLED, ())
    assert (fit.logits.argmax(1) == labels.repeat(2)).float().mean() < 0.6


def test_each_block_has_its_length():
    scaled = Layers((1, 2), 2, 0.5).scaled(torch.tensor([[3.0, 4.0, 0.0, 7.0, 9.0, 0.0]]), 2)
    torch.testing.assert_close(scaled, torch.tensor([[0.6, 0.8, 0.0, 0.5, 0.5, 0.0]]))


def test_a_composites_recipe_weighs_its_parts_by_their_classes():
    small, large = (
        replace(usual_recipe((), 4, count, False), prompt_weight=0.1 * count, usual_output=0.5) for count in (2, 6)
    )
    mean = mean_recipe([small, large], 8)
    assert mean == mean_recipe([large, small], 8)
    assert mean.prompt_weight == pytest.approx((2 * 0.2 + 6 * 0.6) / 8)
    assert mean.usual_output == pytest.approx((2 / 3 + 6 / (1 + math.sqrt(8 / 6))) / 8)
