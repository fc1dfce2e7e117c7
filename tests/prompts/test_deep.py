"""Deep context, against the stock layers with the formula written out beside them."""

import pytest
import torch
import torch.nn.functional as F
import transformers as tf
from peft import AutoPeftModel, PeftModel, get_peft_model
from tiny import CLASSES, COLORS, context_of, picture, rows

from peft_empl import EMPLConfig, PromptClassifier, compose, fit
from peft_empl.adapter.adapter import Adapter
from peft_empl.losses.energy import chain_over
from peft_empl.prompts import encoder
from peft_empl.tuner.live import active_model, attach

WORDS = ["cat", "sea lion", "boat"]
DEEP = {"deep_layers": 2, "deep_tokens": 3}


def shaken(model, seed=0):
    context = context_of(model)
    context.data = 0.5 * torch.randn(context.shape, generator=torch.Generator().manual_seed(seed)).to(model.dtype)
    return model


def by_the_formula(base, parts, dtype=None):
    """Unit features. Each part is a weight and its (layers, tokens, 2, width) keys and values."""
    stock, ids = base.model(dtype=dtype), base.text([f"a photo of a {word}" for word in WORDS])["input_ids"]
    tower, depth = stock.text_model, max(len(learned) for _, learned in parts)
    states, features = tower(ids, output_hidden_states=True).hidden_states, []
    for row, tokens in enumerate(ids.tolist()):
        pooled = tokens.index(base.processor.tokenizer.eos_token_id) if base.is_clip else 63
        h = states[-depth - 1][row, pooled]
        for index in range(-depth, 0):
            layer = tower.encoder.layers[index]
            attention, frozen = layer.self_attn, layer.layer_norm1(states[index - 1][row, : pooled + 1])

            def attend(keys, values, query=attention.q_proj(layer.layer_norm1(h))[None]):  # noqa: B008
                heads = (one.unflatten(-1, (4, 8)).transpose(0, 1) for one in (query, keys, values))
                return F.scaled_dot_product_attention(*heads).flatten()

            read = attend(attention.k_proj(frozen), attention.v_proj(frozen))
            read = read + sum(weight * attend(*one[index].unbind(1)) for weight, one in parts if len(one) >= -index)
            h = h + attention.out_proj(read)
            h = h + layer.mlp(layer.layer_norm2(h))
        features.append((stock.text_projection if base.is_clip else tower.head)(tower.final_layer_norm(h)))
    return F.normalize(torch.stack(features))


def texts(base, model):
    return model(**base.inputs(WORDS)).text_embeds


def test_untrained_it_is_the_frozen_model(base):
    expected = base.model()(**base.inputs([f"a photo of a {word}" for word in WORDS])).logits_per_image
    found = get_peft_model(base.model(), EMPLConfig.from_preset("deep"))(**base.inputs(WORDS)).logits_per_image
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)


def test_features_and_gradients_follow_the_formula(base):
    model = shaken(base.adapted(torch.float64, **DEEP))
    ours, theirs = texts(base, model), by_the_formula(base, [(1, context_of(model).view(2, 3, 2, 32))], torch.float64)
    torch.testing.assert_close(ours, theirs)
    weights = torch.randn_like(ours)
    gradients = [torch.autograd.grad((one * weights).sum(), context_of(model))[0] for one in (ours, theirs)]
    assert gradients[1].abs().amax((0, 2)).min() > 1e-3  # of the keys and of the values
    torch.testing.assert_close(*gradients)


@pytest.mark.parametrize(("weights", "scaled"), [(None, (1, 1)), ([6, 2], (1.5, 0.5)), ([3, 0], (1, 0))])
def test_parts_of_any_size_add_up_with_weights_of_mean_one(base, weights, scaled):
    first, second = shaken(base.adapted(**DEEP)), shaken(base.adapted(deep_layers=3, deep_tokens=1), seed=1)
    learned = context_of(first).view(2, 3, 2, 32), context_of(second).view(3, 1, 2, 32)
    composite = compose([PromptClassifier(one, base.processor) for one in (first, second)], weights, "linear")
    expected = by_the_formula(base, list(zip(scaled, learned, strict=True)))
    torch.testing.assert_close(texts(base, attach(composite, base.model())), expected, atol=1e-5, rtol=0)


def test_every_way_of_loading_gives_the_same_features(base, tmp_path):
    model = shaken(base.adapted(**DEEP))
    model.save_pretrained(tmp_path)
    expected = texts(base, model)
    for loaded in (
        PeftModel.from_pretrained(base.model(), tmp_path, low_cpu_mem_usage=True),
        AutoPeftModel.from_pretrained(tmp_path),
        tf.AutoModel.from_pretrained(tmp_path),
    ):
        torch.testing.assert_close(texts(base, loaded), expected)
    kind = tf.CLIPTextModelWithProjection if base.is_clip else tf.SiglipTextModel
    output = PeftModel.from_pretrained(kind.from_pretrained(base.folder), tmp_path)(**base.text(WORDS))
    torch.testing.assert_close(F.normalize(output.text_embeds if base.is_clip else output.pooler_output), expected)
    torch.testing.assert_close(PromptClassifier.from_pretrained(tmp_path).embed_text(WORDS), expected)


def test_both_kinds_live_on_one_model_and_combine(base):
    model = shaken(base.adapted(**DEEP))
    deep = texts(base, model)
    model.add_adapter("tokens", EMPLConfig())
    model.set_adapter("tokens")
    torch.testing.assert_close(texts(base, model), by_the_formula(base, [(0, torch.zeros(1, 1, 2, 32))]))
    model.add_weighted_adapter(["default", "tokens"], None, "both")
    model.set_adapter("both")
    torch.testing.assert_close(texts(base, model), deep)  # the input tokens are still the words
    model(**base.inputs(), labels=torch.arange(3)).loss.backward()
    assert sorted(name.split(".")[-2] for name, one in model.named_parameters() if one.grad is not None) == [
        "empl_context",
        "empl_deep_context",
    ]


def test_the_chains_gradient_equals_autograd_through_its_steps(base):
    model = shaken(base.adapted(torch.float64, **DEEP, chain_noise=0, chain_steps=2))
    live, names = active_model(model), [(5,), (6, 7), (8, 9, 10), (11,)]
    images, context = torch.randn(2, live.backbone.feature_size).double(), live.context()
    state = context.before_last_layer(live.text, names)
    chain, start, shared = chain_over(live.text, live.adapter.settings, context, state, 1, 2)

    x, h, total = images, start.expand(2, -1, -1), 0
    for _ in range(2):
        x = x.detach().requires_grad_()
        x = (x - torch.autograd.grad(chain.energy(x, chain.text_features(h, *shared)), x)[0]).detach()
        h = h - torch.autograd.grad(chain.energy(x, chain.text_features(h, *shared)), h, create_graph=True)[0]
        total = total + chain.energy(x, chain.text_features(h, *shared)) / 4
    ours = chain.mean_energy(images, start, shared, torch.zeros_like)
    torch.testing.assert_close(
        *(torch.autograd.grad(one, context_of(model), retain_graph=True) for one in (ours, total))
    )


@pytest.mark.parametrize(
    ("settings", "term"),
    [
        ({"num_unseen": 3, "empl_weight": 0.1, "chain_moves": "unseen", "prediction_samples": 2}, "energy"),
        ({"regularizer": "class_agnostic"}, "regularizer"),
        ({"regularizer": "multi_view", "regularizer_words": ["young", "old"]}, "regularizer"),
    ],
)
def test_it_learns_under_each_term(base, tmp_path, settings, term):
    model = get_peft_model(base.model(), EMPLConfig.from_preset("deep", **settings, frozen_pull=0.1))
    assert term in base.train(tmp_path, model=model, max_steps=20, class_statistics=False).state.log_history[0]
    assert PromptClassifier.from_pretrained(tmp_path).predict([picture(name, 99) for name in CLASSES]) == CLASSES


def test_what_is_kept_of_the_stock_pass_is_bounded_and_changes_nothing(siglip, monkeypatch):
    model = shaken(siglip.adapted(**DEEP))
    expected, kept = texts(siglip, model), active_model(model).text._kept
    monkeypatch.setattr(encoder, "MAX_KEPT_BYTES", 2 * 2 * next(iter(kept.values())).keys.nbytes)
    model(**siglip.inputs(["owl", "lamp", "eel"]))
    assert len(kept) == 2
    torch.testing.assert_close(texts(siglip, model), expected)


def test_prediction_keeps_no_stock_pass(clip):
    for _ in range(2):  # the second time, the classes' features come from the cache
        classifier = fit(rows(), model=clip.folder, max_steps=2)
        classifier.predict(picture("cat"), [*CLASSES, "lynx"])
        assert not active_model(classifier.model).text._kept


@pytest.mark.parametrize(
    ("flags", "kind"),
    [([], "deep context"), (["--preset", "empl"], "input tokens"), (["--num_prompts", 2], "input tokens")],
)
def test_train_says_which_kind_it_trains_and_goes_on_with_it(clip, cli, tmp_path, flags, kind):
    rows().to_parquet(data := tmp_path / "data.parquet")
    shared = ["--dataset", data, "--max_steps", 1, "--output_dir", tmp_path / "out"]
    for start in (["--model", clip.folder, *flags], ["--from", tmp_path / "out"]):
        assert cli("train", *start, *shared).err.splitlines()[1] == f"Training {kind}."


def test_a_setting_of_input_tokens_is_refused_beside_deep_context(clip):
    with pytest.raises(ValueError, match="`learner` is a setting of input tokens"):
        fit(rows(), model=clip.folder, preset="deep", learner="proda")


def test_replay_makes_the_kind_of_its_parts_unless_told(clip, parts):
    deep = [fit(rows(names), model=clip.folder, max_steps=2) for names in (["lamp", "owl"], ["cat", "boat"])]
    cases = [(deep, None, "deep"), ([deep[0], parts[0]], None, "deep"), (deep, "coop", "tokens")]
    for adapters, preset, kind in cases:
        replayed = compose(adapters, method="replay", preset=preset)
        assert [part["context"]["kind"] for part in replayed.config.parts] == [kind]
    replayed = PromptClassifier.from_pretrained(compose(deep, method="replay"))
    assert replayed.predict([picture(name, 99) for name in replayed.classes]) == replayed.classes


def test_it_composes_with_input_tokens_and_comes_apart_again(clip, parts, tmp_path):
    deep = fit(rows(["lamp", "owl"]), model=clip.folder, max_steps=3)
    compose([deep, *parts[:2]]).save_pretrained(tmp_path)
    images = [picture(name, 99) for name in COLORS]
    assert PromptClassifier.from_pretrained(tmp_path).predict(images) == list(COLORS)
    alone = compose([Adapter.load(tmp_path)], remove=["a", "b"])
    torch.testing.assert_close(
        PromptClassifier.from_pretrained(alone).predict_proba(images), deep.predict_proba(images)
    )
    assert (alone.config.num_virtual_tokens, alone.config.deep_layers) == (None, 3)


def test_training_runs_each_text_through_the_tower_once(base, tmp_path, monkeypatch):
    monkeypatch.setenv("PEFT_EMPL_CACHE", str(tmp_path / "cache"))
    trainer, passes = base.trainer(tmp_path, max_steps=3, **DEEP, num_unseen=0, frozen_pull=2.0), []
    backbone = trainer.adapted.backbone
    backbone.text_model.encoder.layers[0].mlp.register_forward_hook(lambda *_: passes.append(1))
    trainer.train()
    assert len(passes) == 1
    model = trainer.adapted
    found = model.frozen_features(model.class_names(CLASSES), model.zero_shot_opening())
    texts = base.text([f"a photo of a {name}" for name in ("cat", "golden retriever", "annual crop")])
    torch.testing.assert_close(found, F.normalize(base.model().get_text_features(**texts).pooler_output))
