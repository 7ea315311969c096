"""What every baseline cache must do."""

import copy

import pytest
import torch

from tests.tiny import tiny_model, tokens
from tq.experiments.harness.models import cache_argument
from tq.experiments.methods import bits_per_value, check_methods, make_cache

BASELINES = ["kivi-2", "kivi-4", "snapkv", "pyramidkv", "polarquant", "q4_0", "q8_0", "fp8"]
each = pytest.mark.parametrize("name", BASELINES)


@pytest.fixture(scope="module")
def model():
    return tiny_model(head_dim=64)


def run(model, cache, ids, cuts):
    return torch.cat(
        [model(part, **cache_argument(model, cache)).logits for part in ids.tensor_split(cuts, 1)], 1
    )


def storage(thing, seen):
    if isinstance(thing, torch.Tensor):
        seen[thing.untyped_storage().data_ptr()] = thing.untyped_storage().nbytes()
    elif isinstance(thing, dict | list | tuple):
        for item in thing.values() if isinstance(thing, dict) else thing:
            storage(item, seen)
    elif hasattr(thing, "__dict__") and not callable(thing):
        storage(vars(thing), seen)
    return sum(seen.values())


@each
def test_the_prompt_is_exact_and_the_next_token_is_not(model, name):
    ids = tokens(201)
    plain, ours = (run(model, make_cache(model, method), ids, [200]) for method in ("full", name))
    assert torch.equal(ours[:, :200], plain[:, :200])
    assert (ours[:, 200] - plain[:, 200]).abs().max() > 1e-3


@each
def test_one_call_equals_a_token_at_a_time(name):
    # One layer: in a second, rounding in the first could move a key across a cell's edge.
    model, ids = tiny_model(head_dim=64, num_hidden_layers=1), tokens(270, batch=2)
    together, apart = make_cache(model, name), make_cache(model, name)
    expected = run(model, apart, ids, [100, 101, 127, 128, 129, 130, 250, *range(251, 270)])
    torch.testing.assert_close(run(model, together, ids, [100]), expected, atol=1e-3, rtol=0)
    assert together.nbytes == apart.nbytes == storage(together, {})


@pytest.mark.parametrize(
    ("name", "bits"),
    [
        ("full", 16),
        ("snapkv", 4),
        ("pyramidkv", 4),
        ("polarquant", 3.875),
        ("q4_0", 4.5),
        ("q8_0", 8.5),
        ("fp8", 8),
        ("mse-4", 4.25),
        ("kivi-2", (3 * (256 + 172) + 16 * (44 + 128)) / 600),
        ("kivi-4", (5 * (256 + 172) + 16 * (44 + 128)) / 600),
    ],
)
def test_bits_in_a_16_bit_model(name, bits):
    model = tiny_model(dtype=torch.bfloat16, head_dim=64)
    cache = make_cache(model, name)
    assert bits_per_value(cache) == 0
    model(tokens(300, batch=2), **cache_argument(model, cache))
    assert bits_per_value(cache) == pytest.approx(bits)
    assert model(tokens(1, batch=2), **cache_argument(model, cache)).logits.isfinite().all()


@each
def test_reordering_copying_and_reset(model, name):
    ids, order = tokens(141, batch=3), torch.tensor([2, 0, 0])
    cache = make_cache(model, name)
    model(ids[:, :140], **cache_argument(model, cache))
    twin = copy.deepcopy(cache)
    twin.reorder_cache(order)
    expected = model(ids[:, 140:], **cache_argument(model, cache)).logits
    torch.testing.assert_close(model(ids[order, 140:], **cache_argument(model, twin)).logits, expected[order])
    cache.reset()
    assert cache.nbytes == 0
    assert torch.equal(run(model, cache, ids, [140])[:, 140:], expected)


@each
def test_generate_from_one_token(model, name):
    cache = make_cache(model, name)
    assert model.generate(tokens(1), max_new_tokens=4, num_beams=2, **cache_argument(model, cache)).shape == (
        1,
        5,
    )
    assert cache.get_seq_length() == 4


@each
def test_what_cannot_work_is_refused_by_name(model, name):
    cache, mask = make_cache(model, name), torch.ones(2, 9, dtype=torch.long)
    mask[0, :3] = 0
    with pytest.raises(NotImplementedError, match="padding"):
        model(tokens(9, batch=2), attention_mask=mask, **cache_argument(model, cache))
    assert cache.nbytes == cache.get_seq_length() == 0
    model(tokens(9), **cache_argument(model, cache))
    with pytest.raises(NotImplementedError, match="crop"):
        cache.crop(-1)
    with pytest.raises(ValueError, match="batch of 1"):
        model(tokens(2, batch=2), **cache_argument(model, cache))
    for kind in ("mistral", "lfm2"):
        with pytest.raises(NotImplementedError, match="sliding-window or recurrent"):
            make_cache(tiny_model(kind), name)


@pytest.mark.parametrize("name", ["kivi-2", "polarquant", "q4_0"])
def test_a_head_size_that_does_not_divide_is_refused(name):
    model = tiny_model(head_dim=24)
    with pytest.raises(NotImplementedError, match="head size divisible"):
        model(tokens(4), **cache_argument(model, make_cache(model, name)))


def test_nan_in_a_later_layer_leaves_the_cache_as_it_was():
    model = tiny_model(head_dim=64)
    cache = make_cache(model, "kivi-2")
    model(tokens(9), **cache_argument(model, cache))
    before = cache.nbytes
    model.model.layers[1].self_attn.k_proj.weight[0, 0] = torch.nan
    with pytest.raises(ValueError, match="keys of layer 1"):
        model(tokens(5), **cache_argument(model, cache))
    assert (cache.nbytes, cache.get_seq_length()) == (before, 9)


def test_unknown_names_list_the_known_ones():
    check_methods(["full", "book-3", "trellis-2", "paper-2.5", *BASELINES])
    with pytest.raises(ValueError, match=r"unknown method 'kivi-3'.*kivi-2.*book-3.*turbo4"):
        check_methods(["full", "kivi-3"])
