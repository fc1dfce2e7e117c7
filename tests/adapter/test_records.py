"""A stranger's config: whatever a field holds, the adapter is refused in one line or scores sanely."""

import copy
import json
import random
import shutil
import warnings

import pytest
import torch
from tiny import picture

from peft_empl import PromptClassifier, compose
from peft_empl.adapter.adapter import Adapter
from peft_empl.tuner.live import attach

WRONG = [None, True, -1, 0, 0.5, 10**6, 10**30, 1e300, float("nan"), "", "x{", [], [[]], [-1], [10**7], {}, {"a": 1}]


@pytest.fixture(scope="module")
def folder(parts, tmp_path_factory):
    compose(parts[:2]).save_pretrained(folder := tmp_path_factory.mktemp("composite"))
    return folder


def places(value, path=()):
    """Every key, and the first entry of every list."""
    for key in value if isinstance(value, dict) else range(min(len(value), 1)) if isinstance(value, list) else ():
        yield (*path, key)
        yield from places(value[key], (*path, key))


def with_value(folder, into, path, value):
    config = target = json.loads((folder / "adapter_config.json").read_text())
    for key in path[:-1]:
        target = target[key]
    target[path[-1]] = value
    shutil.copytree(folder, into, dirs_exist_ok=True)
    (into / "adapter_config.json").write_text(json.dumps(config))
    return into


def scores(clip, model, folder):
    classifier = PromptClassifier(attach(Adapter.load(folder), copy.deepcopy(model)), clip.processor)
    classifier.save_pretrained(folder)
    return classifier.predict_proba(picture("cat", 99), [*classifier.classes, "owl"])


def test_every_field_can_be_mutated(clip, folder, tmp_path):
    draw, model, outcomes = random.Random(0), clip.model(), []
    for path in places(json.loads((folder / "adapter_config.json").read_text())):
        for value in draw.sample(WRONG, 3):
            try:
                with warnings.catch_warnings(action="ignore"):
                    found = scores(clip, model, with_value(folder, tmp_path, path, value))
            except ValueError as error:
                outcomes.append((path, value, "\n" not in str(error)))
            else:
                adds_up = path == ("multi_label",) or torch.isclose(found.sum(), torch.tensor(1.0))
                outcomes.append((path, value, bool(adds_up and ((found >= 0) & (found <= 1)).all())))
    assert len(outcomes) > 300
    assert [outcome for outcome in outcomes if not outcome[2]] == []


@pytest.mark.parametrize(
    ("path", "value", "message"),
    [
        (("parts", 0, "classes", 0, "token_ids"), [], "token_ids"),
        (("parts", 0, "classes", 0, "token_ids"), [5000], "token id 5000"),
        (("sampling_ids", 0), [-4], "sampling_ids"),
        (("base", "special_tokens", "end"), 5000, "token id 5000"),
        (("parts", 0, "context", "projector_rank"), -3, "projector_rank"),
        (("parts", 0, "weight"), 1e308, "weight"),
        (("parts", 0, "statistics", "residuals", 0), 1e6, "residual"),
        (("base_model_name_or_path",), 7, "base_model_name_or_path"),
    ],
)
def test_a_value_that_would_change_the_scores_is_named(clip, folder, tmp_path, path, value, message):
    with pytest.raises(ValueError, match=message):
        scores(clip, clip.model(), with_value(folder, tmp_path, path, value))


def test_deep_nesting_is_damage(folder, tmp_path):
    (shutil.copytree(folder, tmp_path / "deep") / "adapter_config.json").write_text("[" * 100_000)
    with pytest.raises(ValueError, match="damaged"):
        Adapter.load(tmp_path / "deep")
