"""The paper's Table 1: LongBench-E, with greedy replies scored from 0 to 100 as the paper's script does.

An example is one row, answered through every method's cache. The paper's scale uses no chat template, as its
authors' script does. Without one a small model often replies with nothing, so the other scales follow
the benchmark's own script, which uses one except for few-shot and code tasks.
"""

from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from matplotlib.figure import Figure

from tq.experiments import paper
from tq.experiments.data import longbench as data
from tq.experiments.data.longbench_tasks import EVERY_TASK, OWN, TASKS, first_line, paper_answer, score
from tq.experiments.experiment import optional
from tq.experiments.harness.cards import Card
from tq.experiments.harness.evidence import CONTROL, objection
from tq.experiments.harness.models import load_model
from tq.experiments.harness.on_prompts import CHAT_SETTINGS, OnPrompts, Record, measured
from tq.experiments.harness.reads import codes_read
from tq.experiments.harness.settings import Settings
from tq.experiments.harness.statistics import mean_interval, paired_interval
from tq.experiments.harness.table import Table
from tq.experiments.longbench import report
from tq.experiments.methods import FULL, make_cache
from tq.experiments.on_model import try_methods
from tq.experiments.prompts.side_by_side import SideBySide


class Limits(NamedTuple):
    """What a scale cuts. None leaves the benchmark's own limit, or for prompts the model's."""

    prompt_tokens: int | None = None
    answer_tokens: int | None = None
    summary_tokens: int | None = None
    answer_rows: int | None = None  # Each task's first rows are taken.
    summary_rows: int | None = None


LIMITS = {
    "smoke": Limits(512, 8, 8, 2, 1),
    "small": Limits(summary_tokens=64, summary_rows=8),
    "paper": Limits(),
}
PROTOCOL_1_LIMITS = {"small": Limits(1024, 20, 40, None, 4)}


class LongBench(OnPrompts):
    """Long-context tasks."""

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        if unknown := [task for task in settings.tasks or () if task not in EVERY_TASK]:
            raise ValueError(f"there is no task {unknown[0]!r}: --tasks takes {', '.join(EVERY_TASK)}")
        self.limits = (LIMITS | PROTOCOL_1_LIMITS if settings.protocol == 1 else LIMITS)[settings.sizes]
        if settings.rows:
            self.limits = self.limits._replace(answer_rows=settings.rows, summary_rows=settings.rows)
        if settings.lengths:
            if len(settings.lengths) > 1:
                raise ValueError("longbench takes one number for --lengths: the tokens of the longest prompt")
            self.limits = self.limits._replace(prompt_tokens=settings.lengths[0])

    @staticmethod
    def defaults(scale: str) -> dict[str, Any]:
        return OnPrompts.shared_defaults(scale, list(paper.TABLE_1)) | {"tasks": None}

    @staticmethod
    def on_card(card: Card) -> dict[str, Any]:
        return {"model": card.model, "lengths": [card.longest], "rows": card.rows}

    def needs(self) -> str:
        return (
            "a GPU of 48 GB or more, and days on one: 3,668 long prompts, each through every method. "
            "It downloads 16 GB of gated weights and, unless --data holds them, LongBench's data.zip "
            "from the Hugging Face Hub and its prompt templates from GitHub."
        )

    @cached_property
    def files(self) -> list[Path]:
        return data.row_files(self.settings.sizes, self.settings.data)

    @cached_property
    def rows(self) -> data.Rows:
        rows = data.read_rows(self.files) if self.files else data.sample_rows()
        if absent := [task for task in self.settings.tasks or () if task not in rows]:
            raise ValueError(f"these data have no rows of {absent[0]}: --tasks can take {', '.join(rows)}")
        rows = {task: rows[task] for task in self.settings.tasks or rows}
        for package, tasks in (
            ("rouge", {"gov_report", "multi_news", "samsum"}),
            ("rapidfuzz", {"lcc", "repobench-p"}),
        ):
            if tasks & rows.keys():
                optional(package)  # A missing package is reported now, not after hours on other tasks.
        limits = self.limits
        return {
            task: rows[task][: limits.summary_rows if _is_summary(task) else limits.answer_rows]
            for task in EVERY_TASK
            if task in rows
        }

    def inputs(self) -> list[Path]:
        return self.files + ([data.template_file(self.settings.data)] if self.rows.keys() - {OWN} else [])

    @cached_property
    def templates(self) -> dict[str, str]:
        tasks = [task for task in self.rows if task != OWN]
        return {OWN: data.OWN_TEMPLATE} | (data.read_templates(self.inputs()[-1], tasks) if tasks else {})

    @cached_property
    def loaded(self) -> tuple[Any, Any]:
        return load_model(self.settings.model, self.settings.device, self.settings.torch_dtype)

    def prepare(self) -> None:
        self.check_memory()
        model = self.loaded[0]
        try_methods(model, self.methods[1:], partial(make_cache, model))

    def tokens_of(self, example: str) -> int:
        task, index = example.split("/")
        row = self.rows[task][int(index)]
        # Prose takes about four characters a token and code about three. The template and reply add some.
        tokens = (len(row["context"]) + len(row["input"])) // 3 + 256
        return min(tokens, self.limits.prompt_tokens or tokens)

    def examples(self) -> list[str]:
        examples = [f"{task}/{index}" for task, rows in self.rows.items() for index in range(len(rows))]
        return sorted(examples, key=self.tokens_of)  # A run that is cut short then keeps the most.

    def answer(self, example: str, methods: list[str], plain_tokens: list[int] | None) -> Record:
        task, index = example.split("/")
        row, limits, (model, tokenizer) = self.rows[task][int(index)], self.limits, self.loaded
        new = limits.summary_tokens if _is_summary(task) else limits.answer_tokens
        new = new or EVERY_TASK[task].new_tokens
        room = model.config.get_text_config().max_position_embeddings - new
        room = min(limits.prompt_tokens or room, room)
        chat = self.settings.scale != "paper" and EVERY_TASK[task].category not in ("Few-shot", "Code")
        is_first_protocol = self.settings.protocol == 1
        chat_settings = "" if is_first_protocol else CHAT_SETTINGS
        prompt = data.prompt_ids(tokenizer, self.templates[task], row, room, chat, chat_settings)
        run = SideBySide(model, methods, prompt, self.rotation_seed(example))

        def scored(ids: list[int]) -> str:
            text = tokenizer.decode(ids, skip_special_tokens=True)
            return first_line(text) if is_first_protocol else paper_answer(text)

        def is_complete(ids: list[int]) -> bool:
            """Whether no further token could change the part that is scored."""
            text = tokenizer.decode(ids, skip_special_tokens=True)
            if is_first_protocol:
                return "\n" in text.lstrip("\n")
            return "\n" in text.lstrip() or "  " in text.lstrip()

        lines = {name: scored(ids) for name, ids in run.generate(new, is_complete, plain_tokens).items()}
        scores = {
            name: 100 * score(task, line, row["answers"], row["all_classes"]) for name, line in lines.items()
        }
        facts = {"tokens": len(prompt), "at_limit": len(prompt) == room}
        return facts | {"reply": lines, "score": scores} | measured(run)

    def summarise(self, computed: dict[str, Any]) -> dict[str, Any]:
        order = [(task, index) for task, rows in self.rows.items() for index in range(len(rows))]
        records, tasks = [computed[f"{task}/{i}"] for task, i in order], np.array([task for task, _ in order])
        columns = {
            category: [task for task in self.rows if EVERY_TASK[task].category == category]
            for category in dict.fromkeys(EVERY_TASK[task].category for task in self.rows)
        } | {"Average": list(self.rows)}
        read, methods = codes_read(records, self.methods), dict[str, Any]()
        scores = {name: np.array([record["score"][name] for record in records]) for name in self.methods}
        for name in self.methods:
            methods[name] = {
                "bits": np.mean([record["bits"][name] for record in records]),
                "codes_read": read[name],
                "same_reply": np.mean([record["reply"][name] == record["reply"][FULL] for record in records]),
                "first_token_kl": np.mean([record["kl"][name] for record in records]),
                "columns": {
                    column: _column(scores[name], scores[FULL], tasks, members)
                    for column, members in columns.items()
                },
                "scores": {task: scores[name][tasks == task].round(2) for task in self.rows},
            }
            if self.has_controls:
                kl = np.array([record["answer_kl"][name] for record in records])
                methods[name]["answer_kl"] = mean_interval(kl)
                methods[name]["answer_kls"] = {task: kl[tasks == task].round(6) for task in self.rows}
        summary = {
            "limits": self.limits._asdict(),
            "rows": {task: len(rows) for task, rows in self.rows.items()},
            "not_run": [task for task in TASKS if task not in self.rows],
            "mean_tokens": np.mean([record["tokens"] for record in records]),
        }
        if self.has_controls:
            plain, control = (methods[name]["columns"]["Average"] for name in (FULL, CONTROL))
            summary["cut_prompts"] = sum(record["at_limit"] for record in records)
            summary["not_evidence"] = objection(plain["score"] >= report.PASS, control["change"])
        return summary | {"methods": methods}

    @staticmethod
    def figures(result: dict[str, Any]) -> dict[str, Figure]:
        return {"longbench_changes": report.changes(result)}

    @staticmethod
    def tables(result: dict[str, Any]) -> dict[str, Table]:
        return {
            "table1": report.table1(result),
            "table1_quoted": report.quoted_table(),
            "longbench_changes": report.changes_table(result),
        }


def _is_summary(task: str) -> bool:
    return EVERY_TASK[task].category == "Summarization"


def _column(scores: np.ndarray, plain: np.ndarray, tasks: np.ndarray, members: list[str]) -> dict[str, Any]:
    """The mean over some tasks, each weighing the same however many rows it has, and its paired change."""
    chosen = np.isin(tasks, members)
    _, task, rows = np.unique(tasks[chosen], return_inverse=True, return_counts=True)
    weights = rows.mean() / rows[task]
    scores, plain = weights * scores[chosen], weights * plain[chosen]
    return {"score": scores.mean(), "change": paired_interval(scores, plain)}
