"""A cache goes on with its own text, and refuses any other with the place where they part."""

import copy
import re

import pytest
import torch
import transformers
from safetensors.torch import load_file
from tokenizers import Tokenizer, models, pre_tokenizers

import tq
from tests.kv.helpers import feed, generate, lossless_cache
from tests.tiny import tiny_model, tokens


def changed(ids, place):
    ids = ids.clone()
    ids[-1, place] = ids[-1, place] % 96 + 1
    return ids


def longer(ids):
    return torch.cat((ids, tokens(5, len(ids), seed=1)), dim=1)


def knows(model, cache, text, places=None, **settings):
    """The cache refuses a change to any one token that it holds, and then goes on with its own text."""
    text, past = longer(text), cache.get_seq_length()
    for place in range(past) if places is None else places:
        with pytest.raises(ValueError, match=f"holds {past} tokens.* they part after {place} tokens"):
            generate(model, cache, changed(text, place), **settings)
    assert cache.get_seq_length() == past
    return generate(model, cache, text, 2, **settings)


FIRST_TURNS = {
    "greedy": (tokens(9, 2), {}),
    "sampled": (tokens(9, 2), {"do_sample": True}),
    "padded chunks": (
        tokens(9, 2) * (torch.arange(9) >= torch.tensor([[0], [3]])),
        {"prefill_chunk_size": 2},
    ),
    "lookup": (tokens(4).repeat(1, 3), {"prompt_lookup_num_tokens": 3}),
    "assistant": (tokens(9), {"assistant_model": tiny_model(seed=1)}),
}


@pytest.mark.parametrize("turn", FIRST_TURNS)
def test_a_second_turn_must_begin_with_the_first(turn):
    model, (ids, settings) = tiny_model(), FIRST_TURNS[turn]
    cache = lossless_cache(model)
    text = generate(model, cache, ids, 5, **settings)
    assert torch.equal(knows(model, cache, text), generate(model, None, longer(text), 2))


def test_the_text_follows_beams():
    model, ids = tiny_model(), tokens(9)
    cache = lossless_cache(model)
    text = generate(model, cache, ids, 6, num_beams=3)
    rows = cache.text.ids.long()
    assert len(rows.unique(dim=0)) > 1
    logits = model(text[:, -1:].expand(3, 1), past_key_values=cache).logits[:, 0]
    expected = model(torch.cat((rows, text[:, -1:].expand(3, 1)), dim=1)).logits[:, -1]
    torch.testing.assert_close(logits, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("kind", ["llama", "lfm2"])
def test_the_text_follows_selection_copies_files_and_reset(kind, tmp_path):
    model, ids = tiny_model(kind), tokens(9, 3)
    cache = tq.TurboQuantCache(model, "mse-4")
    feed(model, cache, ids, [7, 1, 1])
    cache.batch_select_indices(torch.tensor([2, 0]))
    cache.batch_repeat_interleave(2)
    cache.save(tmp_path / "cache")
    for each in (copy.deepcopy(cache), tq.TurboQuantCache.load(tmp_path / "cache", model), cache):
        knows(model, each, ids[[2, 0]], num_beams=2)
    cache.reset()
    knows(model, cache, generate(model, cache, tokens(6, seed=2), 2))


@pytest.mark.parametrize("edit", [lambda text: longer(changed(text, 11)), lambda text: text[:, :12]])
def test_the_crop_that_a_refusal_advises_works(edit):
    model = tiny_model()
    cache = lossless_cache(model)
    text = edit(generate(model, cache, tokens(9)))
    with pytest.raises(ValueError, match="To keep the first 11, call crop") as refusal:
        generate(model, cache, text)
    cache.crop(int(re.search(r"crop\((-\d+)\)", str(refusal.value))[1]))
    assert torch.equal(answer := generate(model, cache, text), generate(model, None, text))
    knows(model, cache, answer)


@pytest.mark.parametrize("way", ["forward", "inner", "adapted", "bound before"])
def test_the_text_is_seen_however_the_model_is_called(way):
    model, ids = tiny_model(), tokens(9)
    bound = model.generate
    if way == "adapted":
        peft = pytest.importorskip("peft")
        model = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", target_modules=["v_proj"]))
    cache = lossless_cache(model.eval())
    call = {"forward": model.forward, "inner": model.model}.get(way, model)
    call(ids, past_key_values=cache)
    with pytest.raises(ValueError, match="does not continue them"):
        call(ids, attention_mask=torch.ones_like(ids), past_key_values=cache)
    with pytest.raises(ValueError, match="they part after 4 tokens"):
        bound(input_ids=longer(changed(ids, 4)), past_key_values=cache, max_new_tokens=1)
    knows(model, cache, ids)


@pytest.mark.parametrize("second", ["input_ids", "inputs_embeds"])
@pytest.mark.parametrize("first", ["input_ids", "inputs_embeds"])
def test_embeddings_count_as_their_tokens(first, second):
    model, ids = tiny_model(), tokens(9)
    cache = lossless_cache(model)

    def run(form, ids):
        given = ids if form == "input_ids" else model.get_input_embeddings()(ids)
        return model.generate(**{form: given}, past_key_values=cache, max_new_tokens=3)[:, -3:]

    text = longer(torch.cat((ids, run(first, ids)), dim=1))
    for place in range(11):
        with pytest.raises(ValueError, match=f"they part after {place} tokens"):
            run(second, changed(text, place))
    assert torch.equal(run(second, text), generate(model, None, text, 3)[:, -3:])


def test_a_pipeline_refuses_a_longer_prompt_until_reset():
    words = Tokenizer(models.WordLevel({str(i): i for i in range(97)}, unk_token="0"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    model, tokenizer = tiny_model(), transformers.PreTrainedTokenizerFast(tokenizer_object=words)
    pipeline = transformers.pipeline("text-generation", model=model, tokenizer=tokenizer, device="cpu")
    cache, settings = lossless_cache(model), {"max_new_tokens": 2, "do_sample": False}
    prompts = ["1 2 3", "1 5 6 7 8 9 10 11"]
    with pytest.raises(ValueError, match="they part after 1 tokens"):
        pipeline(prompts, past_key_values=cache, **settings)
    cache.reset()
    assert pipeline(prompts[1], past_key_values=cache, **settings) == pipeline(prompts[1], **settings)


def test_a_file_does_not_show_its_ids_nor_what_two_texts_share(tmp_path):
    model, ids, stored = tiny_model(), tokens(200), []
    for text in (ids, changed(ids, 199)):
        feed(model, cache := tq.TurboQuantCache(model, "mse-4"), text, 200)
        cache.save(tmp_path / "cache")
        stored.append(load_file(tmp_path / "cache")["text"].clone())
    assert len(torch.cat((*stored, ids.unique()[None]), dim=1).unique()) == 400 + len(ids.unique())


@pytest.mark.parametrize(("kind", "recipe"), [("mistral", "mse-4"), ("llama", "snapkv")])
def test_a_file_keeps_only_a_digest_of_tokens_whose_codes_are_gone(kind, recipe, tmp_path):
    model, text, path = tiny_model(kind), tokens(300), tmp_path / "cache"
    feed(model, cache := tq.TurboQuantCache(model, recipe), text, 300)
    for _ in range(2):
        cache.save(path)
        cache = tq.TurboQuantCache.load(path, model)
        assert len(cache.text.ids[0, :200].unique()) == 1
        with pytest.raises(ValueError, match="they part after 0 tokens"):
            generate(model, cache, longer(changed(text, 100)))
        text = knows(model, cache, text, [cache.get_seq_length() - 1])
        feed(model, cache, (text := torch.cat((text, tokens(60)), dim=1))[:, -61:], 61)
