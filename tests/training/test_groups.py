"""A test figure must not flatter: every split, fold and interval keeps a group whole."""

import json

import numpy as np
import pytest
import torch
from PIL import Image
from scipy.stats import binomtest

from peft_empl import check, fit
from peft_empl.data.labelled import LabelledImages
from peft_empl.data.splits import ReadOptions
from peft_empl.heads.folds import have_copies, joined_groups
from peft_empl.training.job import Job, Options

NAMES = ["cat", "owl"]


def pattern(seed, noise=0, variant=0):
    """A picture of nothing, so that no label of it can be learned."""
    pixels = np.random.RandomState(seed).randint(0, 256, (4, 4, 3)).repeat(8, 0).repeat(8, 1)
    pixels = pixels + np.random.RandomState([seed, variant]).normal(0, noise, pixels.shape)
    return Image.fromarray(pixels.clip(0, 255).astype("uint8"))


def items(views, count=16, tags=False):
    """Of features, in which the views of an item are too far apart for near copies, and still give it away."""
    random = np.random.default_rng(0)
    return [
        {"image_embeds": (centre + 0.5 * random.normal(size=24)).tolist(), "item": f"P{item}"}
        | {"kind": [NAMES[item % 2]] if tags else NAMES[item % 2]}
        for item, centre in enumerate(random.normal(size=(count, 24)))
        for _ in range(views)
    ]


def trained(clip, folder, rows, **flags):
    job = Job(rows, str(folder), Options.of({"model": clip.folder, "max_steps": 0, **flags}))
    job.train()
    return job


def items_of(rows, views=3):
    return set((rows.positions // views).tolist())


def test_holdout_keeps_near_copies_on_one_side(clip, tmp_path):
    rows = [{"image": pattern(item, 8, crop), "label": NAMES[item % 2]} for item in range(16) for crop in range(3)]
    job = trained(clip, tmp_path, rows, holdout=0.25)
    data = job.data["label"]
    assert (len(data.test), len(items_of(data.test)), len(items_of(data.train))) == (12, 4, 12)
    figure = job.measure()[0].results[0].figure
    assert figure[1:] == pytest.approx(binomtest(round(4 * figure.value), 4).proportion_ci(method="wilson"), abs=0.07)

    job = trained(clip, tmp_path, rows, holdout=0.25, shots=6)
    data = job.data["label"]
    fair = [row for row in data.test.positions.tolist() if row // 3 not in items_of(data.train)]
    with pytest.warns(UserWarning, match=f"{12 - len(fair)} of the 12 images are training images or copies"):
        assert job.measure()[0].results[0].images == len(fair)


@pytest.mark.parametrize("shots", [None, 4])
def test_holdout_keeps_an_item_on_one_side_in_every_view(clip, tmp_path, shots):
    rows = [row | {"size": ["big", "small"][number % 2]} for number, row in enumerate(items(3))]
    job = trained(clip, tmp_path, rows, holdout=0.25, shots=shots, group_column="item", label_column=["kind", "size"])
    for data in job.data.values():
        assert len(data.test) == 12
        assert not items_of(data.test) & items_of(data.train)


def test_holdout_passes_over_a_huge_group_and_refuses_classes_of_one():
    def read(groups):
        rows = [{"image": "a.png", "label": NAMES[row % 2], "item": one} for row, one in enumerate(groups)]
        return LabelledImages.of(rows, ReadOptions(group_column="item"))

    assert read(["A7", "a7 ", "7", "7.0", "", ""]).groups.tolist() == [0, 0, 2, 2, 4, 5]
    for seed in range(5):
        assert read(["video"] * 70 + [""] * 30).hold_out(0.2, seed)[1].counts.tolist() == [10, 10]
    with pytest.raises(ValueError, match="nor of one group"):
        read(["a", "b"] * 4).hold_out(0.5, 0)


@pytest.mark.parametrize("tags", [False, True])
def test_the_estimate_and_the_heads_folds_leave_out_whole_items(clip, tags):
    rows, metric = items(6, 24, tags), "f1" if tags else "accuracy"
    flattered, honest = (
        check(rows, model=clip.folder, **flags) for flags in ({"label_column": "kind"}, {"group_column": "item"})
    )
    assert flattered[metric] - honest[metric] > 0.15
    assert honest["interval"][0] < 0.5 < flattered["interval"][0]

    new = torch.randn(200, 24, generator=torch.Generator().manual_seed(0))
    jobs = (fit(rows, model=clip.folder, max_steps=0, label_column="kind", group_column=one) for one in (None, "item"))
    overconfident, modest = (one._adapted.logits(new).std(1).mean() for one in jobs)
    assert modest < 0.8 * overconfident


def test_an_item_in_two_splits_is_named_and_the_page_keeps_the_flag(clip, cli, tmp_path):
    lines = ["image,label,Patient,split"]
    for row, patient in enumerate(["P1", "P1", "P2", "P3", "", "", "p2", "P4", "", "P4"]):
        pattern(row).save(tmp_path / f"{row}.png")
        lines.append(f"{row}.png,{NAMES[row % 2]},{patient},{'train' if row < 6 else 'test'}")
    (tmp_path / "t.csv").write_text("\n".join(lines))
    flags = ["--dataset", tmp_path / "t.csv", "--model", clip.folder, "--group_column"]
    for command in (
        ["train", "--max_steps", 0, "--output_dir", tmp_path / "out"],
        ["check", "--report", tmp_path / "r.html"],
    ):
        assert (
            "1 group of 'patient' in two splits, which flatters the test: 'P2'." in cli(*command, *flags, "patient").err
        )
    assert json.dumps({"group_column": "patient"}, separators=",:")[1:-1] in (tmp_path / "r.html").read_text("utf-8")
    assert "There is no column 'video'; set `group_column`" in cli("check", *flags, "video").err


def test_training_images_saved_again_are_no_test(clip, cli, tmp_path):
    def save(seed, split, suffix):
        (folder := tmp_path / "data" / split / NAMES[seed % 2]).mkdir(parents=True, exist_ok=True)
        pattern(seed).save(folder / f"{seed}{suffix}", quality=90)

    for seed in range(12):
        save(seed, "train", ".png")
        save(seed, "test", ".jpg")
    train = [
        "train",
        "--dataset",
        tmp_path / "data",
        "--model",
        clip.folder,
        "--max_steps",
        0,
        "--output_dir",
        tmp_path / "out",
    ]
    outcome = cli(*train)
    assert outcome.out.startswith("estimate")
    assert "so this is no fair test" in outcome.err
    for seed in range(20, 26):
        save(seed, "test", ".jpg")
    outcome = cli(*train)
    assert outcome.out.startswith("test, 6 images")
    assert "12 of the 18 images are training images or copies of them" in outcome.err


def test_chance_likenesses_do_not_chain_items_together():
    features = torch.randn(400, 16, generator=torch.Generator().manual_seed(0)) + 4
    labels, rows = torch.zeros(400, dtype=int), torch.arange(400)
    assert len(joined_groups(features, labels, rows).unique()) < 350
    assert len(joined_groups(features, labels, rows // 10).unique()) > 30


def test_a_class_of_look_alikes_has_no_originals_and_copies_join_items():
    torch.manual_seed(0)
    varied, sea = torch.randn(60, 200), torch.randn(200) + 0.05 * torch.randn(30, 200)
    train, labels = torch.cat([varied, sea[:20]]), torch.arange(80) // 20
    test = torch.cat([sea[20:], varied[:3] + 0.1 * torch.randn(3, 200)])
    assert have_copies(test, train, labels, False).tolist() == [False] * 10 + [True] * 3

    groups = joined_groups(varied[[0, 1, 1, 2, 3, 4]], torch.zeros(6, dtype=int), torch.tensor([7, 7, 9, 9, 5, 6]))
    assert groups.unique(return_counts=True)[1][groups].tolist() == [4, 4, 4, 4, 1, 1]
