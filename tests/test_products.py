import pytest
import torch
import torch.nn.functional as F
from torch import nn

from lockstep.products import fast_products, linear


@pytest.mark.parametrize("shape", [(0,), (1,), (16, 1), (3, 11), (2, 200)])
@pytest.mark.parametrize("has_bias", [True, False])
@pytest.mark.parametrize("has_grad", [True, False])
def test_linear_equals_torchs(shape, has_bias, has_grad):
    torch.manual_seed(0)
    layer, x = nn.Linear(256, 512, has_bias), torch.randn(*shape, 512)[..., ::2]
    with torch.set_grad_enabled(has_grad):
        found = linear(x, layer.weight, layer.bias)
    torch.testing.assert_close(found, F.linear(x, layer.weight, layer.bias))
    assert found.is_contiguous() and found.requires_grad == has_grad


def test_fast_products_leave_a_model_as_it_was(monkeypatch):
    torch.manual_seed(0)
    model, x = nn.Sequential(nn.Linear(256, 512), nn.ReLU(), nn.Linear(512, 4)), torch.randn(16, 256)
    expected, calls = model(x), []
    monkeypatch.setattr("lockstep.products.linear", lambda *args: calls.append(1) or linear(*args))
    with torch.no_grad(), fast_products(model):
        with fast_products(model), torch.autocast("cpu"):
            assert model(x).dtype == torch.bfloat16
        torch.testing.assert_close(model(x), expected)
    assert torch.equal(model(x), expected) and len(calls) == 4
