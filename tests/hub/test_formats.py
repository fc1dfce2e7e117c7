"""An adapter of each format version, as it was saved. Never write these fixtures again; add one for a new version."""

import json

import pytest
from peft_empl.adapter.validation import FORMAT_VERSION
from tiny import ROOT, picture

from peft_empl import PromptClassifier, compose


@pytest.fixture(params=range(1, FORMAT_VERSION + 1))
def folder(request):
    return ROOT / "tests" / "fixtures" / f"format-{request.param}"


def test_a_saved_adapter_keeps_its_classes_and_scores(clip, folder):
    expected = json.loads((folder / "expected.json").read_text())
    classifier = PromptClassifier.from_pretrained(folder, base_model=clip.folder)
    assert classifier.classes == expected["classes"]
    for case in expected["scores"]:
        found = classifier.predict_proba(picture("boat", 99), [*classifier.classes, "owl"], **case["options"])
        assert found.flatten().tolist() == pytest.approx(case["probabilities"], abs=1e-4)


def test_a_saved_composite_still_comes_apart(clip, folder, tmp_path):
    compose([folder], remove=["a"]).save_pretrained(tmp_path)
    assert PromptClassifier.from_pretrained(tmp_path, base_model=clip.folder).classes == ["AnnualCrop", "cat"]
