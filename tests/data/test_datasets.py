"""Data as people keep it gives the same images and labels as a clean copy."""

import json
import shutil
import unicodedata
from pathlib import Path

import openpyxl
import pytest
import torch
from datasets import DatasetDict
from tiny import picture, rows, write_folder

from peft_empl.adapter.opening import open_model
from peft_empl.data.images import open_image
from peft_empl.data.labelled import LabelledImages
from peft_empl.data.sources import read_training_data
from peft_empl.data.splits import ReadOptions, load_splits

PETS = ["cat", "owl"]


def pairs(data):
    images = [open_image(image).tobytes() for image in data.images]
    return sorted(zip([data.classes[label] for label in data.labels], images, strict=True))


def read(source, split="train", **options):
    return pairs(LabelledImages.of(load_splits(source, ReadOptions(**options))[split], ReadOptions(**options)))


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
        "My photos, 2026\n\n" + listed(),
        "sep=|\n" + listed("path|label", "{0}/{1}.png|{0}"),
        listed() + "Total,4\n",
        listed(row="{0}/{1}.PNG,{0}"),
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


def test_a_replaced_archive_gives_its_new_contents_whatever_its_name(folder, tmp_path):
    for kind, count in [("zip", 2), ("gztar", 1)]:
        source = write_folder(tmp_path / kind, PETS, count)
        shutil.move(shutil.make_archive(tmp_path / "made", kind, source), tmp_path / "data.bin")
        assert read(tmp_path / "data.bin") == clean(count=count)


def test_a_zip_of_one_class_keeps_that_class(tmp_path):
    write_folder(tmp_path / "one", ["cat"], 2)
    assert read(shutil.make_archive(tmp_path / "one", "zip", tmp_path / "one")) == clean()[:2]


def test_names_in_a_zip_from_macos(folder, tmp_path):
    (folder / "cat").rename(folder / "cafXX")
    archive = Path(shutil.make_archive(tmp_path / "mac", "zip", folder))
    archive.write_bytes(archive.read_bytes().replace(b"cafXX", "café".encode()))
    assert read(archive) == clean(["café", "owl"])


def test_workbooks_and_json_arrays(folder):
    records = [{"Image": f"{pet}/{seed}.png", "Label": pet} for pet in PETS for seed in range(2)]
    (folder / "list.json").write_text(json.dumps(records, indent=2))
    book = openpyxl.Workbook()
    book.active.append(["Notes on the photos"])
    sheet = book.create_sheet("photos")
    for row in [["My photos"], [], [None, "Image", "Label"], *([None, *record.values()] for record in records)]:
        sheet.append(row)
    book.save(folder / "list.xlsx")
    assert read(folder / "list.json") == read(folder / "list.xlsx") == clean()


@pytest.mark.parametrize("names", [("seg_train", "seg_test"), ("Training", "Testing"), ("train/train", "test/test")])
def test_splits_with_longer_names_or_a_doubled_folder(tmp_path, names):
    write_folder(tmp_path / "set" / names[0], PETS, 2)
    write_folder(tmp_path / "set" / names[1], PETS, 2, start=5)
    assert (read(tmp_path), read(tmp_path, "test")) == (clean(), clean(start=5))


def test_class_folders_beside_a_table_of_validation_rows(tmp_path):
    write_folder(tmp_path / "train", PETS, 2)
    write_folder(tmp_path / "val", PETS, 2)
    (tmp_path / "val.csv").write_text("image,label\nval/cat/0.png,owl\n")
    with pytest.warns(UserWarning, match="Passed over 3 files"):
        found = read(tmp_path), read(tmp_path, "validation")
    assert found == (clean(), [("owl", picture("cat", 0).tobytes())])


def test_a_tables_own_column_of_splits_is_followed(folder):
    (folder / "list.csv").write_text(
        listed("path,label,split", "{0}/{1}.png,{0},s{1}").replace("s0", "Train").replace("s1", "test")
    )
    assert (read(folder / "list.csv"), read(folder / "list.csv", "test")) == (clean(count=1), clean(count=1, start=1))


@pytest.mark.parametrize("place", ["test", "test/images"])
def test_a_split_without_labels_gives_way_to_the_next(tmp_path, place):
    write_folder(tmp_path / "train", PETS, 2)
    write_folder(tmp_path / "val", [*PETS, "boat"], 2, start=5)
    (tmp_path / place).mkdir(parents=True)
    picture("cat", 9).save(tmp_path / place / "9.png")
    with pytest.warns(UserWarning) as caught:  # noqa: PT030 (the messages are checked below)
        data = read_training_data(tmp_path, ReadOptions())
    assert pairs(data.test) == clean(start=5)
    assert "test split (1 image) is not used" in str(caught[0].message)
    assert "2 images of classes that are not trained, left out: 'boat'" in str(caught[1].message)
    assert data.summary.startswith("Read train: 4 images of 2 classes; validation: 4 images of 2 classes.")


def test_every_file_that_is_not_used_is_named(folder):
    picture("cat").save(folder / "loose.png")
    (folder / "eel").mkdir()
    (folder / "eel/IMG_1.CR2").write_bytes(b"raw")
    (folder / "cat/again").symlink_to(folder / "cat")
    with pytest.warns(UserWarning, match=r"Passed over 2 files.*eel/IMG_1.CR2.*loose.png"):
        assert read(folder) == clean()


@pytest.mark.parametrize(
    ("typed", "classes"), [(["cat", "Cat ", "CAT", "cat"], ["cat"]), (["1.0", "1", "2", "-1.0"], ["1", "2"])]
)
def test_one_label_typed_in_several_ways_is_one_class(typed, classes):
    with pytest.warns(UserWarning, match="typed in several ways"):
        assert LabelledImages.of([{"image": "a.png", "label": label} for label in typed]).classes == classes


@pytest.mark.parametrize(
    ("cells", "separator", "classes"),
    [
        ([{"labels": "a|b"}, {"labels": " b "}], "|", ["a", "b"]),
        ([{"labels": "['a', 'b']"}, {"labels": '["b"]'}], None, ["a", "b"]),
        ([{"labels": "['a' 'b']"}, {"labels": "[b]"}], None, ["a", "b"]),
        ([{"labels": [1, 1]}, {"labels": [0, 1]}], None, ["0", "1"]),
        ([{"labels": "[1. 1.]"}, {"labels": "[0, 1]"}], None, ["0", "1"]),
        ([{"a": 1, "b": 1}, {"a": 0, "b": 1}], None, ["a", "b"]),
    ],
)
def test_several_labels_an_image_however_they_are_written(cells, separator, classes):
    data = LabelledImages.of([{"image": "a.png", **row} for row in cells], ReadOptions(label_separator=separator))
    assert (data.classes, data.labels.tolist()) == (classes, [[True, True], [False, True]])


def test_one_flag_a_row_is_one_label():
    data = LabelledImages.of([{"image": "a.png", "a": flag, "b": 1 - flag} for flag in (0, 1)])
    assert (data.classes, data.labels.tolist()) == (["a", "b"], [1, 0])


def test_ids_without_a_suffix_in_an_image_folder(folder, tmp_path):
    (tmp_path / "list.csv").write_text(listed("id,breed", "{0}/{1},{0}"))
    assert read(tmp_path / "list.csv", image_dir=folder) == clean()
    with pytest.raises(FileNotFoundError, match="--image_dir"):
        read(tmp_path / "list.csv")
    (tmp_path / "list.csv").write_text(listed("id,breed", "{1},{0}"))
    with pytest.raises(ValueError, match="'0' could be any of"):
        read(tmp_path / "list.csv", image_dir=folder)


def test_a_streamed_dataset_keeps_its_names_and_bytes_are_images(folder):
    assert pairs(LabelledImages.of(rows(PETS, 2).to_iterable_dataset())) == clean()
    records = [{"jpg": path.read_bytes(), "kind": path.parent.name} for path in folder.glob("*/*.png")]
    assert pairs(LabelledImages.of(records)) == clean()


def test_brackets_in_a_path_and_a_datasets_configurations(tmp_path):
    root = tmp_path / "set [2]"
    for name, start in {"near": 0, "far": 5}.items():
        rows(PETS, 2, start).to_parquet(tmp_path / f"set/{name}/train-00000-of-00001.parquet")
    configs = "".join(f"- config_name: {name}\n  data_files: {name}/train-*\n" for name in ("near", "far"))
    (tmp_path / "set/README.md").write_text(f"---\nconfigs:\n{configs}---\n")
    (tmp_path / "set").rename(root)
    assert read(root, dataset_config="far") == clean(start=5)
    assert read(root / "near/train-00000-of-00001.parquet") == clean()
    with pytest.raises(ValueError, match="--dataset_config"):
        read(root)


def test_a_stop_or_wide_letters_make_no_new_class(folder):
    (folder / "t.csv").write_text(listed() + "cat/0.png,cat.\ncat/1.png,\uff43at\n", encoding="utf-8")
    with pytest.warns(UserWarning, match="typed in several ways"):
        assert [label for label, _ in read(folder / "t.csv")] == ["cat"] * 4 + ["owl"] * 2


def test_a_lone_column_of_prices_is_not_taken_for_labels(folder):
    (folder / "t.csv").write_text(listed("path,price", "{0}/{1}.png,{1}.99"))
    with pytest.raises(ValueError, match="set `label_column`"):
        read(folder / "t.csv")


def test_every_broken_or_missing_file_is_named_at_once(clip, folder):
    (folder / "list.csv").write_text(listed() + "gone.png,cat\n")
    for name in ("cat/0.png", "owl/1.png"):
        (folder / name).write_text("<html>Not found</html>")
    data = read_training_data(folder / "list.csv", ReadOptions()).train
    with pytest.raises(OSError, match=r"cat/0.png', .*owl/1.png': it is not an image.*gone.png': No such file"):
        data.encode(open_model(clip.folder)[1], progress=False)
