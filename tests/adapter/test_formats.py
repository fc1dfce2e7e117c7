"""An adapter of each format version, as it was saved. Never write these fixtures again; add one for a new version."""

import json
from dataclasses import replace

import pytest
import torch
from tiny import ROOT, picture, rows

from peft_empl import EMPLConfig, PromptClassifier, compose, fit
from peft_empl.adapter.storage.records import FORMAT_VERSION

FIXTURES = ROOT / "tests" / "fixtures"


@pytest.fixture(params=range(1, FORMAT_VERSION + 1))
def folder(request):
    return FIXTURES / f"format-{request.param}"


@pytest.mark.parametrize(
    "name",
    [
        *(f"format-{version}" for version in range(1, FORMAT_VERSION + 1)),
        "format-2/product",
        "format-3/tags",
        "format-4/tuned",
    ],
)
def test_a_saved_adapter_keeps_its_classes_and_scores(clip, name):
    expected = json.loads((FIXTURES / name / "expected.json").read_text())
    classifier = PromptClassifier.from_pretrained(FIXTURES / name, base_model=clip.folder)
    assert classifier.classes == expected["classes"]
    for case in expected["scores"]:
        names = expected.get("names", [*classifier.classes, "owl"])
        found = classifier.predict_proba(picture("boat", 99), names, **case["options"])
        assert found.flatten().tolist() == pytest.approx(case["probabilities"], abs=1e-4)
    for kind, answer in expected.get("or_none", {}).items():
        assert classifier.predict(picture(kind, 1), allow_none=True) == answer


@pytest.mark.parametrize(("version", "pull"), [(1, 0), (2, 8)])
def test_an_adapter_keeps_the_anchor_loss_of_its_release(version, pull):
    config = json.loads((FIXTURES / f"format-{version}/adapter_config.json").read_text())
    config |= {"empl_weight": 0.01, "num_unseen": 4, **({"frozen_pull": None} if version > 1 else {})}
    assert EMPLConfig.from_peft_type(**config).anchor_weight == pull


def test_a_changed_constant_leaves_a_saved_adapter_alone(clip, monkeypatch):
    monkeypatch.setattr("peft_empl.backbones.layers.LAYER_WEIGHT", 0.1)
    monkeypatch.setattr(
        "peft_empl.heads.weights.ClassWeights.mean", lambda every, _: replace(every[0], prompt_weight=9)
    )
    test_a_saved_adapter_keeps_its_classes_and_scores(clip, "format-2/product")


def test_a_saved_composite_still_comes_apart(clip, folder, tmp_path):
    compose([folder], remove=["a"]).save_pretrained(tmp_path)
    assert PromptClassifier.from_pretrained(tmp_path, base_model=clip.folder).classes[:2] == ["AnnualCrop", "cat"]


def test_format_1_keeps_its_scores_when_saved_again_composed_or_trained_on(clip, tmp_path):
    def scores(adapter):
        classifier = PromptClassifier.from_pretrained(adapter, base_model=clip.folder)
        return classifier.predict_proba(picture("boat", 99), ["cat", "golden_retriever", "AnnualCrop", "owl"])

    old = FIXTURES / "format-1"
    compose([compose([old], remove=["a"]), compose([old], remove=["b"])], [1, 2]).save_pretrained(tmp_path)
    torch.testing.assert_close(scores(tmp_path), scores(old))
    further = fit(rows(["owl", "lamp"]), start_from=old, model=clip.folder, max_steps=1)
    assert further.predict([picture(name, 99) for name in ("cat", "lamp")]) == ["cat", "lamp"]


def test_a_format_1_part_limits_its_view_to_pooled_features(clip):
    shape = {"init_text": "photo", "num_prompts": 2, "class_position": "middle", "vocab_energy": 0.9}
    new = fit(rows(["owl", "lamp"]), model=clip.folder, max_steps=0, **shape)
    both = compose([FIXTURES / "format-1", new])
    assert both.model_of("label").statistics.size == 24
    names = ["cat", "golden_retriever", "owl", "lamp"]
    classifier = PromptClassifier.from_pretrained(both, base_model=clip.folder)
    assert classifier.predict([picture(name, 99) for name in names]) == names


def test_sampling_that_moved_no_class_stays_off():
    config = json.loads((ROOT / "tests/fixtures/format-3/adapter_config.json").read_text())
    upgraded = EMPLConfig.from_peft_type(**config | {"prediction_samples": 8, "chain_moves": "unseen"})
    assert (upgraded.prediction_samples, upgraded.recipes["label"]["tuned_share_of_new"]) == (0, 1)
