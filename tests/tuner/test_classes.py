"""With classes, the adapted model is an ordinary image classifier; and what people do with one unasked."""

import pickle
import warnings

import pytest
import torch
import torch.nn.functional as F
import transformers as tf
from peft import PeftModel, get_peft_model
from tiny import CLASSES, context_of, picture, rows

from peft_empl import EMPLConfig, PromptClassifier, add, fit

WORDS = ["cat", "golden retriever", "annual crop"]
LABELS = torch.arange(3)


def pixel_rows(base):
    data = rows()
    pixels = base.processor.image_processor(list(data["image"]), return_tensors="pt")["pixel_values"]
    return [{"pixel_values": one, "labels": label} for one, label in zip(pixels, data["label"], strict=True)]


def stock_trainer(model, data, folder, compute_metrics=None, **options):
    arguments = tf.TrainingArguments(folder, disable_tqdm=True, use_cpu=True, **{"save_strategy": "no", **options})
    return tf.Trainer(model, arguments, train_dataset=data, eval_dataset=data, compute_metrics=compute_metrics)


def test_with_no_text_it_scores_its_classes(base):
    inputs = base.inputs([f"a photo of a {word}" for word in WORDS])
    expected, model = base.model()(**inputs).logits_per_image, base.adapted(classes=CLASSES)
    assert model.config.id2label == dict(enumerate(CLASSES))
    torch.testing.assert_close(model(inputs["pixel_values"]).logits, expected, atol=1e-4, rtol=0)
    assert set(model(pixel_values=inputs["pixel_values"], labels=LABELS).loss_terms) == {"task", "energy", "pull"}
    output = model.eval()(pixel_values=inputs["pixel_values"], labels=LABELS)
    torch.testing.assert_close(output.loss, F.cross_entropy(expected, LABELS), atol=1e-4, rtol=0)
    assert model(**base.inputs(["owl", "eel"])).logits_per_image.shape == (3, 2)
    with pytest.raises(ValueError, match=r"EMPLConfig\(classes="):
        base.adapted()(pixel_values=inputs["pixel_values"])


def test_the_image_classification_tutorial(clip, tmp_path):
    def compute_metrics(prediction):
        return {"accuracy": (prediction.predictions.argmax(1) == prediction.label_ids).mean()}

    model = get_peft_model(clip.model(), EMPLConfig.from_preset("deep", classes=CLASSES))
    best = {"eval_strategy": "epoch", "save_strategy": "epoch", "load_best_model_at_end": True}
    # The highest loss counts as the best, so that it is not the last.
    best |= {"metric_for_best_model": "loss", "greater_is_better": True}
    trainer = stock_trainer(model, pixel_rows(clip), tmp_path, compute_metrics, learning_rate=0.1, **best)
    trainer.train()
    losses = [entry["eval_loss"] for entry in trainer.state.log_history if "eval_accuracy" in entry]
    assert trainer.evaluate()["eval_loss"] == pytest.approx(max(losses)) != losses[-1]
    trainer.save_model()
    found = PromptClassifier.from_pretrained(tmp_path).predict_proba(list(rows()["image"]))
    torch.testing.assert_close(found, torch.tensor(trainer.predict(pixel_rows(clip)).predictions).softmax(1))


def test_accumulation_in_the_stock_trainer_takes_the_step_of_one_batch(clip, tmp_path):
    def trained(size, batches):
        model = clip.adapted(classes=CLASSES, empl_weight=0, num_unseen=0)
        options = {"per_device_train_batch_size": size, "gradient_accumulation_steps": batches, "max_steps": 1}
        stock_trainer(
            model, pixel_rows(clip), tmp_path, optim="sgd", learning_rate=1, max_grad_norm=0, **options
        ).train()
        return context_of(model)

    torch.testing.assert_close(trained(3, 4), trained(12, 1))


def tagged():
    return [{"image": picture(name, n), "tags": [name, *["odd"] * (n % 2)]} for name in CLASSES for n in range(4)]


def paired():
    return [
        {"image": picture(name, n), "kind": name, "size": ["big", "wee"][n % 2]} for name in CLASSES for n in range(4)
    ]


@pytest.mark.parametrize(
    ("data", "options"),
    [
        (rows, {}),
        (rows, {"classes": ["cat"]}),
        (tagged, {}),
        (tagged, {"class_statistics": False}),
        (paired, {"label_column": ["kind", "size"]}),
    ],
    ids=["classes", "filter", "tags", "tags of a bare prompt", "product"],
)
def test_the_pipeline_gives_the_classifiers_scores(clip, tmp_path, data, options):
    classifier = fit(data(), model=clip.folder, max_steps=2, output_dir=tmp_path, **options)
    model = PeftModel.from_pretrained(clip.model(), tmp_path)
    classify = tf.pipeline("image-classification", model=model, image_processor=clip.processor.image_processor)
    found, expected = (
        {one["label"]: one["score"] for one in call(picture("cat", 99), top_k=9)} for call in (classify, classifier)
    )
    assert found == pytest.approx(expected, abs=1e-4)


def test_add_gives_a_model_its_statistics_and_keeps_its_prompt(clip):
    model = clip.adapted(classes=CLASSES[::-1])
    context_of(model).data.normal_(std=0.3)
    classifier = PromptClassifier.from_pretrained(add(model, rows()))
    assert classifier.classes == CLASSES[::-1]
    assert classifier.predict([picture(name, 99) for name in CLASSES]) == CLASSES
    torch.testing.assert_close(context_of(classifier.model), context_of(model))
    with pytest.raises(ValueError, match="labels are numbers"):
        add(model, [{"image": picture(name), "label": index} for index, name in enumerate(CLASSES)])


def test_the_base_model_pickles_and_comes_back_as_it_was(clip):
    model, pixels = clip.adapted(classes=CLASSES), clip.inputs()["pixel_values"]
    torch.testing.assert_close(pickle.loads(pickle.dumps(model))(pixels).logits, model(pixels).logits)
    bare = model.unload()
    assert (type(bare), bare.config.id2label) == (tf.CLIPModel, clip.model().config.id2label)


def test_a_name_for_each_image_is_refused(siglip):
    with pytest.raises(ValueError, match="each class's name once"):
        siglip.adapted()(**siglip.inputs(["cat", "cat", "owl"]), labels=torch.tensor([0, 0, 1]))
    alike = siglip.adapted(classes=["a+", "a-", "owl"])
    assert alike(**siglip.inputs(["a+", "a-", "owl"]), labels=LABELS).loss.isfinite()


@pytest.mark.parametrize(("preset", "rate"), [("coop", 0.05), ("deep", 0.1)])
@pytest.mark.parametrize("is_too_low", [True, False])
def test_a_rate_that_suits_a_lora_gets_one_warning(clip, tmp_path, preset, rate, is_too_low):
    model = get_peft_model(clip.model(), EMPLConfig.from_preset(preset, classes=CLASSES))
    optimizer = torch.optim.Adam([context_of(model)], 2e-4 if is_too_low else rate)
    with warnings.catch_warnings(record=True, action="always") as said:
        for _ in range(6):
            optimizer.zero_grad()
            model(clip.inputs()["pixel_values"], labels=LABELS).loss.backward()
            optimizer.step()
            model.save_pretrained(tmp_path)
    assert sum(f"learning rate of {rate}," in str(one.message) for one in said) == is_too_low


def test_dropout_follows_the_mode(clip):
    model = clip.adapted(context_dropout=0.3, empl_weight=0, num_unseen=0)
    for is_training, distinct in [(True, 3), (False, 1)]:
        model.train(is_training)
        assert len({model(**clip.inputs(), labels=LABELS).loss.item() for _ in range(3)}) == distinct


def test_adapter_names_is_refused(clip):
    model = clip.adapted()
    for call in (model, model.get_base_model(), model.get_text_features):
        with pytest.raises(ValueError, match="adapter_names"):
            call(**clip.text(WORDS), adapter_names=["default"] * 3)


@pytest.mark.parametrize("preset", ["deep", "coop"])
def test_text_features_read_a_class_as_the_classifier_does(clip, preset):
    texts = {"cat": ["red thing", "tabby"], "AnnualCrop": "wheat"}
    options = {"label_column": ["kind", "size"], "descriptions": texts, "preset": preset, "max_steps": 2}
    classifier = fit(paired(), model=clip.folder, **options)
    found = classifier.model.get_text_features(**clip.text(WORDS)).pooler_output
    torch.testing.assert_close(F.normalize(found), classifier.embed_text(CLASSES), atol=1e-5, rtol=0)


def test_the_papers_preset_samples_the_classes_prompts(clip):
    classifier = PromptClassifier(get_peft_model(clip.model(), EMPLConfig.from_preset("empl-paper")), clip.processor)
    sampled, plain = (classifier.predict_proba(picture("cat"), CLASSES, samples=count) for count in (None, 0))
    assert (sampled - plain).abs().max() > 1e-3
