"""Each protocol runs from end to end on a tiny model."""

import re
import runpy
import sys

import pytest
from datasets import Dataset, Image
from tiny import COLORS, ROOT, picture

NAMES = list(COLORS)
PROTOCOLS = {
    "examples/base_to_new.py": ["--methods", "zero-shot", "ProDA with EMPL", "EMPL, defaults"],
    "examples/few_shot.py": ["--shots", "1", "4", "--plot", "shots.png"],
    "examples/cross_dataset.py": ["data"],
    "examples/domain_shift.py": [],
    "examples/union.py": ["--by", "attribute", "--replay"],
    "examples/product.py": [],
    "examples/continual.py": ["--tasks", "3"],
    "examples/ablations.py": ["--plot", "weights.png"],
    "benchmarks/none_of_these.py": [],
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
    monkeypatch.syspath_prepend(ROOT / "examples")

    def run(script, data, *flags):
        shared = ["--model", clip.folder, "--seeds", "0", "--max_steps", "1"]
        monkeypatch.setattr(sys, "argv", [script, str(data), *flags, *shared])
        runpy.run_path(str(ROOT / script))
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
    assert_is_a_table_of_percentages(run("examples/multi_label.py", data, "--prompts", "1", "128"))


def test_the_diagnostics_are_drawn(run, tmp_path):
    run("examples/diagnostics.py", write_data(tmp_path / "data"), "--output_dir", ".")
    assert sorted(path.name for path in tmp_path.glob("*.png")) == ["curves.png", "gap.png", "prompts.png"]
