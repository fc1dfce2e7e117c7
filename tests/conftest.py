import gc
import json
from pathlib import Path

import datasets
import pytest
import tiny
import torch
from huggingface_hub import constants, hf_api
from loopback import TOKEN, LoopbackHub

from peft_empl.cli import main


@pytest.fixture(scope="session", autouse=True)
def _private_caches(tmp_path_factory):
    torch.set_num_threads(1)  # each worker has a core
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PEFT_EMPL_CACHE", str(tmp_path_factory.mktemp("cache")))
        patch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path_factory.mktemp("datasets"))
        patch.setattr(datasets.config, "DOWNLOADED_DATASETS_PATH", tmp_path_factory.mktemp("downloads"))
        patch.setattr(datasets.config, "EXTRACTED_DATASETS_PATH", tmp_path_factory.mktemp("extracted"))
        yield


@pytest.fixture(scope="module", autouse=True)
def _quick_collections():
    """Every Trainer collects garbage, which takes half a second if it must walk all that the libraries have built."""
    gc.collect()
    gc.freeze()


@pytest.fixture
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("PEFT_EMPL_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture(scope="session")
def clip(tmp_path_factory):
    return tiny.Base(tiny.save_clip(tmp_path_factory.mktemp("clip")))


@pytest.fixture(scope="session")
def siglip(tmp_path_factory):
    return tiny.Base(tiny.save_siglip(tmp_path_factory.mktemp("siglip")))


@pytest.fixture(scope="session")
def other_clip(tmp_path_factory):
    return tiny.Base(tiny.save_clip(tmp_path_factory.mktemp("other-clip"), seed=1))


@pytest.fixture(scope="session", params=["clip", "siglip"])
def base(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(scope="session")
def trained(base, tmp_path_factory):
    """The folder of an adapter for `tiny.CLASSES`, on each family."""
    return base.train(tmp_path_factory.mktemp("trained")).args.output_dir


@pytest.fixture(scope="session")
def parts(clip, tmp_path_factory):
    """The folders a, b and c of CLIP adapters. The last shares a class with the first, but no image."""
    root = tmp_path_factory.mktemp("parts")
    data = {
        "a": tiny.rows(["cat", "golden_retriever"]),
        "b": tiny.rows(["AnnualCrop", "boat"]),
        "c": tiny.rows(["lamp", "cat"], start=4),
    }
    return [clip.train(root / name, rows).args.output_dir for name, rows in data.items()]


class Outcome:
    def __init__(self, code, out, err):
        self.code, self.out, self.err = code, out, err

    @property
    def json(self):
        assert self.code == 0, self.err
        return [json.loads(line) for line in self.out.splitlines()]


@pytest.fixture
def cli(capsys):
    """Runs `peft-empl` in this process."""

    def run(*words):
        capsys.readouterr()
        try:
            code = main([str(word) for word in words])
        except SystemExit as stop:
            code = stop.code
        return Outcome(code, *capsys.readouterr())

    return run


@pytest.fixture
def hub(clip, siglip, tmp_path, monkeypatch):
    """Points the Hub client, here and in child processes, at a loopback server, signed in as `me`."""
    # A push publishes a local base model's last name alone, so the reader has a copy by that name at hand.
    monkeypatch.chdir(tmp_path)
    for folder in (Path(clip.folder), Path(siglip.folder)):
        Path(folder.name).symlink_to(folder)
    server = LoopbackHub()
    for name, value in {"HF_HUB_CACHE": str(tmp_path / "hub"), "HF_TOKEN_PATH": str(tmp_path / "no-token")}.items():
        monkeypatch.setenv(name, value)
        monkeypatch.setattr(constants, name, value)
    for name, value in {"HF_ENDPOINT": server.url, "HF_TOKEN": TOKEN, "HF_HUB_DISABLE_XET": "1"}.items():
        monkeypatch.setenv(name, value)
    monkeypatch.delenv("HF_HUB_OFFLINE", raising=False)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "ENDPOINT", server.url)
    monkeypatch.setattr(
        constants, "HUGGINGFACE_CO_URL_TEMPLATE", server.url + "/{repo_id}/resolve/{revision}/{filename}"
    )
    monkeypatch.setattr(hf_api.api, "endpoint", server.url)
    yield server
    server.shutdown()
    server.server_close()
