"""What transformers and PyTorch do with a model, while it has a packed cache and afterwards."""

import copy
import gc
import pickle
import subprocess
import sys
import weakref

import pytest
import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

import tq
from tests.kv.every_model import relative_error
from tests.kv.helpers import feed, generate, lossless_cache
from tests.tiny import COMMON, tiny_model, tokens
from tq.baselines.exact import Exact

BACKENDS = ["torch", "numba"]
ANOTHER_PROMPT = "does not continue them"
CLOSE = {"atol": 1e-4, "rtol": 1e-4}


def plain_cache(model):
    return transformers.DynamicCache(config=model.config)


def padded(ids, side="left"):
    ids = ids.clone()
    ids[1, slice(3) if side == "left" else slice(-3, None)] = 0
    return ids


def phi(kind, longrope):
    rope = {"rope_type": "default", "rope_theta": 1e4}
    if longrope:
        rope |= {"rope_type": "longrope", "short_factor": [1.0] * 8, "long_factor": [4.0] * 8}
        rope |= {"original_max_position_embeddings": 64}
        rope |= {"short_mscale": 1.0, "long_mscale": 1.2} if kind == "phimoe" else {}
    return tiny_model(kind, original_max_position_embeddings=64, rope_parameters=rope)


def greedy_without_cache(model, ids, count):
    for _ in range(count):
        ids = torch.cat((ids, model(ids, use_cache=False).logits[:, -1:].argmax(-1)), dim=1)
    return ids


@pytest.mark.parametrize(("prompt", "longrope"), [(65, False), (65, True), (61, False), (64, False)])
@pytest.mark.parametrize("kind", ["phi3", "phimoe"])
def test_a_phi_model_keeps_the_cache_past_its_short_context(kind, prompt, longrope):
    model = phi(kind, longrope)
    expected, cache = greedy_without_cache(model, tokens(prompt), 8), lossless_cache(model)
    assert torch.equal(generate(model, cache, tokens(prompt)), expected)
    assert cache.get_seq_length() == prompt + 7


@pytest.mark.parametrize("kind", ["phi3", "phimoe"])
def test_a_change_of_rope_in_mid_text_is_refused(kind):
    model = phi(kind, longrope=True)
    cache = lossless_cache(model)
    with pytest.raises(NotImplementedError, match="changes its RoPE after 64 tokens"):
        generate(model, cache, tokens(61))
    assert [layer.get_seq_length() for layer in cache.layers] == [64, 64]


@pytest.mark.parametrize("beams", [1, 2])
@pytest.mark.parametrize("in_config", [True, False])
def test_generate_with_use_cache_off_is_refused(in_config, beams):
    model, settings = tiny_model(use_cache=not in_config), {} if in_config else {"use_cache": False}
    cache = lossless_cache(model)
    with pytest.raises(ValueError, match="use_cache=True"):
        generate(model, cache, tokens(20), 20, num_beams=beams, **settings)
    cache.reset()
    generate(model, cache, tokens(20), 20, num_beams=beams, use_cache=True)
    assert cache.get_seq_length() == 39


@pytest.mark.parametrize("settings", [{}, {"use_cache": False}])
def test_a_loop_of_forward_passes_needs_no_use_cache(settings):
    model, ids = tiny_model(use_cache=False), tokens(20)
    expected, cache = model(ids).logits, lossless_cache(model)
    logits = [model(x, past_key_values=cache, **settings).logits for x in ids.split([5, 1, 13, 1], dim=1)]
    torch.testing.assert_close(torch.cat(logits, dim=1), expected, **CLOSE)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("kind", ["llama", "moshi"])
def test_a_sliding_window_holds_without_a_mask(kind, backend):
    model, pieces = tiny_model(kind, sliding_window=8), [10] + [1] * 10
    expected = feed(model, plain_cache(model), tokens(20), pieces)
    logits = feed(model, tq.TurboQuantCache(model, "mse-8", backend), tokens(20), pieces)
    assert 0 < relative_error(logits, expected) < 0.05


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("in_config", [True, False])
@pytest.mark.parametrize("padding", [False, True])
@pytest.mark.parametrize("kind", ["llama", "mistral"])
def test_attention_need_not_be_causal(kind, padding, in_config, backend):
    model = tiny_model(kind, **({"is_causal": False} if in_config else {}))
    ids = padded(tokens(17, 2)) if padding else tokens(17, 2)

    def run(cache, **settings):
        logits = [
            model(ids[:, start:stop], attention_mask=ids[:, :stop] != 0, past_key_values=cache, **settings)[0]
            for start, stop in ((0, 10), (10, 11), (11, 17))
        ]
        return torch.cat(logits, dim=1)[ids != 0]

    settings = {} if in_config else {"is_causal": False}
    expected = run(plain_cache(model), **settings)
    assert relative_error(run(plain_cache(model), is_causal=True), expected) > 0.5
    cache = tq.TurboQuantCache(model, tq.Recipe("mse-8", "mse-8", sinks=1, window=2), backend)
    assert relative_error(run(cache, **settings), expected) < 0.05


@pytest.mark.parametrize("kind", ["llama", "gemma2"])
def test_keywords_that_only_pass_through_the_model_are_harmless(kind):
    model, ids = tiny_model(kind, attn_implementation="eager"), tokens(9)
    names = "token_type_ids special_tokens_mask offset_mapping length task_ids image_sizes num_items_in_batch"
    extra = dict.fromkeys(names.split(), torch.zeros_like(ids)) | {"output_hidden_states": True}
    expected = model(ids, **extra).logits
    for cache in (lossless_cache(model), None):
        torch.testing.assert_close(model(ids, past_key_values=cache, **extra).logits, expected, **CLOSE)


@pytest.mark.parametrize("packed", [True, False])
def test_an_argument_that_the_attention_module_adds_is_refused(packed):
    model = tiny_model()
    cache, module = lossless_cache(model), model.model.layers[1].self_attn

    class Sparse(type(module)):
        def forward(self, *args, **kwargs):
            return super().forward(*args, chosen_blocks=torch.zeros(1), **kwargs)

    module.__class__ = Sparse
    with pytest.raises(NotImplementedError, match="Sparse gives attention 'chosen_blocks'"):
        model(tokens(5), past_key_values=cache if packed else None)
    assert cache.nbytes == 0


def qwen_vl():
    """A model with M-RoPE, whose positions have three axes and grow slowly within an image."""
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 3, 3]}
    vision = {"depth": 1, "embed_dim": 16, "hidden_size": 64, "num_heads": 2, "patch_size": 2}
    marks = {"image_token_id": 100, "video_token_id": 101, "vision_start_token_id": 102}
    text = COMMON | {"vocab_size": 104, "rope_parameters": rope}
    config = transformers.Qwen2VLConfig(text_config=text, vision_config=vision, **marks)
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return transformers.Qwen2VLForConditionalGeneration(config).eval().requires_grad_(False)


@pytest.mark.parametrize("length", [4, 8, 10, 15])  # `generate` sends 0, 1, 5 and 15 of these tokens.
@pytest.mark.parametrize("padding", [False, True])
@pytest.mark.parametrize("kind", ["llama", "mistral", "lfm2", "qwen2_vl"])
def test_another_prompt_that_is_no_longer_than_the_history_is_refused(kind, padding, length):
    model = qwen_vl() if kind == "qwen2_vl" else tiny_model(kind)
    cache, other = lossless_cache(model), tokens(length, 2, seed=1)
    text = generate(model, cache, tokens(8, 2))
    twin = copy.deepcopy(cache)
    with pytest.raises(ValueError, match=ANOTHER_PROMPT):
        generate(model, cache, padded(other) if padding else other)
    assert torch.equal(*(model(text[:, -1:], past_key_values=c).logits for c in (cache, twin)))


def test_a_forward_pass_on_another_prompt_is_refused_even_if_it_is_longer():
    model = tiny_model()
    cache, ids = lossless_cache(model), tokens(30, seed=1)
    feed(model, cache, tokens(8), 8)
    for inputs in ({"attention_mask": torch.ones_like(ids)}, {"position_ids": torch.arange(30)[None]}):
        with pytest.raises(ValueError, match=ANOTHER_PROMPT):
            model(ids, past_key_values=cache, **inputs)


def test_a_pipeline_with_two_prompts_is_refused():
    words = Tokenizer(models.WordLevel({str(i): i for i in range(COMMON["vocab_size"])}, unk_token="0"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    model, tokenizer = tiny_model(), transformers.PreTrainedTokenizerFast(tokenizer_object=words)
    pipeline = transformers.pipeline("text-generation", model=model, tokenizer=tokenizer, device="cpu")
    cache = lossless_cache(model)
    with pytest.raises(ValueError, match=ANOTHER_PROMPT):
        pipeline(["1 2 3 4 5", "6 7 8 9 10 11"], past_key_values=cache, max_new_tokens=4)
    assert cache.get_seq_length() == 8


def second_turn(model, cache, ids, only_new=False, **settings):
    text = torch.cat((generate(model, cache, ids, 4, **settings), tokens(3, len(ids), seed=1)), dim=1)
    given = text[:, cache.get_seq_length() :] if only_new else text
    return generate(model, cache, given, 4, attention_mask=(text != 0).long())


USES = {
    "second turn": lambda *both: second_turn(*both, tokens(12, 2)),
    "only new tokens": lambda *both: second_turn(*both, tokens(12, 2), only_new=True),
    "left padding": lambda *both: second_turn(*both, padded(tokens(12, 2)), only_new=True),
    "right padding": lambda *both: second_turn(*both, padded(tokens(12, 2), "right")),
    "chunks": lambda *both: second_turn(*both, tokens(13, 2), prefill_chunk_size=2),
    "padded chunks": lambda *both: second_turn(*both, padded(tokens(13, 2)), prefill_chunk_size=2),
    "beams": lambda *both: generate(*both, padded(tokens(12, 2)), num_beams=3),
    "lookup": lambda *both: generate(*both, tokens(4).repeat(1, 3), prompt_lookup_num_tokens=3),
    "assistant": lambda *both: generate(*both, tokens(12), assistant_model=tiny_model(seed=1)),
}


@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize("kind", ["llama", "mistral"])
def test_a_text_that_continues_is_not_refused(kind, use):
    model = tiny_model(kind)
    expected = USES[use](model, plain_cache(model))
    assert torch.equal(USES[use](model, lossless_cache(model)), expected)


def test_a_second_turn_after_an_image_is_not_refused():
    model, ids = qwen_vl(), tokens(24)
    ids[0, 2], ids[0, 3:19] = 102, 100
    pixels = torch.randn(64, 24, generator=torch.Generator().manual_seed(0))
    image = {"pixel_values": pixels, "image_grid_thw": torch.tensor([[1, 8, 8]])}
    image["mm_token_type_ids"] = (ids == 100).int()
    expected = second_turn(model, plain_cache(model), ids, **image)
    assert torch.equal(second_turn(model, lossless_cache(model), ids, **image), expected)


def test_llama_vision_reads_an_image_and_packs_the_text():
    vision = {"hidden_size": 16, "intermediate_size": 16, "attention_heads": 2, "vision_output_dim": 32}
    vision |= {"num_hidden_layers": 1, "num_global_layers": 1, "intermediate_layers_indices": [0]}
    vision |= {"image_size": 8, "patch_size": 4}
    text = COMMON | {"num_hidden_layers": 3, "cross_attention_layers": [1], "bos_token_id": 1}
    config = transformers.MllamaConfig(vision_config=vision, text_config=text, image_token_index=97)
    with torch.random.fork_rng():
        torch.manual_seed(0)
        model = transformers.MllamaForConditionalGeneration(config).eval().requires_grad_(False)
        images = torch.randn(2, 1, 1, 4, 3, 8, 8)
    model.model.language_model.layers[1].cross_attn_attn_gate.fill_(1)

    def logits(cache, image):
        inputs = {"pixel_values": image, "aspect_ratio_ids": torch.tensor([[6]])}
        inputs |= {"aspect_ratio_mask": torch.ones(1, 1, 4), "cross_attention_mask": torch.ones(1, 9, 1, 4)}
        output = generate(model, cache, tokens(9), output_logits=True, return_dict_in_generate=True, **inputs)
        return torch.cat(output.logits)

    expected = [logits(plain_cache(model), image) for image in images]
    assert relative_error(*expected) > 0.01
    cache = lossless_cache(model)
    for image, wanted in zip(images, expected, strict=True):
        cache.reset()
        torch.testing.assert_close(logits(cache, image), wanted, **CLOSE)
    assert [layer.get_seq_length() for layer in cache.packed] == [16, 16]


@pytest.mark.parametrize("backend", BACKENDS)
def test_keys_and_values_may_differ_in_dtype_under_autocast(backend):
    model, ids, pieces = tiny_model(head_dim=64), tokens(60), [40, 1, 1, 17, 1]
    exact = feed(model, plain_cache(model), ids, pieces)
    packed = feed(model, tq.TurboQuantCache(model, "book-3", backend), ids, pieces)
    cache = tq.TurboQuantCache(model, "book-3", backend)
    with torch.autocast("cpu", torch.bfloat16):
        logits = feed(model, cache, ids, pieces)
    assert (logits.dtype, cache.backend) == (torch.bfloat16, backend)
    assert (logits - exact).norm() < 1.5 * (packed - exact).norm()


@pytest.mark.slow
def test_a_model_that_once_had_a_cache_runs_in_a_new_process():
    model, ids = tiny_model(), padded(tokens(9, 2))
    tq.TurboQuantCache(model)
    # The inner model goes first, so that it cannot rely on anything that the outer one brings.
    sent = b"".join(pickle.dumps((part, ids, part(ids, ids != 0)[0])) for part in (model.model, model))
    script = """if True:
        import pickle, sys, torch
        for _ in range(2):
            model, ids, expected = pickle.load(sys.stdin.buffer)
            torch.testing.assert_close(model(ids, ids != 0)[0], expected)
    """
    subprocess.run([sys.executable, "-c", script], input=sent, check=True)


def test_a_model_that_once_had_a_cache_is_copied_saved_and_freed_as_before(tmp_path):
    model = tiny_model()
    model.save_pretrained(tmp_path / "before")
    cache = tq.TurboQuantCache(model, "book-3")
    expected = generate(model, cache, tokens(9))
    model.save_pretrained(tmp_path / "after")
    for name in ("config.json", "generation_config.json"):
        assert (tmp_path / "before" / name).read_text() == (tmp_path / "after" / name).read_text()
    twin, weights = copy.deepcopy(model), weakref.ref(model.lm_head.weight)
    gc.disable()
    try:
        del model
        assert weights() is None
    finally:
        gc.enable()
    cache.reset()
    assert torch.equal(generate(twin, cache, tokens(9)), expected)
    assert twin.init_continuous_batching.model() is twin


@pytest.fixture
def compiled():
    torch.compiler.reset()
    yield lambda function, **settings: torch.compile(function, backend="eager", **settings)
    torch.compiler.reset()


@pytest.mark.slow
def test_a_compiled_model_gives_the_eager_result(compiled):
    model, ids, pieces = tiny_model(num_hidden_layers=1), padded(tokens(10, 2)), [9, 1]
    expected = feed(model, tq.TurboQuantCache(model, "book-3"), ids, pieces, ids != 0)
    logits = feed(compiled(model.forward), tq.TurboQuantCache(model, "book-3"), ids, pieces, ids != 0)
    torch.testing.assert_close(logits, expected, **CLOSE)


@pytest.mark.parametrize("whole", [False, True])
@pytest.mark.slow
def test_a_full_graph_is_refused_by_name(whole, compiled):
    model = tiny_model()
    cache = tq.TurboQuantCache(model)
    with pytest.raises(Exception, match=r"TurboQuantCache needs torch.compile\(fullgraph=False\)"):
        feed(compiled(model if whole else model.forward, fullgraph=True), cache, tokens(5), 5)
    assert cache.nbytes == 0


@pytest.mark.parametrize("static", [False, True])
@pytest.mark.parametrize("kind", ["llama", "gemma2"])
@pytest.mark.slow
def test_other_caches_still_compile_to_a_full_graph(kind, static, compiled):
    model, ids = tiny_model(kind, attn_implementation="eager"), tokens(6)
    expected = model(ids).logits
    tq.TurboQuantCache(model)
    cache = transformers.StaticCache(model.config, max_cache_len=9) if static else plain_cache(model)
    first, step = model(ids[:, :5], past_key_values=cache).logits, compiled(model, fullgraph=True)
    last = step(ids[:, 5:], past_key_values=cache, special_tokens_mask=ids[:, 5:]).logits
    torch.testing.assert_close(torch.cat((first, last), dim=1), expected, **CLOSE)


def test_continuous_batching_works_after_a_cache():
    model, ids = tiny_model(), tokens(9, 2)
    expected = generate(model, None, ids, 4)
    for _ in range(2):
        tq.TurboQuantCache(model)
    results = model.generate_batch(
        ids.tolist(),
        transformers.GenerationConfig(max_new_tokens=4, do_sample=False, eos_token_id=-1),
        transformers.ContinuousBatchingConfig(num_blocks=8, max_batch_tokens=32),
        progress_bar=False,
    )
    assert sorted(result.generated_tokens for result in results.values()) == sorted(expected[:, 9:].tolist())
    assert torch.equal(generate(model, lossless_cache(model), ids, 4), expected)


@pytest.mark.parametrize("settings", [{}, {"sinks": 2, "window": 3}, {"centre": True}])
@pytest.mark.parametrize("kind", ["llama", "gemma3_text", "lfm2"])
def test_a_padded_prompt_is_encoded_once(kind, settings):
    seen = []

    class Counting(Exact):
        def encode(self, x):
            seen.append(x.shape[0] * x.shape[2])
            return super().encode(x)

    model = tiny_model(kind)
    cache = tq.TurboQuantCache(model, tq.Recipe(Counting, Counting, **settings), "torch")
    generate(model, cache, padded(tokens(7, 2)), 1)
    assert sum(seen) == 2 * len(cache.packed) * 2 * 7
