"""Bad input gets an error that names the cause, and leaves the cache as it was."""

import copy

import pytest
import torch
import transformers

import tq
from tests.kv.helpers import feed, fill, reachable
from tests.tiny import tiny_model, tokens

RECIPE = tq.Recipe("paper-3.5", "mse-3", sinks=2, window=3)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda model: tq.TurboQuantCache(model, "mse-9"), "unknown method 'mse-9'"),
        (lambda model: tq.TurboQuantCache(model, "mse-0"), "unknown method 'mse-0'"),
        (lambda model: tq.TurboQuantCache(model, 4), "unknown method 4"),
        (lambda model: tq.TurboQuantCache(model, backend="fast"), "backend must be"),
        (lambda model: tq.TurboQuantCache(model, backend="triton"), "does not run on cpu"),
        (lambda model: tq.TurboQuantCache(model.config), "must be a transformers model"),
        (lambda model: tq.Recipe(values="turbo5"), "unknown quantizer 'turbo5' for values"),
        (lambda model: tq.Recipe(window=-1), "window must be a whole number"),
        (lambda model: tq.Recipe(sinks=1.5), "sinks must be a whole number"),
        (lambda model: tq.Recipe(centre="no"), "centre must be True or False"),
        (lambda model: tq.Recipe(key_scale="max"), "scale must be one of"),
        (lambda model: tq.Recipe(keys="prod-3", key_scale="length"), "only with its own scales"),
    ],
)
def test_bad_settings_leave_the_model_alone(make, message):
    model = tiny_model()
    with pytest.raises((ValueError, TypeError), match=message):
        make(model)
    assert model.config._attn_implementation == "sdpa"


@pytest.mark.parametrize("past", [0, 10])
@pytest.mark.parametrize("kind", ["llama", "mistral"])
@pytest.mark.parametrize(
    ("poison", "message"), [(torch.nan, "NaN in the values of layer 1"), (torch.inf, "infinity")]
)
def test_a_failure_in_a_late_layer_undoes_the_early_ones(poison, message, kind, past):
    model = tiny_model(kind)
    cache = tq.TurboQuantCache(model, RECIPE)
    if past:
        feed(model, cache, tokens(past), past)
    twin = copy.deepcopy(cache)
    hook = model.model.layers[1].self_attn.v_proj.register_forward_hook(lambda _, __, y: y + poison)
    with pytest.raises(ValueError, match=message):
        feed(model, cache, tokens(40, seed=1), 40)
    hook.remove()
    assert (cache.get_seq_length(), cache.nbytes) == (past, twin.nbytes)
    assert torch.equal(*(feed(model, c, tokens(6, seed=2), [5, 1]) for c in (cache, twin)))


@pytest.mark.parametrize(
    ("shape", "message"),
    [
        ((3, 2, 1, 16), "reset"),
        ((1, 2, 1, 24), "widths"),
        ((1, 2, 0, 16), "not empty"),
        ((2, 16), "must both be"),
    ],
)
def test_tokens_of_another_shape_are_refused(shape, message):
    cache = tq.TurboQuantCache(tiny_model(), RECIPE)
    fill(cache, *torch.randn(2, 1, 2, 9, 16))
    before = [x.clone() for x in reachable(cache)]
    with pytest.raises(ValueError, match=message):
        fill(cache, torch.ones(shape), torch.ones(shape))
    assert cache.get_seq_length() == 9
    assert all(torch.equal(*pair) for pair in zip(before, reachable(cache), strict=True))


def test_crops_that_cannot_be_done_change_no_layer():
    model = tiny_model("gemma3_text", layer_types=["full_attention", "sliding_attention"])
    cache = tq.TurboQuantCache(model)
    feed(model, cache, tokens(100), 100)
    with pytest.raises(ValueError, match="negative"):
        cache.crop(5)
    with pytest.raises(ValueError, match="activate_past_recording"):
        cache.crop(-5)
    assert [layer.get_seq_length() for layer in cache.layers] == [100, 100]


@pytest.mark.parametrize("implementation", ["sdpa", "eager"])
def test_changing_the_attention_afterwards_is_named(implementation):
    model = tiny_model()
    cache = tq.TurboQuantCache(model)
    model.set_attn_implementation(implementation)
    with pytest.raises(NotImplementedError, match="set_attn_implementation"):
        feed(model, cache, tokens(5), 5)
    assert cache.get_seq_length() == 0


def test_dropout_is_refused():
    model = tiny_model(attention_dropout=0.1)
    cache = tq.TurboQuantCache(model)
    with pytest.raises(NotImplementedError, match="dropout"):
        feed(model.train(), cache, tokens(5), 5)
    assert cache.nbytes == 0


@pytest.mark.parametrize(
    ("kind", "message"),
    [("mpt", "attention of its own"), ("bloom", "attention of its own"), ("mamba", "no plain attention")],
)
def test_models_that_cannot_work_are_refused_by_name(kind, message):
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(
            transformers.AutoConfig.for_model(kind, num_hidden_layers=2)
        )
    with pytest.raises(NotImplementedError, match=message):
        tq.TurboQuantCache(model)
