"""With a lossless stand-in quantizer the cache must be the plain cache, so any difference is a fault."""

import copy
import pickle
import random

import pytest
import torch
from transformers import DynamicCache

import tq
from tests.kv.helpers import feed, generate, held_bytes, lossless_cache
from tests.kv.readers import lossless
from tests.tiny import tiny_model, tokens

KINDS = ["llama", "mistral", "qwen3", "gemma3_text", "gpt2", "lfm2"]
EXACT = [{}, {"sinks": 2, "window": 3, "centre": True}]


def caches(model, **settings):
    return DynamicCache(config=model.config), lossless_cache(model, **settings)


@pytest.mark.parametrize("settings", EXACT, ids=str)
@pytest.mark.parametrize("kind", KINDS)
def test_turns_and_steps_give_the_plain_logits(kind, settings):
    model, ids = tiny_model(kind), tokens(26, batch=2)
    plain, packed = (feed(model, cache, ids, [12, 1, 1, 9, 1, 2]) for cache in caches(model, **settings))
    torch.testing.assert_close(packed, plain, atol=2e-4, rtol=1e-4)


@pytest.mark.parametrize("kind", ["llama", "gemma3_text", "lfm2"])
@pytest.mark.parametrize(
    "mode", [{}, {"do_sample": True}, {"num_beams": 3}], ids=["greedy", "sampling", "beams"]
)
def test_generation_from_padded_prompts_gives_the_plain_text(kind, mode):
    model, ids = tiny_model(kind), tokens(17, batch=2)
    ids[0, :12] = 0
    texts = []
    for cache in caches(model, **EXACT[1]):
        torch.manual_seed(0)
        texts.append(generate(model, cache, ids, **mode))
    assert torch.equal(*texts)


@pytest.mark.parametrize("kind", ["llama", "mistral"])
@pytest.mark.parametrize("helper", ["assistant", "lookup"])
def test_assisted_decoding_gives_the_greedy_text(kind, helper):
    model, ids = tiny_model(kind), tokens(6).repeat(1, 2)
    plain, packed = caches(model, **EXACT[1])
    mode = (
        {"assistant_model": tiny_model(seed=1)} if helper == "assistant" else {"prompt_lookup_num_tokens": 4}
    )
    assert torch.equal(generate(model, packed, ids, 12, **mode), generate(model, plain, ids, 12))


@pytest.mark.parametrize("kind", ["llama", "gemma3_text"])
def test_a_second_turn_a_copy_and_a_reset(kind):
    model = tiny_model(kind)
    plain, packed = caches(model, **EXACT[1])
    first = generate(model, packed, tokens(12), 4)
    assert torch.equal(first, generate(model, plain, tokens(12), 4))

    twin, longer = copy.deepcopy(packed), torch.cat((first, tokens(9, seed=1)), dim=1)
    expected = generate(model, plain, longer, 4)
    assert torch.equal(generate(model, packed, longer, 4), expected)
    assert twin.get_seq_length() == 15
    assert torch.equal(generate(model, twin, longer, 4), expected)

    packed.reset()
    assert (packed.get_seq_length(), packed.nbytes) == (0, 0)
    other = tokens(5, batch=2, seed=2)
    assert torch.equal(generate(model, packed, other, 4), generate(model, None, other, 4))


@pytest.mark.parametrize("window", [0, 64])
@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda cache: pickle.loads(pickle.dumps(cache))])
def test_a_copy_made_under_inference_mode_goes_on_outside_it(duplicate, window):
    model, ids = tiny_model(), tokens(76)
    cache = lossless_cache(model, window=window)
    with torch.inference_mode():
        feed(model, cache, ids[:, :72], [70, 1, 1])
        twin = duplicate(cache)
    assert twin.nbytes == cache.nbytes
    assert torch.equal(feed(model, twin, ids[:, 72:], 1), feed(model, cache, ids[:, 72:], 1))


def test_a_sliding_layer_stays_right_and_small_over_many_moves():
    model, ids = tiny_model("mistral", num_hidden_layers=1), tokens(150)
    plain, packed = caches(model)
    sizes = [60] + [1] * 40 + [50]
    torch.testing.assert_close(
        feed(model, packed, ids, sizes), feed(model, plain, ids, sizes), atol=2e-4, rtol=0
    )
    assert packed.layers[0].history.keys.codes[0].shape[2] <= 8 + 32


def test_crop_then_other_tokens():
    model, ids = tiny_model(), tokens(12)
    logits = []
    for cache in caches(model, sinks=4, window=3):
        feed(model, cache, ids, [8, 4])
        cache.crop(-10)  # into the sinks, and past the window
        logits.append(feed(model, cache, tokens(9, seed=3), [1, 1, 1, 6]))
    torch.testing.assert_close(*logits, atol=2e-4, rtol=0)


def test_an_additive_mask_is_read_as_a_boolean_one():
    model, ids = tiny_model(), tokens(9)
    mask = torch.zeros(1, 1, 1, 9)
    mask[..., 2:5] = torch.finfo(torch.float32).min
    logits = []
    for cache in caches(model):
        feed(model, cache, ids[:, :8], 8)
        logits.append(model(ids[:, 8:], attention_mask=mask, past_key_values=cache).logits)
    torch.testing.assert_close(*logits, atol=2e-4, rtol=0)


@pytest.mark.parametrize(
    "seed", [*range(10), *(pytest.param(n, marks=pytest.mark.sweep) for n in range(10, 40))]
)
def test_any_sequence_of_calls_under_any_schedule_gives_the_plain_logits(seed):
    """The oracle is the whole text run again with no cache, so crops and reorderings cannot fool both."""
    draw = random.Random(seed)
    model = tiny_model(draw.choice(["llama", "mistral", "gemma3_text"]))
    keys, values = (lossless(draw.choice([1, 1, 3, 16]), draw.choice([0, 0, 2, 11])) for _ in range(2))
    settings = {
        "sinks": draw.choice([0, 3]),
        "window": draw.choice([0, 1, 5, 70]),
        "centre": draw.random() < 0.5,
    }
    cache = tq.TurboQuantCache(model, tq.Recipe(keys, values, **settings), backend="torch")
    ids, mask = tokens(0, batch=2), torch.ones(2, 0, dtype=torch.long)
    for turn in range(12):
        count = draw.choice([1, 1, 1, 2, 7, 40])
        ids = torch.cat((ids, tokens(count, batch=2, seed=turn)), dim=1)
        mask = torch.cat((mask, torch.ones(2, count, dtype=torch.long)), dim=1)
        if draw.random() < 0.3:
            mask[0, -count:][: count // 2] = 0
        crop = draw.random() < 0.4
        if crop:
            cache.activate_past_recording()
        real = mask[:, -count:] == 1
        expected = feed(model, None, ids, ids.shape[1], mask)[:, -count:]
        torch.testing.assert_close(
            feed(model, cache, ids[:, -count:], count, mask)[real], expected[real], atol=3e-4, rtol=0
        )
        if crop:
            length = ids.shape[1] - draw.randint(0, count)
            cache.crop(length - ids.shape[1])
            ids, mask = ids[:, :length], mask[:, :length]
        if draw.random() < 0.3:
            order = torch.tensor(draw.choice([[1, 0], [0, 0]]))
            cache.reorder_cache(order)
            ids, mask = ids[order], mask[order]
        assert (cache.get_seq_length(), cache.nbytes) == (ids.shape[1], held_bytes(cache))
