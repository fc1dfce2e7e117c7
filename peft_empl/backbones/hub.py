"""Whether to ask the Hub or its cache, and which commit a model's weights came from."""

import os
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import safetensors
import torch
from huggingface_hub import constants, get_hf_file_metadata, hf_hub_url, try_to_load_from_cache
from huggingface_hub.errors import EntryNotFoundError, HfHubHTTPError
from torch import Tensor
from transformers import PreTrainedModel

CONFIG_FILE = "config.json"
SECONDS_TO_ANSWER, SECONDS_BEFORE_ASKING_AGAIN = 2, 30
#: Set on a model that we load.
COMMIT_ATTRIBUTE = "_peft_empl_commit"

_silent_since: dict[str, float] = {}


def split_revision(name: str, revision: str | None = None) -> tuple[str, str | None]:
    """A folder's whole path, by which an adapter finds it from anywhere, or the two halves of `ID@REVISION`."""
    if os.path.isdir(folder := os.path.expanduser(name)):
        return os.path.realpath(folder), None
    repo_id, _, named = name.partition("@")
    return repo_id, named or revision


def source_options(name: str, revision: str | None) -> dict[str, Any]:
    """`revision` and `local_files_only`, for a load. With no network, the libraries would retry for minutes."""
    if os.path.isdir(name) or not (snapshots := _snapshots(name)) or _hub_answers(name, revision):
        return {"revision": revision, "local_files_only": False}
    if revision is None and not (_cache_of(name) / "refs" / "main").exists():  # it was only ever loaded by its commit
        revision = snapshots[0].name
    return {"revision": revision, "local_files_only": True}


def cached_commit(name: str, revision: str | None) -> str | None:
    """The commit that the revision stood for when it was last loaded. None for a folder."""
    found = None if os.path.isdir(name) else try_to_load_from_cache(name, CONFIG_FILE, revision=revision)
    return Path(found).parent.name if isinstance(found, str) else None


def commit_of(model: PreTrainedModel) -> str | None:
    """The Hub commit of a model's weights. None for a folder, and for weights that are in no cached commit."""
    model = model.get_base_model() if hasattr(model, "get_base_model") else model
    if not (name := model.name_or_path) or os.path.isdir(name):
        return None
    if known := getattr(model, COMMIT_ATTRIBUTE, None) or getattr(model.config, "_commit_hash", None):
        return known
    # Recent transformers keeps no record, and the user may have asked for any revision.
    if not (snapshots := _snapshots(name)):
        return None
    main, weights = cached_commit(name, None), model.state_dict()
    snapshots.sort(key=lambda snapshot: snapshot.name != main)
    return next((snapshot.name for snapshot in snapshots if _holds(snapshot, weights)), None)


def _hub_answers(repo_id: str, revision: str | None) -> bool:
    """One request, with no retry."""
    silent_since = _silent_since.get(constants.ENDPOINT)
    if constants.HF_HUB_OFFLINE or (silent_since and time.monotonic() < silent_since + SECONDS_BEFORE_ASKING_AGAIN):
        return False
    try:
        get_hf_file_metadata(hf_hub_url(repo_id, CONFIG_FILE, revision=revision), timeout=SECONDS_TO_ANSWER)
    except EntryNotFoundError:
        return True
    except HfHubHTTPError as error:
        # It is down, or no longer has what the cache has. For anything else, let the load report its answer.
        return error.response.status_code < 429 and cached_commit(repo_id, revision) is None
    except Exception:  # the HTTP library's own kinds, which differ between the client's versions
        _silent_since[constants.ENDPOINT] = time.monotonic()
        return False
    return True


def _cache_of(repo_id: str) -> Path:
    return Path(constants.HF_HUB_CACHE, "--".join(["models", *repo_id.split("/")]))


def _snapshots(repo_id: str) -> list[Path]:
    """The cached commits, the newest first."""
    return sorted((_cache_of(repo_id) / "snapshots").glob("*"), key=lambda path: -path.stat().st_mtime_ns)


def _holds(snapshot: Path, weights: dict[str, Tensor]) -> bool:
    """Whether the tensors that both have begin alike. A text model alone may lack its prefix."""
    compared = False
    for key, start in _tensor_starts(snapshot):
        own = weights.get(key, weights.get(key.removeprefix("text_model.")))
        if own is not None and own.is_floating_point() and own.ndim and not own.is_meta:
            if not torch.equal(own[:1].cpu(), start.to(own.dtype)):
                return False
            compared = True
    return compared


def _tensor_starts(snapshot: Path) -> Iterator[tuple[str, Tensor]]:
    safe_files = list(snapshot.glob("*.safetensors"))
    for path in safe_files:
        with safetensors.safe_open(path, "pt") as file:
            slices = {key: file.get_slice(key) for key in file.keys()}  # noqa: SIM118 (it is no dictionary)
            yield from ((key, tensor[:1]) for key, tensor in slices.items() if tensor.get_shape())
    for path in [] if safe_files else snapshot.glob("pytorch_model*.bin"):
        yield from ((key, one[:1]) for key, one in torch.load(path, "cpu", weights_only=True).items() if one.ndim)
