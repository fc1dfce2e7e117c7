"""One class is a filter."""

import json
import math
import subprocess
import sys

import numpy as np
import pytest
import tiny
import torch
from tiny import COLORS, ROOT, picture, rows
from transformers import pipeline

from peft_empl import PromptClassifier, add, compose, edit, fit, sort_images
from peft_empl.classifier.classifier import model_and_encoder

IMAGES = [picture(name, 90) for name in COLORS]
ANSWERS = ["cat", *[None] * 5]
RELEASED = ROOT / "tests" / "fixtures" / "format-2" / "one-class"


def opened(adapter):
    return PromptClassifier.from_pretrained(adapter)


@pytest.fixture(scope="module")
def cats(clip, tmp_path_factory):
    fit(rows(["cat"], 8), model=clip.folder, output_dir=(folder := tmp_path_factory.mktemp("cats")))
    return folder


def test_the_score_is_that_of_the_formula(base):
    classifier = fit(rows(["cat"], 8), model=base.folder)
    stock, encoder = base.model(), model_and_encoder(classifier)[1]

    def features(images):
        blocks = np.split(torch.cat(list(encoder.encode(images))).double().numpy(), [-32], axis=1)
        lengths = zip(blocks, (1, 0.8), strict=True)
        return np.hstack([length * one / np.linalg.norm(one, axis=1, keepdims=True) for one, length in lengths])

    def logits(images):
        pixels = base.processor.image_processor(images, return_tensors="pt")
        return stock(**base.text(["a photo of a cat"]), **pixels).logits_per_image[:, 0].detach().numpy()

    known = [picture("cat", seed) for seed in range(8)]
    mean = features(known).mean(0)
    usual = (((features(known) - mean) ** 2).sum() + 0.2 * (1 + 0.8**2)) / 8 * (1 + 1 / 8)
    distances = ((features(IMAGES) - mean) ** 2).sum(1) / usual
    shortfalls = (logits(known).mean() - logits(IMAGES)).clip(min=0)
    assert shortfalls.max() > 0.1
    log_odds = 5.5 * 8 / 9.5 * (math.log(1.45) - np.log(distances) - 0.06 * shortfalls)
    np.testing.assert_allclose(classifier.predict_proba(IMAGES)[:, 0], 1 / (1 + np.exp(-log_odds)), rtol=1e-3)
    assert classifier.predict(IMAGES) == classifier.predict(IMAGES, allow_none=True) == ANSWERS


def test_every_way_to_the_same_images_gives_the_same_filter(clip, cats, tmp_path):
    expected = opened(cats).predict_proba(IMAGES)
    first, second = (add(clip.folder, rows(["cat"], 4, start)) for start in (0, 4))
    add(clip.folder, rows(["boat", "owl"])).save_pretrained(tmp_path / "others")
    for adapter in (
        add(clip.folder, rows(["cat"], 8)),
        add(first, rows(["cat"], 4, 4)),
        compose([first, second]),
        compose([compose([cats, tmp_path / "others"])], remove=["others"]),
        edit(add(cats, names=["owl"]), drop=["owl"]),
    ):
        torch.testing.assert_close(opened(adapter).predict_proba(IMAGES), expected, rtol=1e-3, atol=1e-6)


def test_one_trained_class_of_several_is_a_filter_too(trained):
    assert opened(edit(trained, drop=tiny.CLASSES[1:])).predict(IMAGES[:3]) == ANSWERS[:3]
    assert opened(trained).predict(IMAGES[:3], classes=["cat"]) == ANSWERS[:3]


def test_a_second_class_makes_a_classifier(clip, cats):
    boats = rows(["boat"], 8)
    direct = opened(add(clip.folder, rows(["cat", "boat"], 8)))
    refitted = opened(add(cats, rows(["cat", "boat"], 8)))
    torch.testing.assert_close(refitted.predict_proba(IMAGES), direct.predict_proba(IMAGES), rtol=1e-3, atol=1e-5)
    added, composed = opened(add(cats, boats)), opened(compose([cats, add(clip.folder, boats)]))
    torch.testing.assert_close(added.predict_proba(IMAGES), composed.predict_proba(IMAGES), rtol=1e-3, atol=1e-5)
    assert None not in added.predict(IMAGES)
    assert added.predict([IMAGES[0], IMAGES[3], IMAGES[2]], allow_none=True) == ["cat", "boat", None]


def test_one_name_without_images_is_refused_unless_it_is_a_tag(clip, cats, cli, tmp_path):
    for classifier, options in (
        (opened(clip.folder), {"classes": ["cat"]}),
        (opened(cats), {"classes": ["owl"]}),
        (opened(cats), {"prompt_only": True}),
    ):
        for ask in (classifier, classifier.predict, classifier.predict_proba):
            with pytest.raises(ValueError, match="`search`"):
                ask(IMAGES[0], **options)
    IMAGES[0].save(tmp_path / "a.png")
    assert "`search`" in cli("predict", clip.folder, tmp_path / "a.png", "--classes", "cat").err
    with pytest.raises(ValueError, match="needs class statistics"):
        fit(rows(["cat"]), model=clip.folder, no_class_statistics=True)

    tagged = rows(["cat", "boat"]).map(lambda row: {"tags": [["cat"], ["boat"]][row["label"]]}, remove_columns="label")
    tags = fit(tagged, model=clip.folder, max_steps=0)
    assert 0 < tags.predict_proba(IMAGES[0], ["owl"]).item() < 1


def test_the_model_and_the_pipeline_take_one_text(clip, cats):
    model = opened(cats).model
    for text in ("cat", "owl"):
        assert model(**clip.inputs([text])).logits_per_image.shape == (3, 1)
    classify = pipeline(
        "zero-shot-image-classification",
        model=str(cats),
        tokenizer=clip.processor.tokenizer,
        image_processor=clip.processor.image_processor,
    )
    assert classify(IMAGES[0], candidate_labels=["owl"], hypothesis_template="{}")[0]["label"] == "owl"


def test_the_commands_train_sort_and_evaluate_a_filter(clip, cli, tmp_path):
    train, test = tiny.write_folder(tmp_path / "train", ["cat"], 8), tiny.write_folder(tmp_path / "test", start=20)
    done = cli("train", "--dataset", train, "--model", clip.folder, "--output_dir", adapter := tmp_path / "adapter")
    assert (done.code, "is a filter" in done.err, "100.0%" in done.out) == (0, True, False)

    answers = cli("predict", adapter, test, "--json").json
    assert [answer["label"] for answer in answers] == [None] * 4 + ["cat"] * 4 + [None] * 4
    assert sort_images(opened(adapter), test, sort_into=tmp_path / "sorted", output=tmp_path / "a.csv") == answers
    assert {folder.name: len(list(folder.iterdir())) for folder in (tmp_path / "sorted").iterdir()} == {
        "cat": 4,
        "none of these": 8,
    }
    assert cli("predict", adapter, test).out.count("(none of these)") == 8

    picture("cat", 50).save(test / "AnnualCrop" / "wrong.png")
    [figures] = cli("evaluate", adapter, "--dataset", test, "--json", "--mistakes").json
    assert figures["confusion"] == [[4, 0], [1, 8]]
    assert figures["per_class"] == pytest.approx({"cat": 1.0, "none of these": 8 / 9})
    assert [one["predicted"] for one in figures["mistakes"]] == ["cat"]
    assert "none of these" in cli("evaluate", adapter, "--dataset", test).out
    assert "and of others" in cli("evaluate", adapter, "--dataset", train).err


def test_an_exported_filter_answers_none_unasked(cats, cli, tmp_path):
    pytest.importorskip("onnxscript")
    assert cli("export", cats, "--output_dir", tmp_path / "onnx").code == 0
    files = [tmp_path / f"{number}.png" for number in range(3)]
    for image, file in zip(IMAGES, files, strict=False):
        image.save(file)
    done = subprocess.run([sys.executable, tmp_path / "onnx" / "predict.py", *files], capture_output=True, text=True)
    assert [line.split("\t")[1] for line in done.stdout.splitlines()] == ["cat", *["(none of these)"] * 2]


def test_a_released_adapter_of_one_class_answers_as_it_did_until_it_is_changed(clip, tmp_path):
    expected = json.loads((RELEASED / "expected.json").read_text())
    PromptClassifier.from_pretrained(RELEASED, base_model=clip.folder).save_pretrained(tmp_path)
    for folder in (RELEASED, tmp_path):
        classifier = PromptClassifier.from_pretrained(folder, base_model=clip.folder)
        assert classifier.predict(IMAGES) == expected["answers"]
        assert classifier.predict(IMAGES, allow_none=True) == expected["or_none"]
        assert classifier.predict_proba(IMAGES).flatten().tolist() == expected["probabilities"]
        beside_owl = classifier.predict_proba(IMAGES, ["cat", "owl"])[:, 0]
        assert beside_owl.tolist() == pytest.approx(expected["beside_owl"], abs=1e-4)
    assert opened(compose([tmp_path])).predict(IMAGES) == ANSWERS
