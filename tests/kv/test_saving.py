"""A saved cache goes on exactly as the one that was kept, and a wrong file or model is refused by name."""

import pickle
import signal
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

import tq
from tests.device.pretend_gpu import pretend_gpu
from tests.kv import every_model
from tests.kv.helpers import feed, generate, relative_error
from tests.profile.fitted import fitted, profile_of
from tests.tiny import tiny_model, tokens
from tq.kv.names import as_recipe

ROOT = Path(__file__).parents[2]
FIXTURES = Path(__file__).with_name("fixtures")
pytestmark = pytest.mark.filterwarnings("ignore:tq is using plain PyTorch")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "cache.safetensors"


def saved(model, recipe, path, sizes=(150, 1, 9), backend="auto"):
    cache = tq.TurboQuantCache(model, recipe, backend)
    feed(model, cache, tokens(sum(sizes), batch=2), list(sizes))
    cache.save(path)
    return cache


def go_on(model, cache, sizes=(1, 1, 37, 1)):
    return feed(model, cache, tokens(40, batch=2, seed=1).to(model.device), list(sizes))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("recipe", ["mse-4", "prod-3", "paper-2.5", "turbo3", "book-3", "compact-2"])
def test_a_as_recipe_needs_only_the_file(recipe, dtype, path):
    model = tiny_model(dtype=dtype)
    cache = saved(model, recipe, path)
    loaded = tq.TurboQuantCache.load(path, tiny_model(dtype=dtype))
    assert (loaded.recipe, loaded.bits_per_value) == (cache.recipe, cache.bits_per_value)
    assert torch.equal(go_on(model, loaded), go_on(model, cache))


@pytest.mark.parametrize("name", ["kivi-2", "snapkv", "q4_0-rotated", "fp8", "exact", "polarquant"])
@pytest.mark.parametrize("sizes", [(150, 1, 9), (3,)])
def test_a_baseline_needs_only_the_file(name, sizes, path):
    model, recipe = tiny_model(head_dim=32), as_recipe(name)
    cache = saved(model, recipe, path, sizes)
    assert torch.equal(go_on(model, tq.TurboQuantCache.load(path, model)), go_on(model, cache))


@pytest.mark.parametrize("fast", [False, True])
def test_a_fitted_cache_needs_its_own_profile_and_budget(fast, path):
    model, profile = fitted()
    cache = saved(model, profile.recipe(3, fast), path)
    loaded = tq.TurboQuantCache.load(path, model, profile.recipe(3, fast))
    assert torch.equal(go_on(model, loaded), go_on(model, cache))
    others = profile.recipe(4, fast), profile.recipe(3, not fast), profile_of(model, seed=1).recipe(3, fast)
    for recipe in others:
        with pytest.raises(ValueError, match="does not decode the codes .*-3 for LlamaForCausalLM"):
            tq.TurboQuantCache.load(path, model, recipe)


def test_a_recipe_that_disagrees_with_the_file_is_refused(path):
    model = tiny_model()
    recipe = saved(model, "book-3", path).recipe
    for field, wrong in (("seed", 1), ("window", 8), ("keys", "trellis-2"), ("value_scale", None)):
        with pytest.raises(ValueError, match=f"was made with {field} = "):
            tq.TurboQuantCache.load(path, model, replace(recipe, **{field: wrong}))


@pytest.mark.parametrize("first, second", [("torch", "numba"), ("numba", "torch")])
def test_another_backend_reads_the_same_codes(first, second, path):
    model = tiny_model()
    cache = saved(model, "book-3", path, backend=first)
    loaded = tq.TurboQuantCache.load(path, model, backend=second)
    assert relative_error(go_on(model, loaded), go_on(model, cache)) < 0.01 and loaded.backend == second


@pytest.mark.parametrize("sizes", [(), (1,), (2, 1)])
def test_a_cache_with_fewer_tokens_than_sinks(sizes, path):
    model = tiny_model()
    cache = saved(model, "book-3", path, sizes) if sizes else tq.TurboQuantCache(model, "book-3")
    cache.save(path)
    assert torch.equal(go_on(model, tq.TurboQuantCache.load(path, model)), go_on(model, cache))


@pytest.mark.parametrize("settings", [{}, {"num_beams": 2}])
def test_a_padded_batch_is_cropped_saved_and_continued_by_generate(settings, path):
    model, ids = tiny_model(), tokens(70, batch=2)
    ids[0, :9] = 0
    cache = tq.TurboQuantCache(model, "book-3")
    with torch.inference_mode():
        feed(model, cache, ids[:, :66], 66, (ids != 0).long())
        cache.crop(-6)
        cache.save(path)
        loaded = tq.TurboQuantCache.load(path, model)
    for each in (cache, loaded):
        each.batch_repeat_interleave(settings.get("num_beams", 1))
    assert torch.equal(generate(model, loaded, ids, **settings), generate(model, cache, ids, **settings))


@pytest.mark.parametrize("kind", ["mistral", "gemma3n_text", "gpt2", "lfm2", "bamba", "qwen3_next", "mllama"])
@every_model.quiet()
def test_sliding_shared_and_recurrent_layers(kind, path):
    model = every_model.build(kind)
    cache = saved(model, "mse-3", path, sizes=(30, 1))
    loaded = tq.TurboQuantCache.load(path, model)
    assert loaded.get_seq_length() == cache.get_seq_length() and loaded.packed[0].get_seq_length() == 31
    assert torch.equal(go_on(model, loaded), go_on(model, cache))


def test_the_file_is_hardly_larger_than_the_codes(path):
    cache = saved(tiny_model(), "mse-4", path, sizes=(2000,))
    codes = 2 * 2 * 2 * 2 * 2000 * (8 + 2)  # Layers, sides, sequences, heads, tokens, and a row's bytes.
    ids = 2 * 2000 * 4
    assert codes + ids < path.stat().st_size < codes + ids + 9000 < cache.nbytes


def test_a_16_bit_copy_under_another_name_is_the_same_model(path):
    model, copy = tiny_model(), tiny_model(dtype=torch.bfloat16)
    copy.config.name_or_path = "someone/copy"
    cache = saved(model, "book-4", path)
    with pytest.raises(ValueError, match="does not decode .* in a torch.float32 model"):
        tq.TurboQuantCache.load(path, copy)  # `to` has rounded RoPE's frequencies too.
    copy.model.rotary_emb = model.model.rotary_emb  # As `from_pretrained` leaves them.
    loaded = tq.TurboQuantCache.load(path, copy)
    assert loaded.bits_per_value < cache.bits_per_value
    assert relative_error(go_on(copy, loaded), go_on(model, cache)) < 0.1


@pytest.mark.parametrize(
    "changes, cause",
    [
        ({"seed": 1}, "other weights in model.embed_tokens.weight"),
        ({"num_hidden_layers": 3}, "num_hidden_layers = 3, not 2"),
        ({"kind": "qwen3"}, "model_type = 'qwen3', not 'llama'"),
        ({"rope_theta": 500.0}, "RoPE's rope_theta = 500.0, not 10000.0"),
        ({}, "other weights in model.layers.1.self_attn.k_proj.weight"),
    ],
)
def test_another_model_is_refused_by_name(changes, cause, path):
    saved(tiny_model(), "mse-4", path)
    other = tiny_model(**changes)
    other.config.name_or_path = "someone/other"
    other.model.layers[1].self_attn.k_proj.weight *= 1.02  # As if only this had been fine-tuned.
    with pytest.raises(ValueError, match=f"of LlamaForCausalLM, and this model, someone/other, has {cause}"):
        tq.TurboQuantCache.load(path, other)


def test_bad_files_are_refused_by_name(path):
    model = tiny_model()
    cache = saved(model, "mse-4", path)
    whole = path.read_bytes()
    for content, cause in (
        *((whole[:length], "is damaged or truncated") for length in (0, 5, 100, len(whole) - 1)),
        (whole[:-1] + bytes([whole[-1] ^ 1]), "do not match its checksum"),
        (whole.replace(b'\\"length\\": 160', b'\\"length\\": 960'), "do not match its checksum"),
        (whole.replace(b'"tq_cache":"3"', b'"tq_cache":"7"'), "format 7, but this tq reads 1 and 2 and 3"),
        (pickle.dumps(cache), "is not a cache"),
    ):
        path.write_bytes(content)
        with pytest.raises(ValueError, match=f"{path.name}.*{cause}"):
            tq.TurboQuantCache.load(path, model)
    save_file({"x": torch.zeros(1)}, path)
    with pytest.raises(ValueError, match="is not a cache: it states no format version"):
        tq.TurboQuantCache.load(path, model)
    with pytest.raises(FileNotFoundError, match="absent"):
        tq.TurboQuantCache.load(path.with_name("absent"), model)
    with pytest.raises(TypeError, match="must be a transformers model"):
        cache.save(path)
        tq.TurboQuantCache.load(path, "a name")
    for wrong, error in ((path.parent, IsADirectoryError), (path.parent / "no/file", FileNotFoundError)):
        with pytest.raises(error, match="cannot save"):
            cache.save(wrong)


def run(script, *arguments):
    return subprocess.run(
        [sys.executable, "-c", script, *arguments], cwd=ROOT, capture_output=True, text=True
    )


@pytest.mark.slow
def test_another_process_goes_on_and_its_death_while_saving_leaves_the_old_file(path):
    model, logits = tiny_model(), path.with_name("logits")
    cache = saved(model, "book-3", path)
    before = path.read_bytes()
    script = """if True:
        import os, signal, sys, tq, tq.files
        from safetensors.torch import save_file
        from tests.kv.test_saving import go_on, tiny_model

        def dies_halfway(tensors, path, header):
            save_file(tensors, path, header)
            os.truncate(path, os.path.getsize(path) // 2)
            os.kill(os.getpid(), signal.SIGKILL)

        model = tiny_model()
        cache = tq.TurboQuantCache.load(sys.argv[1], model)
        save_file({"logits": go_on(model, cache)}, sys.argv[2])
        tq.files.save_file = dies_halfway
        cache.save(sys.argv[1])
    """
    done = run(script, path, logits)
    assert done.returncode == -signal.SIGKILL, done.stderr
    assert path.read_bytes() == before
    torch.testing.assert_close(load_file(logits)["logits"], go_on(model, cache), atol=0, rtol=0)


@pytest.mark.slow
def test_the_advice_given_for_a_pickled_cache_works(path):
    path.write_bytes(pickle.dumps(saved(tiny_model(), "mse-4", path, backend="torch")))
    script = """if True:
        import pickle, re, sys
        from tests.tiny import tiny_model, tokens

        model, cache = tiny_model(), pickle.load(open(sys.argv[1], "rb"))
        try:
            model(tokens(1, batch=2), past_key_values=cache)
        except NotImplementedError as error:
            exec(re.search(r"call (model.*?\\))", str(error))[1])
            model(tokens(1, batch=2), past_key_values=cache)
            print(cache.get_seq_length())
    """
    done = run(script, path)
    assert done.stdout.strip() == "161", done.stderr


def across_devices(path):
    model, there = tiny_model(), tiny_model().to("cuda")
    cache = saved(model, "book-3", path, backend="torch")
    loaded = tq.TurboQuantCache.load(path, there)
    loaded.save(path)
    back, expected = tq.TurboQuantCache.load(path, model, backend="torch"), go_on(model, cache)
    assert torch.equal(go_on(model, back), expected)
    # The first call copies the tables to the device, which the pretend GPU forbids in a one-token step.
    assert relative_error(go_on(there, loaded, (38, 1, 1)).cpu(), expected) < 0.02
    return loaded.backend


def test_to_a_pretend_gpu_and_back(path):
    with pretend_gpu():
        across_devices(path)


@pytest.mark.cuda
def test_to_a_gpu_and_back(path):
    assert across_devices(path) == "triton"


@pytest.mark.parametrize("recipe", ["book-3", "compact-3", "paper-2.5"])
def test_a_file_of_format_1_still_goes_on(recipe):
    model = AutoModelForCausalLM.from_pretrained(FIXTURES / "model", dtype=torch.float32)
    expected = load_file(FIXTURES / "logits.safetensors")
    cache = tq.TurboQuantCache.load(FIXTURES / f"{recipe}.safetensors", model)
    logits = feed(model, cache, expected["tokens"], 1).detach()
    assert cache.get_seq_length() == 51 and relative_error(logits, expected[recipe]) < 1e-3


@pytest.mark.parametrize("version", [2, 3])
def test_a_file_of_a_later_format_still_goes_on(version):
    """Each holds two rows of 60 tokens in `compact-4`, one of them padded."""
    model = AutoModelForCausalLM.from_pretrained(FIXTURES / "model", dtype=torch.float32)
    expected = load_file(FIXTURES / f"format-{version}-logits.safetensors")
    text, cache = expected["text"], tq.TurboQuantCache.load(FIXTURES / f"format-{version}.safetensors", model)
    logits = feed(model, cache, text[:, 60:70], 1, (text != 0).long()).detach()
    assert relative_error(logits, expected["logits"]) < 1e-3
    for place in range(60 if version == 2 else 0, 70):  # Format 2 has no ids of its own.
        with pytest.raises(ValueError, match=f"they part after {place} tokens"):
            generate(model, cache, text.index_fill(1, torch.tensor(place), 1))
    assert generate(model, cache, text, 2).shape[1] == text.shape[1] + 2
