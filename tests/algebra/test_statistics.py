import numpy as np
import pytest
import torch
from peft_empl.algebra.discriminant import Discriminant, draw_features, fit_discriminant, share_out
from sklearn.covariance import empirical_covariance
from sklearn.linear_model import Ridge
from sklearn.preprocessing import normalize

from peft_empl.algebra.statistics import far_from_all, measure, merge, truncate

SIZE = 12


def sample(counts, seed=0, noise=0.3):
    """Raw features around one fixed centre for each class."""
    labels = np.repeat(np.arange(len(counts)), counts)
    centres = np.random.default_rng(0).normal(size=(len(counts), SIZE))
    features = centres[labels] + noise * np.random.default_rng(seed + 1).normal(size=(len(labels), SIZE))
    return torch.tensor(features), torch.tensor(labels)


def evidence(discriminant, features):
    return torch.tensor(normalize(features)) @ discriminant.weight.T + discriminant.bias


def test_the_statistics_are_those_of_the_unit_features():
    features, labels = sample([5, 9, 2])
    statistics = measure(features, labels, 3)
    groups = [normalize(features[labels == label]) for label in range(3)]
    assert statistics.counts.tolist() == [5, 9, 2]
    np.testing.assert_allclose(statistics.means, [group.mean(0) for group in groups])
    scatter = sum(len(group) * empirical_covariance(group) for group in groups)
    np.testing.assert_allclose(statistics.scatter(), scatter, atol=1e-12)


@pytest.mark.parametrize("seed", range(5))
def test_any_division_of_the_images_merges_to_the_whole(seed):
    features, labels = sample([7, 3, 8, 1], seed)
    owner = torch.tensor(np.random.default_rng(seed).integers(3, size=len(labels)))
    parts = [measure(features[owner == part], labels[owner == part], 4) for part in range(3)]
    merged, whole = merge(parts, [torch.arange(4)] * 3, 4), measure(features, labels, 4)
    torch.testing.assert_close(merged.means, whole.means)
    torch.testing.assert_close(merged.scatter(), whole.scatter())


def test_truncation_keeps_the_leading_eigenvalues_and_the_trace():
    whole = measure(*sample([20, 20]), 2)
    cut = truncate(whole, rank=3)
    assert len(cut.factors) == 3
    assert cut.trace == pytest.approx(whole.scatter().trace().item())
    np.testing.assert_allclose(np.linalg.eigvalsh(cut.scatter())[-3:], np.linalg.eigvalsh(whole.scatter())[-3:])


@pytest.mark.parametrize(
    ("shots", "meaningful_names", "beta"), [(1, True, 3), (8, True, 6), (125, True, 12), (1, False, 12)]
)
def test_the_discriminant_is_a_weighted_ridge_regression(shots, meaningful_names, beta):
    (features, labels), (queries, _) = sample([shots] * 4), sample([3] * 4, seed=1)
    expected = Ridge(alpha=0.04).fit(normalize(features), np.eye(4)[labels]).predict(normalize(queries))
    found = evidence(fit_discriminant(measure(features, labels, 4), meaningful_names), queries)
    np.testing.assert_allclose(found, beta * (expected - 1 / 4), atol=1e-6)


def test_a_large_class_does_not_swallow_a_small_one():
    features, labels = sample([200, 5], noise=1.5)
    statistics = measure(features, labels, 2)
    first, second = evidence(fit_discriminant(statistics), sample([300, 300], 1, noise=1.5)[0]).argmax(1).view(2, -1)
    assert (first == 0).double().mean() > 0.8
    assert (second == 1).double().mean() > 0.7


def test_a_class_without_images_changes_nothing_for_the_others():
    features, labels = sample([3, 4])
    without, with_empty = (fit_discriminant(measure(features, labels, count)) for count in (2, 3))
    torch.testing.assert_close(evidence(with_empty, features)[:, :2], evidence(without, features))


@pytest.mark.parametrize(("shots", "alpha"), [(1, 1), (4, 1), (9, 2 / 3), (16, 0.5), (100, 0.5)])
def test_the_prompt_counts_less_as_the_images_grow(shots, alpha):
    assert fit_discriminant(measure(*sample([shots] * 2), 2)).prompt_weight == pytest.approx(alpha)


@pytest.mark.parametrize(("alpha", "expected"), [(1, [0.3, 0.5, 0.2]), (0.5, [0.375, 0.5, 0.125])])
def test_the_known_classes_divide_their_own_probability(alpha, expected):
    one_to_four, columns = torch.tensor([[0.1, 0.5, 0.4]]).log(), torch.tensor([0, 2])
    six_to_one = Discriminant(torch.tensor([[6.0], [1.0]]).log(), torch.zeros(2), alpha)
    shared = share_out(one_to_four, columns, six_to_one, torch.ones(1, 1))
    torch.testing.assert_close(shared.exp(), torch.tensor([expected]))


def test_draws_have_the_means_and_covariance_of_the_images():
    statistics = measure(*sample([300, 300]), 2)
    draws, labels = draw_features(statistics, 20_000, torch.Generator().manual_seed(0))
    np.testing.assert_allclose(draws[labels == 1].mean(0), statistics.means[1], atol=3e-3)
    np.testing.assert_allclose(empirical_covariance(draws[labels == 1]), statistics.scatter() / 598, atol=5e-4)


def test_images_of_another_class_are_far_from_all():
    statistics = measure(*sample([30, 30]), 2)
    queries, labels = sample([200, 200, 200], seed=1)
    far = far_from_all(statistics, torch.arange(2), torch.tensor(normalize(queries))).double()
    assert far[labels == 2].mean() == 1
    assert far[labels < 2].mean() < 0.3
