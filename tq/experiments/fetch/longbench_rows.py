"""Picking the recorded short rows out of LongBench's own files.

The rows' texts have terms of their own, so longbench_rows.json holds only a hash of each. It maps a file's
name to its rows in order, each under the number that its id ends in.
"""

import hashlib
import json
import unicodedata
from importlib.resources import files
from pathlib import Path
from typing import Any

from tq.experiments.fetch.conversions import member

HASHES: dict[str, dict[str, str]] = json.loads(
    files(__package__).joinpath("longbench_rows.json").read_text(encoding="utf-8")
)


def content_hash(row: dict[str, Any]) -> str:
    """A hash of a row's question and context that ignores white space and how accents are encoded."""
    texts = ["".join(_composed(row[field]).split()) for field in ("input", "context")]
    return hashlib.sha256("\n".join(texts).encode()).hexdigest()


def select(name: str, archive: Path) -> bytes:
    """The listed rows of data/NAME.jsonl in the benchmark's data.zip, written as the records read them."""
    official: dict[str, dict[str, Any]] = {}
    for row in map(json.loads, member(f"data/{name}.jsonl", archive).splitlines()):
        official.setdefault(content_hash(row), row)
    if missing := [number for number, wanted in HASHES[name].items() if wanted not in official]:
        raise ValueError(
            f"LongBench's {name}.jsonl lacks {len(missing)} of the {len(HASHES[name])} recorded rows (the "
            f"first is number {missing[0]}), so that run cannot be repeated. Give --data rows of your own, "
            "or run --scale paper"
        )
    lines = []
    for number, wanted in HASHES[name].items():
        row = official[wanted]
        recorded = {
            "input": _composed(row["input"]),
            "context": _composed(row["context"]),
            "answers": row["answers"],
            "length": row["length"],
            "dataset": name,
            "language": "en",
            "all_classes": None,
            "_id": f"rebuilt-{name}-{number}",
        }
        lines.append(json.dumps(recorded, ensure_ascii=False) + "\n")
    return "".join(lines).encode()


def _composed(text: str) -> str:
    """The recorded prompts are in Unicode's composed form, and the official ones need not be."""
    return unicodedata.normalize("NFC", text)
