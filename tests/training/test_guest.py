"""Training leaves the caller's process as it was, and works however the caller has set it up."""

import random
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from tiny import context_of, picture, rows

from peft_empl import PromptClassifier, add, compose, fit


def draws():
    return random.random(), np.random.rand(), torch.rand(1).item()


def test_the_callers_random_generators_stay_as_they_were(clip, parts):
    def seed():
        random.seed(5), np.random.seed(5), torch.manual_seed(5)

    data = rows()
    seed()
    expected = draws()
    seed()
    classifier = fit(data, model=clip.folder, max_steps=1, init_text=None)
    PromptClassifier.from_pretrained(add(classifier, names=["owl"])).predict(picture("cat"))
    compose(parts[:2], method="replay", preset="deep")
    assert draws() == expected


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_training_works_with_gradients_turned_off(clip, parts, mode):
    def run():
        weights = [part.weight for part in compose(parts[:2], "auto").parts]
        return context_of(fit(rows(), model=clip.folder, max_steps=2).model), weights

    expected = run()
    with mode():
        found = run()
        assert not torch.is_grad_enabled()
    torch.testing.assert_close(found, expected)


def test_threads_share_a_classifier(clip):
    classifier, image, usual = fit(rows(), model=clip.folder, max_steps=2), picture("cat"), sys.getswitchinterval()

    def scores(number):
        return classifier.predict_proba(image, ["cat", f"name {number}"], prompt_only=True)

    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(6) as pool:
            together = list(pool.map(scores, range(24)))
    finally:
        sys.setswitchinterval(usual)
    classifier = PromptClassifier.from_pretrained(classifier)
    torch.testing.assert_close(together, list(map(scores, range(24))))
