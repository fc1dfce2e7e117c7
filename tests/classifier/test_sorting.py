import csv
import os

import pytest
from tiny import CLASSES, picture, write_folder

from peft_empl import PromptClassifier, add, sort_images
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
    for name in Folders(tmp_path, labels).names.values():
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
