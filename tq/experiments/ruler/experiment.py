"""RULER's synthetic tasks, with greedy replies scored from 0 to 100. The paper has no such experiment.

An example is one prompt, answered through every method's cache. Its scores are those that the harness gets
from `tq.experiments.lm_eval` with the chat template. It is cheaper in two ways: the prompt is computed once
for all methods, and a reply ends as soon as it holds every answer.
"""

from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from matplotlib.figure import Figure

from tq.experiments.data import ruler as data
from tq.experiments.data.files import locate, read_text
from tq.experiments.data.sample import sample_text
from tq.experiments.harness.cards import Card
from tq.experiments.harness.evidence import CONTROL, objection
from tq.experiments.harness.models import load_model
from tq.experiments.harness.on_prompts import CHAT_SETTINGS, OnPrompts, Record, measured
from tq.experiments.harness.reads import codes_read
from tq.experiments.harness.settings import Settings
from tq.experiments.harness.statistics import mean_interval, paired_interval, sign_test
from tq.experiments.harness.table import Table
from tq.experiments.methods import FULL, make_cache
from tq.experiments.on_model import try_methods
from tq.experiments.prompts.side_by_side import SideBySide
from tq.experiments.ruler import report

METHODS = ("paper-2.5", "paper-3.5", "kivi-2", "kivi-4")
PASS = 50  # If the plain cache averages less than this, the tasks test the model and not the caches.
# The harness leaves the chat template out of a length, and for one task the reply too.
SLACK = 192


class Size(NamedTuple):
    """Each task gets `rows` prompts at each length."""

    tasks: tuple[str, ...]
    lengths: tuple[int, ...]
    rows: int


SIZES = {
    "smoke": Size(("niah_single_2",), (1024,), 1),
    "small": Size(("niah_single_1", "niah_single_2", "niah_single_3", "niah_multikey_1"), (4000, 8000), 12),
    "paper": Size(data.TASKS, (4096, 8192, 16_384, 32_768, 65_536), 100),
}


class Ruler(OnPrompts):
    """Retrieval, tracing and counting in a long prompt."""

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        if unknown := [task for task in settings.tasks or () if task not in data.TASKS]:
            raise ValueError(f"there is no task {unknown[0]!r}: --tasks takes {', '.join(data.TASKS)}")
        size = SIZES[settings.sizes]
        self.tasks = [task for task in data.TASKS if task in (settings.tasks or size.tasks)]
        self.lengths, self.rows = settings.lengths or size.lengths, settings.rows or size.rows
        if self.lengths[0] < data.SHORTEST:
            raise ValueError(f"ruler takes --lengths from {data.SHORTEST}, not {self.lengths[0]}")
        self.may_change += ("lengths",)

    @staticmethod
    def defaults(scale: str) -> dict[str, Any]:
        defaults = OnPrompts.shared_defaults(scale, ("paper-3.5",) if scale == "smoke" else METHODS)
        del defaults["protocol"]
        return defaults | {"tasks": None}

    @staticmethod
    def on_card(card: Card) -> dict[str, Any]:
        lengths = [n for n in SIZES["paper"].lengths if n <= card.longest] or [card.longest]
        return {"model": card.model, "lengths": lengths, "rows": card.rows}

    def needs(self) -> str:
        return (
            "a GPU of 48 GB or more, and days on one: 5,500 long prompts, each through every method. It "
            "downloads 16 GB of gated weights, and three novels unless --data gives a text."
        )

    def inputs(self) -> list[Path]:
        # Whatever the tasks, so that a run keeps its checksum when it is given more of them.
        if self.settings.scale == "smoke" and not self.settings.data:
            return []
        return locate(self.settings.data, "books/*.txt")

    @cached_property
    def words(self) -> list[str]:
        return ("\n".join(map(read_text, self.inputs())) or sample_text()).split()

    @cached_property
    def loaded(self) -> tuple[Any, Any]:
        return load_model(self.settings.model, self.settings.device, self.settings.torch_dtype)

    def prepare(self) -> None:
        data.harness("common_utils")  # A missing package is reported before the model is fetched.
        longest = self.lengths[-1]
        if set(self.tasks) & set(data.ON_PROSE) and len(self.words) < longest:
            raise ValueError(
                f"the haystack has {len(self.words)} words, and --lengths {longest} needs as many"
            )
        limit = self.footprint and self.footprint.context
        if limit and longest + SLACK > limit:
            raise ValueError(f"the model reads {limit} tokens at most: give --lengths up to {limit - SLACK}")
        self.check_memory()
        model, tokenizer = self.loaded
        data.check_tokenizer(tokenizer)
        try_methods(model, self.methods[1:], partial(make_cache, model))

    def tokens_of(self, example: str) -> int:
        return int(example.split("/")[1])

    def examples(self) -> list[str]:
        # The shortest come first, and the tasks take turns, so that a run that is cut short keeps the most.
        return [f"{task}/{n}/{row}" for n in self.lengths for row in range(self.rows) for task in self.tasks]

    def document(self, example: str) -> data.Document:
        """The example's prompt and answers. Each hides its needles in another stretch of the prose."""
        task, length, rng = example.split("/")[0], self.tokens_of(example), self.rng(example)
        seed, prose = int(rng.integers(2**31)), list[str]()
        if task in data.ON_PROSE:  # A word takes at least a token, so this many are enough.
            start = rng.integers(len(self.words) - length + 1)
            prose = self.words[start : start + length]
        return data.document(task, length, self.loaded[1], seed, prose)

    def answer(self, example: str, methods: list[str], plain_tokens: list[int] | None) -> Record:
        (model, tokenizer), task, doc = self.loaded, example.split("/")[0], self.document(example)
        prompt = data.prompt_ids(task, doc, tokenizer, CHAT_SETTINGS)
        run = SideBySide(model, methods, prompt, self.rotation_seed(example))
        decode = partial(tokenizer.decode, skip_special_tokens=True)

        def is_complete(ids: list[int]) -> bool:
            """Whether no further token could change the score."""
            return ids[-1] == tokenizer.eos_token_id or data.score(doc, decode(ids)) == 100

        written = run.generate(data.reply_limit(task), is_complete, plain_tokens)
        replies = {name: decode(ids) for name, ids in written.items()}
        scores = {name: data.score(doc, reply) for name, reply in replies.items()}
        facts = {"tokens": len(prompt), "answers": doc["outputs"]}
        return facts | {"reply": replies, "score": scores} | measured(run)

    def summarise(self, computed: dict[str, Any]) -> dict[str, Any]:
        def records(lengths: tuple[int, ...]) -> dict[str, list[Record]]:
            return {
                task: [computed[f"{task}/{n}/{row}"] for n in lengths for row in range(self.rows)]
                for task in self.tasks
            }

        by_length = {str(n): self._compare(records((n,)), keep_scores=True) for n in self.lengths}
        sizes = {"tasks": self.tasks, "rows": self.rows}
        return sizes | self._compare(records(self.lengths), keep_scores=False) | {"lengths": by_length}

    def _compare(self, by_task: dict[str, list[Record]], keep_scores: bool) -> dict[str, Any]:
        """Every method against the plain cache. Each task has as many prompts, and so the same weight."""
        records = [record for task_records in by_task.values() for record in task_records]
        read, methods = codes_read(records, self.methods), dict[str, Any]()
        scores = {name: np.array([record["score"][name] for record in records]) for name in self.methods}
        for name in self.methods:
            methods[name] = {
                "bits": np.mean([record["bits"][name] for record in records]),
                "codes_read": read[name],
                "score": scores[name].mean(),
                "change": paired_interval(scores[name], scores[FULL]),
                "signs": sign_test(scores[name], scores[FULL]),
                "answer_kl": mean_interval([record["answer_kl"][name] for record in records]),
            }
            if keep_scores:
                rows = scores[name].round(2).reshape(len(by_task), -1)
                methods[name]["scores"] = dict(zip(by_task, rows, strict=True))
        return {
            "prompts": len(records),
            "mean_tokens": np.mean([record["tokens"] for record in records]),
            "not_evidence": objection(scores[FULL].mean() >= PASS, methods[CONTROL]["change"]),
            "methods": methods,
        }

    @staticmethod
    def figures(result: dict[str, Any]) -> dict[str, Figure]:
        return {"ruler_changes": report.changes(result)}

    @staticmethod
    def tables(result: dict[str, Any]) -> dict[str, Table]:
        by_length = {f"ruler_{n}": report.tasks_table(result, n) for n in result["summary"]["lengths"]}
        return {"ruler_changes": report.changes_table(result), **by_length}
