import pytest
import torch

from tests.tiny import tiny_model, tokens
from tq.experiments.harness.models import cache_argument
from tq.experiments.harness.side_by_side import SideBySide, codes_read
from tq.experiments.methods import bits_per_value, make_cache

METHODS = ["snapkv", "pyramidkv", "kivi-2", "polarquant", "q4_0", "fp8", "paper-3.5", "book-3"]


def alone(model, name, prompt):
    cache = make_cache(model, name, seed=3)
    model(prompt[:, :-1], **cache_argument(model, cache))
    return cache


@pytest.mark.parametrize(("kind", "methods"), [("llama", METHODS), ("gemma3_text", ["mse-3"])])
def test_sharing_the_prefill_equals_running_each_method_from_scratch(kind, methods):
    model, prompt, text = tiny_model(kind, head_dim=32), tokens(200), tokens(6, seed=1)
    run = SideBySide(model, methods, prompt[0].tolist(), seed=3)
    logits = run.logits(text[0].tolist())
    for name, ours in zip(["full", *methods], logits, strict=True):
        cache = alone(model, name, prompt)
        assert run.bits[name] == bits_per_value(cache)
        expected = model(torch.cat([prompt[:, -1:], text], 1), **cache_argument(model, cache)).logits[0]
        torch.testing.assert_close(ours, expected, atol=2e-3, rtol=0)
        assert (run.kl[name] > 0) == (name != "full")  # the very first token reads codes
    with pytest.raises(RuntimeError, match="already"):
        run.logits()


def test_replies_are_those_of_generate_though_they_end_at_different_times():
    model, prompt = tiny_model(head_dim=32), tokens(200)
    model.generation_config.eos_token_id = list(range(0, 97, 5))
    replies = SideBySide(model, METHODS, prompt[0].tolist(), seed=3).generate(8, lambda ids: False)
    assert len({len(reply) for reply in replies.values()}) > 1
    for name, reply in replies.items():
        cache = cache_argument(model, alone(model, name, prompt))
        expected = model.generate(prompt, max_new_tokens=8, do_sample=False, **cache)[0, 200:].tolist()
        assert reply == [token for token in expected if token % 5]


def test_a_reply_stops_when_it_is_done():
    replies = SideBySide(tiny_model(), ["fp8"], [1, 2, 3]).generate(8, lambda ids: len(ids) == 3)
    assert [len(reply) for reply in replies.values()] == [3, 3]


def test_a_method_that_read_no_codes_is_refused():
    assert codes_read([{"kl": {"full": 0, "fp8": kl}} for kl in (0, 1e-9)]) == {"full": 0, "fp8": 1}
    run = SideBySide(tiny_model(dtype=torch.bfloat16), ["snapkv"], [1, 2, 3])  # too short to lose a token
    run.logits()
    with pytest.raises(ValueError, match="snapkv gave exactly the plain cache's logits"):
        codes_read([{"kl": run.kl}])


def test_what_cannot_be_run_is_refused():
    with pytest.raises(ValueError, match="recurrent layers"):
        SideBySide(tiny_model("lfm2"), [], [1, 2, 3])
    with pytest.raises(ValueError, match="8 tokens at most"):
        SideBySide(tiny_model(max_position_embeddings=8), [], [1] * 9)
