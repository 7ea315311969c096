"""Centring finds each family's rotary encoding: one token repeated must leave nothing to quantize."""

import pytest
import torch

import tq
from tests.kv.helpers import feed
from tests.tiny import tiny_model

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
