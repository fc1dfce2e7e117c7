"""Each protocol runs from end to end on a tiny model."""

import re
import runpy
import sys

import pytest
from datasets import Dataset, Image
from tiny import COLORS, ROOT, picture

NAMES = list(COLORS)
PROTOCOLS = {
    "base_to_new": ["--methods", "zero-shot", "ProDA with EMPL", "EMPL, defaults"],
    "cross_dataset": ["data"],
    "domain_shift": [],
    "union": ["--by", "attribute", "--replay"],
    "product": [],
    "continual": ["--tasks", "3"],
    "ablations": ["--plot", "weights.png"],
}
ON_THE_SUITE = {
    "few_shot": ["--shots", "1", "4", "--plot", "shots.png"],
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
        assert all(re.fullmatch(r"100\.0|\d\d?\.\d", cell) for cell in row[1:]), row


@pytest.mark.parametrize("script", PROTOCOLS)
def test_a_protocol_prints_its_table(run, tmp_path, script):
    data = write_data(tmp_path / ("pairs" if "product" in script else "data"))  # a product needs an unseen pair
    assert_is_a_table_of_percentages(run(script, data, *PROTOCOLS[script]))


def test_the_multi_label_protocol_prints_its_table(run, tmp_path):
    data = write_data(tmp_path / "data", multi_label=True)
    assert_is_a_table_of_percentages(run("multi_label", data, "--prompts", "1", "128"))


def test_the_diagnostics_are_drawn(run, tmp_path):
    run("diagnostics", write_data(tmp_path / "data"), "--output_dir", ".")
    assert sorted(path.name for path in tmp_path.glob("*.png")) == ["curves.png", "gap.png", "prompts.png"]
