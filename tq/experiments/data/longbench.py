"""Finding LongBench's rows and prompt templates. Neither is shipped: their texts have terms of their own."""

import json
import re
import zipfile
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from tq.experiments.data.files import held_or_fetched, locate, read_jsonl, read_text
from tq.experiments.data.longbench_tasks import OWN, TASKS
from tq.experiments.data.sample import sample_text

Rows = dict[str, list[dict[str, Any]]]  # by task

TEMPLATES = "dataset2prompt.json"
OWN_TEMPLATE = "{context}\n\nAnswer in a few words.\nQuestion: {input}\nAnswer:"
_FIELDS = {"input": str, "context": str, "answers": list, "all_classes": list | None, "dataset": str | None}


def row_files(scale: str, data: Path | None) -> list[Path]:
    """The user's own file, or the recorded runs' short rows, or at the paper's scale the whole benchmark."""
    if data and data.is_file():
        return [data]
    if scale == "paper":
        return [held_or_fetched(data, "longbench/data.zip")]
    if scale == "smoke" and not data:
        return []
    return locate(data, "longbench/rebuilt/*.jsonl") + locate(data, "longbench/original/multi_news.jsonl")


class _Member(zipfile.Path):
    """A file in an archive, with as much of `pathlib.Path` as `read_jsonl` uses."""

    def stat(self) -> Any:
        return SimpleNamespace(st_size=self.root.getinfo(self.at).file_size)


def read_rows(files: list[Path]) -> Rows:
    """The rows of JSON Lines files, or of the 13 LongBench-E files in the benchmark's data.zip.

    A row's task is its `dataset` field, with or without "_e". A row without one is a plain question.
    """
    rows: Rows = {}
    for path in files:
        if path.suffix.lower() != ".zip":
            _add(rows, path, OWN)
            continue
        try:
            with zipfile.ZipFile(path) as archive:
                for task in TASKS:
                    if not (member := _Member(archive, f"data/{task}_e.jsonl")).exists():
                        raise ValueError(f"{path} holds no data/{task}_e.jsonl, so it is not LongBench's")
                    _add(rows, member, task)
        except zipfile.BadZipFile as error:
            raise ValueError(f"{path} is not a whole zip file: {error}") from None
    return rows


def _add(rows: Rows, path: Any, default: str) -> None:
    for line, row in read_jsonl(path, _FIELDS).items():
        where, task = f"{path}, line {line}", (row["dataset"] or default).removesuffix("_e")
        if task not in (*TASKS, OWN):
            raise ValueError(f"{where}: 'dataset' must be left out or be one of {', '.join(TASKS)}")
        for field in ("answers", "all_classes")[: 1 + (task == "trec")]:
            if not row[field] or not all(isinstance(text, str) for text in row[field]):
                raise ValueError(f"{where}: {field!r} must be a list of one or more strings")
        rows.setdefault(task, []).append(row)


def sample_rows() -> Rows:
    """Two questions on the book's own text."""
    questions = {
        "To which island does the ferry go?": "Harrow Island",
        "By how much did the tide gauge disagree with the others?": "about eleven centimetres",
    }
    context = "\n\n".join(sample_text().split("\n\n")[:3])
    rows = [
        {"context": context, "input": q, "answers": [a], "all_classes": None} for q, a in questions.items()
    ]
    return {OWN: rows}


def template_file(data: Path | None) -> Path:
    """The templates: beside the user's file, or in the data folder, or else the cache's."""
    if data and data.is_file() and data.with_name(TEMPLATES).is_file():
        return data.with_name(TEMPLATES)
    return held_or_fetched(data, f"longbench/config/{TEMPLATES}")


def read_templates(path: Path, tasks: list[str]) -> dict[str, str]:
    """Those tasks' templates."""
    try:
        found = json.loads(read_text(path))
    except json.JSONDecodeError as error:
        raise ValueError(f"{path}, line {error.lineno}: not JSON ({error.msg})") from None
    for task in tasks:
        if (
            not isinstance(found, dict)
            or not isinstance(found.get(task), str)
            or "{context}" not in found[task]
        ):
            raise ValueError(f"{path} has no template with a {{context}} for {task}")
    return {task: found[task] for task in tasks}


def prompt_ids(
    tokenizer: Any,
    template: str,
    row: dict[str, Any],
    limit: int,
    chat: bool = False,
    chat_settings: str = "",
) -> list[int]:
    """The row's prompt, as a chat if asked and the model has one. Past `limit` tokens it loses its middle.

    `chat_settings` is Jinja text that goes before the model's chat template.
    """
    text = re.sub(r"\{(context|input)\}", lambda match: row[match[1]], template)
    if chat := chat and bool(tokenizer.chat_template):
        turns = [{"role": "user", "content": text}]
        form = chat_settings + tokenizer.get_chat_template()
        text = tokenizer.apply_chat_template(
            turns, chat_template=form, tokenize=False, add_generation_prompt=True
        )
    ids = tokenizer(text, add_special_tokens=not chat, verbose=False)["input_ids"]
    return ids if len(ids) <= limit else ids[: limit // 2] + ids[limit // 2 - limit :]
