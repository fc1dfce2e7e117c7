"""Data as people keep it gives the same images and labels as a clean copy."""

import json
import shutil
import unicodedata

import pytest
import torch
from datasets import DatasetDict
from tiny import picture, rows, write_folder

from peft_empl.data.images import open_image
from peft_empl.data.labelled import LabelledImages
from peft_empl.data.splits import load_splits

PETS = ["cat", "owl"]


def pairs(data):
    images = [open_image(image).tobytes() for image in data.images]
    return sorted(zip([data.classes[label] for label in data.labels], images, strict=True))


def read(source, split="train", **columns):
    return pairs(LabelledImages.of(load_splits(source)[split], **columns))


def clean(names=PETS, count=2, start=0):
    seeds = range(start, start + count)
    return sorted((name, picture(pet, seed).tobytes()) for name, pet in zip(names, PETS, strict=True) for seed in seeds)


@pytest.fixture
def folder(tmp_path):
    return write_folder(tmp_path / "pets", PETS, 2)


def listed(header="path,label", row="{0}/{1}.png,{0}", end="\n"):
    return end.join([header, *(row.format(pet, seed) for pet in PETS for seed in range(2))]) + end


def test_hidden_and_stray_files_are_passed_over(folder):
    for name in (".DS_Store", "notes.txt", "counts.csv", "cat/Thumbs.db", "cat/._0.png", "__MACOSX/cat/._0.png"):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text("stray")
    write_folder(folder / "cat" / ".ipynb_checkpoints", ["boat"], 1)
    (folder / "empty").mkdir()
    (folder / "owl/0.png").rename(folder / "owl/my photo é.PNG")
    assert read(folder) == clean()


@pytest.mark.parametrize("names", [["train", "test"], ["train", "car"], ["crème brûlée", "test tube"], ["007", "NA"]])
def test_a_class_folder_may_have_any_name(folder, names):
    for pet, name in zip(PETS, names, strict=True):
        (folder / pet).rename(folder / unicodedata.normalize("NFD", name))
    assert list(load_splits(folder)) == ["train"]
    assert read(folder) == clean(names)


@pytest.mark.parametrize(("name", "split"), [("test", "test"), ("val", "validation"), ("Validation", "validation")])
def test_split_folders(tmp_path, name, split):
    write_folder(tmp_path / "train", PETS, 2)
    write_folder(tmp_path / name, ["owl"], 2, start=5)
    assert read(tmp_path) == clean()
    assert read(tmp_path, split) == clean(start=5)[2:]


@pytest.mark.parametrize("with_top_folder", [False, True])
def test_a_zip_of_the_folder(folder, tmp_path, with_top_folder):
    source = (tmp_path, "pets") if with_top_folder else (folder, ".")
    assert read(shutil.make_archive(tmp_path / "archive", "zip", *source)) == clean()


@pytest.mark.parametrize(
    "text",
    [
        listed(),
        listed("path;label", "{0}/{1}.png;{0}"),
        listed("path\tlabel", "{0}/{1}.png\t{0}"),
        "\ufeff" + listed(end="\r\n"),
        listed(end="\r"),
        "\n" + listed(end="\n\n") + ",\n",
        listed("Class , File Name", " {0} , {0}\\{1}.png"),
        listed('"photo","animal"', '"./{0}/{1}.png","{0}"'),
        listed(",path,label,note", '{1},{0}/{1}.png,{0},"a; b, c"'),
        listed('path;label;"size, in mm, cm, or m"', "{0}/{1}.png;{0};1,5"),
    ],
)
def test_a_csv_as_spreadsheets_save_it(folder, text):
    (folder / "list.csv").write_bytes(text.encode())
    assert read(folder / "list.csv") == clean()


def test_json_lines_parquet_and_saved_datasets(folder, tmp_path):
    records = [{"file_name": f"{pet}/{seed}.png", "label": pet} for pet in PETS for seed in range(2)]
    (folder / "metadata.jsonl").write_text("\n".join(map(json.dumps, records)) + "\n\n")
    rows(PETS, 2).to_parquet(tmp_path / "set/train.parquet")
    rows(PETS, 2).to_parquet(tmp_path / "shards/data/train-00000-of-00001.parquet")
    DatasetDict(train=rows(PETS, 2)).save_to_disk(tmp_path / "saved")
    for source in ("pets", "pets/metadata.jsonl", "set", "set/train.parquet", "shards", "saved"):
        assert read(tmp_path / source) == clean()


@pytest.mark.parametrize("names", [["NA", "None"], ["007", "7"], ["1.0", "true"]])
def test_labels_stay_text(folder, names):
    (folder / "list.csv").write_text(listed().replace(",cat", f",{names[0]}").replace(",owl", f",{names[1]}"))
    assert read(folder / "list.csv") == clean(names)


def test_unlabelled_rows_are_counted_and_left_out(folder):
    (folder / "list.csv").write_text(listed() + "x.png,\ny.png,-1\nz.png\n")
    with pytest.warns(UserWarning, match="3 of 7 rows"):
        assert read(folder / "list.csv") == clean()


def test_integer_labels_keep_their_numeric_order_and_lists_mean_multi_label():
    assert LabelledImages.of([{"image": "a.png", "label": label} for label in (10, 9)]).classes == ["9", "10"]
    data = LabelledImages.of([{"image": "a.png", "tags": tags} for tags in (["b", "a"], ["b"])])
    assert (data.classes, data.labels.tolist()) == (["a", "b"], [[True, True], [False, True]])


def test_splits_are_matched_by_name():
    assert pairs(LabelledImages.of(rows(["owl", "boat", "cat"], 2)).keep(PETS)) == clean()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (listed().encode("utf-16"), "not UTF-8"),
        (listed(row="{0}/{1}.png,{0}é").encode("cp1252"), "not UTF-8"),
        (listed("cat/0.png,cat").encode(), "first row must name the columns"),
        (listed("path,a,b", "{0}/{1}.png,{0},x").encode(), "which column holds the labels"),
        (listed(row="{0}/{1}.png,{0},more").encode(), "Expected 2 fields"),
        (listed(row=",{0}").encode(), "no image"),
        (b"path,label\n", "no rows"),
        (b"", "Cannot read the table"),
    ],
)
def test_an_unclear_table_gets_a_message(folder, content, message):
    (folder / "list.csv").write_bytes(content)
    with pytest.raises(ValueError, match=message):
        read(folder / "list.csv")


def test_shots_follow_the_seed_and_a_small_class_gives_all_it_has():
    data = LabelledImages.of(rows(PETS, 8)).select(torch.arange(16) < 10)
    with pytest.warns(UserWarning, match="Fewer than 3 images.*'owl'"):
        first, again, other = (data.sample(3, seed) for seed in (0, 0, 1))
    assert first.counts.tolist() == [3, 2]
    assert pairs(first) == pairs(again) != pairs(other)


def test_held_out_rows_are_apart_from_the_rest():
    data = LabelledImages.of(rows(PETS, 8))
    kept, aside = data.hold_out(0.25, seed=0)
    assert aside.counts.tolist() == [2, 2]
    assert sorted(pairs(kept) + pairs(aside)) == pairs(data)
