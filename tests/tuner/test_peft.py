"""The adapter behaves as any other PEFT method."""

import copy
import json
import warnings

import accelerate
import pytest
import tiny
import torch
import torch.nn.functional as F
import transformers as tf
from peft import AutoPeftModel, LoraConfig, PeftModel, get_peft_model
from tiny import CLASSES, context_of

from peft_empl import EMPLConfig, PromptClassifier

WORDS = ["cat", "sea lion", "boat"]


def logits(model, base, texts=WORDS):
    with torch.no_grad():
        return model(**base.inputs(texts)).logits_per_image


def shaken(model, name="default"):
    context_of(model, name).data.normal_(std=0.3)
    return model


def text_classes(base):
    return [tf.CLIPTextModel, tf.CLIPTextModelWithProjection] if base.is_clip else [tf.SiglipTextModel]


@pytest.mark.parametrize(
    ("settings", "template"),
    [
        ({}, "a photo of a {}"),
        ({"init_text": "a blurry satellite photo of the"}, "a blurry satellite photo of the {}"),
        ({"init_text": "seen from above", "class_position": "front"}, "{} seen from above"),
        ({"init_text": "a a", "class_position": "middle"}, "a {} a"),
        ({"prefix_text": "image of", "init_text": "a", "num_prompts": 3}, "image of a {}"),
    ],
)
def test_an_untrained_adapter_is_its_hard_prompt(base, settings, template):
    expected = logits(base.model(), base, [template.format(word) for word in WORDS])
    torch.testing.assert_close(logits(base.adapted(**settings), base), expected, atol=1e-4, rtol=0)


def test_an_untrained_adapter_on_a_text_model_is_its_hard_prompt(base):
    for kind in text_classes(base):
        expected = kind.from_pretrained(base.folder)(**base.text([f"a photo of a {word}" for word in WORDS]))
        output = get_peft_model(kind.from_pretrained(base.folder), EMPLConfig())(**base.text(WORDS))
        field = "text_embeds" if "text_embeds" in expected else "pooler_output"
        torch.testing.assert_close(output[field], expected[field], atol=1e-4, rtol=0)


def test_only_the_context_trains(base, capsys):
    model = base.adapted(num_virtual_tokens=5, num_prompts=2)
    model.print_trainable_parameters()
    assert "trainable params: 320 " in capsys.readouterr().out


def test_every_way_of_loading_gives_the_same_scores(base, tmp_path):
    trainer = base.train(tmp_path / "trainer")
    trainer.model.save_pretrained(tmp_path / "peft")
    expected = logits(trainer.model, base, CLASSES)
    for folder in (str(tmp_path / "trainer"), str(tmp_path / "peft")):
        loaded_by_transformers = base.model()
        loaded_by_transformers.load_adapter(folder)
        for model in (
            PeftModel.from_pretrained(base.model(), folder),
            PeftModel.from_pretrained(base.model(), folder, low_cpu_mem_usage=True),
            AutoPeftModel.from_pretrained(folder),
            tf.AutoModel.from_pretrained(folder),
            loaded_by_transformers,
            PromptClassifier.from_pretrained(folder).model,
        ):
            torch.testing.assert_close(logits(model, base, CLASSES), expected)


def test_a_half_precision_base_does_not_round_the_context(base, trained):
    exact = context_of(PeftModel.from_pretrained(base.model(), trained))
    for low_memory in (False, True):
        model = PeftModel.from_pretrained(base.model(dtype=torch.bfloat16), trained, low_cpu_mem_usage=low_memory)
        assert torch.equal(context_of(model), exact)


@pytest.mark.parametrize("num_prompts", [1, 3])
def test_an_adapter_of_the_dual_model_loads_on_the_text_model(base, tmp_path, num_prompts):
    dual = base.train(tmp_path, num_prompts=num_prompts).model
    expected = F.normalize(dual(**base.inputs(WORDS)).text_embeds)
    output = PeftModel.from_pretrained(text_classes(base)[-1].from_pretrained(base.folder), tmp_path)(
        **base.text(WORDS)
    )
    torch.testing.assert_close(F.normalize(output.text_embeds if base.is_clip else output.pooler_output), expected)
    torch.testing.assert_close(F.normalize(dual.get_text_features(**base.text(WORDS)).pooler_output), expected)


def test_switching_disabling_and_unloading(base):
    stock, model = logits(base.model(), base), shaken(base.adapted())
    first = logits(model, base)
    model.add_adapter("second", EMPLConfig(init_text="the"))
    torch.testing.assert_close(logits(model, base), first)
    model.set_adapter("second")
    expected = logits(base.model(), base, [f"the {word}" for word in WORDS])
    torch.testing.assert_close(logits(model, base), expected)
    with model.disable_adapter():
        torch.testing.assert_close(logits(model, base), stock)
    model.set_adapter("default")
    torch.testing.assert_close(logits(model, base), first)
    with pytest.raises(ValueError, match="cannot be merged"):
        model.merge_and_unload()
    bare = model.unload()
    assert type(bare.text_model.embeddings.token_embedding) is torch.nn.Embedding
    torch.testing.assert_close(logits(bare, base), stock)


def test_adapters_saved_together_survive_the_deletion_of_one(clip, parts, tmp_path):
    model = PeftModel.from_pretrained(clip.model(), parts[0], "first")
    model.load_adapter(parts[1], "second")
    model.load_adapter(parts[2], "third")
    model.save_pretrained(tmp_path / "all")
    model.delete_adapter("first")
    model.save_pretrained(tmp_path / "rest")

    assert sorted(path.name for path in (tmp_path / "rest").iterdir() if path.is_dir()) == ["second", "third"]
    assert not any(name.endswith(".first") for name in model.state_dict())
    names = ["AnnualCrop", "boat"]
    expected = logits(PeftModel.from_pretrained(clip.model(), parts[1]), clip, names)
    torch.testing.assert_close(logits(model, clip, names), expected)
    for folder in ("all", "rest"):
        reloaded = PeftModel.from_pretrained(clip.model(), tmp_path / folder / "second")
        torch.testing.assert_close(logits(reloaded, clip, names), expected)


def test_a_copy_of_the_model_has_its_own_adapter(base):
    model = base.adapted()
    before, twin = logits(model, base), shaken(copy.deepcopy(model))
    torch.testing.assert_close(logits(model, base), before)
    assert not torch.allclose(logits(twin, base), before, atol=1e-2)


def test_a_tuple_output_starts_with_the_loss(base):
    model = base.adapted(empl_weight=0, num_unseen=0)
    loss, by_image, *_ = model(**base.inputs(), labels=torch.arange(3), return_dict=False)
    torch.testing.assert_close(loss, F.cross_entropy(by_image, torch.arange(3)))


def test_lora_is_untouched(clip):
    model = get_peft_model(clip.model(), LoraConfig(target_modules=["q_proj"]))
    torch.testing.assert_close(logits(model, clip), logits(clip.model(), clip))


def test_another_family_is_refused():
    bert = tf.BertModel(tf.BertConfig(**tiny.TOWER))
    with pytest.raises(ValueError, match=r"CLIP and SigLIP.*'bert'"):
        get_peft_model(bert, EMPLConfig())


def test_another_base_model_is_refused(other_clip, parts):
    with pytest.raises(ValueError, match="another base model"):
        PeftModel.from_pretrained(other_clip.model(), parts[0])


def test_a_model_without_a_tokenizer_trains_and_reloads(base, tmp_path):
    def build():
        model = type(base.model())(
            type(base.model().config).from_dict(base.model().config.to_dict() | {"_name_or_path": ""})
        )
        model.load_state_dict(base.model().state_dict())
        return model

    with pytest.warns(UserWarning, match="no tokenizer"):
        model = get_peft_model(build(), EMPLConfig())
    model(**base.inputs(), labels=torch.arange(3)).loss.backward()
    assert context_of(model).grad.abs().sum() > 0
    model.save_pretrained(tmp_path)
    torch.testing.assert_close(logits(PeftModel.from_pretrained(build(), tmp_path), base), logits(model, base))


@pytest.mark.parametrize("legacy_end_token", [False, True])
def test_added_tokens_move_neither_the_pooling_nor_the_projector(clip, tmp_path, legacy_end_token):
    clip.train(tmp_path, vocab_energy=0.8)
    expected = PeftModel.from_pretrained(clip.model(), tmp_path)(**clip.inputs(WORDS)).text_embeds
    grown = tf.CLIPTextModelWithProjection.from_pretrained(clip.folder)
    if legacy_end_token:  # as in OpenAI's checkpoints, which pool at the largest id
        grown.text_model.eos_token_id = grown.config.eos_token_id = 2
    new_token = len(clip.processor.tokenizer)
    grown.resize_token_embeddings(new_token + 1, mean_resizing=False)
    model = PeftModel.from_pretrained(grown, tmp_path)
    torch.testing.assert_close(F.normalize(model(**clip.text(WORDS)).text_embeds), expected)

    start, end = clip.processor.tokenizer.bos_token_id, clip.processor.tokenizer.eos_token_id
    features = model(input_ids=torch.tensor([[start, new_token, 5, end], [start, new_token, 6, end]])).text_embeds
    assert not torch.allclose(features[0], features[1], atol=1e-3)


def test_a_diffusion_pipeline_keeps_its_sequence_length(clip, parts):
    encoder = PeftModel.from_pretrained(tf.CLIPTextModel.from_pretrained(clip.folder), parts[0])
    options = {"padding": "max_length", "max_length": 77, "truncation": True, "return_tensors": "pt"}
    ids = clip.processor.tokenizer(["", "a cat", "a long story " * 30], **options)["input_ids"]
    output = encoder(ids, output_hidden_states=True)
    assert output[0].shape == output.hidden_states[-2].shape == (3, 77, 32)
    torch.testing.assert_close(output.pooler_output[2], output[0][2, -1])


def test_siglip_is_padded_whatever_the_caller_did(siglip):
    model, inputs = shaken(siglip.adapted()), siglip.inputs(WORDS)
    short = siglip.processor.tokenizer(WORDS, padding=True, return_attention_mask=True, return_tensors="pt")
    assert short["input_ids"].shape[1] < 64
    torch.testing.assert_close(model(**inputs | dict(short)).logits_per_image, logits(model, siglip))
    torch.testing.assert_close(
        model.get_text_features(**short).pooler_output, model.get_text_features(inputs["input_ids"]).pooler_output
    )


def test_the_pipelines_own_template_gets_a_warning(trained):
    classify = tf.pipeline("zero-shot-image-classification", trained)
    with pytest.warns(UserWarning, match="hypothesis_template"):
        classify(tiny.picture("cat"), candidate_labels=CLASSES)
    with warnings.catch_warnings(action="error", category=UserWarning):
        classify(tiny.picture("cat"), candidate_labels=CLASSES, hypothesis_template="{}")


def test_peft_itself_refuses_a_newer_format(clip, tmp_path):
    clip.adapted().save_pretrained(tmp_path)
    file = tmp_path / "adapter_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"format_version": 99, "later_setting": 1}))
    with pytest.raises(ValueError, match="format_version 99"), warnings.catch_warnings(action="ignore"):
        PeftModel.from_pretrained(clip.model(), tmp_path)


def test_siglip_2_reads_upper_case_as_lower(tmp_path):
    base = tiny.Base(tiny.save_siglip2(tmp_path))
    expected = base.model()(**base.inputs(["a photo of a cat", "a photo of a sea lion"])).logits_per_image
    model = base.adapted(init_text="A Photo of a")
    torch.testing.assert_close(model(**base.inputs(["CAT", "Sea Lion"])).logits_per_image, expected, atol=1e-4, rtol=0)
    found = PromptClassifier(model, base.processor).predict_proba(tiny.picture("cat", 99), ["CAT", "Sea Lion"])
    torch.testing.assert_close(found, expected[0].softmax(0), atol=1e-4, rtol=0)


def test_a_model_that_transformers_saves_reloads_trained(base, trained, tmp_path):
    model = tf.AutoModel.from_pretrained(trained)
    model.save_pretrained(tmp_path)
    for reloaded in (tf.AutoModel.from_pretrained(tmp_path), PromptClassifier.from_pretrained(tmp_path).model):
        torch.testing.assert_close(logits(reloaded, base, CLASSES), logits(model, base, CLASSES))


def test_loading_into_a_name_that_exists_never_mixes_two_adapters(clip, parts):
    model = PeftModel.from_pretrained(clip.model(), parts[0])
    before = logits(model, clip, CLASSES)
    model.load_adapter(parts[0], "default")
    with pytest.raises(ValueError, match="other images"):
        model.load_adapter(parts[1], "default")
    torch.testing.assert_close(logits(model, clip, CLASSES), before)
    with pytest.raises(ValueError, match="no statistics"):
        clip.adapted().load_adapter(parts[0], "default")


def test_a_tokenizer_can_be_supplied(tmp_path):
    base = tiny.Base(tiny.save_siglip2(tmp_path / "repo" / "inner"))
    expected = logits(base.model(), base, [f"a photo of a {word}" for word in WORDS])

    def hidden_model():
        return tf.AutoModel.from_pretrained(tmp_path / "repo", subfolder="inner")

    model = get_peft_model(hidden_model(), EMPLConfig(tokenizer=base.processor.tokenizer))
    torch.testing.assert_close(logits(model, base), expected, atol=1e-4, rtol=0)
    model.save_pretrained(tmp_path / "out")
    assert "tokenizer" not in json.loads((tmp_path / "out/adapter_config.json").read_text())

    with pytest.warns(UserWarning, match="tokenizer="):
        guessed = get_peft_model(hidden_model(), EMPLConfig())
    with pytest.raises(ValueError, match="pads its texts with other tokens"):
        base.trainer(tmp_path / "out", model=guessed)
    real_size = hidden_model()
    real_size.text_model.config.vocab_size = 256_000
    with pytest.raises(ValueError, match="SigLIP 2 needs its tokenizer"), warnings.catch_warnings(action="ignore"):
        get_peft_model(real_size, EMPLConfig())


def test_quantised_and_offloaded_bases_are_refused(clip):
    quantised, offloaded = clip.model(), clip.model()
    quantised.is_quantized = True
    accelerate.cpu_offload(offloaded)
    for model, word in [(quantised, "quantised"), (offloaded, "offloaded")]:
        with pytest.raises(ValueError, match=word):
            get_peft_model(model, EMPLConfig())


def test_the_vision_towers_output_is_filled(base):
    expected, found = (model(**base.inputs()).vision_model_output for model in (base.model(), base.adapted()))
    torch.testing.assert_close(found.last_hidden_state, expected.last_hidden_state)


def test_pooled_features_alone_still_use_the_statistics(base, trained):
    model, inputs = PeftModel.from_pretrained(base.model(), trained), base.inputs()
    pooled = base.model().get_image_features(inputs.pop("pixel_values")).pooler_output
    full, prompt = (model(**inputs, image_embeds=pooled, prompt_only=flag).logits_per_image for flag in (False, True))
    assert full.argmax(1).tolist() == [0, 1, 2]
    assert F.cross_entropy(full, torch.arange(3)) < F.cross_entropy(prompt, torch.arange(3)) / 2
    with pytest.raises(ValueError, match="must have the shape"):
        model(**inputs, image_embeds=pooled[:, 1:])
