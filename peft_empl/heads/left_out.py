"""What a ridge regression would answer for each of its rows, had that row been left out. Nothing is refitted."""

import torch
from torch import Tensor

ROWS_AT_ONCE = 4096


class LeftOut:
    """A weighted ridge regression on fixed features, for any targets. Its hat matrix is `basis · basisᵀ`."""

    def __init__(self, features: Tensor, weights: Tensor, ridge: float, groups: Tensor | None = None) -> None:
        """Rows with the same number in `groups` are left out together."""
        self.roots = weights.double().sqrt()[:, None]
        chunks = torch.arange(len(features)).split(ROWS_AT_ONCE)
        centre = sum(weights[rows].double() @ features[rows].double() for rows in chunks) / weights.sum()

        def design(rows: Tensor) -> Tensor:
            return self.roots[rows] * torch.nn.functional.pad(features[rows].double() - centre, (0, 1), value=1.0)

        if len(features) <= features.shape[1] // 2:
            whole = design(torch.arange(len(features)))
            values, vectors = torch.linalg.eigh(whole @ whole.T)
            self.basis = vectors * (values.clamp(min=0) / (values.clamp(min=0) + ridge)).sqrt()
        else:
            moments = ridge * torch.eye(features.shape[1] + 1, dtype=torch.float64)
            for chunk in map(design, chunks):
                moments += chunk.T @ chunk
            root = torch.linalg.cholesky(moments)
            # With so many rows no leverage is near 1, and half the memory will do.
            dtype = torch.float64 if len(features) <= 2 * len(root) else torch.float32
            whitening = torch.linalg.solve_triangular(root, torch.eye(len(root)).to(root), upper=False).T.to(dtype)
            self.basis = torch.empty(len(features), len(root), dtype=dtype)
            for rows in chunks:
                self.basis[rows] = design(rows).to(dtype) @ whitening
        self.leverages = torch.cat([self.basis[rows].square().sum(1, keepdim=True) for rows in chunks])

        self.groups: list[Tensor] = []
        if groups is not None:
            sizes = groups.unique(return_counts=True)[1].tolist()
            self.groups = [rows for rows in groups.argsort(stable=True).split(sizes) if len(rows) > 1]

    def __call__(self, targets: Tensor) -> Tensor:
        roots = self.roots.to(self.basis)
        scaled = roots * targets.to(self.basis)
        errors = scaled - self.basis @ (self.basis.T @ scaled)
        left_out = errors / (1 - self.leverages)
        for rows in self.groups:
            hat = self.basis[rows] @ self.basis[rows].T
            left_out[rows] = torch.linalg.solve(torch.eye(len(rows)).to(hat) - hat, errors[rows])
        return (scaled - left_out) / roots
