import pytest
import torch
from tiny import ROOT, picture, rows

from peft_empl import PromptClassifier, add, compose, edit
from peft_empl.adapter.adapter import Adapter


def answers(adapter, kinds, **options):
    return PromptClassifier.from_pretrained(adapter, **options).predict([picture(kind, 99) for kind in kinds])


def test_renames_happen_at_once_in_every_part(parts, cli, tmp_path):
    compose(parts).save_pretrained(tmp_path)
    flags = ["--rename", "cat", "boat", "--rename", "boat", "cat", "--drop", "lamp", "annual crop"]
    assert cli("edit", tmp_path, *flags, "--output_dir", tmp_path).code == 0
    assert Adapter.load(tmp_path).classes == ["boat", "golden_retriever", "cat"]
    assert answers(tmp_path, ["cat", "boat"]) == ["boat", "cat"]


def test_renaming_onto_a_class_gives_the_statistics_of_the_two_together(clip):
    data = [{"image": picture(kind, seed), "label": kind} for kind in ("cat", "lamp", "owl") for seed in range(3)]
    merged = edit(add(clip.folder, data), rename={"owl": "cat"})
    joint = add(clip.folder, [{**row, "label": row["label"].replace("owl", "cat")} for row in data])
    ours, theirs = (one.model_of("label").statistics for one in (merged, joint))
    torch.testing.assert_close(ours.means, theirs.means, atol=1e-6, rtol=0)
    torch.testing.assert_close(ours.scatter(), theirs.scatter(), atol=1e-5, rtol=0)
    assert torch.equal(merged.written()[1]["empl_image_classes"], joint.written()[1]["empl_image_classes"])


def test_a_dropped_classs_images_can_come_back(parts):
    dropped = edit(compose(parts[:2]), drop=["cat"])
    assert len(dropped.written()[1]["empl_image_ids"]) == 12
    assert answers(add(dropped, rows(["cat"])), ["cat", "boat"]) == ["cat", "boat"]


def test_format_1_says_what_it_still_counts(clip, tmp_path):
    with pytest.warns(UserWarning, match="hashes of 4 dropped images stay"):
        edit(ROOT / "tests/fixtures/format-1", drop=["golden_retriever"]).save_pretrained(tmp_path)
    assert answers(tmp_path, ["cat", "AnnualCrop"], base_model=clip.folder) == ["cat", "AnnualCrop"]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"drop": ["dog"]}, "no class 'dog'"),
        ({"drop": ["cat", "golden_retriever"]}, "would be left"),
        ({"drop": ["cat"], "rename": {"Cat": "owl"}}, "named twice"),
        ({"rename": {"cat": "_"}}, "holds nothing"),
        ({}, "nothing to edit"),
    ],
)
def test_a_bad_edit_is_named(parts, changes, message):
    with pytest.raises(ValueError, match=message):
        edit(parts[0], **changes)
