"""The paper's Figure 4, one needle in a haystack, and a harder task with several keys.

An example is one prompt, answered through every method's cache. The needle is scored on a greedy reply.
For several keys the right reply is sent in one call, and a key counts if each of its digits is the model's
first choice: that is, if greedy decoding would write it, given that the earlier keys were answered well.
"""

from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from matplotlib.figure import Figure

from tq.experiments import paper
from tq.experiments.data.files import locate, read_text
from tq.experiments.data.haystack import Haystack, word_share
from tq.experiments.data.sample import sample_text
from tq.experiments.experiment import Experiment
from tq.experiments.harness.dry_run import prepare_model
from tq.experiments.harness.models import DEFAULT_MODEL, load_model
from tq.experiments.harness.settings import Settings
from tq.experiments.harness.side_by_side import SideBySide, codes_read
from tq.experiments.harness.statistics import mean_interval, paired_interval
from tq.experiments.harness.table import Table
from tq.experiments.methods import FULL, check_methods, make_cache
from tq.experiments.needle import report

KEYS = 8
# If the plain cache scores less than this, the task is testing the model and not the caches.
PASS = {"needle": 0.9, "keys": 0.75}


class Size(NamedTuple):
    """The needle's grid, and the prompts with several keys."""

    lengths: list[int]
    depths: int
    key_length: int
    key_prompts: int


SIZES = {
    "smoke": Size([200, 400], 2, 400, 1),
    "small": Size([1000, 2000, 4000, 8000], 5, 1000, 20),
    "paper": Size(np.geomspace(4000, 104_000, 15).round().astype(int).tolist(), 10, 32_000, 100),
}


class Needle(Experiment):
    """Retrieval from a long prompt. The plain cache is always run, since every score is compared with it."""

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        check_methods(settings.methods)
        self.methods = list(dict.fromkeys((FULL, *settings.methods)))
        self.size = SIZES[settings.scale]

    @staticmethod
    def defaults(scale: str) -> dict[str, Any]:
        ours = ("book-2", "book-3", "book-4") if scale == "small" else ()
        return {
            "model": "meta-llama/Llama-3.1-8B-Instruct" if scale == "paper" else DEFAULT_MODEL,
            "methods": (*paper.FIGURE_4, *ours),
            "data": None,
            "seed": 0,
            "device": None,
            "dtype": "bfloat16" if scale == "small" else None,
        }

    def needs(self) -> str:
        return (
            "an 80 GB GPU: at 104,000 tokens the weights take 16 GB, the plain cache 14 GB and each other "
            "method about 3.5 GB, all at once. It downloads 16 GB of gated weights, and three novels "
            "unless --data names a text of at least 104,000 tokens or a folder that holds books/*.txt."
        )

    def inputs(self) -> list[Path]:
        if self.settings.scale == "smoke" and not self.settings.data:
            return []
        return locate(self.settings.data, "books/*.txt")

    @cached_property
    def loaded(self) -> tuple[Any, Haystack]:
        text = "\n".join(map(read_text, self.inputs())) or sample_text()
        model, tokenizer = load_model(self.settings.model, self.settings.device, self.settings.torch_dtype)
        return model, Haystack(tokenizer, text, self.size.lengths[-1])

    def prepare(self) -> None:
        model = self.loaded[0]
        prepare_model(model, self.methods[1:], partial(make_cache, model))

    def examples(self) -> list[str]:
        # The longest come first: if the model or the memory cannot take them, that shows at once.
        grid = [f"needle/{n}/{depth}" for n in self.size.lengths[::-1] for depth in range(self.size.depths)]
        return grid + [f"keys/{index}" for index in range(self.size.key_prompts)]

    def compute(self, example: str) -> dict[str, Any]:
        (model, haystack), rng = self.loaded, self.rng(example)
        task, *numbers = example.split("/")
        seed = int(self.rng("rotation", example).integers(2**31))
        if task == "keys":
            prompt, reply, spans = haystack.several_keys(self.size.key_length, KEYS, rng)
            run = SideBySide(model, self.methods, prompt, seed)
            choices = dict(zip(self.methods, run.logits(reply).argmax(-1).tolist(), strict=True))
            scores = {name: sum(ids[s] == reply[s] for s in spans) / KEYS for name, ids in choices.items()}
        else:
            # The paper's model gets Fu et al.'s 50 tokens. A small one is given the reply's first words.
            lead, decode = self.settings.scale != "paper", haystack.tokenizer.decode
            prompt, answer = haystack.needle(
                int(numbers[0]), int(numbers[1]) / (self.size.depths - 1), rng, lead
            )
            run = SideBySide(model, self.methods, prompt, seed)
            limit = len(haystack.encode(f" {answer}")) + 2 if lead else 50
            replies = run.generate(limit, lambda ids: word_share(decode(ids), answer) == 1)
            scores = {name: word_share(decode(ids), answer) for name, ids in replies.items()}
        return {"score": scores, "bits": run.bits, "kl": run.kl, "read": run.read}

    def summarise(self, computed: dict[str, Any]) -> dict[str, Any]:
        size = self.size
        grid = [computed[f"needle/{n}/{depth}"] for depth in range(size.depths) for n in size.lengths]
        keys = [computed[f"keys/{index}"] for index in range(size.key_prompts)]
        return {
            "needle": {"lengths": size.lengths, "depths": np.linspace(0, 100, size.depths).round()}
            | self._task(grid, PASS["needle"]),
            "keys": {"length": size.key_length, "keys": KEYS} | self._task(keys, PASS["keys"]),
        }

    def _task(self, records: list[dict[str, Any]], pass_mark: float) -> dict[str, Any]:
        read, methods = codes_read(records), {}
        scores = {name: [record["score"][name] for record in records] for name in self.methods}
        for name in self.methods:
            methods[name] = {
                "score": mean_interval(scores[name]),
                "change": paired_interval(scores[name], scores[FULL]),
                "codes_read": read[name],
                "bits": np.round([record["bits"][name] for record in records], 3),
                "scores": np.round(scores[name], 4),  # The needle's follow the heat map's rows.
            }
        return {
            "prompts": len(records),
            "plain_passes": np.mean(scores[FULL]) >= pass_mark,
            "methods": methods,
        }

    @staticmethod
    def figures(result: dict[str, Any]) -> dict[str, Figure]:
        return {"figure4": report.heat_maps(result), "several_keys": report.several_keys(result)}

    @staticmethod
    def tables(result: dict[str, Any]) -> dict[str, Table]:
        return {"needle_scores": report.needle_table(result), "several_keys": report.keys_table(result)}
