"""A call that dies is undone, or else the cache refuses every use. A hybrid model's cache changes whole."""

import copy
import os
import signal
import threading
import time

import pytest
import torch

import tq
from tests.device.pretend_gpu import pretend_gpu
from tests.kv import every_model
from tests.kv.helpers import feed, generate, lossless_cache
from tests.tiny import tiny_model, tokens

CLOSE = {"atol": 1e-4, "rtol": 1e-4}
LFM2 = {"num_hidden_layers": 4, "layer_types": ["conv", "full_attention"] * 2}


def used(kind, past, recipe="book-3"):
    model = tiny_model(kind, **(LFM2 if kind == "lfm2" else {}))
    cache = tq.TurboQuantCache(model, recipe)
    if past:
        feed(model, cache, tokens(past), past)
    return model, cache


def go_on_alike(model, *caches):
    return torch.equal(*(feed(model, cache, tokens(6, seed=2), [5, 1]) for cache in caches))


def refuses_everything(model, cache, path):
    for use in (
        lambda: cache.save(path),
        lambda: feed(model, cache, tokens(3), 3),
        lambda: model.model(tokens(1), past_key_values=cache),
        lambda: generate(model, copy.deepcopy(cache), tokens(200)),
        lambda: cache.crop(-1),
        lambda: cache.batch_repeat_interleave(2),
        lambda: cache.save(path),
    ):
        with pytest.raises(ValueError, match="halfway through this cache.* reset"):
            use()
    cache.reset()
    return not path.exists() and go_on_alike(model, cache, tq.TurboQuantCache(model, cache.recipe))


@pytest.mark.parametrize("error", [MemoryError, KeyboardInterrupt])
@pytest.mark.parametrize(("past", "count"), [(0, 40), (20, 40), (20, 1)])
@pytest.mark.parametrize("where", ["model.layers.1", "lm_head"])
@pytest.mark.parametrize("kind", ["llama", "mistral", "lfm2"])
def test_a_pass_that_dies_outside_the_cache(kind, where, past, count, error, tmp_path):
    model, cache = used(kind, past)
    twin = copy.deepcopy(cache)

    def die(*arguments):
        raise error

    with model.get_submodule(where).register_forward_pre_hook(die), pytest.raises(error):
        feed(model, cache, tokens(count, seed=1), count)
    if error is KeyboardInterrupt or (kind, count) == ("lfm2", 1):
        assert refuses_everything(model, cache, tmp_path / "cache")
    else:
        assert cache.get_seq_length() == past and go_on_alike(model, cache, twin)


def test_infinity_in_a_hybrid_models_last_layer_undoes_the_turn():
    model, cache = used("lfm2", 20)
    twin, last = copy.deepcopy(cache), model.model.layers[3].self_attn.v_proj
    with (
        last.register_forward_hook(lambda _, __, y: y + torch.inf),
        pytest.raises(ValueError, match="infinity"),
    ):
        feed(model, cache, tokens(40, seed=1), 40)
    assert go_on_alike(model, cache, twin)


@pytest.mark.parametrize(
    ("recipe", "prompt"), [("mse-3", 140), ("book-3", 140), ("kivi-2", 140), ("compact-4", 3)]
)
@pytest.mark.parametrize("kind", ["llama", "mistral"])
def test_nan_in_a_decode_step_is_undone_even_when_the_buffers_grow(kind, recipe, prompt):
    model = tiny_model(kind, head_dim=32)
    cache, twin = (tq.TurboQuantCache(model, recipe) for _ in range(2))
    first, *steps = tokens(prompt + 40).split([prompt] + [1] * 40, dim=1)
    for each in (cache, twin):
        feed(model, each, first, prompt)
    for token in steps:
        hook = model.model.layers[1].self_attn.k_proj.register_forward_hook(lambda _, __, y: y * torch.nan)
        with hook, pytest.raises(ValueError, match="NaN in the keys of layer 1"):
            feed(model, cache, token % 96 + 1, 1)
        assert torch.equal(*(feed(model, each, token, 1) for each in (cache, twin)))


@pytest.mark.filterwarnings("ignore:tq is using plain PyTorch")
@pytest.mark.parametrize("recipe", ["mse-3", "prod-3", "q4_0", "fp8"])
def test_nan_from_a_gpus_decode_step_is_not_saved(recipe, tmp_path):
    with pretend_gpu():
        model, ids = tiny_model(head_dim=32).to("cuda"), tokens(14).to("cuda")
        cache = tq.TurboQuantCache(model, recipe, "torch")
        feed(model, cache, ids[:, :12], [10, 2])
        with model.model.layers[1].self_attn.v_proj.register_forward_hook(lambda _, __, y: y * torch.nan):
            feed(model, cache, ids[:, 12:13], 1)
        feed(model, cache, ids[:, 13:], 1)
        with pytest.raises(ValueError, match="NaN in the values of layer 1"):
            cache.save(tmp_path / "cache")


@pytest.mark.parametrize("kind", ["llama", "lfm2"])
def test_real_signals_never_leave_a_torn_cache_in_use(kind, tmp_path):
    model, start = used(kind, 20, "mse-4")
    ids, sizes, interrupted = tokens(12, seed=1), [1, 5, 1, 5], 0
    states = {20: start}
    for piece in ids.split(sizes, dim=1):
        feed(model, cache := copy.deepcopy(states[max(states)]), piece, piece.shape[1])
        states[cache.get_seq_length()] = cache
    began = time.perf_counter()
    feed(model, copy.deepcopy(start), ids, sizes)
    for delay in torch.linspace(0, time.perf_counter() - began, 25).tolist():
        cache, timer = copy.deepcopy(start), threading.Timer(delay, os.kill, (os.getpid(), signal.SIGINT))
        earlier = signal.signal(signal.SIGINT, signal.default_int_handler)
        try:
            timer.start()
            feed(model, cache, ids, sizes)
            time.sleep(60)
        except KeyboardInterrupt:
            interrupted += cache.is_torn or cache.get_seq_length() < 32
        finally:
            signal.signal(signal.SIGINT, earlier)
        if cache.is_torn:
            assert refuses_everything(model, cache, tmp_path / "cache")
        else:
            assert go_on_alike(model, cache, copy.deepcopy(states[cache.get_seq_length()]))
    assert interrupted


@pytest.mark.parametrize("kind", ["lfm2", "bamba", "qwen3_next"])
@every_model.quiet()
def test_a_hybrid_cache_is_reset_selected_and_saved_whole(kind, tmp_path):
    model, ids = every_model.build(kind), tokens(12, 3)
    expected, cache = model(ids, use_cache=False).logits, lossless_cache(model)
    feed(model, cache, ids[:1], 12)
    cache.reset()
    feed(model, cache, ids[:, :9], 9)
    with pytest.raises(IndexError):
        cache.batch_select_indices(torch.tensor([3]))
    with pytest.raises(RuntimeError, match="activate_past_recording"):
        cache.crop(-1)
    cache.batch_select_indices(torch.tensor([True, False, True]))
    cache.batch_repeat_interleave(2)
    rows = [0, 0, 2, 2]
    torch.testing.assert_close(
        feed(model, cache, ids[rows, 9:], 1, ids[rows] > 0), expected[rows, 9:], **CLOSE
    )
    cache.reset()
    cache.activate_past_recording()
    feed(model, cache, ids[:, :1], 1)
    cache.save(tmp_path / "cache")
    loaded = tq.TurboQuantCache.load(tmp_path / "cache", model)
    torch.testing.assert_close(feed(model, loaded, ids[:, 1:], 1, ids > 0), expected[:, 1:], **CLOSE)


def test_a_recurrent_layer_is_not_cropped_past_what_it_recorded():
    model, cache = used("lfm2", 20)
    twin = copy.deepcopy(cache)
    cache.activate_past_recording()
    feed(model, cache, tokens(3), 3)
    with pytest.raises(RuntimeError, match="has not recorded its state of 4 tokens ago"):
        cache.crop(-4)
    cache.crop(-3)
    torch.testing.assert_close(*(feed(model, each, tokens(2), 2) for each in (cache, twin)), **CLOSE)
