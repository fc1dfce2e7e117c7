"""A review's decisions, as the reader takes them from a table."""

import pytest
from datasets import Dataset
from tiny import write_folder

from peft_empl.data.decisions import readable_id
from peft_empl.data.sources import read_training_data, read_training_rows
from peft_empl.data.splits import ReadOptions
from peft_empl.data.unlabelled import read_pool


@pytest.fixture
def table(tmp_path):
    write_folder(tmp_path, ["cat", "owl"])

    def written(*lines, header="image,animal,empl_review"):
        (tmp_path / "t.csv").write_text("\n".join([header, *lines]))
        return tmp_path / "t.csv"

    return written


def test_decisions_typed_by_hand(table, tmp_path):
    lines = ["owl/0.png,owl,Dropped", "gone.png,owl,dropped", "cat/0.png,cat,confirmed; duplicate;"]
    path = table(*lines, "cat/1.png,cat,confirmed: Animal", "cat/2.png,cat,confirmed:size")
    data = read_training_rows(path, ReadOptions())
    assert (data.classes, data.positions.tolist()) == (["cat"], [2, 3, 4])
    assert data.dropped == {readable_id(tmp_path / "owl/0.png")}
    assert [data.is_confirmed(row) for row in range(3)] == [True, True, False]
    assert [data.is_kept_duplicate(row) for row in range(3)] == [True, False, False]


def test_a_dropped_row_is_not_tested_on_or_pooled(table, tmp_path):
    lines = ["cat/0.png,cat,train,", "owl/0.png,owl,train,", "cat/1.png,cat,test,dropped", "owl/1.png,owl,test,"]
    data = read_training_data(table(*lines, header="image,label,split,empl_review"), ReadOptions())
    assert list(data.test.images) == [str(tmp_path / "owl/1.png")]
    assert data.train.dropped == {readable_id(tmp_path / "cat/1.png")}
    assert read_training_rows(tmp_path / "t.csv", ReadOptions()).dropped == data.train.dropped
    assert list(read_pool(Dataset.from_dict({"image": ["a.png", "b.png"], "empl_review": ["dropped", None]}))) == [
        "b.png"
    ]


@pytest.mark.parametrize(
    ("cell", "error"), [("droped", "holds 'droped'; it takes"), ("dropped", "Every row is dropped")]
)
def test_a_word_that_is_no_decision_or_no_row_left_is_an_error(table, cell, error):
    with pytest.raises(ValueError, match=error):
        read_training_rows(table(f"cat/0.png,cat,{cell}"), ReadOptions())


def test_a_mistake_in_the_test_split_stops_the_run(table):
    path = table("cat/0.png,cat,train,", "owl/1.png,owl|cat,test,", header="image,label,split,empl_review")
    with pytest.raises(ValueError, match="may be several tags"):
        read_training_data(path, ReadOptions())
