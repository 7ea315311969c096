"""With a lossless method, every causal model type gives its eager result or is refused by name."""

import pytest

import tq
from tests.kv import every_model
from tests.kv.every_model import CRASHED, REFUSED, RIGHT, SKIPPED, TYPES, WRONG, compare
from tests.kv.helpers import lossless_cache

# Neither a skip nor a refusal may hide a fault in one of these.
MUST_BE_RIGHT = {
    *("gemma", "gemma3_text", "gpt2", "lfm2", "llama", "mistral", "phi3", "phimoe", "qwen2", "qwen3"),
    *("gemma2", "vaultgemma"),  # These have soft-capped scores.
    *("gpt_oss", "granite_swa", "granitemoe_swa", "mimo_v2_flash"),  # These have learned sink logits.
    *("gemma3n_text", "gemma4", "gemma4_text"),  # Their last layers share the keys and values of others.
    *("bamba", "mllama", "moshi"),
}
# One of each kind runs every time, and the rest are a sweep.
SAMPLE = {
    *("llama", "gpt2", "mistral", "gemma2", "gpt_oss", "gemma3n_text", "lfm2", "mllama", "qwen2_moe"),
    *("bloom", "mamba", "deepseek_v3"),  # These are refused, each for another reason.
}


@pytest.mark.parametrize(
    "kind", [pytest.param(x, marks=() if x in SAMPLE else pytest.mark.sweep) for x in TYPES]
)
def test_a_model_type_is_right_or_refused_by_name(kind):
    verdict, detail = compare(kind)
    if kind in MUST_BE_RIGHT:
        assert (verdict, detail) == (RIGHT, "")
    if verdict == SKIPPED:
        pytest.skip(detail)
    assert verdict in (RIGHT, REFUSED), f"{verdict}: {detail}"


@pytest.mark.parametrize("kind", sorted(SAMPLE - {"bloom", "mamba", "deepseek_v3"}))
def test_the_default_recipe_serves_a_model_of_each_kind(kind):
    model = every_model.build(kind)
    expected, _ = every_model.converse(model, lossless_cache(model), padded=True)
    logits, _ = every_model.converse(model, tq.TurboQuantCache(model), padded=True)
    assert 0 < every_model.relative_error(logits, expected) < 0.05


def test_the_comparison_sees_the_loss_of_eight_bits():
    assert compare("llama", lambda model: tq.TurboQuantCache(model, "mse-8", "torch")).verdict == WRONG


def test_the_comparison_sees_a_cache_that_the_model_leaves_out():
    def left_out(model):
        def swap(module, args, kwargs):
            return args, {
                name: None if isinstance(x, tq.TurboQuantCache) else x for name, x in kwargs.items()
            }

        model.register_forward_pre_hook(swap, with_kwargs=True)
        return lossless_cache(model)

    verdict, detail = compare("llama", left_out)
    assert verdict == WRONG and "holds 0 of 20 tokens" in detail


def test_an_error_from_elsewhere_is_not_a_refusal():
    def unfinished(model):
        raise NotImplementedError("this is not from tq")

    assert compare("llama", unfinished).verdict == CRASHED


@pytest.mark.parametrize(
    "kind, attribute, neutral",
    [
        ("gemma2", "attn_logit_softcapping", lambda cap: None),
        ("gpt_oss", "sinks", lambda sinks: sinks.fill_(-1e4)),
        ("mistral", "config", lambda config: setattr(config, "sliding_window", None) or config),
    ],
)
def test_a_variant_of_attention_changes_the_tiny_models_logits(kind, attribute, neutral):
    model = every_model.build(kind)
    before, _ = every_model.converse(model, None, padded=False)
    for layer in model.model.layers:
        setattr(layer.self_attn, attribute, neutral(getattr(layer.self_attn, attribute)))
    after, _ = every_model.converse(model, None, padded=False)
    assert (after - before).norm() > 20 * every_model.TOLERANCE * before.norm()
