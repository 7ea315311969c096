"""Baselines that a reader wrote by the release's extending page, each modelled on one of its three files."""

import torch
from transformers import DynamicCache

from tests.released import cases
from tq.baselines.base import BaselineCache, CodedLayer, EvictingLayer, Layer, weights
from tq.experiments import methods

SIZES = [100, 1, 1, 4, 1]
TOKENS = sum(SIZES)
ENTRIES = 2 * 2 * 2 * 16  # Each token has a key and a value of 16 numbers for two heads in two layers.


class HalfCache(BaselineCache):
    """After fp8.py: each vector is coded alone."""

    def __init__(self, model):
        super().__init__(model, lambda index, layers: CodedLayer(self.encode, self.decode))

    @staticmethod
    def encode(x):
        return x.half().contiguous().view(torch.uint8)

    @staticmethod
    def decode(codes):
        return codes.view(torch.float16).float()


class BudgetCache(BaselineCache):
    """After snapkv.py: the prompt's last 32 tokens stay, with as many others as the budget allows."""

    def __init__(self, model, budget):
        super().__init__(model, lambda index, layers: EvictingLayer(budget))


class HalfPromptLayer(Layer):
    """After kivi.py: the prompt is held in 16 bits, and later tokens exactly."""

    def __init__(self, dtype):
        super().__init__()
        self.prompt_dtype = dtype

    def begin(self, query, keys, values, scaling):
        self.held = self.held | {"keys": keys[:, :, :0].clone(), "values": values[:, :, :0].clone()}
        self.append(prompt_keys=keys.to(self.prompt_dtype), prompt_values=values.to(self.prompt_dtype))

    def extend(self, query, keys, values, scaling):
        assert self.length == self.held["prompt_keys"].shape[2] + self.held["keys"].shape[2]
        self.append(keys=keys, values=values)
        keys = torch.cat([self.held["prompt_keys"].float(), self.held["keys"]], 2)
        values = torch.cat([self.held["prompt_values"].float(), self.held["values"]], 2)
        return (weights(query, keys, scaling).flatten(2, 3) @ values).reshape(query.shape)


class HalfPromptCache(BaselineCache):
    def __init__(self, model):
        super().__init__(model, lambda index, layers: HalfPromptLayer(torch.float16))


def error_and_cache(make):
    model = cases.model(layers=2)
    plain = cases.later_logits(model, DynamicCache(config=model.config), SIZES)
    cache = make(model)
    error = cases.relative_error(cases.later_logits(model, cache, SIZES), plain)
    assert cache.get_seq_length() == TOKENS
    assert cache.bits_per_value == 8 * cache.nbytes / (TOKENS * ENTRIES)
    return error, cache


def test_a_baseline_that_codes_each_vector():
    error, cache = error_and_cache(HalfCache)
    assert 1e-5 < error < 5e-3
    assert cache.nbytes == 2 * TOKENS * ENTRIES


def test_a_baseline_that_drops_tokens():
    error, cache = error_and_cache(lambda model: BudgetCache(model, lambda tokens: tokens // 10))
    assert error > 0.05
    assert cache.nbytes == 4 * (10 + 32 + 7) * ENTRIES
    error, _ = error_and_cache(lambda model: BudgetCache(model, lambda tokens: tokens - 32))
    assert error < 1e-5


def test_a_baseline_with_a_layer_of_its_own():
    error, cache = error_and_cache(HalfPromptCache)
    assert 1e-5 < error < 5e-3
    assert cache.nbytes == (2 * 100 + 4 * 7) * ENTRIES
    assert cache.nbytes == sum(x.nbytes for layer in cache.layers for x in layer.held.values())


def test_a_baseline_named_in_the_table_is_a_method(monkeypatch):
    monkeypatch.setitem(methods._OTHERS, "half", lambda model, seed: HalfCache(model))
    _, cache = error_and_cache(lambda model: methods.make_cache(model, "half"))
    assert isinstance(cache, HalfCache)
