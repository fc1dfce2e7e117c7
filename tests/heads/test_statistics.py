import numpy as np
import pytest
import torch
from sklearn.covariance import empirical_covariance
from sklearn.linear_model import Ridge
from sklearn.preprocessing import normalize

from peft_empl.heads.outputs import regress
from peft_empl.heads.statistics import draw_features, measure, merge, subtract, truncate

SIZE = 12


def sample(counts, seed=0, noise=0.3):
    """Unit features around one fixed centre for each class."""
    labels = np.repeat(np.arange(len(counts)), counts)
    centres = np.random.default_rng(0).normal(size=(len(counts), SIZE))
    features = centres[labels] + noise * np.random.default_rng(seed + 1).normal(size=(len(labels), SIZE))
    return torch.tensor(normalize(features)), torch.tensor(labels)


def measured(features, labels, num_classes):
    return measure(zip(features.split(5), labels.split(5), strict=True), num_classes)


def outputs(statistics, features):
    weight, bias = regress(statistics, 0.04)
    return features @ weight.T + bias


def test_the_statistics_are_those_of_the_unit_features():
    features, labels = sample([5, 9, 2])
    statistics = measured(features, labels, 3)
    groups = [normalize(features[labels == label]) for label in range(3)]
    assert statistics.counts.tolist() == [5, 9, 2]
    np.testing.assert_allclose(statistics.means, [group.mean(0) for group in groups])
    scatter = sum(len(group) * empirical_covariance(group) for group in groups)
    np.testing.assert_allclose(statistics.scatter(), scatter, atol=1e-12)


@pytest.mark.parametrize("seed", range(5))
def test_any_division_of_the_images_merges_to_the_whole(seed):
    features, labels = sample([7, 3, 8, 1], seed)
    owner = torch.tensor(np.random.default_rng(seed).integers(3, size=len(labels)))
    parts = [measured(features[owner == part], labels[owner == part], 4) for part in range(3)]
    merged, whole = merge(parts, [torch.arange(4)] * 3, 4), measured(features, labels, 4)
    torch.testing.assert_close(merged.means, whole.means)
    torch.testing.assert_close(merged.scatter(), whole.scatter())


def test_truncation_keeps_the_leading_eigenvalues_and_the_trace():
    whole = measured(*sample([20, 20]), 2)
    cut = truncate(whole, [SIZE], rank=3)
    assert len(cut.factors) == 3
    assert cut.trace == pytest.approx(whole.scatter().trace().item())
    np.testing.assert_allclose(np.linalg.eigvalsh(cut.scatter())[-3:], np.linalg.eigvalsh(whole.scatter())[-3:])


@pytest.mark.parametrize("shots", [1, 2, 8])
def test_the_regression_is_scikit_learns(shots):
    (features, labels), (queries, _) = sample([shots] * 4), sample([3] * 4, seed=1)
    expected = Ridge(alpha=0.04).fit(features, np.eye(4)[labels]).predict(queries)
    np.testing.assert_allclose(outputs(measured(features, labels, 4), queries), expected, atol=1e-6)


def test_a_truncated_scatter_keeps_each_blocks_trace():
    whole = measured(*sample([20, 20]), 2)
    cut = truncate(whole, [4, 8], rank=2)
    for block in (slice(4), slice(4, None)):
        assert cut.scatter().diag()[block].sum().item() == pytest.approx(whole.scatter().diag()[block].sum().item())


def test_subtracting_images_leaves_the_statistics_of_the_rest():
    features, labels = sample([4, 3, 1])
    gone = torch.tensor([0, 1, 5, 7])
    kept = ~torch.isin(torch.arange(8), gone)
    rest = subtract(measured(features, labels, 3), measured(features[gone], labels[gone], 3), [SIZE], 32)
    expected = measured(features[kept], labels[kept], 3)
    assert rest.counts.tolist() == [2, 2, 0]
    torch.testing.assert_close(rest.means, expected.means)
    torch.testing.assert_close(rest.scatter(), expected.scatter())


def test_a_soft_label_is_an_image_shared_among_classes():
    features, _ = sample([6])
    soft = measured(features, torch.tensor([[0.25, 0.75]] * 6), 2)
    assert soft.counts.tolist() == [1.5, 4.5]
    np.testing.assert_allclose(soft.scatter(), 6 * empirical_covariance(features), atol=1e-12)


def test_a_large_class_does_not_swallow_a_small_one():
    features, labels = sample([200, 5], noise=1.5)
    statistics = measured(features, labels, 2)
    first, second = outputs(statistics, sample([300, 300], 1, noise=1.5)[0]).argmax(1).view(2, -1)
    assert (first == 0).double().mean() > 0.8
    assert (second == 1).double().mean() > 0.7


def test_a_class_without_images_changes_nothing_for_the_others():
    features, labels = sample([3, 4])
    without, with_empty = (measured(features, labels, count) for count in (2, 3))
    torch.testing.assert_close(outputs(with_empty, features)[:, :2], outputs(without, features))


def test_draws_have_the_means_and_covariance_of_the_images():
    statistics = measured(*sample([300, 300]), 2)
    draws, labels = draw_features(statistics, 20_000, torch.Generator().manual_seed(0))
    np.testing.assert_allclose(draws[labels == 1].mean(0), statistics.means[1], atol=3e-3)
    np.testing.assert_allclose(empirical_covariance(draws[labels == 1]), statistics.scatter() / 598, atol=5e-4)
