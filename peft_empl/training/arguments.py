import copy
import math
import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from transformers import TrainingArguments

from ..backbones.loading import Device, pick_device
from ..settings import preset

FULL_SHOTS = 16
#: The steps and the learning rate at one image a class, and from `FULL_SHOTS` upward.
TOKEN_SCHEDULE, DEEP_SCHEDULE = ((7.5, 0.0125), (30, 0.05)), ((40, 0.1), (60, 0.1))

#: What a preset of `EMPLConfig` needs from the optimiser.
PRESETS: dict[str, dict[str, Any]] = {
    "proda": {"max_steps": 64},  # a step trains 4 of the 32 prompts
    "algebra-paper": {
        "optim": "sgd",
        "learning_rate": 0.01,
        "lr_scheduler_type": "constant",
        "per_device_train_batch_size": 512,
        "max_steps": 200,
        "max_grad_norm": 0.0,
    },
}


@dataclass
class EMPLTrainingArguments(TrainingArguments):
    """`TrainingArguments` that suit a prompt. Unless given, the steps and the learning rate follow the data.

    Args:
        label_column: The column of labels. None finds it by name or type.
        image_column: The same for the images.
        class_statistics: False keeps a bare prompt.
        fast_steps: Run the text tower of input tokens in bfloat16. None: where the hardware has matrix units for it.
    """

    label_column: str | None = None
    image_column: str | None = None
    class_statistics: bool = True
    fast_steps: bool | None = None

    learning_rate: float | None = None
    lr_scheduler_type: str = "cosine"
    max_grad_norm: float = 0.1
    optim: str = "adamw_torch"
    max_steps: int = -1
    num_train_epochs: float = 0
    # A step costs the same whatever its images, so it takes many.
    per_device_train_batch_size: int = 2048
    disable_tqdm: bool | None = False
    logging_steps: float = 1
    logging_nan_inf_filter: bool = False
    save_strategy: str = "no"
    remove_unused_columns: bool = False
    dataloader_pin_memory: bool = False
    ddp_find_unused_parameters: bool | None = False
    # Every process gets the same images.
    average_tokens_across_devices: bool = False

    def __post_init__(self) -> None:
        if self.max_steps < -1:
            raise ValueError(f"`max_steps` must be 0 or more, not {self.max_steps}.")
        if not 0 <= (self.learning_rate or 0) < math.inf:
            raise ValueError(f"`learning_rate` must be a finite number, 0 or more, not {self.learning_rate}.")
        self.label_names = ["labels"]
        super().__post_init__()

    def for_shots(self, shots: float, is_deep: bool) -> "EMPLTrainingArguments":
        """A copy with no setting left open. With few images a class the context moves less, or it would overfit."""
        filled, share = copy.copy(self), math.log(min(max(shots, 1), FULL_SHOTS), FULL_SHOTS)
        ends = zip(*(DEEP_SCHEDULE if is_deep else TOKEN_SCHEDULE), strict=True)
        steps, learning_rate = (few * (many / few) ** share for few, many in ends)
        if self.learning_rate is None:
            filled.learning_rate = round(learning_rate, 6)
        if self.max_steps < 0 and not self.num_train_epochs:
            filled.max_steps = round(steps)
        return filled

    @classmethod
    def from_preset(cls, name: str, output_dir: str, **changes: Any) -> "EMPLTrainingArguments":
        """The optimiser's settings that go with `EMPLConfig.from_preset(name)`.

        Args:
            name: The preset's.
            output_dir: Where the adapter is saved.
            changes: Arguments that differ from it.
        """
        preset(name)  # refuses an unknown name
        by_epochs = {"max_steps": -1} if "num_train_epochs" in changes else {}
        return cls(output_dir, **{**PRESETS.get(name, {}), **by_epochs, **changes})


def arguments_on(device: Device, make: Callable[..., EMPLTrainingArguments]) -> EMPLTrainingArguments:
    """`make(use_cpu=...)`, as `TrainingArguments` whose device is this one. Of several processes, each has its own."""
    picked = pick_device(device)
    is_launched = int(os.environ.get("WORLD_SIZE", 1)) > 1
    if picked.type == "cpu":
        return make(use_cpu=True)  # without it, several processes on a CPU would each train alone
    if is_launched and device is not None and torch.device(device).index is not None:
        raise ValueError(
            f"Each process takes a GPU of its own, so the device cannot be {str(device)!r}. "
            "Choose the GPUs with CUDA_VISIBLE_DEVICES."
        )
    arguments = make(use_cpu=False)
    if device is not None and not is_launched and arguments.device != picked:
        # `TrainingArguments` always takes GPU 0. It caches that, and the `Accelerator` reads the shared state.
        arguments._setup_devices = arguments.distributed_state.device = picked
        if picked.type != "mps":  # which has only one
            torch.accelerator.set_device_index(picked.index)
    return arguments
