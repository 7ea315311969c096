from dataclasses import replace

import matplotlib.pyplot as plt
import pytest
import torch
from torch.testing import assert_close

from tests.tiny import tiny_model, tokens
from tq import TurboQuantCache
from tq.experiments.ablation.experiment import VARIANTS, Ablation
from tq.experiments.ablation.trials import trial_cache
from tq.experiments.harness.scoring import logits_after_prompt
from tq.experiments.runner import run
from tq.kv.recipe import BOOK

RECIPE = replace(BOOK["book-3"], window=8)


@pytest.fixture(scope="module")
def model():
    return tiny_model(num_hidden_layers=3)


@pytest.fixture
def on_tiny(model, monkeypatch):
    monkeypatch.setattr(Ablation, "loaded", (model, None))
    monkeypatch.setattr(Ablation, "windows", tokens(193))


@pytest.mark.parametrize(("prompt", "piece"), [(20, 64), (2, 7), (20, 1)])
def test_without_its_ideas_the_trial_cache_is_the_real_one(model, prompt, piece):
    caches = trial_cache(model, RECIPE), TurboQuantCache(model, RECIPE)
    trial, real = (logits_after_prompt(model, cache, tokens(40)[0], prompt, piece) for cache in caches)
    assert_close(trial, real, atol=2e-3, rtol=0)
    assert caches[0].bits_per_value == pytest.approx(caches[1].bits_per_value, rel=0.01)


@pytest.mark.parametrize("choose", [False, True])
def test_choosing_spares_a_short_vector_among_offset_ones(model, choose):
    x = 50 + torch.randn(1, 2, 40, 16, generator=torch.Generator().manual_seed(0))
    x[:, :, 10] = 0.01
    cache = trial_cache(model, RECIPE, choose=choose)
    cache.store(0, x, x, x, 1.0)
    error = (cache.layers[0]._decode("values") - x).norm(dim=-1)
    assert (error[..., 10].max() < 0.02) == choose and error[..., 11:].max() < 2


def test_the_loud_frequencies_get_the_finer_code(model):
    keys = torch.randn(1, 2, 400, 16, generator=torch.Generator().manual_seed(0))
    loud = torch.arange(16) % 2 == 1  # Llama pairs channel i with i + 8
    cache = trial_cache(model, RECIPE, by_frequency=True)
    cache.store(0, (1 + 9.0 * loud).expand_as(keys), keys, keys, 1.0)
    error = (cache.layers[0]._decode("keys") - keys).square().mean((0, 1, 2))
    assert error[loud].max() < error[~loud].min() / 4


def test_every_variant_runs_differs_and_is_counted(on_tiny):
    result = run("ablation", methods=["mse-3", "mse-4", *VARIANTS], device="cpu")
    methods = result["summary"]["methods"]
    assert len({row["kl"]["mean"] for row in methods.values()}) == len(methods)
    bits = {name: row["bits"] for name, row in methods.items()}
    assert bits["window"] - bits["sinks"] == pytest.approx(32 * 32 / 192)
    assert bits["centre"] - bits["window"] == pytest.approx(32 / 192)
    assert {bits[name] for name in VARIANTS if name.startswith("more")} == {bits["book-3"]}
    for name, (before, _) in VARIANTS.items():
        step = methods[name]["step"]
        assert step["mean"] == pytest.approx(methods[name]["kl"]["mean"] / methods[before]["kl"]["mean"])
        assert step["low"] < step["mean"] < step["high"]

    coarse, fine, sinks = (methods[name] for name in ("mse-3", "mse-4", "sinks"))
    assert coarse["equal_memory"]["mean"] == fine["equal_memory"]["mean"] == 1
    rival = coarse["kl"]["mean"] * (fine["kl"]["mean"] / coarse["kl"]["mean"]) ** (sinks["bits"] - 4)
    assert sinks["equal_memory"]["mean"] == pytest.approx(sinks["kl"]["mean"] / rival)
    assert "equal_memory" not in methods["book-3"]  # no width of Algorithm 1 that was run takes as much

    assert len(Ablation.tables(result)["ablation"].rows) == len(methods) - 1
    plt.close(Ablation.figures(result)["ablation"])


def test_an_unknown_method_is_told_the_variants():
    with pytest.raises(ValueError, match="'centred'.*centre-after"):
        run("ablation", methods="centred")
