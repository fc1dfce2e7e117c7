"""What the Trainer's loop needs around a step: its batches, processes, precision and progress bar."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader
from tqdm.auto import tqdm
from transformers import TrainerCallback

from ..prompts.encoder import TextEncoder, TextPass, run_here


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
def texts_shared_out(encoder: TextEncoder, accelerator: Any) -> Iterator[None]:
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

    bar: Any = None

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        hidden = args.disable_tqdm or not state.is_world_process_zero
        self.bar = tqdm(total=state.max_steps, initial=state.global_step, desc="Training", unit="step", disable=hidden)

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self.bar.update()

    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, float], **_: Any) -> None:
        if "task" in logs:
            self.bar.set_postfix(loss=f"{logs['task']:.3f}", refresh=False)

    def on_train_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self.bar.close()
