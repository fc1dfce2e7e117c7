"""A class's texts apart from its label, and several columns of labels."""

import csv

import pytest
import torch
import torch.nn.functional as F
from tiny import picture

from peft_empl import PromptClassifier, add, check, compose, edit, fit
from peft_empl.data.features import ImageEncoder
from peft_empl.prompts.names import is_code

WORDS = {"SKU-1": "boat", "SKU-2": "cat", "SKU-3": "owl"}
ASKED = [picture(kind, 99) for kind in ("cat", "lamp")]


def labelled(labels, count=2):
    return [{"image": picture(kind, n), "label": label} for label, kind in labels.items() for n in range(count)]


def scores(adapter, classes=None):
    return PromptClassifier.from_pretrained(adapter).predict_proba(ASKED, classes)


@pytest.mark.parametrize("flags", [{"max_steps": 0}, {"max_steps": 3}, {"max_steps": 3, "preset": "coop"}])
def test_codes_with_descriptions_score_as_the_words_do(base, tmp_path, flags):
    words = fit(labelled({kind: kind for kind in WORDS.values()}), model=base.folder, **flags)
    fit(labelled(WORDS), model=base.folder, descriptions=WORDS, output_dir=tmp_path, **flags)
    torch.testing.assert_close(scores(tmp_path), words.predict_proba(ASKED), atol=1e-5, rtol=0)
    assert "| SKU-2 | cat |" in (tmp_path / "README.md").read_text()
    model = PromptClassifier.from_pretrained(tmp_path).model
    by_tokens = model(**base.inputs(list(WORDS), ["cat", "lamp"])).logits_per_image.softmax(1)
    torch.testing.assert_close(by_tokens, words.predict_proba(ASKED), atol=1e-4, rtol=0)


def test_a_mapping_of_classes_is_read_and_several_texts_are_averaged(base):
    classifier = PromptClassifier.from_pretrained(base.folder)
    texts = classifier.embed_text(["sneaker", "bag", "hat"])
    features = torch.stack([texts[0], F.normalize(texts[1:].mean(0), dim=0)])
    expected = (classifier.model.logit_scale.exp() * classifier.embed(ASKED) @ features.T).softmax(1)
    classes = {"SKU-1": "sneaker", "other": ["bag", "hat"]}
    torch.testing.assert_close(classifier.predict_proba(ASKED, classes), expected)
    assert {one["label"] for one in classifier(ASKED[0], classes, samples=2)} == set(classes)


def test_a_label_that_cannot_be_read_serves_under_a_description(siglip):
    labels = {"猫": "cat", "船": "boat"}
    classifier = fit(
        labelled(labels), model=siglip.folder, descriptions={**labels, "猫": ["cat", "kitten"]}, max_steps=2
    )
    assert classifier.predict([picture("cat", 99), picture("boat", 99)]) == list(labels)


def test_describing_later_gives_the_words_their_say(clip):
    numbers = dict(zip("123", WORDS.values(), strict=True))
    with pytest.warns(UserWarning, match="--descriptions"):
        codes = fit(labelled(numbers, 1), model=clip.folder, max_steps=0)
    for described in (edit(codes, describe=numbers), add(codes, descriptions=numbers)):
        assert described.recipes["label"].prompt_weight == pytest.approx(0.6)  # the prior's
        torch.testing.assert_close(
            PromptClassifier.from_pretrained(described).embed_text(list(numbers)),
            codes.embed_text(list(numbers.values())),
        )


def test_a_composite_unites_the_texts_of_a_label(clip):
    first = add(clip.folder, labelled(WORDS), descriptions=WORDS)
    second = add(clip.folder, names=["SKU-2", "SKU-3"], descriptions={"SKU-2": "kitten"})
    texts = {name.label: [one.text for one in name.wordings] for name in compose([first, second]).views["label"].names}
    assert texts == {"SKU-1": ["boat"], "SKU-2": ["cat", "kitten"], "SKU-3": ["owl"]}


def test_a_description_of_no_class_is_named(clip):
    with pytest.warns(UserWarning, match="of no class.*'SKU-9'"):
        add(clip.folder, labelled(WORDS), descriptions={**WORDS, "SKU-9": "hat"})


def test_renaming_to_a_code_moves_no_score(parts):
    torch.testing.assert_close(scores(edit(parts[0], rename={"cat": "SKU-2210"})), scores(parts[0]))
    assert edit(parts[0], rename={"cat": "kitten"}).views["label"].names[0].wordings[0].text == "kitten"


def test_what_a_code_is():
    labels = ["SKU-2210", "n01440764", "7", "class_3", "XKB", "cat", "speed limit 30", "Boeing 747", "CAT", "猫"]
    assert [label for label in labels if is_code(label)] == labels[:5]


@pytest.fixture
def catalogue(tmp_path):
    kinds = {"cat": ("red", "hat"), "owl": ("red", "bag"), "boat": ("blue", "hat"), "lamp": ("blue", "bag")}
    lines = [["image", "colour", "type"]]
    for kind, labels in kinds.items():
        for seed in range(5):
            picture(kind, seed).save(tmp_path / f"{kind}{seed}.png")
            lines.append([f"{kind}{seed}.png", *labels])
    lines[1][1] = lines[7][2] = ""
    with open(tmp_path / "shop.csv", "w", newline="") as file:
        csv.writer(file).writerows(lines)
    return tmp_path / "shop.csv"


@pytest.mark.usefixtures("empty_cache")
def test_several_columns_are_one_command_that_encodes_once(clip, cli, catalogue, tmp_path, monkeypatch):
    encoded, encode = [], ImageEncoder.encode_pixels
    monkeypatch.setattr(
        ImageEncoder, "encode_pixels", lambda self, pixels: encoded.extend(pixels) or encode(self, pixels)
    )
    flags = ["--model", clip.folder, "--max_steps", 2, "--output_dir", tmp_path / "out"]
    outcome = cli("train", "--dataset", catalogue, "--label_column", "colour", "--label_column", "type", *flags)
    assert (outcome.code, len(encoded)) == (0, 20)
    both = PromptClassifier.from_pretrained(tmp_path / "out")
    assert both.predict(picture("boat", 99)) == "blue hat"
    assert "| view | colour and type |" in (tmp_path / "out" / "README.md").read_text()
    alone = fit(catalogue, model=clip.folder, label_column="type", max_steps=2)
    torch.testing.assert_close(both.predict_proba(ASKED, view="type"), alone.predict_proba(ASKED))

    assert add(tmp_path / "out", catalogue).counts("colour").sum() == 19
    found = check(catalogue, model=clip.folder, label_column=["colour", "type"])["views"]
    assert {view: list(one["recall"]) for view, one in found.items()} == both.views


def test_every_column_sets_the_same_rows_aside(clip, catalogue):
    adapter = compose([fit(catalogue, model=clip.folder, label_column=["colour", "type"], holdout=0.3, max_steps=0)])
    colour, kind = (set(images.ids.tolist()) for images in adapter.images)
    assert len(colour ^ kind) <= 2 < 20 - len(colour | kind)


def test_two_columns_under_one_view_get_a_warning(clip, catalogue):
    parts = [fit(catalogue, model=clip.folder, label_column=name, max_steps=0) for name in ("colour", "type")]
    with pytest.warns(UserWarning, match="'colour', 'type' and share no class.*--view"):
        compose(parts)
