import pytest
import torch
import transformers as tf
from peft import LoraConfig, PeftModel, inject_adapter_in_model
from peft_empl.adapter.prompts import Adapter
from tiny import CLASSES, context_of, picture, rows

from peft_empl import PromptClassifier

IMAGES = [picture(name, 99) for name in CLASSES]
BETWEEN = picture("owl")  # of no trained class, so that its scores are not all 0 and 1


@pytest.fixture
def classifier(trained):
    return PromptClassifier.from_pretrained(trained)


@pytest.fixture
def text_passes(monkeypatch):
    passes, real = [], Adapter.features
    monkeypatch.setattr(Adapter, "features", lambda *args: passes.append(args[1]) or real(*args))
    return passes


def test_one_image_or_many_as_pictures_or_paths(classifier, tmp_path):
    IMAGES[1].save(tmp_path / "a.png")
    assert classifier.predict(IMAGES[1]) == classifier.predict(tmp_path / "a.png") == "golden_retriever"
    assert classifier.predict(image for image in IMAGES * 7) == CLASSES * 7
    assert classifier.predict_proba(str(tmp_path / "a.png")).shape == (3,)
    assert classifier.predict_proba([]).shape == (0, 3)


@pytest.mark.parametrize("names", [CLASSES, ["AnnualCrop", "zebra", "cat"], ["zebra", "sea lion"]])
def test_every_scoring_path_agrees(base, trained, classifier, cli, tmp_path, names):
    BETWEEN.save(tmp_path / "a.png")
    expected = classifier.predict_proba(BETWEEN, names)
    model = PeftModel.from_pretrained(base.model(), trained)
    logits = model(**base.text(names), **base.processor.image_processor(BETWEEN, return_tensors="pt")).logits_per_image[
        0
    ]
    torch.testing.assert_close(logits.log_softmax(0).exp(), expected, atol=1e-4, rtol=0)

    (line,) = cli("predict", trained, tmp_path / "a.png", "--classes", *names, "--json").json
    assert line["scores"] == pytest.approx(dict(zip(names, expected.tolist(), strict=True)), abs=1e-4)

    piped = tf.pipeline("zero-shot-image-classification", trained)(
        BETWEEN, candidate_labels=names, hypothesis_template="{}"
    )
    scores = logits.softmax(0) if base.is_clip else logits.sigmoid()
    assert {row["label"]: row["score"] for row in piped} == pytest.approx(
        dict(zip(names, scores.tolist(), strict=True)), abs=1e-4
    )


def test_a_class_is_known_by_its_name_in_any_order_or_spelling(classifier):
    expected = classifier.predict_proba(BETWEEN)
    torch.testing.assert_close(
        classifier.predict_proba(BETWEEN, ["annual crop", "Golden Retriever", "CAT"]).flip(0), expected
    )
    assert classifier.predict(IMAGES[1:], ["annual_crop", "GoldenRetriever"]) == ["GoldenRetriever", "annual_crop"]


def test_statistics_leave_a_new_names_probability_to_the_prompt(classifier):
    names = ["cat", "zebra", "AnnualCrop", "sea lion"]
    full, prompt = (classifier.predict_proba(IMAGES, names, prompt_only=flag) for flag in (False, True))
    torch.testing.assert_close(full[:, [1, 3]], prompt[:, [1, 3]])
    assert (full[:, 0] - prompt[:, 0]).abs().max() > 0.01


def test_prompt_only_is_the_adapter_trained_without_statistics(base, classifier, tmp_path):
    bare = base.train(tmp_path, class_statistics=False).classifier
    torch.testing.assert_close(classifier.predict_proba(IMAGES, prompt_only=True), bare.predict_proba(IMAGES))


def test_the_text_pass_is_made_once_for_a_list_and_again_after_a_change(classifier, text_passes):
    before = classifier.predict_proba(IMAGES * 7, ["zebra", "owl"])
    classifier.predict(IMAGES[0], ["zebra", "owl"])
    assert len(text_passes) == 1
    context_of(classifier.model).data.normal_()
    assert not torch.allclose(classifier.predict_proba(IMAGES * 7, ["zebra", "owl"]), before)


@pytest.mark.usefixtures("empty_cache")
def test_a_second_server_starts_without_a_text_pass(trained, text_passes):
    first, second = (
        PromptClassifier.from_pretrained(trained).predict_proba(BETWEEN, prompt_only=True) for _ in range(2)
    )
    assert len(text_passes) == 1
    assert torch.equal(first, second)


def test_sampled_prediction_does_not_depend_on_the_batch(classifier):
    together = classifier.predict_proba(IMAGES, prompt_only=True, samples=8)
    alone = classifier.predict_proba(IMAGES[2], prompt_only=True, samples=8)
    torch.testing.assert_close(together[2], alone, atol=1e-4, rtol=0)
    assert not torch.allclose(together, classifier.predict_proba(IMAGES, prompt_only=True), atol=1e-3)


def test_sampling_with_a_still_chain_is_plain_prediction(base, tmp_path):
    classifier = base.train(tmp_path, chain_step_size=0, chain_noise=0).classifier
    torch.testing.assert_close(*(classifier.predict_proba(IMAGES, prompt_only=True, samples=count) for count in (0, 3)))


def test_statistics_of_a_changed_vision_tower_are_refused(classifier):
    classifier.predict(BETWEEN)
    tower = classifier.model.get_base_model().vision_model
    inject_adapter_in_model(
        LoraConfig(target_modules=["fc1", "v_proj"], lora_alpha=64, init_lora_weights=False), tower.encoder, "lora"
    )
    with pytest.raises(ValueError, match="vision tower has changed"):
        classifier.predict(BETWEEN)
    assert classifier.predict(BETWEEN, prompt_only=True) in CLASSES


def test_statistics_hold_in_half_precision(trained):
    assert PromptClassifier.from_pretrained(trained, device="cpu", dtype="bfloat16").predict(IMAGES) == CLASSES


def test_none_of_these(base, tmp_path):
    classifier = base.train(tmp_path, rows(count=16), max_steps=1).classifier
    own = classifier.predict([picture("cat", seed) for seed in range(100, 140)], allow_none=True)
    strangers = classifier.predict([picture("lamp", seed) for seed in range(20)], allow_none=True)
    assert own.count("cat") >= 28
    assert strangers == [None] * 20
    with pytest.raises(ValueError, match="needs class statistics"):
        classifier.predict(BETWEEN, ["zebra", "owl"], allow_none=True)


def test_a_moved_base_model_can_be_named(clip, other_clip, parts):
    assert PromptClassifier.from_pretrained(parts[0], base_model=clip.folder).predict(IMAGES[0]) == "cat"
    with pytest.raises(ValueError, match="another base model"):
        PromptClassifier.from_pretrained(parts[0], base_model=other_clip.folder)
