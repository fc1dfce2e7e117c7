"""Lets a process that has used torch fork, as `multiprocessing`, `Dataset.map` and a preloading server do."""

import ctypes
import os
import sys
from functools import partial

import torch

OMP_PAUSE_SOFT = 1


def release_threads_before_forks() -> None:
    """A child has none of GNU OpenMP's threads, and waits for them for ever. Once released, they start anew in both."""
    if sys.platform == "linux" and (pause := getattr(ctypes.CDLL(torch._C.__file__), "omp_pause_resource_all", None)):
        os.register_at_fork(before=partial(pause, OMP_PAUSE_SOFT))
