"""Small tensor functions that every layer uses."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor


def precise(tensor: Tensor) -> Tensor:
    """At least float32: a logit scale near 100 magnifies the rounding of half precision."""
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def unit(features: Tensor) -> Tensor:
    return F.normalize(precise(features), dim=-1)


def first_occurrences(ids: Tensor) -> Tensor:
    """The row at which each value first appears, in order."""
    return torch.from_numpy(np.unique(ids.numpy(), return_index=True)[1]).sort().values
