"""Our Muon, against a singular value decomposition and against torch's."""

import pytest
import torch

from lockstep.executor.optim.muon import Muon, orthogonalised


@pytest.mark.parametrize("shape", [(8, 24), (24, 8)])
@pytest.mark.parametrize("scale", [1e-8, 1e6])
def test_singular_vectors_stay_and_singular_values_come_near_one(shape, scale):
    matrix = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    u, _, vh = torch.linalg.svd(matrix, full_matrices=False)
    inner = u.T @ orthogonalised(scale * matrix, 5) @ vh.T
    torch.testing.assert_close(inner, inner.diag().diag(), atol=1e-4, rtol=0)
    assert 0.65 < inner.diag().min() <= inner.diag().max() < 1.25


def test_a_gradient_of_zero_moves_nothing():
    assert not orthogonalised(torch.zeros(3, 5), 5).any()


def test_its_steps_are_close_to_those_of_torchs():
    torch.manual_seed(0)
    ours, theirs = (torch.nn.Parameter(torch.zeros(48, 16)) for _ in range(2))
    options = {"lr": 0.1, "weight_decay": 2.0}
    optimizers = (
        Muon([ours], **options),
        torch.optim.Muon([theirs], adjust_lr_fn="match_rms_adamw", **options),
    )
    for gradient in torch.randn(8, 48, 16):
        ours.grad, theirs.grad = gradient.clone(), gradient.clone()
        for optimizer in optimizers:
            optimizer.step()
    # Each leaves the singular values somewhere between 0.7 and 1.2.
    assert (ours - theirs).norm() < 0.2 * theirs.norm()
