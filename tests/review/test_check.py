"""What `check` finds."""

import shutil

import numpy as np
import pytest
import torch
from scipy.stats import binomtest
from tiny import picture, rows, write_folder

from peft_empl import check
from peft_empl.evaluation.metrics import jackknife, wilson
from peft_empl.heads.doubt import pick


def test_check_finds_the_wrong_label_and_the_copy(clip, cli, messy, tmp_path, odd_name):
    (found,) = cli(
        "check", "--dataset", messy, "--model", clip.folder, "--unlabelled", tmp_path / "pile", "--json"
    ).json
    worst = found["suspects"][0]
    assert (worst["image"], worst["label"], worst["suggested"]) == (
        f"{messy}/golden_retriever/wrong.png",
        "golden_retriever",
        "cat",
    )
    assert [f"{messy}/cat/0.png", f"{messy}/cat/<b>copy.png"] in [sorted(group) for group in found["duplicates"]]
    assert found["accuracy"] == pytest.approx(25 / 26)
    assert found["interval"][0] < 0.85 < found["accuracy"] < found["interval"][1] < 1
    for row in found["thresholds"]:
        answered = round(26 * row["answered"])
        expected = answered and binomtest(round(answered * row["accuracy"]), answered).proportion_ci(method="wilson")
        # The one copy counts for less than an image.
        assert row["interval"] == (pytest.approx(expected, abs=0.03) if answered else None)
    assert found["recall"] == {odd_name: 1, "cat": 1, "golden_retriever": pytest.approx(8 / 9)}
    assert found["confused"] == [{"classes": ["cat", "golden_retriever"], "images": 1}]
    assert sorted(path.rpartition("/")[2] for path in found["label_next"]) == ["8.png"] * 3 + ["9.png"] * 3
    text = cli("check", "--dataset", messy, "--model", clip.folder, "--report", tmp_path / "page.html").out
    assert "wrong.png" in text
    low, high = found["thresholds"][0]["interval"]
    assert f"{100 * low:.0f} to {100 * high:.0f}" in text.partition("--min_score")[2]
    assert f"<td>{low:.0%} to {high:.0%}</td>" in (tmp_path / "page.html").read_text(encoding="utf-8")


def test_one_image_a_class_gives_picks_and_no_estimate(clip):
    found = check(rows(count=1), model=clip.folder, unlabelled=[picture("owl", 1)])
    assert (found["accuracy"], found["suspects"], found["label_next"]) == (None, [], ["unlabelled image 0"])


def test_picks_spread_over_what_is_doubtful_and_unlabelled():
    centres = torch.eye(4).repeat_interleave(10, 0) + 0.01 * torch.randn(40, 4)
    probabilities = torch.tensor([[0.5, 0.5]] * 30 + [[1.0, 0.0]] * 10)
    assert sorted(row // 10 for row in pick(centres, torch.eye(4)[:1], probabilities, 2)) == [1, 2]


def test_intervals_against_known_values():
    assert wilson(0.8, np.arange(10))[1:] == pytest.approx((0.490, 0.943), abs=1e-3)
    values = torch.rand(4000, generator=torch.Generator().manual_seed(0)).numpy()
    figure = jackknife(lambda rows: {"mean": values[rows].mean()}, ["mean"], np.arange(4000))["mean"]
    assert figure.high - figure.value == pytest.approx(2.26 * (1 / 12 / 4000) ** 0.5, rel=0.5)


def test_a_class_of_nothing_but_copies_is_reported(clip, tmp_path):
    write_folder(tmp_path, ["cat", "owl"])
    shutil.copytree(tmp_path / "cat", tmp_path / "lynx")
    with pytest.warns(UserWarning, match="4 images again under another label"):
        found = check(tmp_path, model=clip.folder)
    assert [f"{tmp_path}/cat/0.png", f"{tmp_path}/lynx/0.png"] in found["duplicates"]
