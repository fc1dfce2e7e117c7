"""Nothing of the user's is lost, whatever is in the way and wherever a run stops."""

import errno
import io
import os
import shutil
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from peft import PeftModel
from tiny import context_of, picture, write_folder

from peft_empl import PromptClassifier, compose, sort_images, writing
from peft_empl.cache import TensorCache, cache_size, clear_cache, digest
from peft_empl.cli import main


def contents(folder):
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture
def folder(parts, tmp_path):
    return Path(shutil.copytree(parts[0], tmp_path / "adapter"))


@pytest.mark.parametrize(("call", "succeeds"), [("unlink", 0), ("unlink", 1), *(("replace", n) for n in range(2))])
def test_a_stop_never_leaves_a_new_file_beside_a_removed_one(tmp_path, monkeypatch, call, succeeds):
    writing.write_together(tmp_path, {"graph": b"old", "labels": b"old", "stale": b"old"})
    real, calls = getattr(os, call), []

    def stopping(path, *more):
        if Path(path).name in ("graph", "labels", "stale"):
            if len(calls) == succeeds:
                raise KeyboardInterrupt
            calls.append(path)
        real(path, *more)

    with monkeypatch.context() as patch:
        patch.setattr(os, call, stopping)
        with pytest.raises(KeyboardInterrupt):
            writing.write_together(tmp_path, {"graph": b"new", "labels": b"new"}, remove=["graph", "labels", "stale"])
    assert len({path.read_bytes() for path in tmp_path.iterdir() if path.is_file()}) <= 1
    assert [writing.current(tmp_path, name).read_bytes() for name in ("graph", "labels")] == [b"new", b"new"]
    writing.write_together(tmp_path, {"other": b"other"})
    assert contents(tmp_path) == {"graph": b"new", "labels": b"new", "other": b"other"}


def test_a_killed_runs_drafts_go_and_a_users_folders_stay(tmp_path):
    with writing.drafting(tmp_path / writing.PENDING) as draft:
        pass
    for path in (draft / "a", tmp_path / ".draft-chapter1/notes"):
        path.parent.mkdir()
        path.write_text("text")
    writing.write_together(tmp_path, {"a": b"new"})
    assert contents(tmp_path) == {"a": b"new", ".draft-chapter1/notes": b"text"}
    (tmp_path / ".draft-chapter1").rename(tmp_path / ".pending")
    with pytest.raises(FileExistsError, match="not ours"):
        writing.write_together(tmp_path, {"a": b"newer"})
    assert contents(tmp_path) == {"a": b"new", ".pending/notes": b"text"}


def test_modes_survive_a_change_in_place_and_new_files_get_the_usual_one(folder, cli, tmp_path):
    modes = {"adapter_model.safetensors": 0o600, "README.md": 0o664}
    for name, mode in modes.items():
        (folder / name).chmod(mode)
    (tmp_path / "plain").touch()
    assert cli("edit", folder, "--drop", "cat", "--output_dir", folder).code == 0
    found = {path.name: path.stat().st_mode & 0o777 for path in folder.iterdir()}
    assert found == modes | {"adapter_config.json": (tmp_path / "plain").stat().st_mode & 0o777}


@pytest.mark.parametrize("code", [errno.EPERM, errno.ENOTSUP, errno.ENOSYS])
def test_a_share_that_cannot_chmod_takes_every_save(folder, tmp_path, monkeypatch, code):
    def refuse(*_, **__):
        raise OSError(code, os.strerror(code))

    classifier, pile = PromptClassifier.from_pretrained(folder), write_folder(tmp_path / "pile", ["cat"], 1)
    for name in ("chmod", "chown", "utime"):
        monkeypatch.setattr(os, name, refuse)
    for _ in range(2):
        classifier.save_pretrained(folder)
        sort_images(classifier, pile, output=tmp_path / "a.csv", sort_into=tmp_path / "sorted")
    assert contents(tmp_path / "sorted") == contents(pile)


@pytest.mark.parametrize("moves", range(3))
def test_peft_opens_one_whole_adapter_after_a_kill_between_a_saves_files(clip, parts, folder, monkeypatch, moves):
    new, real, allowed = compose(parts[1:]), os.replace, iter(range(moves))

    def stopping(*paths):
        if next(allowed, None) is None:
            raise KeyboardInterrupt
        real(*paths)

    with monkeypatch.context() as patch:
        patch.setattr(os, "replace", stopping)
        with pytest.raises(KeyboardInterrupt):
            new.save_pretrained(folder)
    assert compose([folder]).classes == new.classes
    new.save_pretrained(whole := folder.with_name("whole"))
    has_new_weights = contents(folder)["adapter_model.safetensors"] == contents(whole)["adapter_model.safetensors"]
    assert has_new_weights == (moves == 2)
    found, expected = (
        PeftModel.from_pretrained(clip.model(), one) for one in (folder, whole if has_new_weights else parts[0])
    )
    assert found.peft_config["default"].parts == expected.peft_config["default"].parts
    assert torch.equal(context_of(found), context_of(expected))


def test_the_lock_nests_and_keeps_others_out(tmp_path):
    order = []

    def other():
        with writing.locked(tmp_path / "a/.."):
            order.append("other")

    with writing.locked(tmp_path):
        with writing.locked(tmp_path):
            (thread := threading.Thread(target=other)).start()
        time.sleep(0.15)
        order.append("first")
    thread.join()
    assert order == ["first", "other"]


def test_a_command_reads_only_once_it_has_its_turn(folder, parts):
    with ThreadPoolExecutor(1) as pool, writing.locked(folder):
        adding = pool.submit(main, ["add", str(folder), "--names", "eel", "--output_dir", str(folder)])
        time.sleep(0.3)
        compose(parts[1:2]).save_pretrained(folder)
    assert adding.result() == 0
    assert sorted(PromptClassifier.from_pretrained(folder).classes) == ["AnnualCrop", "boat", "eel"]


def test_a_missing_drive_is_named(monkeypatch):
    monkeypatch.setattr(os.path, "lexists", lambda _: False)
    with pytest.raises(FileNotFoundError, match="no drive"):
        writing.check_writable("out")


@pytest.mark.parametrize(
    "files",
    [
        {"adapter_config.json": '{"peft_type": "LORA"}', "adapter_model.safetensors": "mine"},
        {"adapter_model.safetensors": "mine"},
        {"adapter_config.json": "[1]"},
        {"README.md": "mine", "ADAPTER_CARD.md": "mine too"},
        {"config.json": "{}", "model.safetensors": "mine"},
    ],
    ids=lambda files: "+".join(files),
)
def test_others_files_stop_a_save_and_training_before_its_data_is_read(clip, parts, cli, tmp_path, files):
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    with pytest.raises(FileExistsError) as refusal:
        compose(parts[:1]).save_pretrained(tmp_path)
    outcome = cli("train", "--model", clip.folder, "--dataset", tmp_path / "missing", "--output_dir", tmp_path)
    assert (outcome.code, outcome.err) == (1, f"error: {refusal.value}\n")
    assert contents(tmp_path) == {name: text.encode() for name, text in files.items()}


def test_a_damaged_adapter_of_ours_is_replaced(folder, parts):
    (folder / "adapter_config.json").write_text('{"base')
    compose(parts[1:2]).save_pretrained(folder)
    assert PromptClassifier.from_pretrained(folder).classes == ["AnnualCrop", "boat"]


def test_a_page_and_a_plot_replace_only_what_we_wrote_unless_told_to(clip, parts, cli, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    data = write_folder(tmp_path / "data", ["cat", "golden_retriever"], 2, start=20)
    commands = {
        "page.html": ["check", "--model", clip.folder, "--dataset", data, "--report", "~/page.html"],
        "plot.png": ["evaluate", parts[0], "--dataset", data, "--plot", "~/plot.png"],
    }
    for name, words in commands.items():
        (tmp_path / name).write_text("mine")
        assert ("so it stays" in cli(*words).err, (tmp_path / name).read_text()) == (True, "mine")
        assert cli(*words, "--overwrite").code == 0
        assert (tmp_path / name).read_bytes() != b"mine"
        assert cli(*words).code == 0


def test_clearing_the_cache_removes_its_entries_and_nothing_else(empty_cache):
    key, other = digest(["key"]), digest(["other"])
    mine = ["images/cat/0.png", f"images/{key[:2]}/{key}", "texts/notes.txt", "towers/pisa/tower.xml", "towers/a.jpg"]
    damaged = [f"texts/{other[:2]}/{other}", f"images/{other}/{key[:2]}/{key}", f"towers/{key}/tower.bin"]
    for name in mine + damaged:
        (empty_cache / name).parent.mkdir(parents=True, exist_ok=True)
        (empty_cache / name).write_text("text")
    for folders in (["images", key], ["spectra"]):
        TensorCache(*folders).put(key, torch.ones(3))
    assert cache_size()[0] == 5
    clear_cache()
    assert sorted(contents(empty_cache)) == sorted(mine)
    assert sorted(os.listdir(empty_cache / "images")) == sorted(["cat", key[:2]])


def test_redirected_output_holds_any_name(parts, tmp_path, monkeypatch):
    picture("cat", 99).save(image := tmp_path / "猫.png")
    monkeypatch.delenv("PYTHONIOENCODING", raising=False)
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(printed := io.BytesIO(), "cp1252"))
    assert main(["predict", parts[0], str(image)]) == 0
    assert printed.getvalue().decode().startswith(f"{image}\tcat")
