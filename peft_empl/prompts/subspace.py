"""The subspace that the vocabulary spans, in which composable contexts stay."""

import torch
from torch import Tensor

from ..cache import TensorCache, digest


def spectrum(table: Tensor) -> tuple[Tensor, Tensor]:
    """Eigenvalues of VᵀV, largest first, and its eigenvectors as rows. Computed once per token table."""
    cache, key = TensorCache("spectra"), digest([table])
    packed = cache.get(key)
    if packed is None:
        gram = sum(rows.T @ rows for rows in (chunk.cpu().double() for chunk in table.detach().split(8192)))
        values, vectors = torch.linalg.eigh(gram)
        packed = torch.cat([values[None], vectors]).flip(1).float().flatten()
        cache.put(key, packed)
    packed = packed.view(-1, table.shape[1])
    return packed[0], packed[1:].T


def rank_for_energy(table: Tensor, energy: float) -> int:
    """How many leading eigenvectors carry this share of the eigenvalues' sum."""
    running = spectrum(table)[0].double().cumsum(0)
    return int((running < energy * running[-1]).sum()) + 1


def projector(table: Tensor, rank: int) -> Tensor:
    """P = E Eᵀ, which is the same whatever signs and rotations the eigensolver chose."""
    basis = spectrum(table)[1][:rank]
    with torch.autocast("cpu", enabled=False):
        return basis.T @ basis
