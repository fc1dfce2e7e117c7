"""Datasets as other tools and drives leave them. The readers never open an image, so empty files stand in."""

import base64
import csv
import io
import json
import os
import shutil
import tarfile
from pathlib import Path

import openpyxl
import pytest
from datasets import Dataset

from peft_empl.data.labelled import LabelledImages
from peft_empl.data.splits import ReadOptions, load_splits

PETS = {"a": "cat", "b": "owl"}
TAGGED = {"a": ["cat", "owl"], "b": ["owl"], "c": []}


@pytest.fixture(autouse=True)
def _in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(files):
    """Each path under `d` with its text or its JSON. A text of paths stands for empty files."""
    for name, content in (dict.fromkeys(files.split(), "") if isinstance(files, str) else files).items():
        (path := Path("d", name)).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(content if isinstance(content, str) else json.dumps(content), encoding="utf-8")


def table(*rows):
    csv.writer(text := io.StringIO()).writerows(rows)
    return text.getvalue()


def read(source="d", **flags):
    """For each split, the label of each image that exists, by the image's stem."""
    options, found = ReadOptions(**flags), {}
    for split, rows in load_splits(source, options).items():
        data = LabelledImages.of(rows, options)
        paths = [Path(data.name_of(row)) for row in range(len(data))]
        found[split] = {path.stem: data.label_of(row) for row, path in enumerate(paths) if path.exists()}
        assert len(found[split]) == len(data)
    return found


@pytest.mark.parametrize("name", ["@eaDir", "#recycle", "@Recycle", "$RECYCLE.BIN", "System Volume Information"])
def test_what_a_drive_leaves_is_counted_and_never_read(name):
    write(dict.fromkeys(["cat/a.png", "owl/b.png", f"{name}/cat/old.png", f"cat/{name}/a.png/small.jpg"], ""))
    with pytest.warns(UserWarning, match="Passed over 2 folders that a drive"):
        assert read() == {"train": PETS}


@pytest.mark.filterwarnings("error")
def test_classes_that_sound_like_leftovers_or_escapes_stay():
    names = ["trash", "Recycled", "thumbs", "100% cotton", "50%20off", "Unsure", "@"]
    write({f"{name}/{place}.png": "" for place, name in enumerate(names)})
    assert read() == {"train": {str(place): name for place, name in enumerate(names)}}


def test_a_folder_that_cannot_be_opened_gets_a_warning(monkeypatch):
    def listdir(path, real=os.listdir):
        if Path(path).name == "private":
            raise PermissionError(13, "Permission denied")
        return real(path)

    write("cat/a.png owl/b.png owl/private/c.png")
    monkeypatch.setattr(os, "listdir", listdir)
    with pytest.warns(UserWarning, match="private.*Permission denied"):
        assert read() == {"train": PETS}


@pytest.mark.parametrize("name", ["metadata.csv", "labels.csv", "annotations/labels.csv"])
@pytest.mark.parametrize("above", ["", "images/"])
def test_one_table_above_two_splits(name, above):
    paths = [f"{above}train/a.png", f"{above}train/b.png", f"{above}test/c.png"]
    write(dict.fromkeys(paths, "") | {name: table(["path", "label"], *zip(paths, ["cat", "owl", "cat"], strict=True))})
    assert read() == {"train": PETS, "test": {"c": "cat"}}


def test_a_class_called_train_or_test_is_no_split():
    write("train/a.png test/b.png")
    write({"metadata.csv": "file_name,label\ntrain/a.png,train\ntest/b.png,test"})
    assert read() == {"train": {"a": "train", "b": "test"}}


@pytest.mark.parametrize("folders", [("part_1", "part_2"), ("100CANON", "101CANON"), ("2024-05-01", "2024-06")])
@pytest.mark.parametrize("cell", ["{folder}/{stem}.png", "{stem}"])
def test_a_table_outranks_folders_that_only_store(folders, cell):
    write(f"{folders[0]}/a.png {folders[1]}/b.png")
    cells = [cell.format(folder=folder, stem=stem) for folder, stem in zip(folders, PETS, strict=True)]
    write({"labels.csv": table(["image", "label"], *zip(cells, PETS.values(), strict=True))})
    assert read() == {"train": PETS}


@pytest.mark.parametrize("start", ["", "d/"])
def test_class_folders_and_a_table_that_disagrees_are_two_readings(start):
    write("cat/a.png owl/b.png owl/c.png")
    write({"old.csv": f"image,label,score\n{start}cat/a.png,cat,0.9\n{start}owl/b.png,cat,0.6\n"})
    with pytest.raises(ValueError, match=r"two readings.*class folders.*old.csv.*'b.png' lies in 'owl'"):
        read()
    assert read("d/old.csv") == {"train": {"a": "cat", "b": "cat"}}
    Path("d/old.csv").rename("d/metadata.csv")
    assert read() == {"train": {"a": "cat", "b": "cat"}}


@pytest.mark.parametrize(
    "text",
    ["path,label\ncat/a.png,Cat", "path,label\ncat/a.png,0\nowl/b.png,1", "path,width,height\ncat/a.png,3,4", "junk"],
)
def test_a_table_that_does_not_disagree_leaves_the_classes_alone(text):
    write({"cat/a.png": "", "owl/b.png": "", "stray.csv": text})
    with pytest.warns(UserWarning, match="Passed over 1 file.*stray.csv"):
        assert read() == {"train": PETS}


def test_a_table_that_agrees_may_still_divide_the_images():
    write("cat/a.png owl/b.png owl/c.png")
    write({"all.csv": "path,label,split\ncat/a.png,cat,train\nowl/b.png,owl,train\nowl/c.png,owl,eval"})
    assert read() == {"train": PETS, "eval": {"c": "owl"}}


def test_label_files_that_differ_are_both_named():
    write({"a.png": "", "b.png": "", "one.csv": "path,label\na.png,cat\nb.png,owl"})
    write({"two.json": {"a.png": "cat", "b.png": "owl"}})
    assert read() == {"train": PETS}
    write({"two.json": {"a.png": "owl", "b.png": "owl"}})
    with pytest.raises(ValueError, match=r"'one.csv', 'two.json'"):
        read()


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ("c/cat/1.png c/cow/2.png o/owl/3.png", "'c/cat', 'c/cow'"),
        ("cat/1.png owl/2.png unsorted/3.png", "taken for classes.*'unsorted'"),
        ("2023/1.png 2024/2.png", "taken for classes.*'2023'"),
    ],
)
def test_doubtful_classes_get_a_warning(files, message):
    write(files)
    with pytest.warns(UserWarning, match=message):
        assert sorted(read()["train"].values()) == sorted(path.split("/")[0] for path in files.split())


@pytest.mark.parametrize("name", ["no_label", "Unlabeled"])
def test_a_folder_of_unlabelled_images_is_no_class(name):
    write(f"cat/a.png owl/b.png {name}/c.png")
    with pytest.warns(UserWarning, match=f"'{name}' .1 image. is no class"):
        assert read() == {"train": PETS}


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ("images/1.png masks/2.png", "'images'.*would be taken for a class"),
        ("cat/train/1.png cat/test/2.png owl/train/3.png", "'cat' holds the splits"),
        ("batch_1/1.png batch_1/labels.csv batch_2/2.png", "look like batches.*labels.csv"),
    ],
)
def test_folders_that_would_give_wrong_classes_or_leak_are_refused(files, message):
    write(files)
    with pytest.raises(ValueError, match=message):
        read()


@pytest.mark.filterwarnings("error")
def test_batches_within_a_class_get_none():
    write("cat/2024/a.png cat/day_2/c.png owl/1/b.png")
    assert read() == {"train": PETS | {"c": "cat"}}


@pytest.mark.parametrize(
    ("train", "val", "names"),
    [
        ("train/a.png 0\ntrain/b.png 1\n", "val/c d.png 1", "cat\nowl\n"),
        ("\ufeffpath\tlabel\r\na.png\t0\r\n\r\nb.png\t1\r\n", "c d.png\t1", "\ufeffcat\r\nowl"),
        ("/srv/x/train/a.png,1\n/srv/x/train/b.png,2", "C:\\x\\val\\c d.png,2", "cat\nowl"),
        ("a 2\nb 1", "c d.png 1", "1 owl\n2 cat"),
        ("a.png cat\nb.png owl", "c d.png owl", "cat\nowl"),
    ],
)
def test_list_files(train, val, names):
    write(dict.fromkeys(["train/a.png", "train/b.png", "val/c d.png"], ""))
    write({"train.txt": train, "val.txt": val, "classes.txt": names})
    assert read() == {"train": PETS, "validation": {"c d": "owl"}}
    assert read("d/train.txt") == {"train": PETS}


def test_a_number_without_a_name_is_refused():
    write({"a.png": "", "b.png": "", "train.txt": "a.png 0\nb.png 2", "classes.txt": "cat\nowl"})
    with pytest.raises(ValueError, match=r"class 2.*classes.txt"):
        read()


def test_lists_of_bare_paths_divide_class_folders():
    write("images/cat/a.jpg images/owl/b.jpg images/owl/c.jpg")
    write({"meta/train.txt": "cat/a\nowl/b\n", "meta/test.txt": "owl/c\n"})
    assert read() == {"train": PETS, "test": {"c": "owl"}}


def coco(tags):
    return {
        "images": [{"id": place, "file_name": f"{stem}.png"} for place, stem in enumerate(tags)],
        "categories": [{"id": 0, "name": "pets"}, {"id": 7, "name": "cat"}, {"id": 3, "name": "owl"}],
        "annotations": [
            {"image_id": place, "category_id": {"cat": 7, "owl": 3}[name]}
            for place, names in enumerate(tags.values())
            for name in names
        ],
    }


def voc(*names):
    return f"<annotation>{''.join(f'<object><name>{name}</name></object>' for name in names)}</annotation>"


def shapes(*names):
    return {"shapes": [{"label": name} for name in names]}


CAT, OWL, BOXES = "0 .5 .5 .1 .1\n", "1 0.5 0.5 0.2 0.2\n", "filename,width,class,xmin,ymin,xmax,ymax\n"
DETECTION = {
    "YOLO": (
        "images/train images/val",
        {"labels/train/a.txt": CAT + OWL + CAT, "labels/train/b.txt": OWL, "labels/val/v.txt": CAT}
        | {"data.yaml": "names:\n  0: cat\n  1: owl"},
    ),
    "YOLO by split": (
        "train/images other/images",
        {"train/labels/a.txt": CAT + OWL, "train/labels/b.txt": OWL, "train/labels/c.txt": ""}
        | {"other/labels/v.txt": CAT, "data.yaml": "train: ../train/images\nval: ../other/images\nnames: [cat, owl]"},
    ),
    "Darknet": (
        "obj obj",
        {"obj/a.txt": CAT + OWL, "obj/b.txt": OWL, "obj/v.txt": CAT, "obj.names": "cat\nowl"}
        | {"train.txt": "data/obj/a.png\ndata/obj/b.png\ndata/obj/c.png", "valid.txt": "data/obj/v.png"},
    ),
    "COCO": (
        "train2017 val2017",
        {
            "annotations/instances_train2017.json": coco(TAGGED),
            "annotations/instances_val2017.json": coco({"v": ["cat"]}),
        }
        | {"annotations/captions_val2017.json": {"images": [{"file_name": "v.png"}], "annotations": [{"id": 1}]}}
        | {f"annotations/{kind}_train2017.json": coco({"a": ["owl"]}) for kind in ("person_keypoints", "panoptic")},
    ),
    "COCO by split": (
        "train valid",
        {"train/_annotations.coco.json": coco(TAGGED), "valid/_annotations.coco.json": coco({"v": ["cat"]})},
    ),
    "COCO in one file": ("train val", {"result.json": coco(TAGGED | {"v": ["cat"]})}),
    "VOC": (
        "VOC/JPEGImages VOC/JPEGImages",
        {f"VOC/Annotations/{stem}.xml": voc(*names) for stem, names in (TAGGED | {"v": ["cat"]}).items()}
        | {"VOC/ImageSets/Main/train.txt": "a\nb\nc", "VOC/ImageSets/Main/val.txt": "v"}
        | {"VOC/ImageSets/Main/cat_train.txt": "a 1\nb -1", "VOC/SegmentationClass/a.png": ""},
    ),
    "LabelMe": (
        "train val",
        {f"train/{stem}.json": shapes(*names, "__ignore__") for stem, names in TAGGED.items()}
        | {"val/v.json": shapes("cat", "_background_")},
    ),
    "a row a box": (
        "train valid",
        {"train/_annotations.csv": BOXES + "a.png,9,cat,1,1,2,2\na.png,9,owl,1,1,2,2\nb.png,9,owl,1,1,2,2\nc.png"}
        | {"valid/_annotations.csv": BOXES + "v.png,9,cat,1,1,2,2\nv.png,9,cat,3,3,4,4"},
    ),
}


@pytest.mark.parametrize("export", DETECTION)
def test_a_detection_export_is_read_as_tags(export):
    (train, val), files = DETECTION[export][0].split(), DETECTION[export][1]
    write(f"{train}/a.png {train}/b.png {train}/c.png {val}/v.png")
    write(files)
    assert read() == {"train": TAGGED, "validation": {"v": ["cat"]}}


def test_splits_with_annotations_of_an_unknown_kind_are_no_classes():
    write({"images/train/a.png": "", "images/val/b.png": "", "labels/train/a.txt": "Car 0 0 1.5 3 4 5 6"})
    with pytest.raises(ValueError, match=r"look like splits.*a\.txt"):
        read()


def task(stem, *names):
    result = [{"from_name": "pet", "type": "choices", "value": {"choices": names}}]
    return {"id": 1, "data": {"image": f"data/{stem}.png"}, "annotations": [{"result": result}]}


@pytest.mark.parametrize(
    "document",
    [
        {"a.png": "cat", "b.png": "owl"},
        {"a": "cat", "b": "owl"},
        {"a.png": {"label": "cat", "size": 3}, "b.png": {"label": "owl", "size": 4}},
        {"cat": ["data/a.png"], "owl": ["data/b.png"]},
        {"classes": ["owl", "cat"], "labels": {"a": 1, "b": 0}},
        {"classes": None, "labels": {"a": {"label": "cat", "confidence": 1}, "b": "owl"}},
        {"version": 2, "rows": [{"file": "a.png", "class": "cat"}, {"file": "b.png", "class": "owl"}]},
        {"labels": [["a.png", "cat"], ["b.png", "owl"]]},
        {"path": {"0": "a.png", "1": "b.png"}, "label": {"0": "cat", "1": "owl"}},
        [task("a", "cat"), task("b", "owl")],
    ],
)
def test_json_that_is_no_list_of_rows(document):
    write({"data/a.png": "", "data/b.png": "", "labels.json": document})
    assert read() == {"train": PETS}


def test_label_studios_cells():
    write("a.png b.png c.png")
    cells = {"a": '{"choices": ["cat", "owl"]}', "b": "owl", "c": ""}
    write(
        {
            "t.csv": table(
                ["annotator", "id", "image", "lead_time", "pet"], *([1, 2, f"{s}.png", 0.5, cells[s]] for s in cells)
            )
        }
    )
    write({"full.json": [task(stem, *names) for stem, names in TAGGED.items()]})
    write(
        {
            "short.json": [
                {"image": f"{s}.png", "label": [{"x": 1, "rectanglelabels": [n]} for n in TAGGED[s]]} for s in TAGGED
            ]
        }
    )
    assert read("d/t.csv") == read("d/full.json", image_dir="d") == read("d/short.json") == {"train": TAGGED}
    write({"t.csv": table(["image", "label"], ["a.png", '{"rating": 3}'])})
    with pytest.raises(ValueError, match="object with no label"):
        read("d/t.csv")


@pytest.mark.parametrize(
    "cell",
    [
        "/data/upload/3/0a1b2c3d-my_cat_1.png",
        "/data/local-files/?d=photos/one/my%20cat%20(1).png",
        "s3://bucket/photos/my cat (1).png",
        "https://example.com/one/my%20cat%20%281%29.png?Signature=a%2Fb",
        "/tasks/4/resolve/?fileuri=" + base64.urlsafe_b64encode(b"gs://bucket/my cat (1).png").decode(),
        "C:\\Users\\me\\One\\my cat (1).png",
    ],
)
def test_any_path_finds_its_file_by_its_longest_tail(cell):
    write({"i/one/my cat (1).png": "", "i/one/b.png": "", "i/two/b.png": ""})
    write({"t.csv": table(["image", "label"], [cell, "cat"], ["/old/two/b.png", "owl"])})
    paths = load_splits("d/t.csv", ReadOptions(image_dir="d/i"))["train"]["image"]
    assert list(paths) == [os.path.abspath("d/i/one/my cat (1).png"), os.path.abspath("d/i/two/b.png")]


def test_a_missing_file_does_not_borrow_its_namesake():
    write({"i/cat/1.png": "", "t.csv": "path,label\n/old/cat/1.png,cat\n/old/owl/1.png,owl"})
    with pytest.raises(ValueError, match=r"owl/1.png.*one is missing"):
        read("d/t.csv", image_dir="d/i")


def test_a_workbooks_hidden_sheets_are_passed_over():
    write("a.png b.png")
    book = openpyxl.Workbook()
    for sheet, labels in ((book.active, ["cat", "owl"]), (book.create_sheet("old"), ["x", "y"])):
        for row in [("path", "label"), *zip(["a.png", "b.png"], labels, strict=True)]:
            sheet.append(row)
    book["old"].sheet_state = "hidden"
    book.save("d/t.xlsx")
    assert read() == {"train": PETS}


def test_a_file_name_that_is_not_utf_8():
    name = os.fsdecode(b"caf\xe9 100%25")
    write({f"cat/{name}.png": "", "owl/b.HIF": ""})
    assert read() == {"train": {name: "cat", "b": "owl"}}
    write({f"{name}/c.png": ""})
    with pytest.raises(ValueError, match=r"class folder.*caf.*not UTF-8"):
        read()


@pytest.mark.parametrize("kind", ["zip", "gztar", "tar"])
def test_a_damaged_archive_is_refused_by_name(kind):
    write({f"cat/{number}.png": os.urandom(2000).hex() for number in range(4)})
    archive = Path(shutil.make_archive("broken", kind, "d"))
    whole = archive.read_bytes()
    cut = whole.rindex(b"././@PaxHeader") + 9 if kind == "tar" else len(whole) // 2
    for content in (whole[:cut], whole[:cut] + b"x" * 200 + whole[cut + 200 :]):
        archive.write_bytes(content)
        with pytest.raises(ValueError, match=r"Cannot unpack 'broken|Cannot unpack .*/broken"):
            load_splits(archive)


def test_a_tar_needs_no_filter_keeps_its_links_and_stays_inside(monkeypatch):
    monkeypatch.delattr(tarfile.TarFile, "extractall")
    write("cat/a.png owl/b.png")
    Path("d/owl/c.png").symlink_to("b.png")
    os.link("d/cat/a.png", "d/cat/e.png")
    assert read(shutil.make_archive("pets", "tar", "d")) == {"train": PETS | {"c": "owl", "e": "cat"}}
    with tarfile.open("pets.tar", "a") as tar:
        tar.add("d/cat/a.png", "../out.png")
    with pytest.raises(ValueError, match="leads out of the archive"):
        read("pets.tar")


def test_sorted_folders_read_back():
    write(dict.fromkeys(["AC%2FDC/a.png", "100%25 wool/b.png", "unsure/c.png", "none of these/e.png"], ""))
    with pytest.warns(UserWarning, match="'unsure' .1 image. is no class"):
        assert read() == {"train": {"a": "AC/DC", "b": "100% wool"}}
    assert read(as_tags=True) == {"train": {"a": ["AC/DC"], "b": ["100% wool"], "e": []}}


@pytest.mark.parametrize(("column", "folder"), [("image", "d/out"), ("path", "d")])
@pytest.mark.parametrize("suffix", ["csv", "parquet"])
def test_answer_tables_read_back(column, folder, suffix):
    """Answers for files count their paths from where `predict` ran, and those for a dataset keep its column."""
    write("a.png b.png c.png e.png out/.keep")
    answers = {
        column: [f"{'d/' * (column == 'image')}{name}.png" for name in "abce"],
        "label": ["cat", "owl", "none of these", "unsure"],
        "score": [0.9, 0.9, 0.1, 0.6],
    }
    tags = ["cat|owl", "owl", "", "cat"] if suffix == "csv" else [["cat", "owl"], ["owl"], [], ["cat"]]
    for columns, left_out, expected in [(answers | {"labels": tags}, 1, TAGGED), (answers, 2, PETS)]:
        getattr(Dataset.from_dict(columns), f"to_{suffix}")(file := f"{folder}/answers.{suffix}")
        with pytest.warns(UserWarning, match=f"Left out {left_out} of 4"):
            assert read(file) == {"train": expected}


def test_a_column_of_scores_does_not_hide_joined_tags():
    write({"a.png": "", "b.png": "", "t.csv": "path,label,score\na.png,cat|owl,1\nb.png,owl,1"})
    with pytest.raises(ValueError, match="label_separator"):
        read()


@pytest.mark.parametrize("text", ["image,label\na.png,unsure", "image,label,score,label_2\na.png,unsure,0.9,unsure"])
def test_a_class_of_the_users_may_be_called_unsure(text):
    write({"a.png": "", "t.csv": text})
    assert read() == {"train": {"a": "unsure"}}


@pytest.mark.parametrize("text", ["image,label,score\ncat/a.png,owl,0.9", "path,label\ncat/a.png,owl"])
def test_a_stray_table_does_not_win_by_a_split_in_its_name(text):
    write({"cat/a.png": "", "owl/b.png": "", "train_old.csv": text})
    with pytest.raises(ValueError, match=r"two readings.*train_old"):
        read()


def test_a_table_of_credits_is_no_rival_of_the_class_folders():
    paths = ["cat/a.png", "cat/c.png", "owl/b.png", "owl/e.png"]
    write(dict.fromkeys(paths, "") | {"from.csv": table(["path", "url"], *([path, f"{path}/page"] for path in paths))})
    assert read() == {"train": PETS | {"c": "cat", "e": "owl"}}


def test_a_numbered_class_called_valid_is_no_split():
    write("valid/a.png valid/b.png invalid/c.png")
    write({"metadata.csv": "file_name,label\nvalid/a.png,1\nvalid/b.png,1\ninvalid/c.png,0"})
    assert read() == {"train": {"a": "1", "b": "1", "c": "0"}}


def test_a_missing_training_image_is_not_taken_from_the_test_split():
    write({"train/1.png": "", "test/1.png": "", "test/2.png": "", "train.csv": "path,label\n1.png,cat\n2.png,owl"})
    assert [os.path.exists(path) for path in load_splits("d")["train"]["path"]] == [True, False]


def test_broken_training_labels_never_leave_the_validation_split_to_train_on():
    write({"train2017/a.png": "", "val2017/v.png": "", "annotations/instances_val2017.json": coco({"v": ["cat"]})})
    write({"annotations/instances_train2017.json": '{"images": ['})
    with pytest.raises(ValueError, match=r"Cannot read.*instances_train2017"):
        read()


@pytest.mark.parametrize("fields", ["cat\t3\t4", "cat 1 2 30 40", "3 7", "1 0", "1,1,2,2,0"])
def test_a_list_with_further_fields_is_refused(fields):
    write({"a.png": "", "b.png": "", "train.txt": f"a.png {fields}\nb.png {fields}"})
    with pytest.raises(ValueError, match=r"train.txt.*keep only"):
        read()


def test_batches_that_each_bring_a_table():
    write("batch_1/a.png batch_2/b.png")
    write({"batch_1/labels.csv": "path,label\na.png,cat", "batch_2/labels.csv": "path,label\nb.png,owl"})
    assert read() == {"train": PETS}


def test_without_a_file_of_names_class_folders_name_the_numbers():
    write("train/cat/a.png train/owl/b.png val/c.png")
    write({"train.txt": "cat/a.png 1\nowl/b.png 0", "val.txt": "val/c.png 0"})
    assert read() == {"train": PETS, "validation": {"c": "owl"}}


def test_yolos_settings_stand_for_their_folder():
    write({"images/a.png": "", "labels/a.txt": CAT, "data.yaml": "names: [no]"})
    assert read("d/data.yaml") == {"train": {"a": ["no"]}}


LISTS = {"folds/0.txt": "../images/a.png\n/old/images/b.png\n", "folds/1.txt": "./images/v.png\n"}


@pytest.mark.parametrize("source", ["d", "d/data.yaml"])
@pytest.mark.parametrize(
    ("settings", "train", "val"),
    [
        ("path: .\ntrain: folds/0.txt\nval: [folds/1.txt]", "images", "images"),
        ("train: images\nval: folds/1.txt", "images", "images"),
        ("path: pets\ntrain: one/images\nval: two/images", "pets/one/images", "pets/two/images"),
        ("path: ../datasets/pets\ntrain: images/one\nval: images/two/", "images/one", "images/two"),
        ("train: /content/images\nval: C:\\pets\\images\\two", "images", "images/two"),
    ],
)
def test_yolos_settings_keep_the_validation_images_out(source, settings, train, val):
    boxes = {f"{train}/a": CAT + OWL, f"{train}/b": OWL, f"{val}/v": CAT}
    write({f"{stem}.png": "" for stem in boxes} | LISTS | {"data.yaml": f"{settings}\nnames: [cat, owl]"})
    write({f"{stem.replace('images', 'labels')}.txt": text for stem, text in boxes.items()})
    assert read(source) == {"train": {"a": ["cat", "owl"], "b": ["owl"]}, "validation": {"v": ["cat"]}}


def test_each_of_several_yolo_settings_is_followed():
    write({f"pets/images/{stem}.png": "" for stem in "abv"} | {f"pets/labels/{stem}.txt": CAT for stem in "abv"})
    write({f"pets/{stem}.list": f"images/{stem}.png" for stem in "abv"})
    for name, (train, val) in {"one": "av", "two": "va", "lost": "xy"}.items():
        write({f"cfg/{name}.yaml": f"path: ../pets\ntrain: {train}.list\nval: {val}.list\nnames: [cat]"})
    with pytest.warns(UserWarning, match="Passed over.*b.png"):
        assert read("d/cfg/two.yaml") == {"train": {"v": ["cat"]}, "validation": {"a": ["cat"]}}
    with pytest.raises(ValueError, match=r"several settings files.*one.yaml"):
        read()
    with pytest.raises(ValueError, match=r"Cannot find the training images.*lost.yaml"):
        read("d/cfg/lost.yaml")


def test_labelmes_flag_to_ignore_an_image_leaves_it_out():
    write({"a.png": "", "b.png": "", "a.json": shapes("cat"), "b.json": shapes() | {"flags": {"__ignore__": True}}})
    with pytest.warns(UserWarning, match="Left out 1 of 2"):
        assert read() == {"train": {"a": ["cat"]}}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"path,label\ncat/a.png,owl,more", "cannot be used.*Expected 2 fields"),
        ("path,label\ncat/a.png,owl".encode("utf-16"), "cannot be used.*not UTF-8"),
        ("id,label\na,chouette effrayée".encode("cp1252"), "cannot be used.*not UTF-8"),
        (b"path,label\n/old/cat/a.png,owl", "cannot be used.*--image_dir"),
        (b"path,label\ncat/a.png,cat|owl", "two readings"),
        (b"path,label\ncat/a.png,{'choices': 1}", "as Python prints it"),
    ],
)
def test_a_label_file_beside_class_folders_is_never_passed_over(content, message):
    write("cat/a.png owl/b.png")
    Path("d/new.csv").write_bytes(content)
    with pytest.raises(ValueError, match=message):
        read()


@pytest.mark.parametrize("text", ["label,text\ncat,tabby", "id,name\n0,cat", "image,label,score\npile/x.png,cat,0.9"])
def test_a_table_about_classes_or_other_images_is_a_stray_one(text):
    write({"cat/a.png": "", "owl/b.png": "", "labels.csv": text})
    with pytest.warns(UserWarning, match="Passed over 1 file.*labels.csv"):
        assert read() == {"train": PETS}
