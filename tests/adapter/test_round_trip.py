"""Pushing and loading with the real client."""

from pathlib import Path

import pytest
import torch
from huggingface_hub import HfApi, constants
from peft import PeftModel
from tiny import CLASSES, context_of, launch, picture, write_folder

from peft_empl import PromptClassifier, compose
from peft_empl.adapter.adapter import Adapter

FILES = ["README.md", "adapter_config.json", "adapter_model.safetensors"]


def scores(source, **options):
    return PromptClassifier.from_pretrained(source, **options).predict_proba(picture("cat", 99))


def test_what_the_trainer_pushes_loads_by_id_and_then_offline(clip, hub, tmp_path, monkeypatch):
    trainer = clip.train(tmp_path / "pets", hub_model_id="ann/pets")
    trainer.push_to_hub()
    assert sorted(hub.files("ann/pets")) == FILES
    for offline in (False, True):
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", offline)
        torch.testing.assert_close(scores("ann/pets"), scores(tmp_path / "pets"))
        assert torch.equal(context_of(PeftModel.from_pretrained(clip.model(), "ann/pets")), context_of(trainer.model))
        assert compose(["ann/pets", "ann/pets"]).classes == CLASSES
        hub.commits.clear()


def test_a_revision_names_an_earlier_push(hub, parts):
    first = compose(parts[:1]).push_to_hub("part").oid
    compose(parts[1:2]).push_to_hub("part")
    torch.testing.assert_close(scores("me/part", revision=first), scores(parts[0]))
    assert compose([f"me/part@{first}", "me/part"]).classes == compose(parts[:2]).classes


def test_a_private_composite_needs_the_token(hub, parts, cli, tmp_path, monkeypatch):
    flags = ["--output_dir", tmp_path / "both", "--push_to_hub", "--hub_model_id", "me/both", "--hub_private_repo"]
    assert cli("compose", *parts, *flags).code == 0
    with monkeypatch.context() as signed_out:
        signed_out.delenv("HF_TOKEN")
        with pytest.raises(FileNotFoundError, match="me/both"):
            scores("me/both")
    torch.testing.assert_close(scores("me/both"), scores(tmp_path / "both"))


@pytest.mark.usefixtures("hub")
def test_a_missing_token_is_reported_before_training(clip, cli, tmp_path, monkeypatch):
    monkeypatch.delenv("HF_TOKEN")
    with pytest.raises(ValueError, match="needs a token"):
        clip.trainer(tmp_path / "out", push_to_hub=True)
    outcome = cli("train", "--model", clip.folder, "--push_to_hub", "--output_dir", tmp_path / "out")
    assert (outcome.code, outcome.err.count("\n")) == (1, 1)
    assert "needs a token" in outcome.err


def test_a_failed_upload_leaves_the_local_adapter_whole(hub, parts, cli, tmp_path):
    hub.refuses_commits = True
    outcome = cli("compose", parts[0], "--output_dir", tmp_path / "out", "--push_to_hub")
    assert outcome.code == 1
    assert "Storage limit" in outcome.err
    torch.testing.assert_close(scores(tmp_path / "out"), scores(parts[0]))


def test_one_launch_trains_composes_and_pushes(clip, hub, parts, tmp_path):
    Adapter.load(parts[0]).push_to_hub("ann/pets")
    data = write_folder(tmp_path / "things", ["boat", "lamp"])
    launch(
        *("examples/train.py", "--model", clip.folder, "--dataset", data, "--max_steps", 2),
        *("--compose_with", "ann/pets", "--push_to_hub", "--output_dir", tmp_path / "all"),
    )
    assert sorted(hub.files("me/all")) == FILES
    assert "| ann/pets |" in hub.files("me/all")["README.md"].decode()
    images = [picture(name, 99) for name in ("cat", "lamp")]
    assert PromptClassifier.from_pretrained("me/all").predict(images) == ["cat", "lamp"]
    assert PromptClassifier.from_pretrained(Path(tmp_path, "all", "part")).classes == ["boat", "lamp"]


def test_a_private_push_to_a_public_repository_is_refused(hub, parts):
    compose(parts[:1]).push_to_hub("me/pets")
    before = hub.files("me/pets")
    with pytest.raises(ValueError, match="public already"):
        compose(parts).push_to_hub("me/pets", private=True)
    assert hub.files("me/pets") == before


def test_a_revision_gets_its_branch(hub, parts):
    compose(parts[:1]).push_to_hub("me/pets")
    compose(parts[1:2]).push_to_hub("me/pets", revision="next")
    assert [compose([source]).classes[0] for source in ("me/pets", "me/pets@next")] == ["cat", "AnnualCrop"]


def test_of_a_local_base_model_only_the_last_name_is_published(hub, clip, parts):
    parent, _, name = str(clip.folder).rpartition("/")
    with pytest.warns(UserWarning, match=f"'{name}' is no Hub id"):
        PromptClassifier.from_pretrained(parts[0]).push_to_hub("me/pets")
    assert [file for file, content in hub.files("me/pets").items() if parent.encode() in content] == []
    assert compose(["me/pets"]).config.base_model_name_or_path == name
    assert PromptClassifier.from_pretrained("me/pets", base_model=clip.folder).classes == ["cat", "golden_retriever"]


def test_a_repositorys_own_readme_stays(hub, parts):
    HfApi().create_repo("me/pets")
    HfApi().upload_file(path_or_fileobj=b"my notes", path_in_repo="README.md", repo_id="me/pets")
    with pytest.warns(UserWarning, match="ADAPTER_CARD.md"):
        compose(parts).push_to_hub("me/pets")
    assert hub.files("me/pets")["README.md"] == b"my notes"
    assert b"made with peft-empl" in hub.files("me/pets")["ADAPTER_CARD.md"]
