"""What a reader's own method is given, and what happens when it breaks the protocol."""

import copy
import warnings
from functools import partial

import pytest
import torch
from transformers import DynamicCache

import tq
from tests.kv.helpers import feed, fill
from tests.kv.readers import ByChannel, Int4, WholeLayer, lossless
from tests.tiny import tiny_model, tokens
from tq.baselines import snapkv
from tq.baselines.exact import Exact
from tq.layout import Layout, Stage
from tq.quantizer import Quantizer


def cache_of(model, method, **settings):
    return tq.TurboQuantCache(model, tq.Recipe(method, method, **settings), backend="torch")


def test_the_cache_attends_to_exactly_what_decode_returns():
    class RoundTrip(DynamicCache):
        def update(self, keys, values, *args, **kwargs):
            method, is_prompt = Int4(16, 0), keys.shape[2] == 10
            stored = super().update(
                *(method.decode(method.encode(x)) for x in (keys, values)), *args, **kwargs
            )
            return (keys, values) if is_prompt else stored

    model, ids, sizes = tiny_model(num_hidden_layers=1), tokens(16, batch=2), [10, 1, 5]
    cache = cache_of(model, Int4)
    torch.testing.assert_close(feed(model, cache, ids, sizes), feed(model, RoundTrip(), ids, sizes))
    assert cache.bits_per_value == 4 + 16 / 16


def test_statistics_and_rows_for_a_whole_layer_are_counted():
    model = tiny_model()
    by_channel, whole = cache_of(model, ByChannel), cache_of(model, WholeLayer)
    for cache in (by_channel, whole):
        feed(model, cache, tokens(128), 128)
    assert by_channel.bits_per_value == 8 + 32 / 128
    assert whole.bits_per_value == (4 + 3) / 2 + 16 / 32


def test_fit_sees_each_prompt_once_without_its_padding():
    seen = []

    class Watching(Int4):
        def fit(self, x, positions, query):
            seen.append((x.shape, positions.tolist(), query.shape))
            return {}

    model, mask = tiny_model(num_hidden_layers=1), torch.tensor([[0, 0, 1, 1, 1], [1, 0, 1, 1, 1]])
    cache = tq.TurboQuantCache(model, tq.Recipe(Watching), backend="torch")
    feed(model, cache, tokens(5, batch=2), [4, 1], mask)
    assert seen == [((1, 2, 2, 16), [2, 3], (1, 4, 2, 16)), ((1, 2, 3, 16), [0, 2, 3], (1, 4, 3, 16))]


def test_a_maker_gets_only_the_facts_that_it_requires():
    made = []

    def maker(dim, seed, layer, heads, dtype="its own default"):
        made.append((dim, seed, layer, heads, dtype))
        return Int4(dim, seed)

    model = tiny_model()
    feed(model, cache_of(model, maker, seed=1), tokens(3), 3)
    assert made == [(16, 2**32 + n, n // 2, 2, "its own default") for n in range(4)]


def test_a_method_that_writes_on_its_arguments_harms_nothing():
    class Careless(Exact):
        def encode(self, x):
            return super().encode(x.mul_(2))

        def decode(self, codes):
            return super().decode(codes).div_(2)

    model, ids, sizes = tiny_model(num_key_value_heads=1), tokens(12), [8, 1, 3]
    torch.testing.assert_close(
        feed(model, cache_of(model, Careless, window=2), ids, sizes),
        feed(model, DynamicCache(), ids, sizes),
        atol=1e-4,
        rtol=0,
    )


class ZeroEncode(tq.TurboQuantMSE):
    def encode(self, x):
        return super().encode(0 * x)


class ZeroDecode(tq.TurboQuantMSE):
    def decode(self, codes):
        return 0 * super().decode(codes)


class ZeroQuantize(tq.TrellisQuantizer):
    def quantize(self, x):
        return super().quantize(0 * x)


class ZeroDequantize(tq.TurboQuantProd):
    def dequantize(self, *code):
        return 0 * super().dequantize(*code)


@pytest.mark.parametrize("centre", [False, True])
@pytest.mark.parametrize("kind", [ZeroEncode, ZeroDecode, ZeroQuantize, ZeroDequantize])
def test_overriding_takes_effect_in_the_cache_with_one_warning(kind, centre):
    class Zero(Int4):
        def decode(self, codes):
            return 0 * super().decode(codes)

    model, ids, sizes = tiny_model(), tokens(12), [8, 1, 3]
    cache = tq.TurboQuantCache(model, tq.Recipe(values=partial(kind, bits=3), keys="mse-8", centre=centre))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", RuntimeWarning)
        logits = feed(model, cache, ids, sizes)
    (warning,) = (str(w.message) for w in caught if w.category is RuntimeWarning)
    assert kind.__name__ in warning and cache.backend == "torch"
    expected = tq.TurboQuantCache(model, tq.Recipe("mse-8", Zero, centre=centre), backend="torch")
    assert torch.equal(logits, feed(model, expected, ids, sizes))


@pytest.mark.parametrize("kind", [ZeroEncode, ZeroDecode, ZeroQuantize, ZeroDequantize])
def test_overriding_takes_effect_in_inner_products(kind):
    quantizer, x = kind(16, 3), torch.ones(4, 16)
    assert not quantizer.inner_product(x, quantizer.encode(x)).any()


def test_a_subclass_that_overrides_nothing_keeps_the_kernels_and_may_add_attributes():
    class ThreeBits(tq.TurboQuantMSE):
        def __init__(self, dim, seed):
            super().__init__(dim, 3, seed)
            self.note = "mine"

    model, ids = tiny_model(), tokens(9)
    mine, named = (
        tq.TurboQuantCache(model, tq.Recipe(ThreeBits, ThreeBits)),
        tq.TurboQuantCache(model, "mse-3"),
    )
    assert torch.equal(feed(model, mine, ids, [8, 1]), feed(model, named, ids, [8, 1]))
    assert mine.backend == "numba"


def broken(**members):
    return type("Broken", (Int4,), members)


@pytest.mark.parametrize(
    ("method", "settings", "message"),
    [
        (broken(encode=lambda self, x: x), {}, r"Broken.encode must turn .* not torch.float32"),
        (broken(encode=lambda self, x: x.byte().flatten(0, 2)), {}, "Broken.encode must turn"),
        (broken(encode=lambda self, x: x.byte()[..., : x.shape[2]]), {}, "changed the size of its rows"),
        (broken(decode=lambda self, codes: codes), {}, "Broken.decode must return floats"),
        (broken(decode=lambda self, codes: codes.float()), {}, r"floats of shape \(1, 2, 5, 16\)"),
        (broken(decode=lambda self, codes: codes[..., :1].float()), {"centre": True}, "decode must return"),
        (broken(fit=lambda self, x: self), {}, "Broken.fit must return a dict"),
        (broken(fit=lambda self, x: {"mean": x.mean((0, 2))}), {}, "first axis is the batch"),
        (broken(group=0), {}, "group and residual"),
        (lambda dim, seed: "mse-3", {}, "with encode and decode, not 'mse-3'"),
        (lambda dim, seed: tq.TurboQuantMSE(8, 3), {}, "of width 16"),
        (tq.TurboQuantMSE, {}, "bits"),  # The seed must not be taken for the bits.
        (Int4, {"key_scale": "length"}, "Int4 has no stored scale"),
        (partial(tq.TurboQuantProd, bits=3), {"key_scale": "length"}, "only with its own scales"),
        (partial(tq.TurboQuantProd, bits=1), {"value_scale": "unbiased"}, "only with its own scales"),
        (Exact, {"evict": lambda keys: torch.tensor([[[2, 1]] * 2])}, "rising positions"),
        (Exact, {"evict": lambda keys: torch.tensor([[[1, 4]] * 2])}, "positions below 4"),
        (Exact, {"evict": lambda keys: [0, 1]}, "returned list"),
    ],
)
def test_a_broken_method_is_named(method, settings, message):
    model = tiny_model()
    cache = cache_of(model, method, **settings)
    with pytest.raises((TypeError, ValueError), match=message):
        feed(model, cache, tokens(5), [4, 1])
    assert {layer.get_seq_length() for layer in cache.layers} in ({0}, {4})


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"levels": torch.tensor([-1.0, 0.0, 1.0])}, "number of levels"),
        ({"levels": torch.zeros(1)}, "number of levels"),
        ({"levels": torch.arange(512.0)}, "number of levels"),
        ({"taps": (2, 5)}, "number of levels"),
        ({"levels": torch.tensor([1.0, -1.0])}, "rising"),
        ({"levels": torch.tensor([0.0, torch.inf])}, "finite"),
        ({"levels": torch.tensor([-1, 1])}, "float32"),
        ({"matrix": torch.ones(4, 3)}, "square"),
        ({"scale": "unbaised"}, "scale must be one of"),
        ({"start": -1}, "start"),
    ],
    ids=str,
)
def test_a_stage_that_describes_no_code_is_refused(changes, message):
    with pytest.raises(ValueError, match=message):
        Stage(**{"matrix": torch.eye(4), "levels": torch.tensor([-1.0, 1.0])} | changes)


@pytest.mark.parametrize(("stages", "dtype"), [((), torch.float32), (None, torch.int16)])
def test_a_layout_that_describes_no_row_is_refused(stages, dtype):
    with pytest.raises(ValueError, match="a layout needs"):
        Quantizer(Layout(tq.TurboQuantMSE(8, 2).layout.stages if stages is None else stages, dtype))


def test_evicted_tokens_are_those_that_a_mask_would_hide():
    def odd_tokens_and_the_last_four(keys):
        return torch.tensor([1, 3, 5, 6, 7, 8, 9]).expand(*keys.shape[:2], -1)

    model, ids = tiny_model(), tokens(14, batch=2)
    cache, plain = cache_of(model, Exact, evict=odd_tokens_and_the_last_four), DynamicCache()
    ours = feed(model, cache, ids, [10, 1, 3])[:, 10:]
    feed(model, plain, ids[:, :10], 10)
    mask = torch.ones_like(ids)
    mask[:, [0, 2, 4]] = 0
    expected = model(ids[:, 10:], attention_mask=mask, past_key_values=plain).logits
    torch.testing.assert_close(ours, expected, atol=1e-4, rtol=0)
    assert cache.bits_per_value == pytest.approx(32 * 11 / 14)
    with pytest.raises(ValueError, match="before position 5 were evicted"):
        cache.crop(-10)
    cache.crop(-9)
    assert cache.get_seq_length() == 5


def test_eviction_refuses_what_it_cannot_do():
    model, mask = tiny_model(), torch.ones(2, 200, dtype=torch.long)
    mask[0, 120:] = 0
    with pytest.raises(NotImplementedError, match="padding to be on the left"):
        feed(model, tq.TurboQuantCache(model, snapkv.recipe(), "torch"), tokens(200, batch=2), 200, mask)
    with pytest.raises(NotImplementedError, match="only sliding-window layers"):
        tq.TurboQuantCache(tiny_model("mistral"), snapkv.recipe())


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
def test_tokens_that_wait_for_their_group_are_read_in_any_dtype(dtype):
    model, ids, sizes = tiny_model(dtype=dtype), tokens(12), [5, 1, 1, 5]
    ours = feed(model, cache_of(model, lossless(group=4, residual=2)), ids, sizes)
    tolerance = 1e-4 if dtype is torch.float64 else 0.15
    torch.testing.assert_close(ours, feed(model, None, ids, 12), atol=tolerance, rtol=0)


def test_statistics_keep_no_graph():
    class Learned(ByChannel):
        gain = torch.ones((), requires_grad=True)

        def fit(self, x):
            return {"step": self.gain * super().fit(x)["step"]}

    model = tiny_model()
    cache = cache_of(model, Learned)
    with torch.enable_grad():
        feed(model, cache, tokens(6), 6)
    assert not copy.deepcopy(cache).layers[0].history.keys.statistics["step"].requires_grad


def test_a_recipe_says_how_it_makes_a_method():
    with pytest.raises(ValueError, match="give a class or function"):
        tq.Recipe(keys=Int4(16, 0))
    model = tiny_model()
    with pytest.raises(TypeError, match=r"TurboQuantMSE.* with \(dim, seed\).*'bits'"):
        feed(model, cache_of(model, tq.TurboQuantMSE), tokens(3), 3)


def test_tokens_given_by_hand_are_stored_before_anything_is_counted():
    cache = cache_of(tiny_model(), ByChannel)
    fill(cache, *torch.randn(2, 1, 2, 128, 16))
    assert cache.bits_per_value == 8 + 32 / 128 and cache.layers[1].get_seq_length() == 128
