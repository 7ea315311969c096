from types import SimpleNamespace

import pytest
import torch
from transformers import QuantizedCache

from tests.tiny import tiny_model, tokens
from tq.baselines.quanto import QuantoCache
from tq.experiments.harness.scoring import logits_after_prompt
from tq.experiments.methods import make_cache

cpp = pytest.importorskip("optimum.quanto.library.extensions.cpp")


@pytest.fixture
def model(monkeypatch):
    # quanto's extension only splits bytes into halves, and compiling it takes a minute.
    halves = SimpleNamespace(unpack=lambda packed, bits: torch.cat([packed & 15, packed >> 4]))
    monkeypatch.setattr(cpp.ext, "_lib", halves)
    return tiny_model(head_dim=64, num_hidden_layers=1)


def test_pieces_equal_the_stock_cache_given_a_token_at_a_time(model):
    ids, cache = tokens(300)[0], make_cache(model, "quanto-4")
    ours = logits_after_prompt(model, cache, ids, 20, cache.piece)
    stock = logits_after_prompt(model, QuantizedCache("quanto", model.config), ids, 20, 1)
    flattered = logits_after_prompt(model, QuantizedCache("quanto", model.config), ids, 20, 280)
    torch.testing.assert_close(ours, stock, atol=1e-3, rtol=0)
    assert (flattered - stock).abs().max() > 0.1


def test_a_call_that_would_overfill_the_residual_is_refused(model):
    with pytest.raises(ValueError, match="room for 128 tokens, not 129"):
        logits_after_prompt(model, QuantoCache(model), tokens(149)[0], 20)


def test_bits_count_grids_and_the_mean_residual(model):
    cache = QuantoCache(model)
    assert cache.bits_per_value == 0
    logits_after_prompt(model, cache, tokens(256)[0], 100, cache.piece)
    coded = 4 + 2 * 32 / 64
    assert cache.bits_per_value == pytest.approx((192.5 * coded + 63.5 * 32) / 256)
