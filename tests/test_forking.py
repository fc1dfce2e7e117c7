"""A worker that is forked after its parent has used torch's threads."""

import multiprocessing
import sys

import pytest
import torch
from tiny import CLASSES, picture

from peft_empl import PromptClassifier


@pytest.fixture
def two_threads():
    """The other tests have one, which starts no pool."""
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(1)


@pytest.mark.skipif(sys.platform != "linux", reason="other systems start their workers afresh")
@pytest.mark.usefixtures("two_threads")
def test_a_forked_worker_answers_as_its_parent_with_as_many_threads(parts):
    images = [picture(name, 99) for name in CLASSES]

    def answer():
        return PromptClassifier.from_pretrained(parts[0], "cpu").predict_proba(images).tolist(), torch.get_num_threads()

    expected, context = answer(), multiprocessing.get_context("fork")
    answers = context.Queue()
    worker = context.Process(target=lambda: answers.put(answer()))
    worker.start()
    try:
        assert answers.get(timeout=30) == expected == answer()
    finally:
        worker.kill()
        worker.join()
    assert expected[1] == 2
