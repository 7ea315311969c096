import re

import matplotlib.pyplot as plt
import numpy as np
import pytest
import torch

from tests.experiments.byte_model import byte_tokenizer
from tests.experiments.prompts.tiny_runs import run_tiny
from tq.course import recorded
from tq.experiments.data.sample import sample_text
from tq.experiments.harness.statistics import sign_test
from tq.experiments.prompts import experiment, needle
from tq.experiments.prompts.haystack import Haystack, word_share
from tq.experiments.runner import run


@pytest.fixture(scope="module")
def haystack():
    return Haystack(byte_tokenizer(), sample_text(), 4000)


def test_word_share():
    assert word_share(" Marble, marble FROGS.", "seven marble frogs behind marble") == 0.5
    assert word_share("", "frogs") == word_share("bullfrogs", "frogs") == 0


@pytest.mark.parametrize("depth", [0, 0.3, 0.7, 1])
def test_the_needle_lies_once_at_a_sentence_boundary_near_its_depth(haystack, depth):
    prompt, answer = haystack.needle(4000, depth, np.random.default_rng(0))
    text = haystack.tokenizer.decode(prompt)
    assert len(prompt) == 4000 and text.count(answer) == 1
    before = text[: text.index(" The lighthouse keeper")]
    assert re.search(r"([.!?]|\n\n)$", before)
    assert len(before) / len(text) == pytest.approx(depth, abs=0.08)


def test_each_span_is_the_code_hidden_for_its_key(haystack):
    prompt, reply, spans = haystack.several_keys(2000, 8, np.random.default_rng(0))
    decode = haystack.tokenizer.decode
    hidden = dict(re.findall(r"Secret code (\w+):( \d{6})\.", decode(prompt)))
    asked = re.search(r"codes for (.*)\?", decode(prompt))[1].split(", ")
    assert len(prompt) == 2000 and len(hidden) == 8 and asked != list(hidden)
    assert [decode(reply[span]) for span in spans] == [hidden[name] for name in asked]


def test_a_random_model_is_not_evidence_and_a_method_that_read_no_codes_is_refused():
    summary = run_tiny("needle", methods="snapkv,kivi-2")["summary"]
    methods = summary["needle"]["methods"]
    assert list(methods) == ["full", "snapkv", "kivi-2", "exact", "mse-1"]
    assert methods["snapkv"]["bits"] == pytest.approx(8, abs=0.1) and methods["kivi-2"]["codes_read"] == 4
    assert all(task["not_evidence"] == "the plain cache fails this task" for task in summary.values())
    with pytest.raises(ValueError, match="window=900 kept every prompt exactly"):
        run_tiny("needle", methods="fp8+window=900", tasks="keys")


def test_scores_land_on_the_right_method_cell_and_key(monkeypatch):
    class Reader:
        """The plain cache copies perfectly. The other finds only an early needle, and misses one digit."""

        def __init__(self, model, methods, prompt, seed):
            self.tokenizer, self.methods, self.plain_tokens = byte_tokenizer(), methods, []
            self.bits = self.kl = self.answer_kl = self.read = dict.fromkeys(methods, 1)
            self.text = self.tokenizer.decode(prompt)

        def generate(self, limit, done, plain_tokens):
            found = re.search(r"under a (.*?)\.", self.text)
            ids = self.tokenizer.encode(found[1])
            return {"full": ids, "fp8": ids if found.start() < 100 else [], "exact": ids, "mse-1": []}

        def logits(self, reply):
            choices = torch.tensor([[*reply, 0], [*reply[:-2], 0, 0, 0], [*reply, 0], [*reply, 0]])
            return torch.nn.functional.one_hot(choices, 256)

    monkeypatch.setattr(experiment, "SideBySide", Reader)
    summary = run_tiny("needle")["summary"]
    assert summary["keys"]["methods"]["fp8"]["change"]["mean"] == -1 / 8

    result = run_tiny("needle", tasks="needle", lengths="900,800", rows=3)
    assert list(result["summary"]) == ["needle"] and "--lengths 800,900 --rows 3" in result["command"]
    assert result["summary"]["needle"]["not_evidence"] is None
    signs = result["summary"]["needle"]["methods"]["fp8"]["signs"]
    assert (signs["worse"], signs["better"], signs["p"]) == (6, 0, 2 / 2**6)
    figure = needle.Needle.figures(result)["figure4"]
    panel = next(ax for ax in figure.axes if ax.get_title("left").startswith("fp8"))
    assert panel.images[0].get_array().tolist() == [[1, 1], [0, 0]]
    plt.close(figure)


@pytest.mark.parametrize("scale", ["small", "paper"])
def test_there_are_enough_prompts_to_bound_a_loss_by_two_per_cent(scale):
    size = needle.SIZES[scale]
    same = np.ones(len(size.lengths) * size.depths * size.rows)
    assert sign_test(same, same)["worse_at_most"] < 0.02 < sign_test(same[:148], same[:148])["worse_at_most"]


def test_bad_settings_are_named(tmp_path):
    with pytest.raises(ValueError, match="unknown method 'snap'"):
        run("needle", methods="snap", model=str(tmp_path / "never loaded"))
    (tmp_path / "short.txt").write_text("Too short.")
    with pytest.raises(ValueError, match="has 10 tokens, and this scale needs 500"):
        run_tiny("needle", data=tmp_path / "short.txt")
    with pytest.raises(ValueError, match="reads 16384 tokens at most, not 20000"):
        run_tiny("needle", "small", data=tmp_path / "short.txt", lengths=20_000)


def test_in_the_recorded_run_the_plain_cache_passes_and_every_prompt_reads_codes():
    for task in recorded("needle")["summary"].values():
        assert not task["not_evidence"]
        for name, method in task["methods"].items():
            assert method["codes_read"] == (0 if name in ("full", "exact") else task["prompts"])
