"""The paper's Table 1: LongBench-E, with greedy replies scored from 0 to 100 as the paper's script does.

The paper's scale uses no chat template, as that script does. Without one a small model often replies with
nothing, so the other scales follow the benchmark's own script, which uses one except for few-shot and code.
The rows and the prompts' templates are not shipped, since their texts have terms of their own.
"""

import json
import re
import zipfile
from functools import cached_property, partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

from tq.experiments import paper
from tq.experiments.data.files import held_or_fetched, locate, read_jsonl, read_text
from tq.experiments.data.sample import sample_text
from tq.experiments.harness.models import Card
from tq.experiments.prompts import report
from tq.experiments.prompts.experiment import AVERAGE, Prompts, Question
from tq.experiments.prompts.longbench_tasks import EVERY_TASK, OWN, TASKS, score

PASS = 25  # If the plain cache averages less than this, the tasks test the model and not the caches.
Limits = tuple[int | None, int | None]  # A task's rows and a reply's tokens. None leaves the benchmark's own.
LIMITS: dict[str, Limits] = {"smoke": (2, 8), "small": (None, None), "paper": (None, None)}
SUMMARY_LIMITS = LIMITS | {"smoke": (1, 8), "small": (8, 64)}
Rows = dict[str, list[dict[str, Any]]]  # By task.
_FIELDS = {"input": str, "context": str, "answers": list, "all_classes": list | None, "dataset": str | None}
_SAMPLES = {
    "To which island does the ferry go?": "Harrow Island",
    "By how much did the tide gauge disagree with the others?": "about eleven centimetres",
}


class LongBench(Prompts):
    """Questions, summaries and code, each on a long text."""

    class Example(NamedTuple):
        task: str
        row: int

    tasks, compared = tuple(EVERY_TASK), tuple(paper.TABLE_1)
    needs = (
        "a GPU of 48 GB or more, and days on one: 3,668 long prompts, each through every method. It "
        "downloads 16 GB of gated weights and, unless --data holds them, LongBench's rows and templates."
    )
    figure_makers = {"longbench_changes": report.changes_plot}
    table_makers = {
        "table1": partial(report.scores_table, quoted=True),
        "longbench_changes": report.changes_table,
    }

    @classmethod
    def on_card(cls, card: Card) -> dict[str, Any]:
        return {"model": card.model, "lengths": [card.longest], "rows": card.rows}

    def check(self) -> None:
        super().check()
        if len(self.settings.lengths or ()) > 1:
            raise ValueError("longbench takes one number for --lengths: the tokens of the longest prompt")

    def _limits(self, task: str) -> Limits:
        limits = SUMMARY_LIMITS if EVERY_TASK[task].category == "Summarization" else LIMITS
        return limits[self.settings.sizes]

    def _room(self, most: int) -> int:
        """The tokens that a prompt may keep, if the model has room for `most`."""
        return min(most, *self.settings.lengths or [512 if self.settings.scale == "smoke" else most])

    @cached_property
    def rows(self) -> Rows:
        rows = read_rows(row_files(self.settings.sizes, self.settings.data))
        tasks = self.settings.tasks or rows
        if absent := [task for task in tasks if task not in rows]:
            raise ValueError(f"these data have no rows of {absent[0]}: --tasks can take {', '.join(rows)}")
        return {task: rows[task][: self.settings.rows or self._limits(task)[0]] for task in tasks}

    def inputs(self) -> list[Path]:
        files = row_files(self.settings.sizes, self.settings.data)
        return files + ([template_file(self.settings.data)] if self.rows.keys() - {OWN} else [])

    @cached_property
    def templates(self) -> dict[str, str]:
        return {task: template(self.settings.data, task) for task in self.rows}

    def prepare(self) -> None:
        for task in self.templates:
            score(task, "a reply", ["an answer"])  # A missing package is reported now, and not hours later.
        super().prepare()

    def tokens(self, example: Example) -> int:
        row = self.rows[example.task][example.row]
        # Prose takes about four characters a token and code about three. The template and reply add some.
        tokens = (len(row["context"]) + len(row["input"])) // 3 + 256
        return self._room(min(tokens, self.footprint and self.footprint.context or tokens))

    def examples(self) -> list[Example]:
        examples = [self.Example(task, row) for task, rows in self.rows.items() for row in range(len(rows))]
        return sorted(examples, key=self.tokens)  # A run that is cut short then keeps the most.

    def question(self, example: Example) -> Question:
        model, tokenizer = self.loaded
        task, row = example.task, self.rows[example.task][example.row]
        text = re.sub(r"\{(context|input)\}", lambda match: row[match[1]], self.templates[task])
        is_chat = self.settings.scale != "paper" and EVERY_TASK[task].category not in ("Few-shot", "Code")
        if is_chat := is_chat and bool(tokenizer.chat_template):
            turns = [{"role": "user", "content": text}]
            text = tokenizer.apply_chat_template(turns, tokenize=False, add_generation_prompt=True)
        ids = tokenizer(text, add_special_tokens=not is_chat, verbose=False)["input_ids"]
        limit = self._limits(task)[1] or EVERY_TASK[task].new_tokens
        room = self._room(model.config.get_text_config().max_position_embeddings - limit)
        return Question(
            ids[: room // 2] + ids[room // 2 - room :] if len(ids) > room else ids,  # It loses its middle.
            lambda reply: 100 * score(task, self.text(reply), row["answers"], row["all_classes"]),
            limit,
            lambda reply: bool(re.search("\n|  ", Prompts.text(self, reply).lstrip())),
            is_cut=len(ids) > room,
        )

    def text(self, reply: list[int]) -> str:
        """What the paper's script scores: the stripped reply, up to its first line break or double space."""
        return re.split("\n|  ", super().text(reply).strip())[0]

    def parts(self, example: Example) -> dict[str, float]:
        return {EVERY_TASK[example.task].category: 0, AVERAGE: PASS}


def row_files(scale: str, data: Path | None) -> list[Path]:
    """The user's own file, or the recorded runs' short rows, or at the paper's scale the whole benchmark."""
    if data and data.is_file():
        return [data]
    if scale == "paper":
        return [held_or_fetched(data, "longbench/data.zip")]
    patterns = ("rebuilt/*.jsonl", "original/multi_news.jsonl") if data or scale != "smoke" else ()
    return [path for pattern in patterns for path in locate(data, f"longbench/{pattern}")]


class _Member(zipfile.Path):
    """A file in an archive, with as much of `pathlib.Path` as `read_jsonl` uses."""

    def stat(self) -> Any:
        return SimpleNamespace(st_size=self.root.getinfo(self.at).file_size)


def read_rows(files: list[Path]) -> Rows:
    """The rows of JSON Lines files, or of LongBench-E in data.zip, or else two on the book's own text.

    A row's task is its `dataset` field, with or without "_e". A row without one is a plain question.
    """
    if not files:
        sample = {"context": "\n\n".join(sample_text().split("\n\n")[:3]), "all_classes": None}
        return {OWN: [sample | {"input": question, "answers": [x]} for question, x in _SAMPLES.items()]}
    rows: Rows = {}
    try:
        for path in files:
            if path.suffix.lower() != ".zip":
                _add(rows, path, OWN)
                continue
            with zipfile.ZipFile(path) as archive:
                for task in TASKS:
                    _add(rows, _Member(archive, f"data/{task}_e.jsonl"), task)
    except (zipfile.BadZipFile, KeyError) as error:
        raise ValueError(f"{path} is not the whole of LongBench's data.zip: {error}") from None
    return rows


def _add(rows: Rows, path: Any, default: str) -> None:
    for line, row in read_jsonl(path, _FIELDS).items():
        where, task = f"{path}, line {line}", (row["dataset"] or default).removesuffix("_e")
        if task not in EVERY_TASK:
            raise ValueError(f"{where}: 'dataset' must be left out or be one of {', '.join(TASKS)}")
        for field in ("answers", "all_classes")[: 1 + (task == "trec")]:
            if not row[field] or not all(isinstance(text, str) for text in row[field]):
                raise ValueError(f"{where}: {field!r} must be a list of one or more strings")
        rows.setdefault(task, []).append(row)


def template_file(data: Path | None) -> Path:
    """The templates: beside the user's file, or in the data folder, or else the cache's."""
    if data and data.is_file() and (beside := data.with_name("dataset2prompt.json")).is_file():
        return beside
    return held_or_fetched(data, "longbench/config/dataset2prompt.json")


def template(data: Path | None, task: str) -> str:
    """A task's prompt, with places for a row's `{context}` and `{input}`."""
    if task == OWN:
        return "{context}\n\nAnswer in a few words.\nQuestion: {input}\nAnswer:"
    try:
        found = json.loads(read_text(path := template_file(data)))
    except json.JSONDecodeError as error:
        raise ValueError(f"{path}, line {error.lineno}: not JSON ({error.msg})") from None
    if not isinstance(found, dict) or not isinstance(text := found.get(task), str) or "{context}" not in text:
        raise ValueError(f"{path} has no template with a {{context}} for {task}")
    return text
