"""The default model's real weights, on real images. They are downloaded if need be."""

import pytest
import torch
from peft import get_peft_model
from PIL import Image
from sklearn.datasets import load_sample_image
from tiny import classifier_of
from transformers import AutoModel, AutoProcessor

from peft_empl import EMPLConfig, EMPLTrainer, EMPLTrainingArguments, PromptClassifier
from peft_empl.backbones.loading import DEFAULT_MODEL
from peft_empl.data.labelled import LabelledImages
from peft_empl.data.sources import digit_splits

NAMES = ["digit zero", "digit three", "digit seven"]


@pytest.fixture(scope="module")
def processor():
    return AutoProcessor.from_pretrained(DEFAULT_MODEL)


def inputs(processor, texts):
    images = digit_splits()["test"][[0, 30]]["image"]
    return processor(
        text=texts, images=[image.convert("RGB") for image in images], padding="max_length", return_tensors="pt"
    )


@torch.no_grad()
def test_an_untrained_adapter_is_its_hard_prompt(processor):
    model = AutoModel.from_pretrained(DEFAULT_MODEL)
    expected = model(**inputs(processor, [f"a photo of a {name}" for name in NAMES]))
    found = get_peft_model(model, EMPLConfig())(**inputs(processor, NAMES))
    torch.testing.assert_close(found.text_embeds, expected.text_embeds, atol=1e-4, rtol=0)
    torch.testing.assert_close(found.logits_per_image, expected.logits_per_image, atol=1e-4, rtol=0)


def test_the_projector_has_the_known_rank():
    model = get_peft_model(AutoModel.from_pretrained(DEFAULT_MODEL), EMPLConfig(vocab_energy=0.9))
    assert model.peft_config["default"].parts[0]["context"]["projector_rank"] == 556


def test_training_beats_zero_shot_and_reloads_to_the_same_scores(processor, tmp_path):
    train, test = (LabelledImages.of(rows).keep(NAMES) for rows in digit_splits().values())
    model = get_peft_model(AutoModel.from_pretrained(DEFAULT_MODEL), EMPLConfig())
    arguments = EMPLTrainingArguments(str(tmp_path), max_steps=6, disable_tqdm=True)
    trainer = EMPLTrainer(model, arguments, train_dataset=train.sample(6, seed=0), processing_class=processor)
    trainer.train()
    trainer.save_model()

    losses = [entry["task"] for entry in trainer.state.log_history if "task" in entry]
    assert losses[-1] < 0.8 * losses[0]
    figures = trainer.evaluate(test)
    assert figures["eval_accuracy"] >= max(0.85, figures["eval_zero_shot_accuracy"] + 0.1)
    image, names = test.images[0], [*NAMES, "cat"]
    reloaded = PromptClassifier.from_pretrained(tmp_path, dtype="float32").predict_proba(image, names)
    torch.testing.assert_close(reloaded, classifier_of(trainer).predict_proba(image, names), atol=1e-4, rtol=0)


@pytest.mark.parametrize("backend", ["torch", "openvino"])
def test_a_fast_path_keeps_the_features(backend, tmp_path):
    """Where the hardware has no bfloat16 units, both run in float32."""
    photo = Image.fromarray(load_sample_image("china.jpg"))
    photo.resize((4000, 3000), Image.Resampling.BICUBIC).save(tmp_path / "large.jpg", quality=90)
    images = [photo, tmp_path / "large.jpg"]
    exact, fast = (
        PromptClassifier.from_pretrained(DEFAULT_MODEL, "cpu", **options).embed(images)
        for options in ({"dtype": "float32"}, {"backend": backend})
    )
    assert (exact * fast).sum(1).min() >= 0.999
