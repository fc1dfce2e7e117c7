"""Training on the device that was asked for."""

import os
from collections.abc import Callable
from typing import Any, TypeVar

import torch

from ..backbones.loading import pick_device

Arguments = TypeVar("Arguments")


def arguments_on(device: str | torch.device | None, make: Callable[..., Arguments]) -> Arguments:
    """`make(use_cpu=...)`, as `TrainingArguments` whose device is this one. Of several processes, each has its own."""
    picked, is_launched = pick_device(device), int(os.environ.get("WORLD_SIZE", 1)) > 1
    if picked.type == "cpu":
        return make(use_cpu=True)  # without it, several processes on a CPU would each train alone
    if is_launched and device is not None and torch.device(device).index is not None:
        raise ValueError(
            f"Each process takes a GPU of its own, so the device cannot be {str(device)!r}. "
            "Choose the GPUs with CUDA_VISIBLE_DEVICES."
        )
    arguments: Any = make(use_cpu=False)
    if device is not None and not is_launched and arguments.device != picked:
        # `TrainingArguments` always takes GPU 0. It caches that, and the `Accelerator` reads the shared state.
        arguments._setup_devices = arguments.distributed_state.device = picked
        if picked.type != "mps":  # which has only one
            torch.accelerator.set_device_index(picked.index)
    return arguments
