"""Each protocol runs from end to end on a tiny model."""

import json
import re
import runpy
import sys

import numpy as np
import pytest
import torch
from datasets import Dataset, Image
from tiny import COLORS, ROOT, picture

from peft_empl.data.words import read_as_words

NAMES = list(COLORS)
PROTOCOLS = {
    "cross_dataset": ["data"],
    "domain_shift": [],
    "union": ["--by", "attribute", "--replay"],
    "product": [],
    "continual": ["--tasks", "3"],
    "columns": ["--shots", "2"],
    "many_images": ["--shots", "3"],
    "ablations": ["--learning_rate", "0.1", "--plot", "weights.png"],
}
ON_THE_SUITE = {
    "few_shot": ["--shots", "1", "4", "--plot", "shots.png"],
    "base_to_new": ["--methods", "ProDA", "ProDA with EMPL"],
    "tower": ["--shots", "4", "--new_names"],
    "prompts": ["--shots", "2", "--changes", '{"frozen_pull": 2}'],
    "algebra": ["--parts", "2", "3", "--replay"],
    "descriptions": ["--shots", "1"],
    "composites": ["--shots", "4"],
    "open_vocabulary": ["--shots", "4"],
    "trust": ["--shots", "3"],
    "unlabelled": [],
    "tune_head": ["--shots", "2", "--changes", '{"tuned_share": 1}'],
}


def figures_of(lines):
    return {
        row[0]: [float(cell.split()[0]) for cell in row[1:]]
        for row in (line.strip("| ").split(" | ") for line in lines[2:])
    }


def write_data(folder, multi_label=False):
    for split, seeds in {"train": range(4), "test": range(4, 6)}.items():
        rows = [
            {
                "image": picture(name, seed),
                "label": [name, NAMES[index - 2]] if multi_label else name,
                "domain": ["photo", "sketch"][seed % 2],
                "attribute": ["old", "new"][index % 2],
                "object": NAMES[index // 2],
            }
            for index, name in enumerate(NAMES[:-1] if split == "train" and folder.name == "pairs" else NAMES)
            for seed in seeds
        ]
        Dataset.from_list(rows).cast_column("image", Image()).to_parquet(folder / f"{split}.parquet")
    return folder


@pytest.fixture
def run(clip, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(ROOT / "benchmarks")

    def run(script, data, *flags):
        shared = ["--model", clip.folder, "--seeds", "0", "--max_steps", "1"]
        monkeypatch.setattr(sys, "argv", [script, str(data), *flags, *shared])
        monkeypatch.delitem(sys.modules, "runner", raising=False)  # it remembers datasets by their path
        runpy.run_path(str(ROOT / "benchmarks" / f"{script}.py"))
        return capsys.readouterr().out.splitlines()

    return run


def assert_is_a_table_of_percentages(lines):
    header, _, *rows = [line.strip("| ").split(" | ") for line in lines]
    assert rows
    for row in rows:
        assert len(row) == len(header)
        assert all(re.fullmatch(r"[-+]?(100\.0|\d\d?\.\d)( ± \d+\.\d)?|-", cell) for cell in row[1:]), row


@pytest.mark.parametrize("script", PROTOCOLS)
def test_a_protocol_prints_its_table(run, tmp_path, script):
    data = write_data(tmp_path / ("pairs" if "product" in script else "data"))  # a product needs an unseen pair
    assert_is_a_table_of_percentages(run(script, data, *PROTOCOLS[script]))


@pytest.mark.parametrize("script", ON_THE_SUITE)
def test_a_benchmark_on_the_suite_prints_its_tables(run, tmp_path, script):
    write_data(tmp_path / "data")
    for table in "\n".join(run(script, tmp_path, "--sets", "data", *ON_THE_SUITE[script])).split("\n\n"):
        assert_is_a_table_of_percentages(table.splitlines())


def test_base_to_new_compares_a_changed_setting(run, tmp_path):
    write_data(tmp_path / "data")
    lines = run("base_to_new", tmp_path, "--sets", "data", "--changes", '{"learning_rate": 0.1}')
    for table in "\n".join(lines).split("\n\n"):
        assert_is_a_table_of_percentages(table.splitlines())
    assert lines[-1].startswith('| `{"learning_rate": 0.1}`, over deep context')


def test_the_multi_label_protocol_prints_its_table(run, tmp_path):
    data = write_data(tmp_path / "data", multi_label=True)
    assert_is_a_table_of_percentages(run("multi_label", data))


def test_the_tags_benchmark_prints_its_tables(run, tmp_path):
    for table in "\n".join(run("tags", write_data(tmp_path / "data", multi_label=True))).split("\n\n"):
        assert_is_a_table_of_percentages(table.splitlines())


def test_an_interval_is_the_binomial_one_and_a_gain_is_paired(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    from tables import cell, share

    ids = torch.arange(400)
    first, second = share(ids < 200, ids), share(ids < 204, ids)
    assert float(cell([first]).split()[2]) == pytest.approx(196 * (0.25 / 400) ** 0.5, rel=0.1)
    gain, _, margin = cell([second - first], "+").split()
    assert (gain, float(margin)) == ("+1.0", pytest.approx(196 * (0.01 * 0.99 / 400) ** 0.5, rel=0.15))


def test_the_diagnostics_are_drawn(run, tmp_path):
    run("diagnostics", write_data(tmp_path / "data"), "--output_dir", ".")
    assert sorted(path.name for path in tmp_path.glob("*.png")) == ["curves.png", "gap.png", "prompts.png"]


def test_the_protocols_measure_what_they_say(run, clip, tmp_path):
    """Zero-shot is the stock model's accuracy, and colours are easy for a head."""
    data = write_data(tmp_path / "data")
    pixels = clip.processor.image_processor(
        [picture(name, seed) for name in NAMES for seed in (4, 5)], return_tensors="pt"
    )
    texts = clip.text([f"a photo of a {read_as_words(name)}" for name in NAMES])
    right = clip.model()(**texts, **pixels).logits_per_image.argmax(1) == torch.arange(len(NAMES)).repeat_interleave(2)
    figures = figures_of(run("domain_shift", data))
    assert figures["zero-shot"][-1] == pytest.approx(100 * right.float().mean().item(), abs=0.06)
    assert figures["deep context, with statistics"] == [100, 100, 100]


def test_the_search_benchmark_finds_colours_and_times_a_pile_that_it_does_not_read(run, tmp_path):
    write_data(tmp_path / "data")
    lines = run("search", tmp_path, "--sets", "data", "--pile_sizes", "30")
    searched, filtered, timed = (figures_of(table.splitlines()) for table in "\n".join(lines).split("\n\n"))
    assert min(searched["search"][1], *filtered["4 images"]) > 80
    assert list(timed) == ["30"]


def test_the_benchmark_on_ready_features_needs_no_model(tmp_path, monkeypatch, capsys):
    random, labels = np.random.RandomState(0), np.arange(6).repeat(6)
    centres = random.standard_normal((6, 16))
    x_train, x = (centres[labels] + 0.3 * random.standard_normal((36, 16)) for _ in range(2))
    texts = centres[[0, 1, 2, 3, 5, 4]]  # the last two names mislead
    np.savez(file := tmp_path / "toy.npz", x_train=x_train, y_train=labels, x=x, y=labels, t=texts, scale=10.0)
    monkeypatch.syspath_prepend(ROOT / "benchmarks")

    def run(*flags):
        monkeypatch.setattr(sys, "argv", ["clip_features", str(file), "--shots", "4", "--seeds", "0", *flags])
        runpy.run_path(str(ROOT / "benchmarks" / "clip_features.py"))
        return capsys.readouterr().out.strip()

    assert json.loads(run("--json")) == {"toy": {"4": 100.0}}
    figures = figures_of(run().splitlines())
    assert list(figures) == ["zero-shot", "Tip-Adapter", "LP++", "GDA", "peft-empl"]
    assert (figures["zero-shot"], figures["GDA"]) == ([66.7], [100])
    for table in run("--uses").split("\n\n"):
        assert_is_a_table_of_percentages(table.splitlines())
