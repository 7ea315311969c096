"""Centring finds each family's rotary encoding: one token repeated must leave nothing to quantize."""

import pytest
import torch

import tq
from tests.kv.helpers import feed, generate, relative_error
from tests.kv.test_transformers import phi
from tests.profile.fitted import fitted
from tests.tiny import tiny_model, tokens
from tq.kv.rope import find_rope

SLIDING = {"num_hidden_layers": 2, "sliding_window": 64}


@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        ("llama", {}),
        ("llama", {"rope_parameters": {"rope_type": "yarn", "rope_theta": 100.0, "factor": 4.0}}),
        ("qwen3", {}),
        ("gemma3_text", SLIDING),  # frequencies by kind of layer
        ("smollm3", {"no_rope_layers": [1, 0]}),
        ("phi", {"partial_rotary_factor": 0.5}),
        ("cohere", {}),  # interleaved
        ("glm", {}),  # interleaved and partial
    ],
    ids=str,
)
def test_the_mean_under_rope_explains_a_repeated_token(kind, changes):
    model, residuals = tiny_model(kind, **changes), []
    for centre in (False, True):
        cache = tq.TurboQuantCache(model, tq.Recipe(centre=centre))
        feed(model, cache, torch.full((1, 40), 7), [20, 1, 19])
        residuals.append(torch.stack([layer.history.keys.codes[1].float().max() for layer in cache.layers]))
    assert (residuals[1] < 1e-3 * residuals[0]).all()


@pytest.mark.parametrize("length", [40, 100])
def test_longrope_follows_the_text_and_not_the_models_last_call(length, tmp_path):
    model, logits = phi("phi3", longrope=True), []
    for other in (10, 100):
        model(tokens(other))
        cache = tq.TurboQuantCache(model, "book-3")
        logits.append(feed(model, cache, tokens(length), [length - 5, 5]))
        cache.save(tmp_path / "cache")
        model(tokens(110 - other))
        loaded = tq.TurboQuantCache.load(tmp_path / "cache", model)
        assert torch.equal(*(feed(model, each, tokens(2), 1) for each in (cache, loaded)))
        assert cache.packed[0].rope == find_rope(model, 0)  # The model has just used it.
    assert torch.equal(*logits)


@pytest.mark.parametrize("has_mask", [False, True])
@pytest.mark.parametrize(("past", "count"), [(0, 20), (0, 1), (20, 5), (20, 1)])
def test_a_fitted_recipe_refuses_positions_that_it_cannot_undo(past, count, has_mask):
    model, profile = fitted()
    cache = tq.TurboQuantCache(model, profile.recipe(3))
    if past:
        feed(model, cache, tokens(past), past)
    inputs = {"past_key_values": cache, "attention_mask": torch.ones(1, past + count) if has_mask else None}
    with pytest.raises(ValueError, match="position_ids that count from 0"):
        model(tokens(count), position_ids=1000 + torch.arange(count)[None], **inputs)
    model(tokens(count), position_ids=past + torch.arange(count)[None], **inputs)
    assert cache.get_seq_length() == past + count


@pytest.mark.parametrize("fast", [False, True])
def test_a_fitted_recipe_finds_padding_that_outlasts_the_first_chunk(fast):
    model, profile = fitted()
    ids, caches = tokens(300, 2), [tq.TurboQuantCache(model, profile.recipe(3, fast)) for _ in range(2)]
    ids[1, :100] = 0
    generate(model, caches[0], ids, 1, prefill_chunk_size=64)
    feed(model, caches[1], ids[1:, 100:], [28, 64, 64, 44])
    text = torch.cat((ids, tokens(60, 2, seed=1)), dim=1)
    exact = model(text[1:, 100:]).logits[0, -60:]
    padded = feed(model, caches[0], text[:, 300:], 60, (text != 0).long())[1]
    alone = feed(model, caches[1], text[1:, 300:], 60)[0]
    assert relative_error(padded, exact) < 1.15 * relative_error(alone, exact)
