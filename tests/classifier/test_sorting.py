import csv
import os
from pathlib import Path

import pytest
from datasets import Dataset
from tiny import CLASSES, picture, write_folder

from peft_empl import PromptClassifier, add, compose, fit, sort_images
from peft_empl.classifier.sorting import Folders
from peft_empl.data.sources import read_training_rows
from peft_empl.data.splits import ReadOptions


def read(table):
    return list(csv.DictReader(table.read_text(encoding="utf-8-sig").splitlines()))


@pytest.fixture(scope="module")
def odd(clip):
    labels = {"cat": "=1+cat", "owl": "../../owl", "boat": "bâteau"}
    data = [{"image": picture(kind, seed), "label": label} for kind, label in labels.items() for seed in range(4)]
    return PromptClassifier.from_pretrained(add(clip.folder, data))


def test_the_table_has_ranked_columns(cli, parts, tmp_path):
    pile = write_folder(tmp_path / "pile", CLASSES[:2], 1, start=9)
    outcome = cli("predict", parts[0], pile, "--top_k", 2, "--output", tmp_path / "answers.csv")
    first, _ = read(tmp_path / "answers.csv")
    scores = PromptClassifier.from_pretrained(parts[0]).predict_proba(pile / "cat/9.png").tolist()
    assert list(first) == ["image", "label", "score", "label_2", "score_2"]
    assert list(first.values()) == [str(pile / "cat/9.png"), "cat", f"{scores[0]:.4f}", CLASSES[1], f"{scores[1]:.4f}"]
    assert outcome.out.split() == ["answer", "images", "cat", "1", CLASSES[1], "1"]
    assert len(cli("predict", parts[0], pile, "--top_k", 1, "--json").json[0]["scores"]) == 1


def test_names_stay_text_in_a_spreadsheet_and_read_back(odd, tmp_path):
    sort_images(odd, write_folder(tmp_path / "pile", ["cat", "boat"], 1, start=9), output=tmp_path / "answers.csv")
    assert (tmp_path / "answers.csv").read_bytes().startswith(b"\xef\xbb\xbf")
    assert [row["label"] for row in read(tmp_path / "answers.csv")] == ["bâteau", "'=1+cat"]
    assert read_training_rows(tmp_path / "answers.csv", ReadOptions()).classes == ["=1+cat", "bâteau"]


def test_sorting_copies_and_never_overwrites_or_leaves_the_folder(odd, tmp_path):
    pile, into = write_folder(tmp_path / "pile", ["cat", "owl"], 1, start=9), tmp_path / "pile/sorted"
    (pile / "more").mkdir()
    picture("cat", 10).save(pile / "more/9.png")
    before = {path: path.read_bytes() for path in tmp_path.rglob("*.png")}
    sort_images(odd, pile, sort_into=into)
    with pytest.warns(UserWarning, match="Passed over 3"):
        sort_images(odd, pile, sort_into=into)
    after = {path: path.read_bytes() for path in tmp_path.rglob("*.png")}
    assert {path.relative_to(into).as_posix(): after[path] for path in after.keys() - before.keys()} == {
        "=1+cat/9.png": before[pile / "cat/9.png"],
        "=1+cat/9-2.png": before[pile / "more/9.png"],
        "%2E.%2F..%2Fowl/9.png": before[pile / "owl/9.png"],
    }
    assert before.items() <= after.items()


def test_every_class_gets_a_folder_of_its_own(tmp_path):
    labels = ["..", ".", "/etc", "C:\\x", "a/b", "a%2Fb", "NUL", "Cat", "cat", "x" * 300, "x" * 301, "end. "]
    for name in Folders(tmp_path, [labels]).levels[0].values():
        (tmp_path / name).mkdir()
    assert len({name.casefold() for name in os.listdir(tmp_path)}) == len(labels) + 2


def test_a_link_cannot_lead_out(odd, tmp_path):
    (tmp_path / "sorted").mkdir()
    (tmp_path / "sorted/bâteau").symlink_to(tmp_path)
    with pytest.raises(OSError, match="leads out"):
        sort_images(odd, write_folder(tmp_path / "pile", ["boat"], 1), sort_into=tmp_path / "sorted")


def test_doubtful_images_are_unsure(odd, tmp_path):
    pile = write_folder(tmp_path / "pile", ["cat", "lamp"], 1, start=9)
    sure, doubtful = odd.predict_proba(pile).amax(1).tolist()
    answers = sort_images(odd, pile, min_score=(sure + doubtful) / 2, sort_into=tmp_path / "sorted")
    assert [answer["label"] for answer in answers] == ["=1+cat", "unsure"]
    assert os.listdir(tmp_path / "sorted/unsure") == ["9.png"]
    for wrong, message in [
        ({"min_score": 70}, "0 to 1"),
        ({"output": "a.xlsx"}, "CSV"),
        ({"classes": ["unsure", "cat"], "min_score": 0.5}, "rename"),
    ]:
        with pytest.raises(ValueError, match=message):
            sort_images(odd, pile, **wrong)


@pytest.mark.usefixtures("empty_cache")
def test_many_files_are_encoded_once(odd, tmp_path):
    pile, seen = write_folder(tmp_path / "pile", count=12), []
    first = sort_images(odd, pile)
    with odd.model.vision_model.register_forward_hook(lambda *_: seen.append(1)):
        assert (sort_images(odd, pile), seen) == (first, [])


def test_a_table_replaces_only_our_own_unedited_answers(odd, tmp_path, monkeypatch):
    pile, table = write_folder(tmp_path / "pile", ["boat"], 1), tmp_path / "first/answers.csv"
    table.parent.mkdir()

    def assert_stays(content):
        table.write_bytes(content)
        with pytest.raises(FileExistsError, match="so it stays"):
            sort_images(odd, pile, output=table)
        assert table.read_bytes() == content

    assert_stays(b"image,label,score\na.png,cat,1\n")
    sort_images(odd, pile, output=table, top_k=2, overwrite=True)
    table = table.parent.rename(tmp_path / "renamed") / table.name
    assert_stays((ours := table.read_bytes()).replace("bâteau".encode(), b"corrected"))
    monkeypatch.setenv("PEFT_EMPL_CACHE", str(tmp_path / "another cache"))
    assert_stays(ours.replace(b"\r\n", b",notes\r\n"))
    table.write_bytes(ours)
    table.chmod(0o600)
    (tmp_path / "link.csv").symlink_to(table)
    sort_images(odd, pile, output=tmp_path / "link.csv")
    assert (list(read(table)[0]), table.stat().st_mode & 0o777) == (["image", "label", "score"], 0o600)


def test_a_run_that_fails_leaves_the_last_answers_and_no_half_copy(odd, tmp_path, monkeypatch):
    pile, table = write_folder(tmp_path / "pile", ["boat"], 2), tmp_path / "answers.csv"
    sort_images(odd, pile / "boat/1.png", output=table)
    before = {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}

    def on_a_full_disk(target, content):
        target.write_text("half")
        raise OSError("No space left on device")

    monkeypatch.setattr(Path, "write_bytes", on_a_full_disk)
    with pytest.raises(OSError, match="No space"):
        sort_images(odd, pile, output=table, sort_into=tmp_path / "sorted")
    with pytest.warns(UserWarning, match="no answers|not an image"):
        sort_images(odd, table, output=table)
    assert {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()} == before


def sort(root, answers):
    with Folders(root, [["cat", "owl"]]).filling() as folders:
        for image, label in answers.items():
            folders.add({"image": str(image), "label": label})


def pile_of_one_name(folder, count):
    for number in range(count):
        (folder / str(number)).mkdir()
        (folder / f"{number}/image.bmp").write_text(f"{number:03}")
    return [folder / f"{number}/image.bmp" for number in range(count)]


def test_sorting_again_names_the_copies_under_another_class(tmp_path):
    images = pile_of_one_name(tmp_path, 3)
    sort(tmp_path / "sorted", dict.fromkeys(images, "cat"))
    with pytest.warns(UserWarning, match=r"not removed: 'cat/image-2.bmp'\.$"):
        sort(tmp_path / "sorted", dict.fromkeys(images, "cat") | {images[1]: "owl"})
    assert (tmp_path / "sorted/owl/image.bmp").read_text() == (tmp_path / "sorted/cat/image-2.bmp").read_text() == "001"


def test_files_of_one_name_are_sorted_in_linear_time(tmp_path, monkeypatch):
    images, looks = pile_of_one_name(tmp_path, 100), []
    for owner, name in [(os.path, "lexists"), (Path, "read_bytes")]:
        real = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda path, real=real: looks.append(path) or real(path))
    for some in (images[:50], images):
        sort(tmp_path / "sorted", dict.fromkeys(some, "cat"))
    assert len(os.listdir(tmp_path / "sorted/cat")) == 100
    assert len(looks) < 4 * 100


def test_a_products_views_stay_apart(clip, tmp_path, monkeypatch):
    labels = {"colour": {"cat": "red", "boat": "yellow/gold"}, "label": {"cat": "cat", "boat": "boat"}}
    for view, names in labels.items():
        rows = [{"image": picture(kind, seed), "label": name} for kind, name in names.items() for seed in range(4)]
        fit(Dataset.from_list(rows), model=clip.folder, max_steps=0, view=view, output_dir=tmp_path / view)
    product = PromptClassifier.from_pretrained(compose([tmp_path / view for view in labels]))
    pile = write_folder(tmp_path / "pile", ["boat"], 1, start=9)
    (answer,) = sort_images(product, pile, output=tmp_path / "answers.csv", sort_into=pile / "sorted")
    colour, kind = (f"{max(answer['views'][view]['scores'].values()):.4f}" for view in labels)
    assert list(read(tmp_path / "answers.csv")[0].items())[3:] == [
        *[("colour", "yellow/gold"), ("colour_score", colour)],
        *[("view_label", "boat"), ("view_label_score", kind)],
    ]
    assert (pile / "sorted/yellow%2Fgold/boat/9.png").is_file()
    with pytest.warns(UserWarning, match="Passed over 1 "):
        sort_images(product, pile, sort_into=pile / "sorted")

    # With too many combinations to list, the views' answers are joined to the same result.
    (listed,) = sort_images(product, pile / "boat", top_k=3)
    monkeypatch.setattr("peft_empl.classifier.answers.MAX_CLASSES", 3)
    monkeypatch.setattr("peft_empl.adapter.views.MAX_CLASSES", 3)
    (joined,) = sort_images(product, pile / "boat", top_k=3, output=tmp_path / "answers.csv")
    assert joined == listed | {"scores": pytest.approx(listed["scores"], abs=1e-5)}
    assert product.predict(pile / "boat/9.png") == read(tmp_path / "answers.csv")[0]["label"] == listed["label"]
