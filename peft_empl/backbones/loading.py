"""Opening a base model, its processor and its tokenizer by name."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import torch
import transformers
from accelerate.utils import patch_environment
from transformers import (
    AutoConfig,
    AutoModel,
    AutoProcessor,
    AutoTokenizer,
    PreTrainedModel,
    PreTrainedTokenizerBase,
    ProcessorMixin,
)

from ..messages import counted, some
from . import TokenIds, family_of
from .engines import check_int8_device, is_int8
from .hub import COMMIT_ATTRIBUTE, cached_commit, source_options, split_revision
from .hub import commit_of as commit_of

DEFAULT_MODEL = "google/siglip-base-patch16-224"
ZERO_SHOT_TEXT = "a photo of a"

Device = str | torch.device | None
Precision = str | torch.dtype | None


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
