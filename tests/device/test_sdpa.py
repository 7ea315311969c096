"""Which arguments reach PyTorch's attention on each kind of card, and that the answer stays the same."""

from types import SimpleNamespace

import pytest
import torch
from transformers import DynamicCache
from transformers.integrations.sdpa_attention import sdpa_attention_forward

import tq
from tests.device.pretend_gpu import pretend_gpu
from tests.tiny import tiny_model, tokens
from tq.experiments.harness.models import cache_argument
from tq.kv.sdpa import sdpa


@pytest.fixture
def heads(monkeypatch):
    """The numbers of query heads and key heads in each call to PyTorch."""
    calls, real = [], torch.nn.functional.scaled_dot_product_attention

    def spy(query, keys, *args, **kwargs):
        calls.append((query.shape[1], keys.shape[1]))
        return real(query, keys, *args, **kwargs)

    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", spy)
    return calls


@pytest.mark.parametrize(
    ("capability", "dtype", "prompt", "step"),
    [
        ((7, 5), torch.float16, (4, 4), (2, 2)),
        ((8, 0), torch.float32, (4, 4), (2, 2)),
        ((8, 0), torch.bfloat16, (4, 2), (4, 2)),
    ],
)
def test_heads_are_grouped_only_where_a_fused_kernel_takes_them(heads, capability, dtype, prompt, step):
    with pretend_gpu(capability):
        model, ids = tiny_model(dtype=dtype, num_hidden_layers=1).to("cuda"), tokens(9).to("cuda")
        packed, plain = tq.TurboQuantCache(model, "mse-4", backend="torch"), DynamicCache()
        for cache, text in ((packed, ids), (plain, ids), (plain, ids[:, :1])):
            model(text, **cache_argument(model, cache))
    assert heads == [prompt, prompt, step]


@pytest.mark.parametrize("causal", [True, False])
@pytest.mark.parametrize(("queries", "value_dim"), [(1, 8), (1, 4), (7, 8), (7, 4), (5, 8)])
def test_repeating_or_folding_changes_nothing(queries, value_dim, causal):
    generator = torch.Generator().manual_seed(0)
    shapes = (2, 6, queries, 8), (2, 2, 7, 8), (2, 2, 7, value_dim)
    inputs = [torch.randn(shape, generator=generator) for shape in shapes]
    module = SimpleNamespace(num_key_value_groups=3, is_causal=causal)
    expected = sdpa_attention_forward(module, *inputs, None, scaling=0.3)[0]
    with pretend_gpu():
        found = sdpa(module, *(x.cuda() for x in inputs), None, scaling=0.3).cpu()
    torch.testing.assert_close(found, expected)
