"""Finding LongBench's rows and prompt templates. Neither is shipped: their texts have terms of their own."""

import json
import zipfile
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from tq.experiments.data.files import held_or_fetched, locate, read_jsonl, read_text
from tq.experiments.data.sample import sample_text
from tq.experiments.prompts.longbench_tasks import EVERY_TASK, OWN, TASKS

Rows = dict[str, list[dict[str, Any]]]  # By task.
_FIELDS = {"input": str, "context": str, "answers": list, "all_classes": list | None, "dataset": str | None}
_SAMPLES = {
    "To which island does the ferry go?": "Harrow Island",
    "By how much did the tide gauge disagree with the others?": "about eleven centimetres",
}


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
