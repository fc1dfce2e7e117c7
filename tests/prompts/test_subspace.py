from types import SimpleNamespace

import numpy as np
import torch

from peft_empl.prompts.encoder import TextEncoder, rank_for_energy


def projector(table, rank):
    backbone = SimpleNamespace(token_table=SimpleNamespace(weight=table))
    return TextEncoder(backbone, None, None).projector(len(table), rank)


def test_the_rank_is_the_first_to_reach_the_energy():
    table = torch.diag(torch.tensor([1.0, 6.0, 3.0]).sqrt())
    assert [rank_for_energy(table, energy) for energy in (0.5, 0.85, 0.95, 1.0)] == [1, 2, 3, 3]


def test_the_projector_is_that_of_the_uncentred_svd_and_is_computed_once(empty_cache, monkeypatch):
    torch.manual_seed(0)
    table = torch.randn(50, 8) + 2
    basis = np.linalg.svd(table.numpy())[2][:3]
    np.testing.assert_allclose(projector(table, 3), basis.T @ basis, atol=1e-5)
    monkeypatch.delattr(torch.linalg, "eigh")
    np.testing.assert_allclose(projector(table, 3), basis.T @ basis, atol=1e-5)
