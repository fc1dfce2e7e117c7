import runpy

import numpy as np
import pytest
from sklearn import metrics
from tiny import ROOT

from peft_empl.evaluation.metrics import Classification, consistency_rate, multi_label_metrics


def test_accuracy_and_confusion_match_scikit_learn():
    random = np.random.default_rng(0)
    probabilities, labels = random.dirichlet(np.ones(4), 50), random.integers(4, size=50)
    found = Classification().compute(predictions=probabilities, references=labels)
    assert found["accuracy"] == metrics.accuracy_score(labels, probabilities.argmax(1))
    assert (found["confusion"] == metrics.confusion_matrix(labels, probabilities.argmax(1))).all()


def test_calibration_error_by_hand():
    found = Classification().compute(predictions=[[0.9, 0.1], [0.9, 0.1], [0.3, 0.7]], references=[0, 1, 1])
    assert found["calibration_error"] == pytest.approx(2 / 3 * (0.9 - 0.5) + 1 / 3 * (1 - 0.7))


def test_map_and_f1_match_scikit_learn():
    random = np.random.default_rng(0)
    scores, present = random.normal(size=(40, 6)), random.random((40, 6)) < 0.3
    found = multi_label_metrics(scores, present)
    top = scores >= np.sort(scores)[:, [-3]]
    assert found["map"] == pytest.approx(metrics.average_precision_score(present, scores))
    assert found["f1_at_3"] == pytest.approx(metrics.f1_score(present, top, average="micro"))


def test_consistency_rate_by_hand():
    # The first two images share label 0; the third has no partner. Label 1 is nearer to 3 than to 2.
    present = np.array([[1, 1, 0, 0, 0], [1, 0, 1, 1, 0], [0, 0, 0, 0, 1]], dtype=bool)
    scores = [[5, 4, 0, 3, 0], [5, 4, 3, 0, 0], [0, 0, 0, 0, 1]]
    similarity = np.zeros((5, 5))
    similarity[1, 3] = similarity[3, 1] = 1
    assert consistency_rate(np.array(scores), present, similarity) == 0.5


def test_pair_metrics_by_hand():
    # Pair 0 is seen. As the bias passes 1, 2, 3 and 4, images go unseen right, seen wrong, unseen right, seen wrong.
    scores = [[2, 0, -9], [4, 0, -9], [1, 0, -9], [3, -9, 0], [0, 1, 0]]
    pair_metrics = runpy.run_path(str(ROOT / "benchmarks/pair_metrics.py"))["pair_metrics"]
    found = pair_metrics(scores, labels=[0, 0, 1, 2, 2], seen=[True, False, False])
    # The curve, unseen against seen: (0, 1), (1/3, 1/2), (2/3, 0).
    assert found == pytest.approx({"best_seen": 1, "best_unseen": 2 / 3, "best_hm": 0.4, "auc": 1 / 4 + 1 / 12})
