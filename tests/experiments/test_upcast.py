"""Upcast linear layers give the 16-bit layer's result."""

import pytest
import torch
from torch import nn

from tq.experiments.harness.models import BLOCK, UpcastLinear, upcast_where_faster


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("bias", [False, True])
def test_the_result_is_the_exact_product_rounded_once(monkeypatch, dtype, bias):
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "AVX2")
    torch.manual_seed(0)
    layer, x = nn.Linear(96, 2 * BLOCK + 7, bias, dtype=dtype), torch.randn(2, 5, 96).to(dtype)
    exact = x.double() @ layer.weight.double().T + (layer.bias.double() if bias else 0)
    upcast_where_faster(layer)
    assert type(layer) is UpcastLinear and layer.weight.dtype == dtype
    torch.testing.assert_close(layer(x), exact.to(dtype))
    assert (layer(x) == exact.to(dtype)).float().mean() > 0.99


@pytest.mark.parametrize(("capability", "dtype"), [("AVX512", torch.bfloat16), ("AVX2", torch.float32)])
def test_other_layers_are_left_alone(monkeypatch, capability, dtype):
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: capability)
    layer = nn.Linear(8, 8, dtype=dtype)
    upcast_where_faster(layer)
    assert type(layer) is nn.Linear
