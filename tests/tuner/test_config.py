import dataclasses
import random

import pytest

from peft_empl import EMPLConfig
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
