"""What `add`, `fit` and the Trainer make of data that crosses what an adapter has."""

import pytest
import torch
from tiny import context_of, picture

from peft_empl import Adapter, add, compose, fit

KINDS = {"cat": ("cat", "yes"), "owl": ("cat", "no"), "boat": ("dog", "yes"), "lamp": ("dog", "no")}


def shop(**names):
    return [
        {"image": picture(kind, n), "left": names.get(left, left), "right": names.get(right, right)}
        for kind, (left, right) in KINDS.items()
        for n in range(2)
    ]


def labelled(*triples):
    return [{"image": picture(kind, seed), "label": label} for kind, seed, label in triples]


@pytest.fixture(params=["add", "fit"])
def learn(request):
    if request.param == "add":
        return add
    return lambda adapter, data, **options: fit(data, start_from=adapter, max_steps=0, **options)


@pytest.mark.parametrize("names", [{}, {"cat": "yes", "dog": "no"}], ids=["other classes", "the same classes"])
def test_another_column_does_not_replace_the_labels(clip, learn, names):
    left = add(clip.folder, shop(**names), label_column="left")
    assert isinstance(left, Adapter)
    with pytest.raises(ValueError, match="column 'left', which those of 'right' would replace"):
        learn(left, shop(**names), label_column="right")


def test_a_folder_may_correct_the_labels_of_a_column(clip):
    corrected = add(add(clip.folder, shop(), label_column="left"), labelled(("cat", 0, "lynx")))
    assert dict(zip(corrected.classes, corrected.counts("label").tolist(), strict=True)) == {
        "cat": 3,
        "dog": 4,
        "lynx": 1,
    }


@pytest.mark.parametrize(
    ("column", "view", "expected"), [("left", None, "left"), ("label", None, "left"), ("left", "pet", "pet")]
)
def test_a_second_column_joins_the_first(clip, column, view, expected):
    data = [{"image": row["image"], column: row["left"]} for row in shop()]
    first = fit(data, model=clip.folder, max_steps=0, **({"view": view} if view else {}))
    both = fit(shop(), start_from=first, max_steps=0, label_column=["left", "right"])
    assert both.views == {expected: ["cat", "dog"], "right": ["no", "yes"]}


def test_a_new_tag_needs_an_image_without_it(clip, learn):
    tags = add(clip.folder, [{"image": row["image"], "tags": [row["left"], row["right"]]} for row in shop()])
    with pytest.raises(ValueError, match="Every image has the new tag 'eel'"):
        learn(tags, labelled(("AnnualCrop", 0, "eel"), ("AnnualCrop", 1, "eel")))


def test_pairs_that_spell_alike_are_refused_until_a_template_parts_them(clip):
    data = shop(cat="light", dog="light blue", yes="blue jeans", no="Jeans")
    options = {"model": clip.folder, "max_steps": 0}
    with pytest.raises(ValueError, match=r"--pair_template '\{left\} with \{right\}'"):
        fit(data, label_column=["left", "right"], **options)
    with pytest.raises(ValueError, match="spell the same name"):
        compose([fit(data, label_column=view, view=view, **options) for view in ("left", "right")])
    assert len(fit(data, label_column=["left", "right"], pair_template="{left} with {right}", **options).classes) == 4


def test_a_codes_description_does_not_go_to_every_column(clip, learn):
    data, columns = shop(cat="1", dog="2", yes="1", no="0"), ["left", "right"]
    with pytest.warns(UserWarning, match="mean nothing"):
        product = fit(data, model=clip.folder, max_steps=0, label_column=columns)
    with pytest.raises(ValueError, match="'1' is a label in several columns"):
        learn(product, data, label_column=columns, descriptions={"1": "cat"})
    described = compose([learn(product, data, label_column="left", descriptions={"1": "cat"})])
    texts = {view: classes.labelled("1").wordings[0].text for view, classes in described.views.items()}
    assert texts == {"left": "cat", "right": "1"}


def test_an_image_under_two_labels_is_left_out_of_the_steps_and_the_statistics(clip):
    clean = labelled(*((name, seed, name) for name in ("cat", "owl") for seed in range(3)))
    with pytest.warns(UserWarning, match="'row 6' and 'row 7'"):
        found = fit([*clean, *labelled(("boat", 0, "cat"), ("boat", 0, "owl"))], model=clip.folder, max_steps=2)
    expected = fit(clean, model=clip.folder, max_steps=2)
    torch.testing.assert_close(context_of(found.model), context_of(expected.model))
    torch.testing.assert_close(*(one.predict_proba(picture("boat")) for one in (found, expected)))
