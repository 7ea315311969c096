"""The model `tq` against lm-evaluation-harness's own `hf`, on a tiny model and local tasks."""

import json
import sys
from functools import partial
from pathlib import Path

import pytest
import torch

pytest.importorskip("lm_eval")

from lm_eval import evaluate
from lm_eval.api.instance import Instance
from lm_eval.api.model import CachingLM
from lm_eval.models.huggingface import HFLM
from lm_eval.tasks import TaskManager

from tests.experiments.byte_model import byte_tokenizer
from tests.tiny import tiny_model
from tq.experiments.data.sample import sample_text
from tq.experiments.lm_eval import model as module
from tq.experiments.lm_eval.__main__ import main
from tq.experiments.lm_eval.model import TurboQuantLM
from tq.experiments.prompts.side_by_side import SideBySide

TASKS, TEXT = Path(__file__).with_name("lm_eval_tasks"), sample_text()[:200].strip()
NAMES = ["local_choice", "local_rolling", "local_writing"]
# The tasks' longer text then loses its start, and takes two windows of a rolling request.
OPTIONS = {"max_length": 256, "device": "cpu"}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder, tokenizer = tmp_path_factory.mktemp("model"), byte_tokenizer()
    tokenizer.add_special_tokens({"eos_token": "<end>"})
    tokenizer.chat_template = "{% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}[reply]"
    tokenizer.save_pretrained(folder)
    tiny_model(vocab_size=257, head_dim=32).save_pretrained(folder)
    return str(folder)


def ours(folder, method, **options):
    return TurboQuantLM(folder, method, **{"rolling_prompt": 32} | OPTIONS | options)


def requests(*arguments):
    return [Instance("loglikelihood", {}, pair, index) for index, pair in enumerate(arguments)]


def answers(lm, **options):
    """Every request's answer, by task."""
    tasks = TaskManager(include_path=TASKS, include_defaults=False).load(NAMES)
    samples = evaluate(lm, tasks, bootstrap_iters=0, **options)["samples"]
    choice, rolling, writing = ([x for row in samples[n] for x in row["filtered_resps"]] for n in NAMES)
    return [total for total, _ in choice], rolling, writing


@pytest.mark.parametrize(("method", "chat"), [("exact", False), ("exact", True), ("full", False)])
def test_a_lossless_cache_answers_as_the_harnesss_own_model(folder, method, chat, monkeypatch):
    monkeypatch.setattr(module, "PIECE", 100)
    choice, rolling, writing = answers(ours(folder, method), apply_chat_template=chat)
    theirs = answers(HFLM(folder, **OPTIONS), apply_chat_template=chat)
    assert len(choice) == 8 and choice == pytest.approx(theirs[0], rel=1e-5)
    assert len(rolling) == 2 and rolling == pytest.approx(theirs[1], rel=1e-5)
    assert all(writing) and writing == theirs[2]


def test_a_bad_cache_changes_every_answer_of_every_kind(folder):
    (choice, rolling, writing), plain = answers(lm := ours(folder, "mse-1")), answers(ours(folder, "full"))
    assert all(abs(a - b) > 0.01 for a, b in zip(choice + rolling, plain[0] + plain[1], strict=True))
    assert all(a != b for a, b in zip(writing, plain[2], strict=True))
    assert lm.counts == {"requests": 8 + 3 + 2, "read_codes": 8 + 3 + 2}


@pytest.mark.parametrize(
    "method", ["mse-1", "paper-2.5", "book-2", "kivi-2", "snapkv", "mse-2/mse-4+window=4"]
)
def test_a_request_reads_what_the_experiments_read_whatever_is_asked_beside_it(folder, method):
    lm = ours(folder, method, seed=5)
    ids, endings = lm.tok_encode(TEXT), ["xyz", "A", "xyw", "B", "pq"]
    together = lm.loglikelihood(requests(*((TEXT, ending) for ending in endings)))
    for ending, (total, _) in zip(endings, together, strict=True):
        targets = lm.tok_encode(ending)
        logits = SideBySide(lm.model, [method], ids, seed=5).logits(targets[:-1])[1]
        expected = logits.log_softmax(-1)[range(len(targets)), targets].sum().item()
        assert total == pytest.approx(expected, abs=2e-3)
    assert lm.counts["read_codes"] == len(endings)


def test_the_first_token_written_reads_codes(folder):
    lm = ours(folder, "mse-1")
    texts = [TEXT[:length] for length in range(100, 108)]
    expected = torch.stack([SideBySide(lm.model, ["mse-1"], lm.tok_encode(x)).logits()[:, 0] for x in texts])
    plain, coded = ([lm.tok_decode([token]) for token in row] for row in expected.argmax(-1).T.tolist())
    assert lm.generate_until(requests(*((x, {"max_gen_toks": 1}) for x in texts))) == coded != plain


def test_short_contexts_greedy_flags_and_beams_are_as_the_harnesss(folder):
    lm, theirs = ours(folder, "exact"), HFLM(folder, **OPTIONS)
    ids = torch.tensor([lm.tok_encode(TEXT)])
    greedy = theirs.model.generate(ids, max_new_tokens=3, do_sample=False)[0, -3:].tolist()
    pairs = [(ids[0].tolist(), x) for x in (greedy, [*greedy[:2], greedy[2] - 1])] + [
        ([7], [8]),
        ([7], [8, 9]),
    ]
    pairs = [(("", str(i)), *pair) for i, pair in enumerate(pairs)]
    (totals, flags), wanted = (
        zip(*lm._loglikelihood_tokens(pairs), strict=True),
        theirs._loglikelihood_tokens(pairs),
    )
    assert totals == pytest.approx([x for x, _ in wanted], rel=1e-5)
    assert list(flags) == [x for _, x in wanted] and flags[:2] == (True, False)
    asked = requests((TEXT, {"max_gen_toks": 6, "num_beams": 3}), ("a", {"max_gen_toks": 6}))
    assert lm.generate_until(asked) == theirs.generate_until(asked)


def test_a_rolling_request_reads_codes_only_after_its_prompt_and_says_if_it_read_none(folder, caplog):
    asked = requests((TEXT[:40],))
    (plain,) = ours(folder, "full").loglikelihood_rolling(asked)
    for prompt, read in ((39, 1), (40, 0)):
        lm = ours(folder, "mse-1", rolling_prompt=prompt)
        assert (abs(lm.loglikelihood_rolling(asked)[0] - plain) > 1e-3) == bool(read)
        assert lm.get_model_info()["read_codes"] == read
        assert ("say nothing of mse-1" in caplog.text) != bool(read)


def test_saved_answers_serve_only_the_method_that_gave_them(folder, tmp_path):
    path, asked = str(tmp_path / "answers.db"), requests((TEXT, "A"))
    first = CachingLM(ours(folder, "mse-1"), path).loglikelihood(asked)
    assert CachingLM(lm := ours(folder, "mse-1"), path).loglikelihood(asked) == first
    assert lm.counts["requests"] == 0
    CachingLM(HFLM(folder, **OPTIONS), theirs := str(tmp_path / "hf.db")).loglikelihood(asked)
    for other, file in ((ours(folder, "mse-4"), path), (ours(folder, "mse-1", seed=1), path), (lm, theirs)):
        with pytest.raises(ValueError, match="give --use_cache another path"):
            CachingLM(other, file)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"method": ""}, "method must name a cache"),
        ({"method": 4}, "method must name a cache"),
        ({"method": "mse-99"}, "unknown method 'mse-99'"),
        ({"method": "mse-3+windo=4"}, "'windo=4' is not an option"),
        ({"seed": -1}, "seed must be"),
        ({"rolling_prompt": 0}, "rolling_prompt must be"),
        ({"rolling_prompt": "many"}, "rolling_prompt must be"),
        ({"batch_size": 8}, "batch_size must be 1, not 8"),
        ({"batch_size": "auto"}, "batch_size must be 1, not 'auto'"),
        ({"mixed_precision_dtype": "float16"}, "mixed_precision_dtype"),
    ],
)
def test_a_bad_argument_is_named_before_the_model_loads(tmp_path, options, message):
    with pytest.raises(ValueError, match=message):
        TurboQuantLM(str(tmp_path), **{"method": "mse-4"} | options)


def test_a_misspelt_argument_and_a_continuation_that_cannot_fit_are_named(folder):
    with pytest.raises(TypeError, match="rolling_promt"):
        ours(folder, "mse-4", rolling_promt=8)
    with pytest.raises(ValueError, match="max_length=16 tokens, not 17"):
        ours(folder, "mse-4", max_length=16).loglikelihood(requests(("a", "b" * 17)))


@pytest.mark.slow
def test_the_harnesss_command_line_runs_a_method_and_records_it(folder, tmp_path, monkeypatch):
    method = "mse-2/mse-4+window=4"
    flags = ["--model", "tq", "--model_args", f"pretrained={folder},method={method}", "--tasks", NAMES[0]]
    flags += ["--include_path", str(TASKS), "--output_path", str(tmp_path), "--device", "cpu"]
    monkeypatch.setattr(sys, "argv", ["lm_eval", *flags])
    monkeypatch.setenv("TOKENIZERS_PARALLELISM", "false")  # The harness sets it, and this puts it back.
    # These two take most of the time: reading thousands of task files, and listing what is installed.
    monkeypatch.setattr("lm_eval.tasks.TaskManager", partial(TaskManager, include_defaults=False))
    monkeypatch.setattr("lm_eval.evaluator.add_env_info", lambda results: None)
    main()
    (file,) = tmp_path.rglob("results*.json")
    config = json.loads(file.read_text())["config"]
    assert (config["method"], config["requests"], config["read_codes"]) == (method, 8, 8)


def test_without_the_harness_the_command_says_what_to_install(monkeypatch):
    monkeypatch.delitem(sys.modules, module.__name__)
    monkeypatch.setitem(sys.modules, "lm_eval.api.registry", None)
    with pytest.raises(SystemExit, match=r"pip install '.\[lm-eval\]'"):
        main()
