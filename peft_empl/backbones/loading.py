"""Opening a base model, its processor and its tokenizer by name, from a folder, the Hub or its cache."""

import logging
import os
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
import transformers
from accelerate.utils import patch_environment
from huggingface_hub import constants, get_hf_file_metadata, hf_hub_url, try_to_load_from_cache
from huggingface_hub.errors import EntryNotFoundError, HfHubHTTPError
from torch import Tensor
from transformers import (
    AutoConfig,
    AutoModel,
    AutoProcessor,
    AutoTokenizer,
    PreTrainedModel,
    PreTrainedTokenizerBase,
    ProcessorMixin,
)
from transformers.modeling_utils import load_state_dict

from ..messages import counted, some
from . import TokenIds, family_of
from .engines import check_int8_device, is_int8

DEFAULT_MODEL = "google/siglip-base-patch16-224"
ZERO_SHOT_TEXT = "a photo of a"

Device = str | torch.device | None
Precision = str | torch.dtype | None
CONFIG_FILE = "config.json"
SECONDS_TO_ANSWER, SECONDS_BEFORE_ASKING_AGAIN = 2, 30
#: Set on a model that we load.
COMMIT_ATTRIBUTE = "_peft_empl_commit"

_silent_since: dict[str, float] = {}


def load_base_model(
    name: str,
    device: Device = None,
    dtype: Precision = None,
    revision: str | None = None,
    text_layers: bool = True,
) -> tuple[PreTrainedModel, ProcessorMixin]:
    """A dual model, in float32 on the best device unless told otherwise, and its processor.

    `name` is a folder, a Hub id or `ID@REVISION`. Without `text_layers`, encoding a text raises `NoTextTowerError`.
    """
    device = pick_device(device)
    if is_int8(dtype):  # only an engine's copy of the image tower is quantised
        check_int8_device(device)
        dtype = torch.float32
    with _opening(name, revision) as (name, source):
        with _named_in_errors(name, source):
            config = AutoConfig.from_pretrained(name, **source)
        family_of(config)
        if not hasattr(config, "vision_config"):
            raise ValueError(f"{name!r} is a text model alone; classifying images needs both towers.")
        if not text_layers:
            config.text_config.num_hidden_layers = 0
        if commit := cached_commit(name, source["revision"]):
            source["revision"] = commit  # every file from one commit, even if the branch moves meanwhile
        with _named_in_errors(name, source):
            processor = _processor(name, source)
        # `AutoModel` looks for an adapter beside the weights, and for that alone forgets `local_files_only`.
        options = {**source, "adapter_kwargs": {"local_files_only": source["local_files_only"]}}
        # On CUDA, training would fetch activation kernels from the Hub, which may have no gradient.
        options |= {"dtype": dtype or torch.float32, "use_kernels": False, "output_loading_info": True}
        # Given only `.bin` weights, transformers would ask a service to convert them, and download that copy too.
        with patch_environment(disable_safetensors_conversion="1"):
            model, loading = AutoModel.from_pretrained(name, config=config, **options)
    if missing := sorted(loading["missing_keys"]):
        raise ValueError(
            f"The checkpoint {name!r} lacks {counted(len(missing), 'weight')} of a {type(model).__name__}, which would "
            f"be random: {some(missing, 2)}. Use a whole model, with both towers."
        )
    setattr(model, COMMIT_ATTRIBUTE, commit)
    return model.to(device).requires_grad_(False), processor


def load_processor(name: str, revision: str | None = None) -> ProcessorMixin:
    with _opening(name, revision) as (name, source), _named_in_errors(name, source):
        return _processor(name, source)


def pick_device(device: Device) -> torch.device:
    try:
        return torch.empty(0, device=device or torch.accelerator.current_accelerator(check_available=True)).device
    except (RuntimeError, AssertionError) as error:  # torch asserts that it was built for CUDA
        raise ValueError(f"Cannot use the device {str(device)!r}: {_first_line(error)}") from error


def find_tokenizer(name: str | None, revision: str | None = None) -> PreTrainedTokenizerBase | None:
    """The tokenizer stored with a model, or None for a model built from a config or saved without one."""
    if not name:
        return None
    try:
        with _opening(name, revision) as (name, source):
            tokenizer = AutoTokenizer.from_pretrained(name, **source)
    except (OSError, ValueError, TypeError):
        return None
    return tokenizer if _has_words(tokenizer) else None


def tokenize(tokenizer: PreTrainedTokenizerBase, texts: Sequence[str], opening: bool = False) -> list[TokenIds]:
    """Token ids, without start and end, of texts that follow other words or else open a sentence.

    Every family was trained on lower case. SigLIP 2's tokenizer leaves that to us, and the space before a word too.
    """
    if not texts:
        return []
    spelled = [text.lower() if opening or not text else f" {text.lower()}" for text in texts]
    encoded = tokenizer(spelled, add_special_tokens=False, padding=False, verbose=False)
    return [tuple(ids) for ids in encoded["input_ids"]]


@contextmanager
def _opening(name: str, revision: str | None) -> Iterator[tuple[str, dict[str, Any]]]:
    """The plain name, and the keywords for `from_pretrained`."""

    def applies_to_us(record: logging.LogRecord) -> bool:
        # SigLIP's config has CLIP's start and end ids, beyond its vocabulary. We take them from the tokenizer.
        return "_token_id must be `None` or an integer" not in record.getMessage()

    name, revision = split_revision(name, revision)
    logger = logging.getLogger("transformers.configuration_utils")
    logger.addFilter(applies_to_us)
    try:
        yield name, {**source_options(name, revision), "trust_remote_code": False}
    finally:
        logger.removeFilter(applies_to_us)


@contextmanager
def _named_in_errors(name: str, source: dict[str, Any]) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError) as error:
        shown = f"{name}@{source['revision']}" if source["revision"] else name
        raise OSError(f"Cannot open the model {shown!r} as a folder or a Hub id: {_first_line(error)}") from error


def _processor(name: str, source: dict[str, Any]) -> ProcessorMixin:
    """With Pillow's resizing. Where torchvision is installed transformers prefers that, whose pixels differ."""
    processor = None
    with suppress(TypeError, ValueError):  # from SigLIP's tokenizer, given no file
        processor = AutoProcessor.from_pretrained(name, **source)
    if processor is None or not _has_words(getattr(processor, "tokenizer", processor)):
        raise ValueError("it lacks its tokenizer's files, or they are damaged.")
    if hasattr(processor, "image_processor") and not type(processor.image_processor).__name__.endswith("Pil"):
        # Given to `AutoProcessor`, `backend` would reach the tokenizer too.
        processor.image_processor = transformers.AutoImageProcessor.from_pretrained(name, backend="pil", **source)
    return processor


def _has_words(tokenizer: PreTrainedTokenizerBase) -> bool:
    """Given a folder without tokenizer files, transformers may build a tokenizer of special tokens alone."""
    return len(tokenizer) > len(tokenizer.all_special_ids)


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0]


# Whether to ask the Hub or its cache, and which commit a model's weights came from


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
    files = list(snapshot.glob("*.safetensors")) or snapshot.glob("pytorch_model*.bin")
    alike = [
        torch.equal(own[:1].cpu(), saved[:1].to(own.dtype))
        for file in files
        for key, saved in load_state_dict(str(file)).items()
        if (own := weights.get(key, weights.get(key.removeprefix("text_model.")))) is not None
        if own.is_floating_point() and own.ndim and saved.ndim and not own.is_meta
    ]
    return bool(alike) and all(alike)
