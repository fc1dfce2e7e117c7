"""A row with no tag is a negative, and one that is not labelled yet is left out."""

import pytest
import torch
from datasets import ClassLabel, Dataset

from peft_empl.data.labelled import LabelledImages
from peft_empl.data.sources import describe, read_training_data
from peft_empl.data.splits import ReadOptions
from peft_empl.data.words import joined_tags


def records(cells):
    return [
        {"image": f"{row}.png", **(cell if isinstance(cell, dict) else {"label": cell})}
        for row, cell in enumerate(cells)
    ]


def read(cells, **flags):
    return LabelledImages.of(records(cells), ReadOptions(**flags))


def labels(data):
    return [data.label_of(row) for row in range(len(data))]


@pytest.mark.parametrize(
    ("cells", "separator"),
    [
        ([["a", "b"], [], None], None),
        (["a;b", "", "?"], ";"),
        (["a;b", None, "-1"], ";"),
        (["['a', 'b']", "[]", "?"], None),
        ([{"a": "1", "b": "1"}, {"a": "0", "b": ""}, {"a": "?", "b": "0"}], None),
    ],
)
def test_no_tag_is_a_negative_and_a_question_mark_is_not_labelled(cells, separator):
    with pytest.warns(UserWarning, match="Left out 1 of 3 rows"):
        data = read(cells, label_separator=separator)
    assert labels(data) == [["a", "b"], []]
    assert describe({"train": data}).startswith("Read train: 2 images of 2 tags, 1 with no tag. Tags: 'a', 'b'.")


def test_a_question_mark_is_no_class():
    with pytest.warns(UserWarning, match="Left out 1 of 2 rows"):
        assert read(["a", "?"]).classes == ["a"]


def test_negatives_stay_through_every_choice_of_rows():
    data = read([["a"]] * 10 + [["b"]] * 10 + [[]] * 20)
    assert labels(data.keep(["b"])) == [[]] * 10 + [["b"]] * 10 + [[]] * 20
    assert labels(data.select(torch.arange(40) >= 10).without_empty_classes()) == [["b"]] * 10 + [[]] * 20
    assert labels(data.sample(2, seed=0)) == [["a"]] * 2 + [["b"]] * 2 + [[]] * 4
    assert [int(part.untagged.sum()) for part in data.hold_out(0.2, seed=0)] == [16, 4]


def test_as_tags():
    assert labels(read(["a", "b", ""], as_tags=True)) == [["a"], ["b"], []]
    assert labels(read([{"rust": 1}, {"rust": 0}], as_tags=True)) == [["rust"], []]
    nothing = read(["", ""], as_tags=True)
    assert nothing.labels.shape == (2, 0)
    assert labels(nothing.keep(["a"], allow_new=True)) == labels(nothing.sample(2, seed=0)) == [[], []]


@pytest.mark.parametrize("separator", "|;,")
def test_as_tags_never_takes_two_tags_for_one(separator):
    with pytest.raises(ValueError, match="--label_separator"):
        read([f"a{separator}b", "c"], as_tags=True)


def test_one_class_or_one_tag_is_data():
    assert labels(read_training_data(records(["a", "a"]), ReadOptions()).train) == ["a", "a"]
    assert labels(read_training_data(records([["a"], []]), ReadOptions()).train) == [["a"], []]


def test_a_test_split_has_tags_if_the_training_split_has():
    train, test = ([{"a": a, "b": b} for a, b in flags] for flags in ([(1, 1), (0, 1)], [(1, 0), (0, 0)]))
    assert labels(read_training_data({"train": records(train), "test": records(test)}, ReadOptions()).test) == [
        ["a"],
        [],
    ]


@pytest.mark.parametrize(
    "cells", [["a|b", "c"], ["a; b", "c"], ["a", "b", "a,b"], ["a", "b", "a/b"], ["a", "b", "a+b"]]
)
def test_tags_are_never_trained_as_one_class_unless_asked(cells):
    with pytest.raises(ValueError, match=r"may be several tags.*--label_separator"):
        read(cells)
    assert labels(read(cells, label_separator="")) == cells


@pytest.mark.filterwarnings("error")
def test_names_that_only_look_like_tags_stay_whole():
    names = ["tench, Tinca tinca", "AC/DC", "C++", "hot dog", "dog"]
    assert labels(read(names)) == names
    assert labels(read([{"image": "AC%7CDC/1.png", "label": "AC|DC"}])) == ["AC|DC"]
    assert labels(read([{"label": "AC|DC", "score": "0.9"}])) == ["AC|DC"]


def test_words_that_may_be_tags_get_a_warning():
    with pytest.warns(UserWarning, match="'orange juice'.*--label_separator ' '"):
        read(["orange", "juice", "orange juice"])


@pytest.mark.parametrize("tags", [["cat", "owl"], ["AC|DC", "é"], ["|"], ['["a"', '"b"]'], []])
def test_the_tags_of_an_answer_read_back(tags):
    answers = [{"label": "cat", "score": "0.9", "labels": joined_tags(row)} for row in (tags, ["cat"])]
    assert sorted(labels(read(answers))[0]) == sorted(tags)
    assert joined_tags(["cat", "owl"]) == "cat|owl"


def test_the_column_tags_is_found_unless_another_holds_classes():
    assert labels(read([{"Remarks": "ok", "Tags": "a|b"}], label_separator="|")) == [["a", "b"]]
    assert labels(read([{"tags": "a|b", "class": "c"}])) == ["c"]
    rows = Dataset.from_list(records([{"tags": "a|b", "breed": 0}])).cast_column("breed", ClassLabel(names=["pug"]))
    assert labels(LabelledImages.of(rows)) == ["pug"]
