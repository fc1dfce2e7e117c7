"""Devices, and the documented command for several processes."""

import os
import re
import shlex
import socket
import subprocess
import sys
from functools import partial

import pytest
import torch
from accelerate import Accelerator
from accelerate.state import AcceleratorState
from tiny import CLASSES, ROOT, launch_two, write_folder

from peft_empl import EMPLTrainingArguments, PromptClassifier
from peft_empl.training import arguments as module


def test_the_asked_gpu_is_the_trainers(tmp_path, monkeypatch):
    make, chosen = partial(EMPLTrainingArguments, str(tmp_path)), []
    monkeypatch.setattr(module, "pick_device", torch.device)
    monkeypatch.setattr(torch.accelerator, "set_device_index", chosen.append)
    try:
        arguments = module.arguments_on("cuda:1", make)
        assert (str(arguments.device), str(Accelerator().device), chosen) == ("cuda:1", "cuda:1", [1])
    finally:
        AcceleratorState._reset_state(reset_partial_state=True)
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(ValueError, match="CUDA_VISIBLE_DEVICES"):
        module.arguments_on("cuda:1", make)


def test_the_documented_cpu_command_writes_the_table_of_one_process(parts, cli, tmp_path, monkeypatch):
    page = (ROOT / "docs/deploying.md").read_text(encoding="utf-8")
    words = shlex.split(re.search(r"On a CPU, .*?\$ torchrun (.*?)\n", page, re.DOTALL)[1])
    monkeypatch.chdir(tmp_path)
    (tmp_path / "out").mkdir()
    (tmp_path / "out/photos").symlink_to(parts[0])
    write_folder(tmp_path / "dump", ["cat", "golden_retriever", "owl"], count=175)  # over one round
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": socket.if_indextoname(1)}
    command = [sys.executable, "-m", "torch.distributed.run", "--log_dir", "logs", *words]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr[-3000:]
    assert sorted(path.name for path in tmp_path.glob("logs/*/attempt_0/*")) == ["0", "1"]
    assert done.stdout == cli("predict", "out/photos", "dump", "--output", "one.csv").out
    assert (tmp_path / "answers.csv").read_text() == (tmp_path / "one.csv").read_text()


SCRIPT = """
import os, sys, torch
from peft_empl import fit
from peft_empl.training import tower

losses, errors_aside = [0, 1], tower._errors_aside
tower._errors_aside = lambda *inputs: 0 * errors_aside(*inputs) + losses.pop()  # so that the tower is kept
data, model, folder = sys.argv[1:]
classifier = fit(data, model=model, output_dir=folder, max_steps=1, tune_images=True)
torch.save(classifier.predict_proba(data + "/cat/0.png"), folder + os.environ["RANK"])
"""


def test_fit_saves_what_each_of_two_processes_trained(clip, tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    launch_two(tmp_path / "script.py", write_folder(tmp_path / "data"), clip.folder, tmp_path / "out")
    saved = PromptClassifier.from_pretrained(tmp_path / "out")
    assert sorted(saved.classes) == sorted(CLASSES)
    assert (tmp_path / "out/tower/adapter_model.safetensors").exists()
    for rank in "01":
        torch.testing.assert_close(
            torch.load(tmp_path / f"out{rank}"), saved.predict_proba(tmp_path / "data/cat/0.png")
        )
