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
from tq.experiments.harness.cards import Card
from tq.experiments.harness.evidence import CONTROL, objection
from tq.experiments.harness.models import load_model
from tq.experiments.harness.on_prompts import OnPrompts, Record, measured
from tq.experiments.harness.reads import codes_read
from tq.experiments.harness.settings import Settings
from tq.experiments.harness.statistics import mean_interval, paired_interval, sign_test
from tq.experiments.harness.table import Table
from tq.experiments.methods import FULL, make_cache
from tq.experiments.needle import report
from tq.experiments.on_model import try_methods
from tq.experiments.prompts.side_by_side import SideBySide

KEYS = 8
# If the plain cache scores less than this, the task is testing the model and not the caches.
PASS = {"needle": 0.9, "keys": 0.75}


class Size(NamedTuple):
    """The needle's grid, and the prompts with several keys."""

    lengths: list[int]
    depths: int
    key_length: int
    key_prompts: int
    rows: int = 1  # The prompts in each cell of the grid.


# To claim that a cache loses under 0.02 takes 150 prompts: if it loses on none of n, the share of prompts
# on which it does is below about 3 / n, with 95% confidence.
SIZES = {
    "smoke": Size([200, 400], 2, 400, 1),
    "small": Size([1000, 2000, 4000, 8000], 5, 1000, 20, rows=8),
    "paper": Size(np.geomspace(4000, 104_000, 15).round().astype(int).tolist(), 10, 32_000, 100),
}


class Needle(OnPrompts):
    """Retrieval from a long prompt."""

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        if unknown := [task for task in settings.tasks or () if task not in PASS]:
            raise ValueError(f"there is no task {unknown[0]!r}: --tasks takes {', '.join(PASS)}")
        self.tasks, size = settings.tasks or tuple(PASS), SIZES[settings.sizes]
        lengths = list(settings.lengths or size.lengths)
        self.size = size._replace(
            lengths=lengths,
            key_length=min(size.key_length, lengths[-1]) if settings.lengths else size.key_length,
            rows=1 if settings.protocol == 1 else settings.rows or size.rows,
        )

    @staticmethod
    def defaults(scale: str) -> dict[str, Any]:
        return OnPrompts.shared_defaults(scale, list(paper.FIGURE_4)) | {"tasks": None}

    @staticmethod
    def on_card(card: Card) -> dict[str, Any]:
        lengths = np.geomspace(min(4000, card.longest // 4), card.longest, len(SIZES["paper"].lengths))
        return {"model": card.model, "lengths": lengths.round().astype(int).tolist()}

    def needs(self) -> str:
        return (
            "an 80 GB GPU: at 104,000 tokens the weights take 16 GB, and the plain and the lossless cache "
            "14 GB each. It downloads 16 GB of gated weights, and three novels "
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
        limit = self.footprint and self.footprint.context
        if limit and max(map(self.tokens_of, self.examples())) > limit:
            raise ValueError(f"the model reads {limit} tokens at most: give --lengths below that")
        self.check_memory()
        model = self.loaded[0]
        try_methods(model, self.methods[1:], partial(make_cache, model))

    def tokens_of(self, example: str) -> int:
        task, number, *_ = example.split("/")
        return self.size.key_length if task == "keys" else int(number)

    def _prompts(self) -> dict[str, list[str]]:
        """Each task's examples. The needle's follow the heat map's rows."""
        size = self.size
        grid = [
            f"needle/{n}/{depth}" + (f"/{row}" if row else "")
            for depth in range(size.depths)
            for n in size.lengths
            for row in range(size.rows)
        ]
        keys = [f"keys/{index}" for index in range(size.key_prompts)]
        return {task: prompts for task, prompts in (("needle", grid), ("keys", keys)) if task in self.tasks}

    def examples(self) -> list[str]:
        # The shortest come first, so that a run that is cut short keeps the most.
        return sorted((x for prompts in self._prompts().values() for x in prompts), key=self.tokens_of)

    def answer(self, example: str, methods: list[str], plain_tokens: list[int] | None) -> Record:
        (model, haystack), rng = self.loaded, self.rng(example)
        task, *numbers = example.split("/")
        if task == "keys":
            prompt, reply, spans = haystack.several_keys(self.size.key_length, KEYS, rng)
            run = SideBySide(model, methods, prompt, self.rotation_seed(example))
            choices = dict(zip(methods, run.logits(reply).argmax(-1).tolist(), strict=True))
            scores = {name: sum(ids[s] == reply[s] for s in spans) / KEYS for name, ids in choices.items()}
        else:
            # The paper's model gets Fu et al.'s 50 tokens. A small one is given the reply's first words.
            lead, decode = self.settings.scale != "paper", haystack.tokenizer.decode
            prompt, answer = haystack.needle(
                int(numbers[0]), int(numbers[1]) / (self.size.depths - 1), rng, lead
            )
            run = SideBySide(model, methods, prompt, self.rotation_seed(example))
            limit = len(haystack.encode(f" {answer}")) + 2 if lead else 50
            replies = run.generate(limit, lambda ids: word_share(decode(ids), answer) == 1, plain_tokens)
            scores = {name: word_share(decode(ids), answer) for name, ids in replies.items()}
        return {"score": scores} | measured(run)

    def summarise(self, computed: dict[str, Any]) -> dict[str, Any]:
        size = self.size
        shapes: dict[str, dict[str, Any]] = {
            "needle": {"lengths": size.lengths, "depths": np.linspace(0, 100, size.depths).round()},
            "keys": {"length": size.key_length, "keys": KEYS},
        }
        return {
            task: shapes[task] | self._task([computed[example] for example in prompts], PASS[task])
            for task, prompts in self._prompts().items()
        }

    def _task(self, records: list[Record], pass_mark: float) -> dict[str, Any]:
        read, methods = codes_read(records, self.methods), dict[str, Any]()
        scores = {name: [record["score"][name] for record in records] for name in self.methods}
        for name in self.methods:
            methods[name] = {
                "score": mean_interval(scores[name]),
                "change": paired_interval(scores[name], scores[FULL]),
                "codes_read": read[name],
                "bits": np.round([record["bits"][name] for record in records], 3),
                "scores": np.round(scores[name], 4),
            }
            if self.has_controls:
                methods[name]["signs"] = sign_test(scores[name], scores[FULL])
                methods[name]["answer_kl"] = mean_interval([record["answer_kl"][name] for record in records])
        passes = bool(np.mean(scores[FULL]) >= pass_mark)
        judged = {"not_evidence": objection(passes, methods[CONTROL]["change"])} if self.has_controls else {}
        return {"prompts": len(records), "plain_passes": passes, **judged, "methods": methods}

    @staticmethod
    def figures(result: dict[str, Any]) -> dict[str, Figure]:
        drawn = {"needle": ("figure4", report.heat_maps), "keys": ("several_keys", report.several_keys)}
        return {stem: draw(result) for task, (stem, draw) in drawn.items() if task in result["summary"]}

    @staticmethod
    def tables(result: dict[str, Any]) -> dict[str, Table]:
        made = {"needle": ("needle_scores", report.needle_table), "keys": ("several_keys", report.keys_table)}
        return {stem: make(result) for task, (stem, make) in made.items() if task in result["summary"]}
