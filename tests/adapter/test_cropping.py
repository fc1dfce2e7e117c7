"""CLIP's processor keeps the middle square. These classes differ only at the left end of a long image."""

import json
import re
import runpy

import numpy as np
import pytest
import torch
from datasets import Dataset, Image
from peft import PeftModel
from PIL.Image import fromarray
from tiny import CLASSES, COLORS, rows

from peft_empl import PromptClassifier, add, check, compose, fit
from peft_empl.backbones.loading import load_processor

pytestmark = pytest.mark.filterwarnings("ignore:The base model's processor would crop")


def strip(name, seed, width=64):
    pixels = np.random.RandomState([seed, *COLORS[name]]).normal(128, 20, (16, width, 3))
    pixels[:, :14] = COLORS[name]
    return fromarray(pixels.clip(0, 255).astype("uint8"))


def strips(classes=CLASSES, width=64):
    found = [{"image": strip(name, seed, width), "label": name} for name in classes for seed in range(6)]
    return Dataset.from_list(found).cast_column("image", Image())


QUERIES = [strip(name, 99) for name in CLASSES]


@pytest.fixture(scope="module")
def whole(clip, tmp_path_factory):
    with pytest.warns(UserWarning, match="read whole"):
        fit(strips(), model=clip.folder, max_steps=1, output_dir=(folder := tmp_path_factory.mktemp("whole")))
    return folder


def test_training_adding_and_checking_read_long_images_whole(clip, whole):
    assert PromptClassifier.from_pretrained(whole).predict(QUERIES) == CLASSES
    assert PromptClassifier.from_pretrained(add(clip.folder, strips())).predict(QUERIES) == CLASSES
    assert check(strips(), model=clip.folder)["accuracy"] == 1


@pytest.mark.parametrize(("width", "is_whole"), [(26, False), (28, True)])
def test_the_limit_is_two_fifths_of_the_area(clip, width, is_whole):
    assert add(clip.folder, strips(width=width)).whole_images is is_whole


def test_an_adapter_goes_on_as_it_began(clip, siglip, whole):
    assert add(whole, rows(["owl"])).whole_images
    assert not add(add(clip.folder, rows(["owl"])), strips()).whole_images
    assert not add(siglip.folder, strips()).whole_images  # its processor crops nothing


def test_the_cards_lines_make_the_adapters_pixels(clip, whole):
    image_processor = load_processor(clip.folder).image_processor
    exec(re.search(r"```python\n(image_processor.*?)```", (whole / "README.md").read_text(), re.DOTALL)[1])
    logits = PeftModel.from_pretrained(clip.model(), whole)(**image_processor(QUERIES, return_tensors="pt")).logits
    expected = PromptClassifier.from_pretrained(whole, dtype="float32").predict_proba(QUERIES)
    torch.testing.assert_close(logits.softmax(1), expected, atol=1e-4, rtol=0)


def test_parts_that_read_differently_do_not_merge(clip, whole):
    cropping = add(clip.folder, rows(["owl", "lamp"]))
    with pytest.raises(ValueError, match="reads images whole and another crops"):
        compose([whole, cropping])
    assert set(compose([whole, cropping], method="linear").classes) == {*CLASSES, "owl", "lamp"}
    assert compose([add(clip.folder, names=["owl"]), whole, add(clip.folder, strips(["boat"]))]).whole_images


def test_an_export_follows(cli, whole, tmp_path):
    assert cli("export", whole, "--output_dir", tmp_path).code == 0
    script, config = (
        runpy.run_path(tmp_path / "predict.py"),
        json.loads((tmp_path / "preprocessor_config.json").read_text()),
    )
    QUERIES[0].save(path := tmp_path / "query.png")
    (((_, reading),),) = script["read_batches"]([str(path)], config)
    stock = PromptClassifier.from_pretrained(whole, dtype="float32")._encoder.pixels(path)
    np.testing.assert_allclose(reading.result(), stock, atol=1e-5)
