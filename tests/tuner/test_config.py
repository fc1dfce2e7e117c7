import dataclasses
import random
import re
import warnings

import pytest
from peft import get_peft_model
from tiny import rows

from peft_empl import EMPLConfig, fit
from peft_empl.settings import PRESETS

RANGES = {
    "num_virtual_tokens": (1, 512),
    "num_prompts": (1, 1024),
    "vocab_energy": (1e-6, 1.0),
    "prompts_per_step": (1, 1024),
    "classes_per_step": (2, 100_000),
    "context_dropout": (0, 0.99),
    "num_unseen": (0, 1024),
    "energy_temperature": (1e-6, 1e6),
    "chain_steps": (1, 1000),
    "chain_images": (1, 4096),
    "prediction_samples": (0, 1000),
    "regularizer_samples": (2, 1024),
    **dict.fromkeys(["empl_weight", "chain_step_size", "chain_noise", "regularizer_weight"], (0, 1e6)),
    "frozen_pull": (0, 1e6),
}


@pytest.mark.parametrize("name", RANGES)
def test_a_number_is_accepted_inside_its_range_and_refused_by_name_outside(name):
    draw, (low, high) = random.Random(name), RANGES[name]
    whole = isinstance(high, int)
    for _ in range(10):
        inside = draw.randint(low, high) if whole else draw.uniform(low, high)
        assert getattr(EMPLConfig(**{name: inside}), name) == inside
        for wrong in (
            low - draw.randint(1, 99),
            high + draw.randint(1, 10**9),
            float("nan"),
            str(inside),
            True,
            [inside],
        ):
            with pytest.raises(ValueError, match=f"`{name}`"):
                EMPLConfig(**{name: wrong})


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"class_position": "back"}, "'end', 'middle'"),
        ({"unseen_words": "words.txt"}, "`unseen_words` must be a list"),
        ({"regularizer": "multi_view"}, "`regularizer_words`"),
        ({"pair_template": "{color}"}, "two views"),
        ({"task_type": "CAUSAL_LM"}, "`task_type`"),
    ],
)
def test_a_wrong_setting_is_named(settings, message):
    with pytest.raises(ValueError, match=message):
        EMPLConfig(**settings)


def test_a_prompt_that_fills_the_model_is_refused(siglip):
    with pytest.raises(ValueError, match="no room for a class name"):
        siglip.adapted(num_virtual_tokens=63)


@pytest.mark.parametrize("name", PRESETS)
def test_a_preset_survives_saving(name, tmp_path):
    config = EMPLConfig.from_preset(name, view="colour")
    config.save_pretrained(tmp_path)
    assert dataclasses.asdict(EMPLConfig.from_pretrained(tmp_path)) == dataclasses.asdict(config)


def test_a_weight_for_the_energy_brings_its_unseen_names(clip):
    assert EMPLConfig.from_preset("deep", empl_weight=5).num_unseen == 4
    first = fit(rows(), model=clip.folder, max_steps=0)
    second = fit(rows(), start_from=first, max_steps=0, empl_weight=5)
    assert [one.model.peft_config["default"].num_unseen for one in (first, second)] == [0, 4]


@pytest.mark.parametrize(
    "changes",
    [{"empl_weight": 5, "num_unseen": 0}, {"chain_steps": 25}, {"regularizer_weight": 0.1}, {"unseen_words": ["eel"]}],
)
def test_a_setting_that_can_have_no_effect_is_named(clip, changes):
    with pytest.warns(UserWarning, match=f"`{next(iter(changes))}` has no effect"):
        get_peft_model(clip.model(), EMPLConfig.from_preset("deep", **changes))


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        *((name, {}) for name in PRESETS),
        ("algebra-paper", {"regularizer": None}),
        ("empl-paper", {"empl_weight": 0}),
        ("proda", {"num_prompts": 1}),
    ],
)
def test_a_presets_own_values_are_never_named(clip, name, changes):
    with warnings.catch_warnings(action="error", category=UserWarning):
        get_peft_model(clip.model(), EMPLConfig.from_preset(name, **changes))


def test_every_flag_of_train_has_help(cli, monkeypatch):
    monkeypatch.setenv("COLUMNS", "500")
    entries = re.split(r"\n  (?=--)", cli("train", "--help").out)[1:]
    assert len(entries) > 50
    assert [entry for entry in entries if not re.search(r"\S\s{2,}\w", entry.partition("\n\n")[0])] == []
