"""A class's texts, from a mapping or a file."""

import runpy
import sys

import pytest

from peft_empl.data.descriptions import read_descriptions, texts_by_label

EXPECTED = {"007": ["a spy, in a suit"], "2": ["t-shirt", "tee"]}


def test_a_mapping():
    assert read_descriptions({"007": "a spy, in a suit ", 2: ("t-shirt", "tee")}) == EXPECTED


@pytest.mark.parametrize("blank", ["", " ", None, float("nan"), [], [""]])
def test_a_blank_text_is_no_description(blank):
    assert read_descriptions({"cat": ["tabby", ""], "dog": blank}) == {"cat": ["tabby"]}
    assert list(texts_by_label({"cat": "tabby", "dog": blank})) == ["cat", "dog"]


def test_a_mapping_needs_no_datasets(monkeypatch):
    monkeypatch.delattr("peft_empl.data")
    for name in [name for name in sys.modules if name.startswith("peft_empl.data")]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.setitem(sys.modules, "datasets", None)
    assert runpy.run_module("peft_empl.data.descriptions")["read_descriptions"]({1: "a"}) == {"1": ["a"]}


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("d.json", '\ufeff{"007": "a spy, in a suit", "2": ["t-shirt", "tee"]}'),
        ("d.json", '[{"label": "007", "text": "a spy, in a suit"}, {"label": 2, "text": ["t-shirt", "tee"]}]'),
        ("d.csv", 'label,text\n007,"a spy, in a suit"\n2,t-shirt\n2,tee\n2,\n3,\n'),
        ("d.csv", "My classes, all\r\n\r\nText;Label\r\na spy, in a suit;007\r\nt-shirt;2\r\n;\r\ntee;2\r\n"),
    ],
)
def test_a_file(tmp_path, name, text):
    (tmp_path / name).write_bytes(text.encode())
    assert read_descriptions(tmp_path / name) == EXPECTED


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("d.csv", "label,words\na,b", "needs one column 'label' and one 'text'"),
        ("d.csv", "label,text\na,a spy, in a suit", "Expected 2 fields in row 2"),
        ("d.csv", "label,text\n,spy", "needs a label"),
        ("d.json", '{"a": 3}', "description of 'a' must be a text"),
        ("d.json", '{"a": ', "Cannot read the descriptions"),
    ],
)
def test_bad_input_names_its_cause(tmp_path, name, text, message):
    (tmp_path / name).write_text(text)
    with pytest.raises(ValueError, match=message):
        read_descriptions(tmp_path / name)


def test_a_label_is_tidied_as_in_a_dataset():
    assert read_descriptions({"sea\xa0lion\u200b": "a seal"}) == {"sea lion": ["a seal"]}
