import cProfile
import io
import pickle
import pstats

import numpy as np
import pytest
import torch
import transformers as tf
from peft import LoraConfig, PeftModel, inject_adapter_in_model
from tiny import CLASSES, classifier_of, context_of, picture, rows, write_folder

from peft_empl import PromptClassifier, add
from peft_empl.data.features import ImageEncoder
from peft_empl.prompts.tokens import InputTokens

IMAGES = [picture(name, 99) for name in CLASSES]
BETWEEN = picture("owl")  # of no trained class, so that its scores are not all 0 and 1


@pytest.fixture
def classifier(trained):
    return PromptClassifier.from_pretrained(trained)


@pytest.fixture
def text_passes(monkeypatch):
    passes, real = [], InputTokens.encode
    monkeypatch.setattr(InputTokens, "encode", lambda *args: passes.append(args[2]) or real(*args))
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


@pytest.mark.parametrize(
    ("settings", "tuned_share"), [({}, 0.5), ({"frozen_pull": 0}, 0), ({"init_text": None, "num_virtual_tokens": 2}, 0)]
)
def test_new_names_read_the_tuned_text_only_where_the_pull_held_it(base, tmp_path, settings, tuned_share):
    names, classifier = ["zebra", "sea lion"], classifier_of(base.train(tmp_path, **settings))
    inputs = {
        **base.text([f"a photo of a {name}" for name in names]),
        **base.processor.image_processor(IMAGES, return_tensors="pt"),
    }
    frozen = base.model()(**inputs).logits_per_image.log_softmax(1)
    tuned = classifier.predict_proba(IMAGES, names, prompt_only=True).log()
    assert (tuned - frozen).abs().max() > 2e-3
    expected = frozen.lerp(tuned, tuned_share).softmax(1)
    torch.testing.assert_close(classifier.predict_proba(IMAGES, names), expected, atol=1e-4, rtol=0)


def test_the_images_decide_between_trained_classes_and_a_new_name(classifier):
    assert classifier.predict([*IMAGES, picture("lamp")], [*CLASSES, "lamp"]) == [*CLASSES, "lamp"]


def test_prompt_only_is_the_adapter_trained_without_statistics(base, classifier, tmp_path):
    bare = classifier_of(base.train(tmp_path, class_statistics=False))
    torch.testing.assert_close(classifier.predict_proba(IMAGES, prompt_only=True), bare.predict_proba(IMAGES))


def test_the_text_pass_is_made_once_for_a_list_and_again_after_a_change(classifier, text_passes):
    before = classifier.predict_proba(IMAGES * 7, ["zebra", "owl"], prompt_only=True)
    classifier.predict(IMAGES[0], ["owl", "zebra"], prompt_only=True)
    assert len(text_passes) == 1
    context_of(classifier.model).data.normal_()
    assert not torch.allclose(classifier.predict_proba(IMAGES * 7, ["zebra", "owl"], prompt_only=True), before)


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
    classifier = classifier_of(base.train(tmp_path, chain_step_size=0, chain_noise=0))
    torch.testing.assert_close(*(classifier.predict_proba(IMAGES, prompt_only=True, samples=count) for count in (0, 3)))


def test_statistics_of_a_changed_vision_tower_are_refused(base, classifier):
    classifier.predict(BETWEEN)
    tower = classifier.model.get_base_model().vision_model
    inject_adapter_in_model(
        LoraConfig(target_modules=["fc1", "v_proj"], lora_alpha=64, init_lora_weights=False), tower.encoder, "lora"
    )
    with pytest.raises(ValueError, match="vision tower has changed"):
        classifier.predict(BETWEEN)
    logits = classifier.model(**base.inputs(images=["owl"]), prompt_only=True).logits_per_image
    torch.testing.assert_close(classifier.predict_proba(picture("owl", 99), prompt_only=True), logits[0].softmax(0))


def test_statistics_hold_in_half_precision(trained):
    assert PromptClassifier.from_pretrained(trained, device="cpu", dtype="bfloat16").predict(IMAGES) == CLASSES


def test_none_of_these(base, tmp_path):
    classifier = classifier_of(base.train(tmp_path, rows(count=16), max_steps=1))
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


def test_a_base_model_is_a_zero_shot_classifier(base, cli, tmp_path):
    inputs = base.inputs(["a photo of a cat", "a photo of a sea lion"], ["owl"])
    expected = base.model()(**inputs)
    classifier, image = PromptClassifier.from_pretrained(base.folder), picture("owl", 99)
    torch.testing.assert_close(
        classifier.predict_proba(image, ["Cat", "sea_lion"]), expected.logits_per_image[0].softmax(0), atol=1e-4, rtol=0
    )
    torch.testing.assert_close(classifier.embed([image]), expected.image_embeds)
    with pytest.raises(ValueError, match="pass `classes`"):
        classifier.predict(image)

    data = write_folder(tmp_path / "data")
    (figures,) = cli("evaluate", base.folder, "--dataset", data, "--json").json
    assert figures["confusion"] == figures["zero_shot_confusion"]
    assert cli("add", base.folder, "--dataset", data, "--output_dir", tmp_path / "out").code == 0
    assert PromptClassifier.from_pretrained(tmp_path / "out").predict(IMAGES) == CLASSES


def test_a_call_ranks_named_scores(classifier):
    scores = dict(zip(CLASSES, classifier.predict_proba(BETWEEN).tolist(), strict=True))
    ranked = [
        {"label": name, "score": pytest.approx(scores[name])} for name in sorted(scores, key=scores.get, reverse=True)
    ]
    assert classifier(BETWEEN) == ranked
    assert classifier([BETWEEN], top_k=2) == [ranked[:2]]


def test_every_form_of_an_image_scores_alike(classifier, tmp_path):
    BETWEEN.save(path := tmp_path / "a.png")
    pixels, expected = np.array(BETWEEN), classifier.predict_proba(BETWEEN)
    tensor = torch.tensor(pixels).permute(2, 0, 1)
    with path.open("rb") as file:
        for image in (path, path.read_bytes(), file, io.BytesIO(path.read_bytes()), pixels, tensor, tensor / 255):
            torch.testing.assert_close(classifier.predict_proba(image), expected)
    for batch in (tmp_path, pixels[None], tensor[None]):
        torch.testing.assert_close(classifier.predict_proba(batch), expected[None])


def test_a_classifier_survives_pickling(base, trained):
    light = PromptClassifier.from_pretrained(trained)
    changed = PromptClassifier.from_pretrained(trained)
    changed.model.get_base_model().text_model.final_layer_norm.bias.add_(1)
    for classifier in (light, changed, PromptClassifier.from_pretrained(base.folder)):
        expected = classifier.predict_proba(BETWEEN, [*CLASSES, "owl"])
        torch.testing.assert_close(
            pickle.loads(pickle.dumps(classifier)).predict_proba(BETWEEN, [*CLASSES, "owl"]), expected
        )
    assert len(pickle.dumps(light)) < len(pickle.dumps(changed)) / 5


def test_classes_that_the_tokenizer_reads_alike_are_told_apart_by_their_images(siglip, tmp_path):
    labels = {"cat": "A+", "boat": "A-", "owl": "1.5", "lamp": "15"}
    data = [{"image": picture(kind, seed), "label": label} for kind, label in labels.items() for seed in range(4)]
    siglip.train(tmp_path, data, max_steps=1)
    classifier = PromptClassifier.from_pretrained(tmp_path)
    assert classifier.predict([picture(kind, 99) for kind in labels]) == list(labels.values())
    assert classifier.predict(picture("boat", 99), ["A-", "a+", "zebra"]) == "A-"
    with pytest.warns(UserWarning, match="same token ids"):
        classifier.model(**siglip.inputs(["A+", "A-"]))
    for names, options in [(["B+", "B-"], {}), (["A+", "A-"], {"prompt_only": True})]:
        with pytest.raises(ValueError, match="read alike"):
            classifier.predict(BETWEEN, names, **options)


@pytest.mark.parametrize("samples", [-1, 1001, 2.5])
def test_samples_are_bounded(classifier, samples):
    with pytest.raises(ValueError, match="`samples`"):
        classifier.predict(BETWEEN, samples=samples)


def test_too_many_classes_are_refused(classifier):
    with pytest.raises(ValueError, match="100,000"):
        classifier.predict(BETWEEN, [f"c{number}" for number in range(100_001)])


def test_the_work_for_an_image_is_linear_in_the_classes(clip):
    def calls(count):
        classifier = PromptClassifier.from_pretrained(add(clip.folder, names=[f"c{number}" for number in range(count)]))
        classifier.predict(BETWEEN)
        with cProfile.Profile() as profile:
            classifier.predict(BETWEEN)
        return pstats.Stats(profile).total_calls

    assert calls(420) - calls(20) < 5 * 400


@pytest.mark.usefixtures("empty_cache")
@pytest.mark.parametrize(("count", "is_cached"), [(31, False), (32, True)])
def test_python_uses_the_cache_from_32_files_on(clip, tmp_path, monkeypatch, count, is_cached):
    folder, classifier = write_folder(tmp_path / "pile", ["cat"], count), PromptClassifier.from_pretrained(clip.folder)
    first, encoded, encode = classifier.embed(folder), [], ImageEncoder.encode_pixels
    monkeypatch.setattr(
        ImageEncoder, "encode_pixels", lambda self, pixels: encoded.extend(pixels) or encode(self, pixels)
    )
    torch.testing.assert_close(classifier.embed(folder), first)
    classifier.predict(folder, ["cat", "owl"])
    assert len(encoded) == (0 if is_cached else 2 * count)


def test_a_changed_activation_does_not_meet_old_features(clip, tmp_path):
    folder, model = write_folder(tmp_path / "pile", ["cat"], 32), clip.model()
    before = PromptClassifier(model, clip.processor).embed(folder)
    model.config.vision_config.hidden_act = "relu"
    changed = PromptClassifier(clip.model(config=model.config), clip.processor)
    torch.testing.assert_close(changed.embed(folder)[0], changed.embed(folder / "cat/0.png"))
    assert not torch.allclose(changed.embed(folder), before, atol=1e-3)
