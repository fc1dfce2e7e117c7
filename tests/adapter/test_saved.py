import errno
import json
import os
import random
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import safetensors.torch
import torch
from peft import PeftModel
from tiny import COLORS, classifier_of, picture, rows

from peft_empl import PromptClassifier, compose
from peft_empl.adapter.adapter import Adapter


@pytest.fixture
def folder(parts, tmp_path):
    return Path(shutil.copytree(parts[0], tmp_path / "adapter"))


def edit_config(folder, **changes):
    file = folder / "adapter_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def test_the_folder_holds_three_plain_files(parts):
    assert sorted(os.listdir(parts[0])) == ["README.md", "adapter_config.json", "adapter_model.safetensors"]


@pytest.mark.parametrize("seed", range(5))
def test_any_adapter_reloads_to_the_same_scores(base, tmp_path, seed):
    draw = random.Random(seed)
    trainer = base.train(
        tmp_path,
        rows(draw.sample(list(COLORS), draw.randint(2, 5)), draw.randint(1, 4)),
        num_virtual_tokens=draw.randint(1, 20),
        num_prompts=draw.randint(1, 5),
        class_position=draw.choice(["front", "middle", "end", "mixed"]),
        vocab_energy=draw.choice([None, 0.7]),
        prediction_samples=draw.choice([0, 2]),
        class_statistics=draw.random() < 0.7,
    )
    reloaded = PromptClassifier.from_pretrained(tmp_path)
    for names in (None, [*COLORS, "zebra"]):
        expected = classifier_of(trainer).predict_proba(picture("cat", 99), names)
        torch.testing.assert_close(reloaded.predict_proba(picture("cat", 99), names), expected, atol=1e-5, rtol=0)


@pytest.mark.parametrize("name", ["adapter_config.json", "adapter_model.safetensors"])
def test_a_truncated_file_is_named(folder, name):
    (folder / name).write_bytes((folder / name).read_bytes()[:-20])
    with pytest.raises(ValueError, match=f"{name} is damaged"):
        PromptClassifier.from_pretrained(folder)


@pytest.mark.parametrize(
    ("damage", "message"), [(lambda t: t[:, :, 1:].clone(), "has shape"), (lambda t: t / 0, "not finite")]
)
def test_a_wrong_tensor_is_named_by_every_loader(clip, folder, damage, message):
    tensors = safetensors.torch.load((folder / "adapter_model.safetensors").read_bytes())
    tensors = {key: damage(tensor) if key.endswith("context") else tensor for key, tensor in tensors.items()}
    safetensors.torch.save_file(tensors, folder / "adapter_model.safetensors")
    for load in (PromptClassifier.from_pretrained, lambda path: PeftModel.from_pretrained(clip.model(), path)):
        with pytest.raises(ValueError, match=f"'empl_context'.*{message}"):
            load(folder)


@pytest.mark.parametrize(
    "change", [{"format_version": 99}, {"num_prompts": 10**9}, {"chain_steps": 10**9}, {"parts": [{"weight": 1}]}]
)
def test_a_config_past_the_limits_is_refused_by_name(folder, change):
    edit_config(folder, **change)
    with pytest.raises(ValueError, match=next(iter(change))):
        PromptClassifier.from_pretrained(folder)


def test_a_pickle_is_never_read(folder):
    weights = folder / "adapter_model.safetensors"
    torch.save(safetensors.torch.load(weights.read_bytes()), folder / "adapter_model.bin")
    weights.unlink()
    with pytest.raises(FileNotFoundError, match=r"adapter_model\.safetensors"):
        PromptClassifier.from_pretrained(folder)


def test_a_base_model_with_its_own_code_is_not_run(folder, tmp_path):
    (tmp_path / "base").mkdir()
    (tmp_path / "base/custom.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    config = {"model_type": "custom", "auto_map": {"AutoConfig": "custom.Config"}}
    (tmp_path / "base/config.json").write_text(json.dumps(config))
    edit_config(folder, base_model_name_or_path=str(tmp_path / "base"))
    with pytest.raises(OSError, match="Cannot open the model"):
        PromptClassifier.from_pretrained(folder)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("call", "succeeds", "survivor"),
    [*(("fsync", count, 0) for count in range(3)), ("rename", 0, 0), *(("replace", count, 1) for count in range(3))],
)
def test_a_save_that_stops_at_any_step_leaves_one_whole_adapter(folder, parts, monkeypatch, call, succeeds, survivor):
    real, calls = getattr(os, call), []

    def failing(*args):
        if len(calls) == succeeds:
            raise OSError(errno.ENOSPC, "No space left on device")
        calls.append(real(*args))

    with monkeypatch.context() as patch:
        patch.setattr(os, call, failing)
        with pytest.raises(OSError, match="No space"):
            Adapter.load(parts[1]).save_pretrained(folder)
    found, expected = Adapter.load(folder), Adapter.load(parts[survivor])
    assert found.classes == expected.classes
    torch.testing.assert_close(found.written()[1], expected.written()[1])

    compose(parts).save_pretrained(folder)
    assert sorted(os.listdir(folder)) == sorted(os.listdir(parts[0]))


def test_a_readme_that_is_not_our_card_stays(folder, parts):
    compose(parts).save_pretrained(folder)
    assert "lamp" in (folder / "README.md").read_text()
    (folder / "README.md").write_text("my notes")
    with pytest.warns(UserWarning, match="ADAPTER_CARD.md"):
        compose(parts).save_pretrained(folder)
    assert (folder / "README.md").read_text() == "my notes"
    assert "lamp" in (folder / "ADAPTER_CARD.md").read_text()


def test_a_models_folder_as_the_output_is_refused(clip, parts, tmp_path):
    with pytest.raises(FileExistsError, match="holds a model"):
        compose(parts).save_pretrained(shutil.copytree(clip.folder, tmp_path / "base"))


def test_two_writers_take_turns(parts, tmp_path):
    adapters = [Adapter.load(part) for part in parts]
    with ThreadPoolExecutor(6) as pool:
        list(pool.map(lambda adapter: adapter.save_pretrained(tmp_path), adapters * 8))
    found = Adapter.load(tmp_path)
    (last,) = (adapter for adapter in adapters if adapter.classes == found.classes)
    torch.testing.assert_close(found.written()[1], last.written()[1])
    assert len(os.listdir(tmp_path)) == 3
