import pytest
import torch
import torch.nn.functional as F
from torch import nn

from lockstep.products import attention, fast_products, linear


@pytest.mark.parametrize("shape", [(0,), (1,), (16, 1), (3, 11), (2, 200), (2, 40)])
@pytest.mark.parametrize("has_bias", [True, False])
@pytest.mark.parametrize("has_grad", [True, False])
def test_linear_equals_torchs(shape, has_bias, has_grad):
    torch.manual_seed(0)
    layer, x = nn.Linear(256, 2048, has_bias), torch.randn(*shape, 512)[..., ::2]
    with torch.set_grad_enabled(has_grad):
        found = linear(x, layer.weight, layer.bias)
    torch.testing.assert_close(found, F.linear(x, layer.weight, layer.bias))
    assert found.is_contiguous() and found.requires_grad == has_grad


def test_a_transposed_input_gives_a_result_that_can_be_viewed_as_torchs_can():
    x, weight = torch.randn(1, 64, 100).mT, torch.randn(160, 64)  # As after a convolution.
    torch.testing.assert_close(linear(x, weight).view(-1, 80), F.linear(x, weight).view(-1, 80))


@pytest.mark.parametrize(("rows", "heads"), [(1, 2), (3, 6), (2, 3)])
def test_attention_equals_torchs(rows, heads):
    qkv = torch.randn(rows, 50, 3 * heads * 8, generator=torch.Generator().manual_seed(0))
    q, k, v = (each.unflatten(2, (heads, 8)).transpose(1, 2) for each in qkv.chunk(3, 2))
    expected = F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2)
    torch.testing.assert_close(attention(qkv, heads), expected)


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
