"""The llama-cpp experiment and our copies of llama.cpp's formats, against the real programs."""

import json
import re
import shutil
from functools import partial

import matplotlib.pyplot as plt
import numpy as np
import pytest
import torch

import tq
from tests.experiments.byte_model import byte_tokenizer
from tests.tiny import tiny_model, tokens
from tq.course import further
from tq.experiments.harness.models import cache_argument
from tq.experiments.llama_cpp import LlamaCpp, convert
from tq.experiments.llama_cpp.files import State, read_predictions
from tq.experiments.llama_cpp.programs import (
    CACHES,
    PLAIN,
    PREFIX,
    PROGRAMS,
    Options,
    Programs,
    parse_perplexity,
    parse_step,
)
from tq.experiments.llama_cpp.scoring import INTERLEAVED, predictions, scores
from tq.experiments.methods import make_cache, recipe_for
from tq.experiments.runner import run

needs_llama_cpp = pytest.mark.skipif(
    not all(map(shutil.which, PROGRAMS)), reason="llama.cpp's programs are not on PATH: see book/llama-cpp.md"
)
ONE, IDS = Options(threads=1), tokens(256)[0]
TARGETS = IDS[129:]
LLAMA3 = {"rope_type": "llama3", "rope_theta": 1e4, "factor": 8.0, "original_max_position_embeddings": 64}
LLAMA3 |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0}


def converted(folder, head_dim=64, **changes):
    """A model whose weights float16 holds exactly, and llama.cpp on it."""
    model = tiny_model(head_dim=head_dim, **changes)
    for name, x in model.named_parameters():
        noise = torch.randn(x.shape, generator=torch.Generator().manual_seed(len(name)))
        x.copy_((x + 0.2 * noise if x.ndim == 1 else x).half())  # Biases start at 0, and norms' gains at 1.
    convert.write_gguf(model, folder / "model.gguf")
    return model, Programs(folder / "model.gguf")


def theirs(programs, cache):
    log = programs.perplexity(cache, ONE, IDS.tolist(), "--kl-divergence-base", programs.folder / cache)
    ids, log_q = read_predictions(programs.folder / cache)
    assert ids == IDS.tolist()
    return log_q, parse_perplexity(log)


def kl(log_q, log_p):
    return scores(log_q, log_p, TARGETS, len(TARGETS))["kl"][0]


def saved(folder, kind="llama"):
    tiny_model(kind, vocab_size=256, head_dim=64).save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)
    return str(folder)


@needs_llama_cpp
@pytest.mark.parametrize(
    "changes",
    [
        {"tie_word_embeddings": True},
        {"rope_parameters": LLAMA3, "attention_bias": True, "mlp_bias": True},
        {"rope_parameters": {"rope_type": "linear", "rope_theta": 5e4, "factor": 4.0}},
    ],
)
def test_the_converted_model_predicts_as_transformers_does(tmp_path, changes):
    model, programs = converted(tmp_path, **changes)
    log_p, (log_q, facts) = model(IDS[None]).logits[0, 128:-1].log_softmax(-1), theirs(programs, PLAIN)
    assert (log_q - log_p).abs().mean() < 0.01
    loss = torch.nn.functional.nll_loss(log_p, TARGETS)
    assert facts["perplexity"] == pytest.approx(loss.exp().item(), rel=0.002)


@needs_llama_cpp
@pytest.mark.parametrize("dim", [64, 96, 128, 192, 256])
def test_our_copies_store_the_bytes_that_the_program_saves(tmp_path, dim):
    """In layer 0, whose keys and values depend on no cache."""
    model = tiny_model(head_dim=dim, rms_norm_eps=1e-12)
    for x in model.parameters():
        x.copy_(x.half())
    embeddings = model.model.embed_tokens.weight
    embeddings.copy_(embeddings.sign())  # llama.cpp rounds a matrix's input to float16, which holds ±1.
    convert.write_gguf(model, tmp_path / "model.gguf")
    model(IDS[None, :40], **cache_argument(model, plain := make_cache(model, "full")))
    keys, values = (x[0].transpose(0, 1) for x in (plain.layers[0].keys, plain.layers[0].values))
    keys = convert.interleave(keys.flatten(1).T, dim).T.reshape(keys.shape)

    for cache in CACHES.keys() - {PLAIN}:
        Programs(tmp_path / "model.gguf").save_state(cache, ONE, IDS[:41].tolist(), tmp_path / "state")
        stored, name = State.read(tmp_path / "state").tensors, cache.removeprefix(PREFIX)
        other = name.removesuffix("-rotated") if CACHES[cache].rotated else f"{name}-rotated"
        for side, x, (_, rows) in (("keys", keys, stored[0]), ("values", values, stored[2])):
            codes = [getattr(recipe_for(None, n), side)(dim, 0).encode(x).flatten(1) for n in (name, other)]
            same, same_as_other = (np.mean(x.numpy() == rows[0]) for x in codes)
            assert same > 0.998, (cache, side)  # The order of a sum can move a number to the next level.
            assert same_as_other < 0.2 or dim == 96  # Heads of 96 are not rotated.


@needs_llama_cpp
@pytest.mark.parametrize("name", INTERLEAVED)
def test_our_kl_is_the_one_that_the_program_prints_and_our_copy_matches_it(tmp_path, name):
    model, programs = converted(tmp_path)
    cache = PREFIX + name.removesuffix("-interleaved")
    (log_p, _), (log_q, facts) = theirs(programs, PLAIN), theirs(programs, cache)
    against_plain = ("--kl-divergence", "--kl-divergence-base", tmp_path / PLAIN)
    output = programs.perplexity(cache, ONE, IDS.tolist(), *against_plain, until="Same top p:")
    assert kl(log_q, log_p) == pytest.approx(float(re.search(r"Mean +KLD: +(\S+)", output)[1]), rel=0.005)
    assert facts["rotated"] == ("rotated" in name)
    assert facts["bytes"] == pytest.approx(256 * 512 * 4.5 / 8, abs=0.005 * 2**20)
    # The copy makes much the same errors, and not only errors of the same size.
    ours = predictions(model, tq.TurboQuantCache(model, INTERLEAVED[name], "torch"), IDS)
    assert kl(ours, log_q) < 0.25 * kl(log_q, log_p)


@needs_llama_cpp
@pytest.mark.parametrize("cache, flash", [(PLAIN, True), (PLAIN, False), (f"{PREFIX}q4_0-rotated", True)])
def test_a_saved_cache_is_written_back_unchanged_and_loads_when_lengthened(tmp_path, cache, flash):
    _, programs = converted(tmp_path)
    options, path = Options(1, flash), tmp_path / "state"
    programs.save_state(cache, options, IDS[:9].tolist(), path)
    original, state = path.read_bytes(), State.read(path)
    state.write(path)
    assert path.read_bytes() == original and state.transposed != flash
    state.repeated(700).write(path)
    assert 0 < programs.decode(cache, options, path, 700, 2) < 10
    with pytest.raises(OSError, match="llama-completion ended with status"):
        programs.decode(f"{PREFIX}q8_0", ONE, path, 700, 2)
    for damaged in (original[:-1], original + b"0", original[:4] + b"\x0a" + original[5:], b""):
        path.write_bytes(damaged)
        with pytest.raises(ValueError, match="not laid out as in build"):
            State.read(path)


def test_a_steps_time_is_not_the_prompts():
    log = (  # as build 9222 printed it
        "I common_perf_print: prompt eval time =    4734.23 ms /    16 tokens (  295.89 ms per token,\n"
        "I common_perf_print:        eval time =    2122.89 ms /     4 runs   (  530.72 ms per token,\n"
    )
    assert parse_step(log) == pytest.approx(0.53072, rel=1e-4)
    with pytest.raises(ValueError, match="did not print the time of decoding"):
        parse_step(log.splitlines()[0])


def test_every_token_is_read_from_codes_and_the_padding_changes_nothing():
    model = tiny_model(head_dim=64)
    plain = model(IDS[None]).logits[0, 128:-1].log_softmax(-1)
    for name in ("full", "exact", "exact+centre+sinks=2"):
        assert torch.allclose(predictions(model, make_cache(model, name), IDS), plain, atol=1e-3)
    # In a window of three tokens, even the first one's attention to itself shows in the prediction.
    outputs = []
    model.model.layers[0].self_attn.register_forward_hook(lambda _, __, out: outputs.append(out[0]))
    predictions(model, make_cache(model, "full"), IDS[:3])
    predictions(model, make_cache(model, "q4_0"), IDS[:3])
    assert (outputs[1] - outputs[3])[0, 0].norm() > 0.02 * outputs[1][0, 0].norm()


def test_statistics_come_from_the_text_and_not_from_the_padding():
    model = tiny_model(head_dim=64)
    ours, usual = (make_cache(model, "q8_0+centre") for _ in range(2))
    predictions(model, ours, IDS)
    model(IDS[None, :32], **cache_argument(model, usual))
    statistics = [cache.packed[1].history.values.statistics for cache in (ours, usual)]
    assert statistics[0]
    torch.testing.assert_close(*statistics, atol=0.01, rtol=0.01)


@needs_llama_cpp
@pytest.mark.slow
def test_a_run_takes_its_timings_later_and_is_drawn_in_a_chapter(tmp_path, monkeypatch):
    monkeypatch.setenv("LLAMA_ATTN_ROT_DISABLE", "1")  # The run must not inherit it.
    methods = "mse-1,q8_0-rotated"
    go = partial(
        run, "llama-cpp", out=tmp_path / "out", model=saved(tmp_path / "m"), methods=methods, seeds=2
    )
    first, result = go(tasks="quality"), go()
    assert "speed" not in first["summary"] and first["summary"]["quality"] == result["summary"]["quality"]
    caches = result["summary"]["quality"]["caches"]
    assert [caches[name]["rotated"] for name in CACHES] == [False, True, True, False, False]
    assert caches[PLAIN]["perplexity"] == pytest.approx(caches["full"]["perplexity"], rel=0.002)
    order = [PLAIN, f"{PREFIX}q8_0-rotated", f"{PREFIX}q4_0-rotated", "mse-1"]
    assert np.all(np.diff([caches[name]["kl"]["mean"] for name in order]) > 0)
    assert [len(set(caches[name]["kl_by_seed"])) for name in ("mse-1", "q8_0-rotated", PLAIN)] == [2, 1, 1]
    assert [caches[name]["bits"] for name in (PLAIN, "q8_0-rotated")] == pytest.approx([16, 8.5], rel=0.05)
    for race in result["summary"]["speed"]["races"].values():
        tried = [trial for trial in race["tried"] if trial["cache"] == PLAIN]
        assert {trial["flash_attention"] for trial in tried} == {True, False}
        fastest = max(trial["tokens_a_second"] for trial in tried)
        best = race["caches"][PLAIN]["options"] | {"cache": PLAIN, "tokens_a_second": fastest}
        assert best in tried and race["caches"][f"{PREFIX}q4_0"]["ratio"]["against"] == PLAIN
        assert race["caches"]["mse-1"]["ratio"]["against"].startswith(("dynamic", "static"))
    assert not re.search(r'"[^"]*(?<![\w:])/\w', json.dumps(result)), "the result holds a path"

    shutil.copy(tmp_path / "out/llama-cpp.json", tmp_path / "mine.json")
    shutil.copy(further.FOLDER / "llama-cpp.json", tmp_path)
    monkeypatch.setattr(further, "FOLDER", tmp_path)
    monkeypatch.setattr(further, "display", (shown := []).append)
    monkeypatch.setattr(further, "show", lambda figure, **_: plt.close(figure))
    further.further_records("llama-cpp")
    assert shown[1:] == list(LlamaCpp.tables(result).values()) and len(shown) == 4


@needs_llama_cpp
def test_a_wrong_conversion_and_another_architecture_are_refused(tmp_path, monkeypatch):
    with pytest.raises(ValueError, match="only Llama-architecture models, not 'qwen3'"):
        run("llama-cpp", model=saved(tmp_path / "qwen", "qwen3"))
    monkeypatch.setattr(convert, "interleave", lambda x, dim: x)
    with pytest.raises(ValueError, match="does not compute this model as transformers does"):
        run("llama-cpp", model=saved(tmp_path / "llama"), methods="q8_0", tasks="quality")


@pytest.mark.parametrize(
    "flags, error, message",
    [
        ({}, FileNotFoundError, "llama-perplexity is not on PATH.*conda-forge"),
        ({"methods": "snapkv"}, ValueError, "keep every token"),
        ({"methods": "quanto-4"}, ValueError, "not a recipe"),
        ({"methods": "q5_0"}, ValueError, "unknown method"),
        ({"tasks": "memory"}, ValueError, "no task 'memory'"),
    ],
)
def test_refusals_come_before_the_model_is_loaded(tmp_path, monkeypatch, flags, error, message):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(error, match=message):
        run("llama-cpp", model=str(tmp_path / "absent"), **flags)
