"""The promise of `--max_error`, and the paired gain, on made-up scores whose true error is known."""

import numpy as np
import pytest
from scipy.stats import binom

from peft_empl.evaluation.metrics import paired_gain, promise

#: For scores that are uniform from 0.5 to 1: the chance of a mistake at a score. Its mean above one is the true error.
MISTAKES = {
    "calibrated": lambda scores: 1 - scores,
    "just too high everywhere": lambda scores: np.full_like(scores, 0.101),
    "surest when wrong": lambda scores: np.where(scores > 0.9, 0.15, 0.08),
}


def of_images(wrong, max_error=0.05):
    return promise(np.linspace(0.99, 0.6, len(wrong)), np.array(wrong), np.arange(len(wrong)), max_error)


@pytest.mark.parametrize(("kind", "copies"), [*((kind, 1) for kind in MISTAKES), ("just too high everywhere", 4)])
def test_the_true_error_exceeds_the_promise_in_at_most_a_tenth_of_the_draws(kind, copies, monkeypatch):
    monkeypatch.setattr("peft_empl.evaluation.metrics.SIZES_TRIED", 1)
    random, items, draws, broken = np.random.default_rng(0), 300, 200, 0
    for _ in range(draws):
        scores = random.uniform(0.5, 1, items)
        wrong = random.random(items) < MISTAKES[kind](scores)
        found = promise(scores.repeat(copies), wrong.repeat(copies), np.arange(items).repeat(copies), 0.1)
        if found["min_score"] is not None:
            broken += MISTAKES[kind](np.linspace(max(found["min_score"], 0.5), 1, 1000)).mean() > 0.1
            assert found["answered"] == (scores >= found["min_score"]).mean()
    assert broken <= draws / 10


def test_it_answers_more_than_bonferronis_correction_does():
    random, ours, theirs = np.random.default_rng(0), [], []
    for _ in range(20):
        scores = 1 - random.beta(0.4, 2, 600) * 0.8
        wrong = random.random(600) > scores
        ours.append(promise(scores, wrong, np.arange(600), 0.05)["answered"] or 0)
        above = [scores >= least for least in np.arange(100) / 100]
        passed = [rows.mean() for rows in above if binom.cdf(wrong[rows].sum(), rows.sum(), 0.05) <= 0.1 / 100]
        theirs.append(max(passed, default=0))
    assert np.mean(ours) > np.mean(theirs) + 0.05 > 0.3


@pytest.mark.parametrize("max_error", [0.05, 0.1, 0.3])
def test_the_fewest_images_that_will_do_are_the_binomial_bound(max_error):
    fewest = next(count for count in range(1, 100) if binom.cdf(0, count, max_error) <= 0.1)
    assert of_images([False] * fewest, max_error) == {"min_score": 0, "answered": 1, "images_needed": None}
    for count in (5, fewest - 1):
        assert of_images([False] * count, max_error) == {"min_score": None, "answered": None, "images_needed": fewest}


def test_no_number_of_images_will_do_where_the_surest_are_wrong():
    assert set(of_images([True, False] * 100).values()) == {None}


def test_a_wrong_label_among_the_surest_does_not_end_the_search():
    assert of_images([True] * 2 + [False] * 598)["answered"] == 1


def test_a_group_is_worth_one_image_and_its_mistakes_all_count():
    assert promise(np.ones(132), np.zeros(132, bool), np.arange(132) // 3, 0.05)["images_needed"] == pytest.approx(
        135, abs=1
    )
    groups = np.arange(600).clip(max=500)
    assert promise(np.ones(600), groups == 500, groups, 0.05)["min_score"] is None


@pytest.mark.parametrize("copies", [1, 5])
def test_the_interval_of_a_gain_holds_the_truth_and_is_paired(copies):
    random, held = np.random.default_rng(0), []
    for _ in range(400):
        luck = random.random(200).repeat(copies)
        gain = paired_gain(luck < 0.6, (luck > 0.02) & (luck < 0.67), np.arange(200).repeat(copies))
        held.append(gain.low <= 0.05 <= gain.high)
        assert gain.high - gain.low < 0.13  # two separate tests would give 0.19
    assert 0.92 < np.mean(held) < 0.99
