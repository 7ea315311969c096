"""The planner as a cache grows, its longest context, and its refusals."""

import math
from functools import cache

import pytest
import torch
from transformers import DynamicCache, LlamaConfig

import tq
from tests.kv.helpers import feed
from tests.tiny import tiny_model, tokens
from tq.plan import Planner

KINDS = {
    "llama": {},
    "gpt2": {},
    "mistral": {},
    "gemma3_text": {},
    "lfm2": {},
    "mixtral": {"num_local_experts": 2},
    "qwen3_5_text": {
        "layer_types": ["linear_attention", "full_attention"],
        **dict.fromkeys(("linear_key_head_dim", "linear_value_head_dim"), 8),
        **dict.fromkeys(("linear_num_key_heads", "linear_num_value_heads"), 2),
    },
}


@cache
def planned(kind, dtype=torch.float32):
    model = tiny_model(kind, dtype, **KINDS[kind])
    return model, Planner(model.config, dtype)


@pytest.mark.parametrize("kind", KINDS)
def test_a_live_packed_cache_holds_the_planned_bytes(kind):
    (model, planner), recipe = planned(kind), "book-3"
    live = tq.TurboQuantCache(model, recipe, "torch")
    for count, length in ((5, 5), (1, 6), (60, 66), (1, 67)):
        feed(model, live, tokens(count), count)
        held, spare, _ = live._usage()
        assert planner.nbytes(length, recipe) == held - spare
        assert live.nbytes <= planner.nbytes(length, recipe, spare=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_with_spare_room_the_plan_is_nbytes_after_a_prompt(dtype):
    model, planner = planned("llama", dtype)
    live = tq.TurboQuantCache(model, "book-3", "torch")
    feed(model, live, tokens(400), 400)
    assert planner.nbytes(400, "book-3", spare=True) == live.nbytes


@pytest.mark.parametrize("kind", ["llama", "gpt2", "gemma3_text"])
def test_a_plain_cache_holds_the_planned_bytes(kind):
    model, planner = planned(kind)
    live = DynamicCache(config=model.config)
    feed(model, live, tokens(30), 30)
    held = sum(layer.keys.nbytes + layer.values.nbytes for layer in live.layers)
    assert planner.nbytes(30, torch.float32) == held == 4 * planner.nbytes(30, torch.float8_e4m3fn)


def test_the_longest_context_fits_and_one_more_token_does_not():
    planner = planned("gemma3_text")[1]
    longest = planner.longest(10**6, "book-3")
    assert planner.nbytes(longest, "book-3") <= 10**6 < planner.nbytes(longest + 1, "book-3")
    assert planner.longest(planner.nbytes(longest, "book-3"), "book-3") == longest
    assert planner.longest(10**6, "book-3", spare=True) < longest
    assert planner.longest(0, "book-3") == 0
    assert planned("mistral")[1].longest(10**6, "book-3") == math.inf  # every layer slides


def test_a_model_too_large_to_load_is_planned_and_its_config_left_alone():
    config = LlamaConfig(
        num_hidden_layers=2, hidden_size=2**17, num_attention_heads=1024, num_key_value_heads=8
    )
    before = config.to_dict()
    assert Planner(config).nbytes(1, torch.bfloat16) == 2 * 2 * 8 * 128 * 2
    assert config.to_dict() == before


def test_bad_input_is_refused_by_name():
    model, planner = planned("llama")
    with pytest.raises(TypeError, match="config"):
        Planner(model)
    for budget in (-1, math.nan, "8 GB"):
        with pytest.raises(ValueError, match="budget"):
            planner.longest(budget, "mse-3")
    with pytest.raises(ValueError, match="tokens"):
        planner.nbytes(1.5, "mse-3")
    with pytest.raises(ValueError, match="unknown method 'mse-9'"):
        planner.longest(10**6, "mse-9")
