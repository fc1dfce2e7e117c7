import random

import pytest
import torch
from peft import PeftModel
from tiny import COLORS, context_of, picture, projector_of, rows

from peft_empl import PromptClassifier, compose, fit
from peft_empl.adapter.adapter import Adapter
from peft_empl.classifier.classifier import model_and_encoder
from peft_empl.tuner.live import active_model, attach

NAMES = [*COLORS, "zebra"]
IMAGES = [picture(name, 99) for name in COLORS]


def classifier_of(clip, adapter):
    return PromptClassifier(attach(adapter, clip.model()), clip.processor)


def logits(clip, adapter, names=NAMES, **options):
    model, encoder = model_and_encoder(classifier_of(clip, adapter))
    return model.logits(next(encoder.encode(IMAGES)), names, **options)


def context(clip, adapter):
    model = active_model(attach(adapter, clip.model()))
    return model.context().vectors(model.text)


def test_linear_is_the_projected_weighted_sum(clip, tmp_path):
    first, second = (clip.train(tmp_path / str(seed), seed=seed, vocab_energy=0.6) for seed in (1, 2))
    composite = compose([tmp_path / "1", tmp_path / "2"], [3, 1], "linear")
    expected = (0.75 * context_of(first.model) + 0.25 * context_of(second.model))[0] @ projector_of(first.model)
    torch.testing.assert_close(context(clip, composite), expected)
    assert list(composite.written()[1]) == ["empl_context"]


def test_composing_needs_no_base_model(parts, monkeypatch):
    monkeypatch.delattr("peft_empl.adapter.opening.load_base_model")
    assert compose(parts).classes == ["cat", "golden_retriever", "AnnualCrop", "boat", "lamp"]


@pytest.mark.parametrize("method", ["statistics", "linear"])
@pytest.mark.parametrize("seed", range(3))
def test_order_and_nesting_do_not_matter(clip, parts, tmp_path, method, seed):
    first, second, third = random.Random(seed).sample(parts, 3)
    compose([first, second], method=method).save_pretrained(tmp_path)
    nested = compose([third, tmp_path] if seed % 2 else [tmp_path, third], method=method)
    torch.testing.assert_close(logits(clip, nested), logits(clip, compose(parts, method=method)), atol=1e-3, rtol=1e-4)


def test_a_part_alone_or_twice_is_itself(clip, parts):
    for composite in (compose(parts[:1]), compose(parts[:1] * 2), compose(parts[:1], [7])):
        torch.testing.assert_close(logits(clip, composite), logits(clip, Adapter.load(parts[0])))


def test_merged_statistics_are_those_of_joint_training(clip, parts, tmp_path):
    composite = compose(parts)
    data = [
        {"image": picture(name, seed), "label": name}
        for name, seeds in {"cat": range(8), "lamp": range(4, 8), **dict.fromkeys(NAMES[1:4], range(4))}.items()
        for seed in seeds
    ]
    joint = clip.train(tmp_path, data).saved_adapter()
    ours, theirs = (saved.model_of("label").statistics for saved in (composite, joint))
    order = [joint.classes.index(name) for name in composite.classes]
    torch.testing.assert_close(ours.means, theirs.means[order], atol=1e-6, rtol=0)
    torch.testing.assert_close(ours.scatter(), theirs.scatter(), atol=1e-6, rtol=0)
    assert classifier_of(clip, composite).predict(IMAGES[:5]) == NAMES[:5]


def test_merged_statistics_stay_close_where_the_scatter_is_truncated(clip, monkeypatch):
    """Each part keeps 32 of its 56 directions. The rest is spread evenly, so the sum is no longer exact."""
    monkeypatch.setattr("peft_empl.heads.statistics.RANKS", (32, 32))
    halves = [fit(rows(NAMES[:3], 40, start), model=clip.folder, max_steps=0) for start in (0, 40)]
    composite, joint = compose(halves), compose([fit(rows(NAMES[:3], 80), model=clip.folder, max_steps=0)])
    ours, theirs = (one.model_of("label").statistics for one in (composite, joint))
    assert [len(images.statistics.factors) for images in composite.images] == [32, 32]
    torch.testing.assert_close(ours.means, theirs.means, atol=1e-6, rtol=0)
    assert ours.trace == pytest.approx(theirs.trace)
    assert 1e-6 < (ours.scatter() - theirs.scatter()).norm() / theirs.scatter().norm() < 0.02


def test_a_part_can_be_removed(clip, parts):
    torch.testing.assert_close(logits(clip, compose([compose(parts)], remove=["c"])), logits(clip, compose(parts[:2])))
    with pytest.raises(ValueError, match="the parts are 'a', 'b', 'c'"):
        compose(parts, remove=["d"])


def test_a_part_without_statistics_composes(clip, parts, tmp_path):
    clip.train(tmp_path, rows(["lamp", "owl"]), class_statistics=False)
    composite = compose([parts[0], tmp_path])
    full, prompt = (logits(clip, composite, composite.classes, prompt_only=flag) for flag in (False, True))
    torch.testing.assert_close(full[:, 2:], prompt[:, 2:], atol=1e-4, rtol=0)
    assert full[:2, :2].argmax(1).tolist() == [0, 1]


def test_add_weighted_adapter_is_the_same_algebra(clip, parts):
    model = PeftModel.from_pretrained(clip.model(), parts[0], "first")
    model.load_adapter(parts[1], "second")
    model.add_weighted_adapter(["first", "second"], [0.2, 0.8], "both")
    model.set_adapter("both")
    torch.testing.assert_close(logits(clip, active_model(model).snapshot()), logits(clip, compose(parts[:2], [1, 4])))


def test_a_composite_trains_further(clip, parts, tmp_path):
    composite = compose(parts[:2])
    clip.train(tmp_path, rows(["lamp", "owl"]), model=attach(composite, clip.model(), trainable=True))
    further = Adapter.load(tmp_path)
    assert not torch.allclose(context(clip, further), context(clip, composite), atol=1e-3)
    assert classifier_of(clip, further).predict(IMAGES) == list(COLORS)


def test_prompts_compose_one_by_one(clip, tmp_path):
    contexts = [context_of(clip.train(tmp_path / str(seed), seed=seed, num_prompts=3).model) for seed in (1, 2)]
    torch.testing.assert_close(context(clip, compose([tmp_path / "1", tmp_path / "2"])), sum(contexts)[0] / 2)


def test_a_composite_is_no_larger_than_its_parts(parts, tmp_path):
    def size(folder):
        return sum(path.stat().st_size for path in (tmp_path / folder).iterdir())

    compose(parts).save_pretrained(tmp_path / "all")
    assert size("all") <= sum(map(size, parts))


@pytest.mark.parametrize(
    "setting", [{"num_virtual_tokens": 2}, {"class_position": "front"}, {"vocab_energy": 0.9}, {"prefix_text": "the"}]
)
def test_a_part_that_does_not_fit_is_named_with_its_field(clip, parts, tmp_path, setting):
    clip.train(tmp_path / "odd", **setting)
    with pytest.raises(ValueError, match=f"'odd' does not fit 'a': its {next(iter(setting))}"):
        compose([parts[0], tmp_path / "odd"])


def test_a_part_for_another_base_model_is_named(other_clip, parts, tmp_path):
    other_clip.train(tmp_path / "odd")
    with pytest.raises(ValueError, match="'odd' does not fit 'a': its base model"):
        compose([parts[0], tmp_path / "odd"])


@pytest.mark.parametrize(
    ("weights", "message"),
    [([1], "1 weights for 2"), ([1, -1], "'b' is -1"), ([float("nan"), 1], "'a' is nan"), ([0, 0], "all zero")],
)
def test_bad_weights_are_named(parts, weights, message):
    with pytest.raises(ValueError, match=message):
        compose(parts[:2], weights)


def test_a_pairs_log_probability_is_the_sum_of_its_views(clip, parts, cli, tmp_path):
    shades = [
        {"image": picture(name, seed), "label": shade}
        for name, shade in [("boat", "light"), ("lamp", "dark")]
        for seed in range(4)
    ]
    clip.train(tmp_path / "shade", shades, view="shade")
    compose([tmp_path / "shade", parts[0]], pair_template="{shade} coloured {label}").save_pretrained(tmp_path / "both")
    both, shade, thing = map(PromptClassifier.from_pretrained, (tmp_path / "both", tmp_path / "shade", parts[0]))
    assert both.classes[:2] == ["dark coloured cat", "dark coloured golden_retriever"]
    for prompt_only in (False, True):
        outer = [classifier.predict_proba(IMAGES[5], prompt_only=prompt_only) for classifier in (shade, thing)]
        torch.testing.assert_close(
            both.predict_proba(IMAGES[5], prompt_only=prompt_only), torch.outer(*outer).flatten()
        )

    IMAGES[5].save(tmp_path / "a.png")
    (line,) = cli("predict", tmp_path / "both", tmp_path / "a.png", "--json").json
    assert {view: answer["label"] for view, answer in line["views"].items()} == {
        "shade": shade.predict(IMAGES[5]),
        "label": thing.predict(IMAGES[5]),
    }


def test_replay_fits_one_plain_context_even_from_contexts_of_different_lengths(clip, tmp_path):
    clip.train(first := tmp_path / "a", rows(["cat", "golden_retriever"]), frozen_pull=0)
    clip.train(second := tmp_path / "b", rows(["lamp", "owl"]), frozen_pull=0, num_virtual_tokens=2)
    replayed = compose([first, second], method="replay")
    assert {name: len(tensor) for name, tensor in replayed.written()[1].items()} == {"empl_context": 1}

    def loss(adapter):
        scores = logits(clip, adapter, replayed.classes, prompt_only=True)[[0, 1, 4, 5]]
        return torch.nn.functional.cross_entropy(scores, torch.arange(4))

    assert loss(replayed) < 0.6 * loss(Adapter.load(first))


@pytest.mark.parametrize("dataset", [None, rows(start=20)], ids=["replay", "labelled"])
def test_automatic_weights_prefer_the_part_that_learned(clip, tmp_path, dataset):
    clip.train(tmp_path / "good", max_steps=30)
    clip.train(tmp_path / "poor", rows(start=4), max_steps=1, learning_rate=1e-6)
    good, poor = compose([tmp_path / "good", tmp_path / "poor"], "auto", dataset=dataset).config.parts
    assert good["weight"] > 0.7
    assert good["weight"] + poor["weight"] == pytest.approx(1)


def test_replay_names_the_part_without_statistics(clip, parts, tmp_path):
    clip.train(tmp_path / "bare", class_statistics=False)
    with pytest.raises(ValueError, match="'bare' lacks the class statistics"):
        compose([parts[0], tmp_path / "bare"], method="replay")


def test_no_setting_depends_on_the_order(clip, tmp_path):
    clip.train(
        tmp_path / "a",
        rows(["cat", "owl"]),
        learner="proda",
        prediction_samples=2,
        unseen_words=["ox", "eel"],
        num_unseen=1,
    )
    clip.train(tmp_path / "b", rows(["boat", "lamp"]), view="label", chain_steps=5, excluded_words=["fox"])
    forward, backward = (compose([tmp_path / name for name in order]) for order in ("ab", "ba"))
    assert {**forward.config.to_dict(), "parts": None} == {**backward.config.to_dict(), "parts": None}
    torch.testing.assert_close(logits(clip, forward, samples=2), logits(clip, backward, samples=2), atol=1e-3, rtol=0)


@pytest.fixture(scope="module")
def outfits(clip, tmp_path_factory):
    """Three views, of which two share their names."""
    root = tmp_path_factory.mktemp("outfits")
    views = {"top": ["red", "blue"], "bottom": ["blue", "red"], "size": ["big", "small"]}
    for view, labels in views.items():
        data = [
            {"image": picture(kind, seed), "label": label}
            for kind, label in zip(["cat", "owl"], labels, strict=True)
            for seed in range(4)
        ]
        clip.train(root / view, data, view=view, max_steps=1)
    return compose([root / view for view in views], pair_template="{size} {top} over {bottom}")


def test_views_that_share_names_are_told_apart(clip, outfits):
    classifier, image = classifier_of(clip, outfits), picture("cat", 99)
    assert classifier.predict(image) == "big red over blue"
    assert [classifier.predict(image, view=view) for view in ("top", "bottom")] == ["red", "blue"]
    by_tokens = classifier.model(**clip.inputs(["big blue over red", "big red over blue"], ["cat"])).logits_per_image
    assert by_tokens.softmax(1)[0, 1] > 0.9


def test_removing_one_of_three_views_leaves_a_working_product(clip, outfits):
    assert classifier_of(clip, compose([outfits], remove=["size"])).predict(picture("cat", 99)) == "red blue"


def test_evaluate_scores_every_view_in_one_call(outfits, cli, tmp_path):
    outfits.save_pretrained(tmp_path / "all")
    lines = ["image,top,bottom,size"]
    for kind, labels in {"cat": "red,blue,big", "owl": "blue,red,big"}.items():
        picture(kind, 99).save(tmp_path / f"{kind}.png")
        lines.append(f"{kind}.png,{labels}")
    (tmp_path / "test.csv").write_text("\n".join(lines))
    (figures,) = cli("evaluate", tmp_path / "all", "--dataset", tmp_path / "test.csv", "--json", "--mistakes").json
    assert {view: one["accuracy"] for view, one in figures["views"].items()} == {"top": 1, "bottom": 1, "size": 0.5}
    assert figures["mistakes"] == [
        {"image": str(tmp_path / "owl.png"), "label": "big blue over red", "predicted": "small blue over red"}
    ]


def test_training_one_view_of_a_product_leaves_the_others_statistics(clip, outfits, tmp_path):
    outfits.save_pretrained(tmp_path)
    options = {"start_from": tmp_path, "view": "size", "max_steps": 1}
    with pytest.raises(ValueError, match="the adapter has one label an image"):
        fit([{"image": image, "tags": ["big", "new"][: 1 + row % 2]} for row, image in enumerate(IMAGES)], **options)
    with pytest.warns(UserWarning, match="'size' had are dropped"):
        bare = compose([fit(rows(), class_statistics=False, **options)])
    assert [part["statistics"] is None for part in bare.config.parts] == [False, False, True, True]


def test_deep_parts_with_other_words_before_the_name_are_refused(clip):
    usual = fit(rows(NAMES[:2]), model=clip.folder, max_steps=0)
    other = fit(rows(NAMES[2:4]), model=clip.folder, max_steps=0, init_text="a map of")
    with pytest.raises(ValueError, match="`init_text` or `prefix_text` differs"):
        compose([usual, other])
    saved_so = compose([usual]).with_parts([*compose([usual]).parts, *compose([other]).parts])
    assert classifier_of(clip, compose([saved_so])).predict(IMAGES[:4]) == NAMES[:4]


def test_a_products_pairs_keep_their_statistics_beside_another_name(clip):
    views = [fit(rows(NAMES[n : n + 2]), model=clip.folder, max_steps=0, view=view) for n, view in ((0, "a"), (2, "b"))]
    product = classifier_of(clip, compose(views))
    alone, beside = (product.predict_proba(IMAGES, [*product.classes, *more]) for more in ([], ["something else"]))
    torch.testing.assert_close(beside[:, :4] / beside[:, :4].sum(1, keepdim=True), alone)
    assert (beside[:, 4] > 0).all()
