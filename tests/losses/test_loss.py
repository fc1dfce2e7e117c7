"""`model(..., labels=).loss`, against losses written out on the stock model."""

import pytest
import torch
import torch.nn.functional as F
from tiny import context_of, projector_of

from peft_empl.backbones.loading import tokenize
from peft_empl.losses.step import bundled_nouns
from peft_empl.tuner.live import active_model

WORDS = ["cat", "dog", "boat"]
LABELS = torch.tensor([0, 2, 1])
COOP = {"empl_weight": 0, "num_unseen": 0}


def terms(base, model, labels=LABELS, words=WORDS):
    torch.manual_seed(0)
    return model(**base.inputs(words), labels=labels, loss_only=True)


def hard_logits(base, words, template="a photo of a {}"):
    return base.model()(**base.inputs([template.format(word) for word in words])).logits_per_image


def drawn_words(base, model, classes):
    names = active_model(model).unseen_candidates(active_model(model).class_names(classes))
    return {base.processor.tokenizer.decode(name).strip() for name in names}


def test_coop_is_cross_entropy(base):
    torch.testing.assert_close(
        terms(base, base.adapted(**COOP))["loss"], F.cross_entropy(hard_logits(base, WORDS), LABELS)
    )


def test_unseen_names_join_the_softmax(base):
    model = base.adapted(empl_weight=0, num_unseen=2, unseen_words=["lamp", "cat", "owl"])
    expected = F.cross_entropy(hard_logits(base, [*WORDS, "lamp", "owl"]), LABELS)
    torch.testing.assert_close(terms(base, model)["loss"], expected)


def test_the_energy_is_subtracted_with_its_weight(base):
    settings = {"num_unseen": 2, "unseen_words": ["lamp", "owl"], "chain_step_size": 0, "chain_noise": 0}
    logits = hard_logits(base, [*WORDS, "lamp", "owl"])
    energy = logits.softmax(1)[:, 3:].sum(1).log().mean()
    loss = terms(base, base.adapted(empl_weight=0.5, **settings))["loss"]
    torch.testing.assert_close(loss, F.cross_entropy(logits, LABELS) - 0.5 * energy)


def test_the_anchor_loss_is_toward_the_frozen_features_of_trained_and_unseen_names(base):
    model, words = base.attentive(empl_weight=0, num_unseen=2, unseen_words=["lamp", "owl"]), [*WORDS, "lamp", "owl"]
    context_of(model).data += torch.randn_like(context_of(model))
    tuned = model(**base.inputs(words)).text_embeds
    with model.disable_adapter():
        frozen = model(**base.inputs([f"a photo of a {word}" for word in words])).text_embeds
    found, distance = terms(base, model), 1 - F.cosine_similarity(tuned, frozen).mean()
    assert distance > 1e-3
    torch.testing.assert_close(found["loss"], found["task"] + 2 * distance)


@pytest.mark.parametrize(("settings", "pulled"), [({}, True), (COOP, False), ({**COOP, "frozen_pull": 2}, True)])
def test_without_empl_there_is_no_anchor_loss_unless_asked(clip, settings, pulled):
    assert ("pull" in terms(clip, clip.adapted(**settings))) == pulled


def test_the_chain_descends_the_energy(base):
    still, moving = (terms(base, base.adapted(chain_step_size=size))["energy"] for size in (0, 0.2))
    assert moving < still - 0.05


@pytest.mark.parametrize("settings", [{}, COOP, {"learner": "proda", "num_prompts": 4, "class_position": "mixed"}])
@pytest.mark.parametrize("seed", range(3))
def test_a_plain_loop_learns(base, settings, seed):
    model, inputs = base.attentive(**settings), base.inputs(WORDS)
    optimizer, before = torch.optim.Adam([context_of(model)], 0.05), terms(base, model)["task"]
    torch.manual_seed(seed)
    for _ in range(30):
        optimizer.zero_grad()
        model(**inputs, labels=LABELS).loss.backward()
        optimizer.step()
    assert terms(base, model)["task"] < 0.8 * before


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_validation_loop_gets_the_loss_without_gradients(base, mode):
    model = base.adapted(vocab_energy=0.9)
    with mode():
        quiet = terms(base, model)["loss"]
    torch.testing.assert_close(quiet, terms(base, model)["loss"])


def test_proda_adds_a_tenth_of_the_orthogonality(clip):
    found = terms(clip, clip.adapted(learner="proda", num_prompts=8, init_text=None, **COOP))
    assert 0 < found["orthogonality"] <= 1
    torch.testing.assert_close(found["loss"].detach(), found["task"] + 0.1 * found["orthogonality"])


def test_mixed_positions_are_a_quarter_a_quarter_and_a_half(clip):
    model = active_model(clip.adapted(num_prompts=32, num_virtual_tokens=16, class_position="mixed"))
    ids, *_ = model.context().frame(model.text, [(5,)])
    assert (ids == 5).nonzero()[:, 1].tolist() == [1] * 8 + [9] * 8 + [17] * 16


def test_a_step_trains_a_few_of_128_prompts(clip):
    model = clip.adapted(num_prompts=128, learner="proda")
    terms(clip, model)["loss"].backward()
    assert (context_of(model).grad[0].abs().sum((1, 2)) > 0).sum() == 4


def test_a_step_takes_a_subset_of_the_classes_and_their_images(base):
    words = ["cat", "lamp", "dog", "owl", "boat"]
    loss = terms(base, base.adapted(classes_per_step=3, **COOP), torch.tensor([0, 4, 2]), words)["loss"]
    torch.testing.assert_close(loss, F.cross_entropy(hard_logits(base, WORDS), LABELS))


def test_a_matrix_of_labels_selects_the_ranking_loss(base):
    scores = hard_logits(base, WORDS)
    pairs = [(i, j) for i in range(3) for j in range(3) if i != j]
    of_labels = torch.stack([F.relu(1 + scores[i, i] - scores[i, j]) for i, j in pairs]).mean()
    of_images = torch.stack([F.relu(1 + scores[i, i] - scores[j, i]) for i, j in pairs]).mean()
    torch.testing.assert_close(terms(base, base.adapted(**COOP), 1 - torch.eye(3))["loss"], of_labels + of_images)


def test_the_class_agnostic_regulariser_leaves_out_the_classes(base):
    words = ["food", "cat", "place", "plant"]
    model = base.adapted(regularizer="class_agnostic", regularizer_words=words, regularizer_weight=2, init_text="a")
    tokens = tokenize(base.processor.tokenizer, ["i"])[0][-context_of(model).shape[2] :]
    context_of(model).data[0, 0] = active_model(model).layer.weight[list(tokens)]
    support = ["food", "place", "plant"]
    prompted = model(**base.inputs(support)).logits_per_image
    found = terms(base, model)
    torch.testing.assert_close(
        found["regularizer"], F.cross_entropy(prompted, hard_logits(base, support, "a {}").argmax(1))
    )
    weight = active_model(model).config.empl_weight
    others = found["task"] - weight * found["energy"] + 2 * found["pull"]
    torch.testing.assert_close(found["loss"], others + 2 * found["regularizer"])


def test_the_multi_view_regulariser_pairs_each_image_with_its_own_class(base):
    settings = {"view": "thing", "pair_template": "{age} looking {thing}", "regularizer_words": ["young", "old"]}
    model = base.attentive(regularizer="multi_view", **settings)
    context_of(model).data += torch.randn(context_of(model).shape, generator=torch.Generator().manual_seed(0))

    def own_pairs(template):
        pairs = [[template.format(f"{age} looking {WORDS[y]}") for age in ("young", "old")] for y in LABELS]
        return torch.stack([model(**base.inputs(texts)).logits_per_image[i] for i, texts in enumerate(pairs)])

    prompted = own_pairs("{}")
    with model.disable_adapter():
        frozen = own_pairs("a photo of a {}")
    expected = F.cross_entropy(prompted, frozen.argmax(1))
    assert abs(expected - F.cross_entropy(frozen, frozen.argmax(1))) > 0.01
    torch.testing.assert_close(terms(base, model)["regularizer"], expected)


def test_dropout_acts_in_training_only(clip):
    model = clip.adapted(context_dropout=0.3, **COOP)
    output = model(**clip.inputs(WORDS), labels=LABELS)
    output.loss.backward()
    assert 0.2 < (context_of(model).grad == 0).float().mean() < 0.4
    torch.testing.assert_close(output.logits_per_image, hard_logits(clip, WORDS))


def test_the_projector_keeps_the_gradient_in_the_vocabularys_subspace(clip):
    model = clip.adapted(vocab_energy=0.5)
    terms(clip, model)["loss"].backward()
    gradient, projector = context_of(model).grad, projector_of(model)
    assert projector.trace() < 16
    torch.testing.assert_close(gradient @ projector, gradient)


def test_float16_gives_a_finite_loss_and_gradient(base):
    model = base.adapted(torch.float16, chain_steps=25)
    model.get_base_model().logit_scale.data.fill_(4.76)
    loss = terms(base, model)["loss"]
    loss.backward()
    assert loss.dtype == torch.float32
    assert context_of(model).grad.isfinite().all()


@pytest.mark.parametrize(
    ("labels", "message"),
    [([0, 1, 3], "Label 3 is out of range"), ([0, -1, 1], "Label -1"), ([0, 1], "3 class indices")],
)
def test_bad_labels_are_named(clip, labels, message):
    with pytest.raises(ValueError, match=message):
        terms(clip, clip.adapted(), torch.tensor(labels))


def test_the_bundled_list_has_a_thousand_nouns():
    assert len(set(bundled_nouns())) == len(bundled_nouns()) >= 1000


def test_unseen_names_never_hold_a_class_or_an_excluded_word(clip):
    words = ["cat", "wildcat", "cat food", "lake", "river bank", "owl", "lamp"]
    model = clip.adapted(unseen_words=words, excluded_words=["River"], num_unseen=1)
    assert drawn_words(clip, model, ["cat", "sea or lake"]) == {"owl", "lamp"}
