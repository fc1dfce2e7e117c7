"""What the Trainer's loop needs around a step: its batches, processes, random state and progress bar."""

import math
import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from operator import itemgetter

import numpy as np
import torch
from accelerate import Accelerator
from torch import Tensor
from torch.utils.data import DataLoader
from tqdm.auto import tqdm
from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from ..prompts.encoder import TextEncoder, TextPass, run_here


@contextmanager
def own_state() -> Iterator[None]:
    """Gradients are on, whatever the caller has set, and the caller's random generators are put back afterwards."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    devices = range(torch.get_device_module(accelerator).device_count() if accelerator else 0)
    forked = torch.random.fork_rng(devices, device_type=accelerator.type if accelerator else "cpu")
    try:
        with forked, torch.inference_mode(False), torch.enable_grad():
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


class FeatureBatches(torch.utils.data.Dataset):
    """An epoch's batches of features. Every process gets the same ones, as they share out class names, not images."""

    def __init__(self, features: Tensor, labels: Tensor, size: int, seed: Callable[[], int]) -> None:
        """`seed` gives the seed of the present epoch's order."""
        self.features, self.labels = features, labels
        self.size, self.seed = size, seed

    def __len__(self) -> int:
        return math.ceil(len(self.labels) / self.size)

    def __getitem__(self, index: int) -> dict[str, Tensor]:
        order = torch.randperm(len(self.labels), generator=torch.Generator().manual_seed(self.seed()))
        rows = order.tensor_split(len(self))[index]
        return {"image_embeds": self.features[rows], "labels": self.labels[rows]}

    def loader(self) -> DataLoader:
        # With a generator of its own, a loader leaves the steps' random numbers alone.
        return DataLoader(self, collate_fn=itemgetter(0), generator=torch.Generator())


@contextmanager
def texts_shared_out(encoder: TextEncoder, accelerator: Accelerator) -> Iterator[None]:
    """Each process encodes its share of a step's texts and gathers the rest, so all compute the same loss."""
    count, index = accelerator.num_processes, accelerator.process_index

    def run_shared(compute: TextPass, ids: Tensor, pooled: Tensor) -> list[Tensor]:
        share = math.ceil(len(ids) / count)
        start, end = index * share, (index + 1) * share
        rows = torch.arange(start, end).clamp(max=len(ids) - 1)  # gathering needs equal shares
        results = []
        for own in compute(ids[rows], pooled[rows]):
            whole = accelerator.gather(own.detach())
            if own.requires_grad:  # the processes' gradients get averaged, but here they must add up
                own = own.detach() + count * (own - own.detach())
            results.append(torch.cat([whole[:start], own, whole[end:]])[: len(ids)])
        return results

    encoder.run_pass = run_shared if count > 1 else run_here
    try:
        yield
    finally:
        encoder.run_pass = run_here


class Progress(TrainerCallback):
    """One bar on standard error, in place of a line a step on standard output."""

    bar: tqdm

    def on_train_begin(self, args: TrainingArguments, state: TrainerState, *_: object, **__: object) -> None:
        hidden = args.disable_tqdm or not state.is_world_process_zero
        self.bar = tqdm(total=state.max_steps, initial=state.global_step, desc="Training", unit="step", disable=hidden)

    def on_step_end(self, args: TrainingArguments, state: TrainerState, *_: object, **__: object) -> None:
        self.bar.update()

    def on_log(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, logs: dict[str, float], **_: object
    ) -> None:
        if "task" in logs:
            self.bar.set_postfix(loss=f"{logs['task']:.3f}", refresh=False)

    def on_train_end(self, args: TrainingArguments, state: TrainerState, *_: object, **__: object) -> None:
        self.bar.close()
