"""Tags, on pictures whose red, green and blue are each on or off."""

import itertools

import numpy as np
import pytest
import torch
from PIL.Image import fromarray
from sklearn.linear_model import Ridge
from sklearn.metrics import f1_score

from peft_empl import PromptClassifier, add, check, compose, edit, fit
from peft_empl.backbones.layers import POOLED
from peft_empl.classifier.classifier import model_and_encoder
from peft_empl.heads.head import NameFeatures
from peft_empl.heads.tags import fit_tag_weights

TAGS = ["blue", "green", "red"]
SETS = [list(tags) for count in range(4) for tags in itertools.combinations(TAGS, count)]


def painted(tags, seed):
    colour = [200 if tag in tags else 50 for tag in TAGS]
    return fromarray(
        (np.random.RandomState([seed, *colour]).normal(colour, 30, (16, 16, 3))).clip(0, 255).astype("uint8")
    )


def tagged(seeds, only=TAGS):
    return [{"image": painted(tags, n), "labels": [tag for tag in tags if tag in only]} for n in seeds for tags in SETS]


def answers(adapter):
    return [
        sorted(tags) for tags in PromptClassifier.from_pretrained(adapter).predict([painted(one, 99) for one in SETS])
    ]


def regression(adapter):
    return adapter.model_of("label").weight[[adapter.classes.index(tag) for tag in TAGS]]


@pytest.fixture(scope="module")
def quick(clip):
    return lambda data: add(clip.folder, data)


@pytest.fixture(scope="module")
def joint(quick):
    return quick(tagged(range(4)))


@pytest.mark.parametrize("steps", [0, 5])
def test_an_image_gets_its_tags_or_none(clip, steps, tmp_path):
    fit(tagged(range(4)), model=clip.folder, max_steps=steps, output_dir=tmp_path)
    assert answers(tmp_path) == SETS


def test_the_regression_is_scikit_learns(joint):
    (model, encoder), data = model_and_encoder(PromptClassifier.from_pretrained(joint)), tagged(range(4))
    x = model.layers.scaled(torch.cat(list(encoder.encode([row["image"] for row in data]))), 24)
    expected = Ridge(alpha=0.3).fit(x.double(), [[tag in row["labels"] for tag in TAGS] for row in data]).coef_
    np.testing.assert_allclose(regression(joint), expected, atol=1e-4)


def test_parts_with_half_of_the_images_or_of_the_tags_add_up(quick, joint):
    by_images = compose([quick(tagged(seeds)) for seeds in (range(2), range(2, 4))])
    by_tags = compose([quick(tagged(range(4), only)) for only in (TAGS[:1], TAGS[1:])])
    for composite in (by_images, by_tags):
        torch.testing.assert_close(regression(composite), regression(joint), atol=1e-4, rtol=0)
        assert answers(composite) == SETS


def test_images_are_no_negatives_of_a_tag_that_their_part_never_heard_of(quick):
    reds, others = quick(tagged(range(4), ["red"])), tagged(range(4, 8), TAGS[:2])
    for both in (compose([reds, quick(others)]), add(reds, others)):
        torch.testing.assert_close(regression(both)[2], reds.model_of("label").weight[0], atol=1e-4, rtol=0)
        assert answers(both) == SETS


def test_add_takes_new_images_a_new_tag_and_a_corrected_row(quick, joint):
    wrong = tagged(range(4))
    wrong[7] = {**wrong[7], "labels": ["red"]}
    histories = [
        add(quick(tagged(range(2))), tagged(range(2, 4))),
        add(quick(tagged(range(4), TAGS[:2])), tagged(range(4), ["red"])),
        add(quick(wrong), tagged(range(4))[7:8]),
        add(
            quick([{**row, "labels": ["red"]} if not row["labels"] else row for row in tagged(range(4))]),
            tagged(range(4))[::8],
        ),
    ]
    for adapter in histories:
        torch.testing.assert_close(regression(adapter), regression(joint), atol=1e-4, rtol=0)
        refitted = add(adapter, tagged(range(4)))
        assert (len(refitted.parts), refitted.recipes) == (1, joint.recipes)


def test_edit_drops_and_merges_tags_and_keeps_the_images(joint):
    dropped = edit(joint, drop=["green"])
    assert answers(dropped) == [[tag for tag in tags if tag != "green"] for tags in SETS]
    assert len(dropped.image_ids) == 32
    assert edit(joint, rename={"green": "blue"}).counts("label").tolist() == [24, 16]


def test_check_finds_a_missing_tag_and_a_wrong_one(clip):
    data = tagged(range(5))
    data[7], data[8] = {**data[7], "labels": ["blue", "green"]}, {**data[8], "labels": ["green"]}
    suspects = check(data, model=clip.folder)["suspects"][:2]
    assert sorted((one["image"], one["label"], one["suggested"]) for one in suspects) == [
        ("row 7", "red", "add"),
        ("row 8", "green", "remove"),
    ]


def test_evaluate_reports_each_tag_and_every_wrong_set(joint, cli, tmp_path):
    joint.save_pretrained(tmp_path / "out")
    truth = [[tag for tag in tags if tag != "blue"] for tags in SETS]  # this table never heard of blue
    truth[0], truth[7] = ["red"], ["green"]
    for number, tags in enumerate(SETS):
        painted(tags, 99).save(tmp_path / f"{number}.png")
    lines = [f"{number}.png,{'|'.join(tags)}" for number, tags in enumerate(truth)]
    (tmp_path / "test.csv").write_text("\n".join(["image,labels", *lines]))
    flags = ["--dataset", tmp_path / "test.csv", "--label_separator", "|", "--mistakes"]
    (figures,) = cli("evaluate", tmp_path / "out", *flags, "--json").json
    true, answered = ([[tag in tags for tag in TAGS[1:]] for tags in sets] for sets in (truth, SETS))
    assert (figures["f1"], figures["micro_f1"]) == pytest.approx(
        [f1_score(true, answered, average=one) for one in ("macro", "micro")]
    )
    assert [figures["per_class"]["red"][name] for name in ("precision", "recall")] == [0.75, 0.75]
    assert [(one["image"][-5:], one["predicted"]) for one in figures["mistakes"]] == [
        ("0.png", []),
        ("7.png", ["green", "red"]),
    ]
    assert "precision" in cli("evaluate", tmp_path / "out", *flags).out


def test_tags_are_no_view_of_a_product(clip, joint):
    with pytest.raises(ValueError, match="Tags cannot be one view"):
        compose([joint, fit(tagged(range(2)), model=clip.folder, max_steps=0, view="other")])


def test_a_tags_probability_does_not_depend_on_the_names_beside_it(joint):
    classifier, images = PromptClassifier.from_pretrained(joint), [painted(one, 99) for one in SETS]
    among_all = classifier.predict_proba(images, [*TAGS, "owl"])
    torch.testing.assert_close(classifier.predict_proba(images, ["red"]), among_all[:, 2:3])
    torch.testing.assert_close(classifier.predict_proba(images, ["owl"]), among_all[:, 3:])


def test_a_shift_of_all_an_images_logits_is_fitted_away():
    generator, names = torch.Generator().manual_seed(0), torch.eye(16)[:8] + torch.eye(16)[8]
    present = torch.rand(400, 8, generator=generator) < 0.2
    features = 0.03 * torch.randn(400, 16, generator=generator) + torch.eye(16)[15]
    features[:, :8] += 0.05 * present
    features[:, 8] *= 5  # which every name shares
    weights = fit_tag_weights(
        features, present, NameFeatures(names, names, 100.0, 0.0), POOLED, (), torch.arange(len(present))
    )[0]
    assert weights.name_level_weight == pytest.approx(-weights.name_weight, rel=0.1)
    assert weights.name_weight > 0.3
