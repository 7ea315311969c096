"""`fitted-B` and `fast-B` in a cache: a model is measured once, and never gets another's profile."""

import pytest
import torch
from transformers import AutoModelForCausalLM

import tq
from tests.experiments.byte_model import byte_tokenizer, save_byte_model
from tests.kv.helpers import feed
from tests.tiny import tiny_model, tokens
from tq.profile.measure import calibration_texts
from tq.profile.stored import profile_path

TEXT = calibration_texts()[0][:1024]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("TQ_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr("tq.profile.measure.calibration_texts", lambda: [TEXT])
    return tmp_path


def load(folder, **options):
    return AutoModelForCausalLM.from_pretrained(folder, **options).requires_grad_(False)


def test_a_name_is_the_recipe_of_a_profile_that_is_measured_once(folder, capsys):
    model = load(save_byte_model(folder / "model"))
    with torch.inference_mode():
        named = tq.TurboQuantCache(model, "fast-3", "torch")
    by_hand = tq.TurboQuantCache(model, tq.fit(model, byte_tokenizer(), TEXT).recipe(3, fast=True), "torch")
    assert torch.equal(*(feed(model, cache, tokens(100), [99, 1]) for cache in (named, by_hand)))
    assert str(profile_path(model)) in capsys.readouterr().err

    named.save(folder / "saved")
    again = load(folder / "model")
    loaded = tq.TurboQuantCache.load(folder / "saved", again, "fast-3", "torch")
    assert torch.equal(feed(again, loaded, tokens(2), 1), feed(model, named, tokens(2), 1))
    assert tq.TurboQuantCache(model, "fast-3").recipe is named.recipe  # So they share its tables.
    assert "measuring" not in capsys.readouterr().err

    model.model.layers[1].self_attn.k_proj.weight.data *= 2
    assert tq.TurboQuantCache(model, "fast-3").recipe is not named.recipe
    assert "measuring" in capsys.readouterr().err


def test_whatever_changes_a_models_keys_changes_its_profile():
    def changed(name, change):
        change((model := tiny_model()).get_parameter(name).data)
        return model

    models = [
        tiny_model(),
        tiny_model(dtype=torch.bfloat16),
        tiny_model(rope_theta=500.0),
        changed("model.layers.1.self_attn.k_proj.weight", lambda x: x[3, 5].add_(1e-4)),
        changed("model.layers.1.self_attn.k_proj.weight", lambda x: x.neg_()),
        changed("model.layers.1.self_attn.k_proj.weight", lambda x: x.copy_(x.flip(1))),
        changed("model.layers.0.input_layernorm.weight", lambda x: x.mul_(1.001)),
    ]
    assert len({profile_path(model) for model in models}) == len(models)
    assert profile_path(models[0]) == profile_path(tiny_model())


def test_what_stops_a_profile_is_named_with_its_remedy(folder, monkeypatch):
    with pytest.raises(ValueError, match="no tokenizer.*tq.fit"):
        tq.TurboQuantCache(tiny_model(), "fast-3")
    tiny_model().save_pretrained(folder / "bare")
    with pytest.raises(ValueError, match="no tokenizer.*tq.fit"):
        tq.TurboQuantCache(load(folder / "bare"), "fast-3")
    (model := tiny_model()).model.layers[1].to("meta")
    with pytest.raises(ValueError, match="layers.1.* holds no weights"):
        tq.TurboQuantCache(model, "fast-3")

    model = load(save_byte_model(folder / "model"))
    profile_path(model).parent.mkdir(parents=True)
    profile_path(model).write_text("cut short")
    with pytest.raises(ValueError, match="damaged.*Delete the file"):
        tq.TurboQuantCache(model, "fast-3")
    monkeypatch.setenv("TQ_CACHE", str(folder / "model/config.json"))
    with pytest.raises(OSError, match="set TQ_CACHE"):
        tq.TurboQuantCache(model, "fast-3")
