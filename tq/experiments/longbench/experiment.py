"""The paper's Table 1: LongBench-E, with greedy replies of which the first line is scored, from 0 to 100.

An example is one row, answered through every method's cache. The paper's scale uses no chat template, as its
authors' script does. Without one the small model often replies with nothing, so the smaller scales follow
the benchmark's own script, which uses one except for few-shot and code tasks.
"""

from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from matplotlib.figure import Figure

from tq.experiments import paper
from tq.experiments.data import longbench as data
from tq.experiments.data.longbench_tasks import EVERY_TASK, OWN, TASKS, first_line, score
from tq.experiments.experiment import Experiment, optional
from tq.experiments.harness.dry_run import prepare_model
from tq.experiments.harness.models import DEFAULT_MODEL, load_model
from tq.experiments.harness.settings import Settings
from tq.experiments.harness.side_by_side import SideBySide, codes_read
from tq.experiments.harness.statistics import paired_interval
from tq.experiments.harness.table import Table
from tq.experiments.longbench import report
from tq.experiments.methods import FULL, check_methods, make_cache


class Limits(NamedTuple):
    """What a scale cuts. None leaves the benchmark's own limit, or for prompts the model's."""

    prompt_tokens: int | None = None
    answer_tokens: int | None = None
    summary_tokens: int | None = None
    answer_rows: int | None = None  # Each task's first rows are taken.
    summary_rows: int | None = None


LIMITS = {"smoke": Limits(512, 8, 8, 2, 1), "small": Limits(1024, 20, 40, None, 4), "paper": Limits()}


class LongBench(Experiment):
    """Long-context tasks. The plain cache is always run, since every score is compared with it."""

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        check_methods(settings.methods)
        self.methods = list(dict.fromkeys((FULL, *settings.methods)))
        self.limits = LIMITS[settings.scale]

    @staticmethod
    def defaults(scale: str) -> dict[str, Any]:
        return {
            "model": "meta-llama/Llama-3.1-8B-Instruct" if scale == "paper" else DEFAULT_MODEL,
            "methods": (*paper.TABLE_1, *(("book-2", "book-3", "book-4") if scale == "small" else ())),
            "data": None,
            "seed": 0,
            "device": None,
            "dtype": "bfloat16" if scale == "small" else None,
        }

    def needs(self) -> str:
        return (
            "a GPU of 48 GB or more, and days on one: 3,668 long prompts, with every method's cache held at "
            "once. It downloads 16 GB of gated weights and, unless --data holds them, LongBench's data.zip "
            "from the Hugging Face Hub and its prompt templates from GitHub."
        )

    @cached_property
    def files(self) -> list[Path]:
        return data.row_files(self.settings.scale, self.settings.data)

    @cached_property
    def rows(self) -> data.Rows:
        rows = data.read_rows(self.files) if self.files else data.sample_rows()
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
        model = self.loaded[0]
        prepare_model(model, self.methods[1:], partial(make_cache, model))

    def examples(self) -> list[str]:
        return [f"{task}/{index}" for task, rows in self.rows.items() for index in range(len(rows))]

    def compute(self, example: str) -> dict[str, Any]:
        task, index = example.split("/")
        row, template, limits = self.rows[task][int(index)], self.templates[task], self.limits
        model, tokenizer = self.loaded
        new = (limits.summary_tokens if _is_summary(task) else limits.answer_tokens) or EVERY_TASK[
            task
        ].new_tokens
        room = model.config.get_text_config().max_position_embeddings - new
        chat = self.settings.scale != "paper" and EVERY_TASK[task].category not in ("Few-shot", "Code")
        prompt = data.prompt_ids(tokenizer, template, row, min(limits.prompt_tokens or room, room), chat)
        run = SideBySide(model, self.methods, prompt, int(self.rng("rotation", example).integers(2**31)))

        def text(ids: list[int]) -> str:
            return tokenizer.decode(ids, skip_special_tokens=True)

        replies = run.generate(new, lambda ids: "\n" in text(ids).lstrip("\n"))
        lines = {name: first_line(text(ids)) for name, ids in replies.items()}
        scores = {
            name: 100 * score(task, line, row["answers"], row["all_classes"]) for name, line in lines.items()
        }
        return {
            "tokens": len(prompt),
            "reply": lines,
            "score": scores,
            "bits": run.bits,
            "kl": run.kl,
            "read": run.read,
        }

    def summarise(self, computed: dict[str, Any]) -> dict[str, Any]:
        records, tasks = list(computed.values()), np.array([example.split("/")[0] for example in computed])
        columns = {
            category: [task for task in self.rows if EVERY_TASK[task].category == category]
            for category in dict.fromkeys(EVERY_TASK[task].category for task in self.rows)
        } | {"Average": list(self.rows)}
        read, methods = codes_read(records), {}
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
        return {
            "limits": self.limits._asdict(),
            "rows": {task: len(rows) for task, rows in self.rows.items()},
            "not_run": [task for task in TASKS if task not in self.rows],
            "mean_tokens": np.mean([record["tokens"] for record in records]),
            "methods": methods,
        }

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
