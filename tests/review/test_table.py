"""The table that the page saves: decisions last, and nothing of the dataset is lost."""

import json
import shlex
import shutil
from pathlib import Path

import datasets
import pytest
from tiny import CLASSES, picture, rows, write_folder

from peft_empl import check
from peft_empl.data.sources import read_training_data, read_training_rows
from peft_empl.data.splits import ReadOptions

pytestmark = pytest.mark.filterwarnings("ignore:Left out", "ignore:Splits that")


def labels_in(table, **options):
    data = read_training_rows(table, ReadOptions(**options))
    return {"/".join(data.name_of(row).split("/")[-2:]): data.label_of(row) for row in range(len(data))}


def run_shown(tab, cli, command, *more):
    outcome = cli(*shlex.split(tab.page.inner_text(f"#{command}"))[1:], *more)
    assert outcome.code == 0, outcome.err
    return outcome


def write_table(path, header, lines):
    path.write_text("\n".join([header, *lines]), encoding="utf-8")
    return path


def test_decisions_last_through_the_commands_on_the_page(review, open_page, cli, messy, tmp_path, monkeypatch):
    tab = review(messy, unlabelled=tmp_path / "pile")
    dropped, labelled, *rest = tab.found["label_next"]
    assert [one["image"] for one in tab.found["suspects"] if one["doubt"] > 0.5] == [
        f"{messy}/golden_retriever/wrong.png"
    ]
    assert tab.cards("suspects").count() == 1  # and no padding
    tab.cards("suspects").get_by_text("This is right").click()
    for button in tab.page.locator("#duplicates").get_by_text("Keep all").all():
        button.click()
    tab.card("next", dropped).get_by_text("Drop").click()
    tab.select(labelled, "next")
    tab.type("cat")
    tab.card("all", "cat/7.png").get_by_text("Drop").click()  # the pile has a copy of it
    tab.save()
    (messy / "cat/7.png").unlink()

    monkeypatch.chdir(tmp_path / "Downloads")
    trained = run_shown(tab, cli, "train", "--max_steps", 0)
    assert "26 images of 3 classes (2 more dropped in review)" in trained.err
    assert "Took in 4 unlabelled images" in trained.err
    (again,) = run_shown(tab, cli, "check", "--json").json
    assert "wrong.png" not in json.dumps(again["suspects"])
    assert sorted(again["label_next"]) == sorted(rest)
    # What counts as near depends on the data, so another pair may come up.
    kept = {image for group in tab.found["duplicates"] for image in group}
    assert kept
    assert not any(kept.issuperset(group) for group in again["duplicates"])

    first = tab.saved_rows()
    tab.page.evaluate("localStorage.clear()")
    second = open_page(tmp_path / "review.html")
    assert (second.cards("suspects").count(), second.card("duplicates", "copy.png").count(), second.tally) == (0, 0, "")
    assert second.saved_rows() == first
    second.page.select_option("#shelf", "dropped")
    second.card("all", dropped).get_by_text("Restore").click()
    assert second.saved_rows()["/".join(Path(dropped).parts[-2:])]["empl_review"] == ""


def test_a_new_copy_opens_a_kept_group_again(clip, messy, tmp_path):
    lines = [f"{path},cat,{'duplicate' * (path.stem in ('0', '<b>copy'))}" for path in messy.glob("cat/*")]
    lines += [f"{path},dog," for path in messy.glob("golden_retriever/?.png")]
    table = write_table(tmp_path / "t.csv", "image,label,empl_review", lines)
    assert check(table, model=clip.folder)["duplicates"] == []
    write_table(table, "image,label,empl_review", [*lines, f"{shutil.copy(messy / 'cat/0.png', tmp_path)},cat,"])
    assert list(map(len, check(table, model=clip.folder)["duplicates"])) == [3]


def test_an_adapter_says_that_it_still_counts_a_dropped_image(clip, cli, messy, tmp_path):
    assert cli("add", clip.folder, "--dataset", messy, "--output_dir", tmp_path / "a").code == 0

    def errors(dropped, *command):
        paths = [*messy.glob("cat/*"), *messy.glob("golden_retriever/*")]
        lines = [f"{path},{path.parent.name},{'dropped' * (path.name == dropped)}" for path in paths]
        table = write_table(tmp_path / "t.csv", "image,label,empl_review", lines)
        outcome = cli(*command, "--dataset", table, "--output_dir", tmp_path / "b")
        assert outcome.code == 0, outcome.err
        return outcome.err + outcome.out

    assert "still counts 1 image" in errors("wrong.png", "add", tmp_path / "a")
    assert "still counts 1 image" in errors("wrong.png", "train", "--from", tmp_path / "a", "--max_steps", 0)
    assert "still counts" not in errors("<b>copy.png", "add", tmp_path / "a")  # its twin stays
    assert "Took in 7 unlabelled" in errors("7.png", "add", clip.folder, "--unlabelled", tmp_path / "pile")


def test_test_rows_other_columns_and_unlabelled_rows_stay(review, cli, tmp_path):
    write_folder(tmp_path / "data", count=6)
    notes = ["=1+1", 'a "b", c', "</script><!--", "007", "", "two\nlines"]
    lines = [
        ",".join([f"data/{name}/{n}.png", name * (n != 4), "test" if n == 5 else "train", json.dumps(note)])
        .replace('\\"', '""')
        .replace("\\n", "\n")
        for name in CLASSES
        for n, note in enumerate(notes)
    ]
    tab = review(write_table(tmp_path / "t.csv", "path,kind,set,note", lines), label_column="kind", classes=CLASSES[:2])
    assert tab.saved_rows() == {
        f"{name}/{n}.png": {
            "kind": "?" if n == 4 else name,
            "note": "'=1+1" if n == 0 else note,
            "split": "test" if n == 5 else "train",
            "empl_review": "",
        }
        for name in CLASSES
        for n, note in enumerate(notes)
    }
    assert (
        "train: 8 images of 2 classes; test: 2"
        in run_shown(tab, cli, "train", "--max_steps", 0, "--output_dir", tmp_path / "a").err
    )


def test_the_commands_list_the_classes_as_the_page_leaves_them(review, cli, tmp_path):
    tab = review(write_folder(tmp_path / "data", ["cat", "owl", "boat", "lamp"], 2), classes=["cat", "owl", "boat"])
    for name, typed in {"cat/0.png": "-it's $new\n", "owl/0.png": "lamp", "owl/1.png": "cat"}.items():
        tab.select(name)
        tab.type(typed)
    tab.save()
    assert list(run_shown(tab, cli, "check", "--json").json[0]["recall"]) == ["cat", "boat", "-it's $new"]
    trained = run_shown(tab, cli, "train", "--max_steps", 0, "--output_dir", tmp_path / "a")
    assert "5 images of 3 classes" in trained.err


def test_split_folders_stay_and_names_stay_text(review, odd_name, tmp_path):
    for split, start in {"train": 0, "val": 10}.items():
        (write_folder(tmp_path / "data" / split, start=start) / "AnnualCrop").rename(
            tmp_path / "data" / split / odd_name
        )
    (tmp_path / "data/test").mkdir()
    picture("cat", 20).save(tmp_path / "data/test/secret.png")
    tab = review(tmp_path / "data")
    assert odd_name in tab.page.text_content(".matrix")
    tab.select("cat/0.png")
    tab.type("@new\n")
    table = tab.save()
    assert "\"'=<img" in table.read_text(encoding="utf-8")
    assert 'secret.png","?","test"' in table.read_text(encoding="utf-8")
    with pytest.warns(UserWarning, match="test split"):
        data = read_training_data(table, ReadOptions())
    assert (data.train.classes, data.test_split, len(data.test)) == (
        [odd_name, "@new", *CLASSES[:2]],
        "validation",
        12,
    )


def test_tags_are_added_and_removed_and_unlabelled_rows_are_no_negatives(review, cli, tmp_path):
    write_folder(tmp_path / "data", count=10)
    tags = {f"{name}/{n}.png": [name, "pet"] if name != "AnnualCrop" else [] for name in CLASSES for n in range(10)}
    tags |= {"cat/0.png": ["pet"], "AnnualCrop/0.png": ["cat"], "cat/8.png": ["?"], "cat/9.png": ["?"]}
    table = write_table(
        tmp_path / "t.csv", "image,tags", [f"data/{path},{'|'.join(own)}" for path, own in tags.items()]
    )
    tab = review(table, label_separator="|", unlabelled=write_folder(tmp_path / "pile", ["cat"], count=2, start=9))
    assert sorted(tab.cards("suspects").locator(".accept").all_inner_texts()) == ["add cat?", "remove cat?"]
    tab.select("cat/0.png", "suspects")
    tab.type('say "hi", it\'s|me\n')
    tab.press("Enter")  # the suggestion does not undo what was typed
    tab.card("suspects", "AnnualCrop/0.png").get_by_text("This is right").click()
    tab.select("cat/1.png")
    tab.page.get_by_label("Remove pet").click()
    tab.type("gold\t")
    tab.select("data/cat/9.png", "next")  # the pile's copy is the table's own row
    tab.type("cat")

    tags |= {
        "cat/0.png": ["cat", "pet", 'say "hi", it\'s|me'],
        "cat/1.png": ["cat", "golden_retriever"],
        "cat/9.png": ["cat"],
    }
    del tags["cat/8.png"]
    assert labels_in(tab.save()) == tags
    assert tab.saved_rows()["cat/8.png"]["tags"] == "?"
    run_shown(tab, cli, "train", "--max_steps", 0, "--output_dir", tmp_path / "a")
    assert "AnnualCrop/0.png" not in json.dumps(run_shown(tab, cli, "check", "--json").json[0]["suspects"])


def test_each_column_is_reviewed_and_confirmed_apart(review, cli, tmp_path):
    write_folder(tmp_path / "data", count=8)
    cells = {f"{name}/{n}.png": [name, "red" if name == "cat" else "cool"] for name in CLASSES for n in range(8)}
    cells |= {"cat/0.png": ["AnnualCrop", "cool"], "cat/1.png": ["cat", ""]}
    lines = [f"data/{path},{','.join(own)}" for path, own in cells.items()]
    tab = review(write_table(tmp_path / "t.csv", "image,type,hue;%", lines), label_column=["type", "hue;%"])
    assert sorted(tab.card("suspects", "cat/0.png").locator(".label").all_inner_texts()) == [
        "hue;%: cool",
        "type: AnnualCrop",
    ]
    tab.card("suspects", "cat/0.png").filter(has_text="hue").get_by_text("This is right").click()
    tab.select("cat/1.png")
    tab.page.locator("#columns").get_by_text("hue;%: not labelled yet").click()
    tab.type("red")
    assert labels_in(table := tab.save(), label_column="hue;%")["cat/1.png"] == "red"

    views = run_shown(tab, cli, "check", "--json").json[0]["views"]
    is_asked = {view: "cat/0.png" in json.dumps(found["suspects"]) for view, found in views.items()}
    assert is_asked == {"type": True, "hue;%": False}
    run_shown(tab, cli, "train", "--max_steps", 0, "--output_dir", tmp_path / "a")
    # A review of one column keeps what was confirmed of the other.
    assert review(table, label_column="type").saved_rows()["cat/0.png"]["empl_review"] == "confirmed:hue%3B%25"


@pytest.mark.parametrize(
    ("header", "cells", "column"),
    [
        ("image,label,score,labels", ["cat,0.9,cat|pet", "owl,0.8,owl"], "labels"),  # the answers of `predict`
        ("image,cat,owl,pet", ["1,0,1", "0,1,0"], "label"),
    ],
)
def test_other_forms_of_tags_read_back_the_same(review, tmp_path, header, cells, column):
    write_folder(tmp_path / "data", ["cat", "owl"])
    lines = [f"data/{name}/{n}.png,{own}" for name, own in zip(["cat", "owl"], cells, strict=True) for n in range(4)]
    tab = review(table := write_table(tmp_path / "t.csv", header, lines))
    assert labels_in(tab.save()) == labels_in(table)
    assert tab.saved_rows()["cat/0.png"][column] == '["cat","pet"]'


def test_a_dataset_in_memory_keeps_its_columns_as_text(review, tmp_path):
    paths = sorted(map(str, write_folder(tmp_path / "data", ["cat", "owl"], count=2).glob("*/*")))
    data = datasets.Dataset.from_dict({"image": paths, "label": [0, 0, 1, 1], "mask": [b"1"] * 4, "box": [[1, 2]] * 4})
    data = data.cast_column("label", datasets.ClassLabel(names=["cat", "owl"])).cast_column("image", datasets.Image())
    with pytest.warns(UserWarning, match="lack the column 'mask'"):
        tab = review(data)
    assert tab.saved_rows()["owl/0.png"] == {"label": "owl", "box": "[1, 2]", "split": "train", "empl_review": ""}


def test_a_zips_table_trains(review, open_page, cli, messy, tmp_path):
    tab = review(shutil.make_archive(tmp_path / "photos", "zip", tmp_path, "data"), unlabelled=tmp_path / "pile")
    shutil.rmtree(messy)
    tab.cards("suspects").get_by_text("cat?").click()
    tab.cards("next").first.locator(".accept").click()
    assert labels_in(tab.save(), image_dir=tmp_path / "photos.zip")["golden_retriever/wrong.png"] == "cat"
    assert "27 images" in run_shown(tab, cli, "train", "--max_steps", 0, "--output_dir", tmp_path / "a").err
    run_shown(tab, cli, "check")
    assert "photos.zip" in open_page(tmp_path / "review.html").page.inner_text("#train")


def test_images_that_are_no_files_take_no_choices(review):
    tab = review(rows())
    tab.press("ArrowRight", "Delete")
    tab.type("owl")
    assert "For looking only" in tab.page.inner_text("header")
    assert tab.page.locator("#save, .card button:visible, #decisions button:visible, .dropped, .settled").count() == 0
    assert tab.page.is_visible("#large img")


def test_the_command_names_the_table_that_was_saved_last(review, messy):
    tab = review(messy)
    assert (tab.save().name, tab.save().name) == ("corrected.csv", "corrected-2.csv")
    assert "--dataset ~/Downloads/corrected-2.csv " in tab.page.inner_text("#train")
