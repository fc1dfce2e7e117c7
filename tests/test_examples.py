"""The scripts to copy, from a dataset to a composite on the Hub."""

import runpy

import pytest
from tiny import CLASSES, ROOT, launch_two, picture, rows

from peft_empl import PromptClassifier, add


@pytest.mark.usefixtures("hub")
@pytest.mark.parametrize("script", ["run_trainer.py", "run_accelerate.py"])
def test_an_example_trains_evaluates_composes_and_pushes(clip, script, tmp_path, monkeypatch, capsys):
    path = ROOT / "examples" / script
    assert len(path.read_text().splitlines()) < 100
    rows(count=6).to_parquet(tmp_path / "data/train.parquet")
    rows(start=10).to_parquet(tmp_path / "data/test.parquet")
    add(clip.folder, rows(["lamp", "owl"])).save_pretrained(tmp_path / "other")
    words = ["--dataset", tmp_path / "data", "--model", clip.folder, "--max_steps", 4, "--output_dir", tmp_path / "out"]
    words += ["--compose_with", tmp_path / "other", "--hub_model_id", "me/both"]
    if script == "run_accelerate.py":
        printed = launch_two(path, *words, HF_DATASETS_CACHE=str(tmp_path / "datasets"))
    else:
        monkeypatch.setattr("sys.argv", [script, *map(str, words)])
        runpy.run_path(str(path))
        printed = capsys.readouterr().out

    assert printed.count("test accuracy: 100.0%") == 1
    classifier, names = PromptClassifier.from_pretrained("me/both"), [*CLASSES, "lamp", "owl"]
    assert classifier.predict([picture(name, 99) for name in names]) == names
    assert not classifier.embed_text("cat").allclose(
        PromptClassifier.from_pretrained(clip.folder).embed_text("cat"), atol=1e-3
    )
