"""Sharing out files among the processes of `accelerate launch`."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain
from typing import Any

from accelerate import PartialState
from accelerate.utils import gather_object

from ..backbones.loading import pick_device

#: For each process. They wait for each other after so many, which keeps the answers in order as they come.
FILES_A_ROUND = 256


class Processes:
    def __init__(self, device: str | None) -> None:
        """Each process takes a GPU of its own, so this comes before the model is loaded."""
        self.state = PartialState(cpu=pick_device(device).type == "cpu")

    @property
    def is_first(self) -> bool:
        return self.state.is_main_process

    def share_out(self, work: Callable[[Sequence[str]], Iterable[Any]], files: Sequence[str]) -> Iterator[Any]:
        """What `work(files)` would give, on every process."""
        count, index = self.state.num_processes, self.state.process_index
        # The first process's list counts: another may have listed a folder that was already being sorted into.
        files = gather_object([files if self.is_first else None])[0]
        for start in range(0, len(files), count * FILES_A_ROUND):
            some = files[start : start + count * FILES_A_ROUND]
            own = some[len(some) * index // count : len(some) * (index + 1) // count]
            yield from chain.from_iterable(gather_object([list(work(own))]))
