"""Opening a base model, its processor and its tokenizer by name."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModel, AutoProcessor, AutoTokenizer

from . import TokenIds, family_of

DEFAULT_MODEL = "google/siglip-base-patch16-224"
ZERO_SHOT_TEXT = "a photo of a"


def load_base_model(
    name: str,
    device: str | torch.device | None = None,
    dtype: str | torch.dtype | None = None,
    revision: str | None = None,
    text_layers: bool = True,
) -> tuple[Any, Any]:
    """A dual model, in float32 on the best device unless told otherwise, and its processor.

    Without `text_layers`, encoding a text raises `NoTextTowerError`.
    """
    # An adapter records this name, and must find the folder from anywhere.
    name = str(folder.resolve()) if (folder := Path(name).expanduser()).is_dir() else name
    device = pick_device(device)
    source = {"revision": revision, "trust_remote_code": False}
    try:
        config = AutoConfig.from_pretrained(name, **source)
    except (OSError, ValueError) as error:
        raise OSError(f"Cannot open the model {name!r} as a folder or a Hub id: {_first_line(error)}") from error
    family_of(config)
    if not hasattr(config, "vision_config"):
        raise ValueError(f"{name!r} is a text model alone; classifying images needs both towers.")
    if not text_layers:
        config.text_config.num_hidden_layers = 0
    processor = AutoProcessor.from_pretrained(name, **source)
    model = AutoModel.from_pretrained(name, config=config, dtype=dtype or torch.float32, **source)
    return model.to(device).requires_grad_(False), processor


def pick_device(device: str | torch.device | None) -> torch.device:
    try:
        return torch.empty(0, device=device or torch.accelerator.current_accelerator(check_available=True)).device
    except (RuntimeError, AssertionError) as error:  # torch asserts that it was built for CUDA
        raise ValueError(f"Cannot use the device {str(device)!r}: {_first_line(error)}") from error


def find_tokenizer(name: str | None, revision: str | None = None) -> Any | None:
    """The tokenizer stored with a model, or None for a model built from a config or saved without one."""
    if not name:
        return None
    try:
        tokenizer = AutoTokenizer.from_pretrained(name, revision=revision, trust_remote_code=False)
    except (OSError, ValueError, TypeError):
        return None
    # Given a folder without tokenizer files, transformers may build a tokenizer of special tokens alone.
    return tokenizer if len(tokenizer) > len(tokenizer.all_special_ids) else None


def tokenize(tokenizer: Any, texts: Sequence[str], opening: bool = False) -> list[TokenIds]:
    """Token ids, without start and end, of texts that follow other words or else open a sentence.

    Every family was trained on lower case. SigLIP 2's tokenizer leaves that to us, and the space before a word too.
    """
    if not texts:
        return []
    spelled = [text.lower() if opening or not text else f" {text.lower()}" for text in texts]
    encoded = tokenizer(spelled, add_special_tokens=False, padding=False, verbose=False)
    return [tuple(ids) for ids in encoded["input_ids"]]


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0]
