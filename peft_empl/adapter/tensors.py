"""An adapter's tensors. Each lists its parts one after another, so that composing is concatenating."""

from collections.abc import Mapping

import torch
from torch import Tensor

from .config import EMPLConfig

Tensors = dict[str, Tensor]

NAMES = ("empl_context", "empl_means", "empl_scatter", "empl_image_ids")
#: Where the tensors are in a dual model. Files use it whatever model they were saved from.
SAVED_PREFIX = "base_model.model.text_model.embeddings.token_embedding."


def shapes(config: EMPLConfig) -> dict[str, tuple[int, ...]]:
    result = {
        "empl_context": (len(config.parts), config.num_prompts, config.num_virtual_tokens or 0, config.record["width"])
    }
    records = [record for part in config.parts if (record := part["statistics"])]
    if not records:
        return dict(result)
    size = records[0]["feature_size"]
    return {
        **result,
        "empl_means": (sum(len(record["counts"]) for record in records), size),
        "empl_scatter": (sum(record["rank"] for record in records), size),
        "empl_image_ids": (sum(sum(record["counts"]) for record in records),),
    }


def dtype_of(name: str) -> torch.dtype:
    return torch.int64 if name == "empl_image_ids" else torch.float32


def checked(config: EMPLConfig, saved: Mapping[str, Tensor]) -> Tensors:
    """The tensors of a file or state dict by their short names, refused unless they are what the config describes."""
    found = {key.rpartition(".")[2]: tensor for key, tensor in saved.items()}
    expected = shapes(config)
    for name, shape in expected.items():
        if name not in found:
            raise ValueError(f"The adapter lacks its tensor {name!r}.")
        if found[name].shape != shape:
            raise ValueError(f"The adapter's {name!r} has shape {tuple(found[name].shape)}; its config says {shape}.")
        if not found[name].isfinite().all():
            raise ValueError(f"The adapter's {name!r} holds values that are not finite.")
    return {name: found[name] for name in expected}


def split_by_part(config: EMPLConfig, tensors: Tensors) -> list[Tensors]:
    pieces = [{"empl_context": context} for context in tensors["empl_context"].split(1)]
    starts = dict.fromkeys(NAMES, 0)
    for part, piece in zip(config.parts, pieces, strict=True):
        if record := part["statistics"]:
            lengths = (len(record["counts"]), record["rank"], sum(record["counts"]))
            for name, length in zip(NAMES[1:], lengths, strict=True):
                piece[name] = tensors[name][starts[name] : starts[name] + length]
                starts[name] += length
    return pieces


def concatenate(pieces: list[Tensors]) -> Tensors:
    columns = {name: [piece[name].detach().cpu() for piece in pieces if name in piece] for name in NAMES}
    return {name: torch.cat(column) for name, column in columns.items() if column}
