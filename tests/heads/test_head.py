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
from peft_empl.heads.doubt import doubts_of_labels, doubts_of_tags
from peft_empl.heads.fitting import PRIOR_SPREADS, PRIOR_WEIGHTS, fit_class_weights, prior_weights
from peft_empl.heads.folds import copy_groups, held_out_rows, left_out_tags
from peft_empl.heads.head import Head, NameFeatures
from peft_empl.heads.logistic import fit_logistic, fit_softmax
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
    return fit_class_weights(features, labels, texts(frozen), POOLED, ())


def ridge(features, labels, queries):
    return torch.tensor(Ridge(alpha=0.04).fit(features, F.one_hot(labels)).predict(queries))


def cosine(features, labels, queries, ridge=0.04):
    """By the dense matrix and its square root."""
    means = torch.stack([features[labels == label].mean(0) for label in labels.unique()])
    within, between = features - means[labels], means - means.mean(0)
    values, vectors = torch.linalg.eigh(within.T @ within + 0.25 * between.T @ between + ridge * torch.eye(SIZE))
    cosines = (
        F.normalize((queries - means.mean(0)) @ vectors / values.sqrt())
        @ F.normalize(between @ vectors / values.sqrt()).T
    )
    return (1 + (len(means) - 1) * cosines) / len(means)


def test_without_statistics_the_head_is_the_tuned_prompt():
    queries, _ = sample(2)
    head = Head("abc", texts(CENTRES[3:], CENTRES[:3]))
    torch.testing.assert_close(head(5 * queries), SCALE * queries @ CENTRES[:3].T - 3)


@pytest.mark.parametrize("shots", [2, 5, 20], ids=["fewer rows than features", "about as many", "more"])
@pytest.mark.parametrize("share", [1.0, 0.4, 0.0])
def test_trained_classes_and_a_new_name_by_the_formula(shots, share):
    (features, labels), (queries, _) = sample(shots), sample(2, 4, seed=1)
    fit = {"prompt_weight": 0.4, "centring": 0.7, "statistics_weight": 9.0, "usual_output": 0.8}
    weights = replace(prior_weights((), shots, 3, False), **fit, cosine_share=share, tuned_share=0.5)
    model = ClassModel(measure([(features, labels)], 3), POOLED, weights)
    frozen, tuned = CENTRES[[4, 5, 0, 3]], CENTRES[[0, 1, 2, 5]]
    head = pickle.loads(pickle.dumps(ClassHead("abcd", texts(frozen, tuned), model, [0, 1, 2, None])))

    outputs = share * cosine(features, labels, queries) + (1 - share) * ridge(features, labels, queries)
    means = features.view(3, shots, -1).mean(1)
    named = SCALE * (queries - 0.7 * means.mean(0)) @ ((frozen + tuned) / 2)[:3].T
    by_name = SCALE * queries @ frozen.T
    usual = ((features - means[labels]).square().sum() + 0.2) / (3 * shots - 3 + 1) * (1 + 1 / shots)
    distance = torch.cdist(queries, means).square().amin(1) / usual
    odds = 0.6 * (by_name[:, :3].logsumexp(1) - by_name[:, 3]) + 4.5 * (outputs.amax(1) - 0.56) - 2.5 * distance.log()
    trained = odds.sigmoid()[:, None]
    expected = torch.cat([trained * (0.4 * named + 9 * outputs).softmax(1), 1 - trained], 1)
    torch.testing.assert_close(head(queries).softmax(1), expected)


@pytest.mark.parametrize("shots", [2, 4, 20], ids=["fewer rows than features", "about as many", "more"])
def test_left_out_outputs_are_those_of_refitting(shots):
    features, labels = sample(shots)
    groups, targets = torch.arange(len(labels)), F.one_hot(labels).bool()
    groups[1] = 0
    design = F.pad(features - features.mean(0), (0, 1), value=1.0)
    found = left_out_tags(features, targets, 0.04, groups)
    for row in range(len(labels)):
        rest = groups != groups[row]
        refitted = Ridge(alpha=0.04, fit_intercept=False).fit(design[rest], targets[rest].double())
        np.testing.assert_allclose(found[row], refitted.predict(design[[row]])[0], atol=1e-3)


def test_the_weights_minimise_the_held_out_cross_entropy_with_its_prior():
    features, labels = sample(8, 4, noise=0.35)
    frozen = F.normalize(CENTRES[:4] + CENTRES[[4, 5, 4, 5]])
    fit = fitted(features, labels, frozen)
    plain, centred = fit.prompt_weight * (1 - fit.centring), fit.prompt_weight * fit.centring
    weights = torch.tensor([plain, centred, fit.statistics_weight]).double().requires_grad_()
    loss = ((weights - torch.tensor(PRIOR_WEIGHTS)) / torch.tensor(PRIOR_SPREADS)).square().sum() / 2
    for rows in held_out_rows(labels, copy_groups(features, labels), 4):
        rest, x = ~torch.isin(torch.arange(32), rows), features[rows]
        centre = torch.stack([features[rest & (labels == label)].mean(0) for label in range(4)]).mean(0)
        text = SCALE * (weights[0] * x + weights[1] * (x - centre)) @ frozen.T
        logits = text + weights[2] * cosine(features[rest], labels[rest], x, fit.ridge)
        loss = loss + F.cross_entropy(logits, labels[rows], reduction="sum")
    slopes = torch.autograd.grad(loss, weights)[0]
    assert ((slopes.abs() < 0.01) | ((weights == 0) & (slopes > 0))).all()


def test_a_weight_that_would_be_negative_stays_at_zero():
    labels = torch.arange(3).repeat(20)
    noise = torch.randn(60, 3, 2, generator=torch.Generator().manual_seed(0)).double()
    terms = F.one_hot(labels)[..., None] * torch.tensor([1.0, -1.0]) + noise
    (helpful, harmful), loss = fit_softmax(terms, labels, (1, 1), (10, 10))
    (alone,), loss_alone = fit_softmax(terms[..., :1], labels, (1,), (10,))
    assert (helpful, harmful, loss) == pytest.approx((alone, 0, loss_alone + 0.005), abs=1e-4)


@pytest.mark.parametrize("shots", [2, 3, 8])
def test_each_fold_holds_out_the_same_share_of_every_class(shots):
    labels = torch.arange(5).repeat(shots)
    folds = held_out_rows(labels, torch.arange(len(labels)), 4)
    assert sorted(torch.cat(folds).tolist()) == list(range(len(labels)))
    assert [labels[rows].bincount().tolist() for rows in folds] == [[max(shots // 4, 1)] * 5] * min(shots, 4)


def test_folds_keep_a_group_whole_and_leave_no_class_empty():
    labels, groups = torch.tensor([0, 0, 0, 0, 1, 1, 2]), torch.tensor([0, 0, 2, 2, 4, 4, 6])
    assert sorted(rows.tolist() for rows in held_out_rows(labels, groups, 4)) == [[0, 1], [2, 3]]


def test_the_centring_follows_the_texts_bias():
    """Where the images share a direction that one text leans toward, the mean image must be taken off."""
    features, labels = sample(8, 4, noise=0.35)
    shifted, leaning = F.normalize(features + 2 * CENTRES[5]), CENTRES[:4].clone()
    leaning[0] += CENTRES[5]
    biased, fair = fitted(shifted, labels, F.normalize(leaning)), fitted(features, labels, CENTRES[:4])
    assert biased.centring > fair.centring + 0.1


def test_one_image_counts_for_less_beside_names_that_are_sure():
    features, labels = sample(1, 6)
    faint = 0.2 * CENTRES  # as a real model's, whose cosines differ little
    sure, useless = (fitted(features, labels, one) for one in (faint, faint.roll(1, 0)))
    assert sure.statistics_weight < useless.statistics_weight


def noisy_logits(generator, count=4000, classes=10):
    """Calibrated: the true class is drawn from them. The head is wrong on about a third of the images."""
    logits = 4 * torch.randn(count, classes, generator=generator)
    return logits, logits.softmax(1).multinomial(1, generator=generator)[:, 0]


def test_a_heads_own_mistakes_are_no_doubts():
    logits, labels = noisy_logits(torch.Generator().manual_seed(0))
    assert (logits.argmax(1) != labels).float().mean() > 0.2
    assert (doubts_of_labels(logits, labels) > 0.5).float().mean() < 0.002


def test_doubts_are_the_posterior_under_the_true_rate_of_wrong_labels():
    generator = torch.Generator().manual_seed(0)
    logits, labels = noisy_logits(generator)
    labels[:400] = (labels[:400] + torch.randint(1, 10, (400,), generator=generator)) % 10
    own = logits.double().softmax(1).gather(1, labels[:, None])[:, 0]
    wrong = 0.1 * (1 - own) / 9
    torch.testing.assert_close(doubts_of_labels(logits / 2, labels), wrong / (wrong + 0.9 * own), atol=1e-4, rtol=0)


@pytest.mark.parametrize("forgotten", [0, 0.2])
def test_doubts_of_tags_add_up_to_those_that_were_forgotten(forgotten):
    generator = torch.Generator().manual_seed(0)
    log_odds = 4 * torch.randn(2000, 5, generator=generator) - 3
    truth = log_odds.sigmoid().bernoulli(generator=generator).bool()
    given = truth & (torch.rand(2000, 5, generator=generator) >= forgotten)
    doubts = doubts_of_tags(log_odds, given)
    assert doubts[~given].sum().item() == pytest.approx((truth != given).sum().item(), rel=0.35, abs=20)


@pytest.mark.parametrize("shots", [1, 4])
def test_names_that_mislead_lose_their_weight(shots):
    features, labels = sample(shots, 6, noise=0.25)  # where the images alone leave no error, no weight matters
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
    groups = copy_groups(twins, labels.repeat(2))
    for rows in held_out_rows(labels.repeat(2), groups, 4):
        assert sorted(rows.tolist()) == sorted(((rows + 18) % 36).tolist())
    assert fitted(twins, labels.repeat(2), CENTRES[:3]).usual_output < 0.5  # chance is a third


def test_each_block_has_its_length():
    scaled = Layers((1, 2), 2, 0.5).scaled(torch.tensor([[3.0, 4.0, 0.0, 7.0, 9.0, 0.0]]), 2)
    torch.testing.assert_close(scaled, torch.tensor([[0.6, 0.8, 0.0, 0.5, 0.5, 0.0]]))


@pytest.mark.parametrize(
    ("share", "outputs"), [(0.0, (1 / 3, 1 / (1 + math.sqrt(8 / 6)))), (1.0, (1 / 8, 0.4 + 0.6 / 8))]
)
def test_a_composites_weights_weighs_its_parts_by_their_classes(share, outputs):
    small, large = (
        replace(prior_weights((), 4, count, False), prompt_weight=0.1 * count, usual_output=0.5, cosine_share=share)
        for count in (2, 6)
    )
    mean = ClassWeights.mean([small, large], 8)
    assert mean == ClassWeights.mean([large, small], 8)
    assert mean.prompt_weight == pytest.approx((2 * 0.2 + 6 * 0.6) / 8)
    assert mean.usual_output == pytest.approx((2 * outputs[0] + 6 * outputs[1]) / 8)


def test_the_logistic_fit_is_scikit_learns():
    generator = torch.Generator().manual_seed(0)
    terms = torch.randn(50, 3, 2, generator=generator).double()
    targets = (terms @ terms.new_tensor([2.0, -1.0]) + torch.arange(3) + torch.randn(50, 3, generator=generator)) > 0
    weights, offsets = fit_logistic(
        terms, targets.double(), torch.ones(50, 3).double(), torch.zeros(()), (0, 0), (1, 1)
    )
    design = torch.cat([terms, torch.eye(3).expand(50, 3, 3)], -1).flatten(0, 1)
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
    """Many strong directions of noise hide the classes, and the fewest eigenvectors cannot take them out."""
    generator = torch.Generator().manual_seed(0)
    centres = 0.03 * torch.randn(4, 400, generator=generator)
    noise = torch.linalg.qr(torch.randn(400, 300, generator=generator)).Q.T

    def draw(count):
        labels = torch.arange(count) % 4
        spread = torch.randn(count, 300, generator=generator) @ noise + 0.1 * torch.randn(
            count, 400, generator=generator
        )
        return F.normalize(centres[labels] + spread).double(), labels

    (features, labels), (queries, truth) = draw(1400), draw(2000)
    exact, weights = measure([(features, labels)], 4), replace(prior_weights((), 350, 4, True), ridge=0.02)

    def accuracy(rank):
        model = ClassModel(truncate(exact, [400], rank), POOLED, weights)
        return (model.outputs[0](queries).argmax(1) == truth).double().mean()

    assert accuracy(None) > accuracy(128) + 0.1
    assert accuracy(None) > (ridge(features, labels, queries).argmax(1) == truth).double().mean() - 0.02
