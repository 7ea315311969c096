"""What a verdict may rest on: a recorded result, or a number that a chapter saved under a name."""

import json
from pathlib import Path
from typing import Any

from tq.course.scoreboard import METADATA_KEY
from tq.experiments.fetch.sources import digests
from tq.experiments.harness.result import combined

FORMAT = 1


class Missing(Exception):
    """The evidence has not been produced, so the row is "not run"."""


class Evidence:
    """One row's view of a checkout. It notes the command behind everything that the row reads."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self.commands: list[str] = []

    def record(self, name: str) -> dict[str, Any]:
        path = self.root / "book" / "results" / f"{name}.json"
        result = _read(path)
        if result.get("format") != FORMAT:
            raise ValueError(f"{path} has format {result.get('format')!r}, and the scoreboard reads {FORMAT}")
        self.commands.append(command_of(result))
        return result

    def methods(self, name: str, *wanted: str) -> list[dict[str, Any]]:
        """Some methods' entries in a record's summary."""
        return pick(self.record(name)["summary"]["methods"], *wanted)

    def by_model(self, *wanted: str) -> dict[str, list[dict[str, Any]]]:
        """The same from every quality record that has them, by model."""
        found = {}
        for path in sorted((self.root / "book" / "results").glob("quality*.json"), key=lambda x: x.stem):
            if set(wanted) <= _read(path)["summary"]["methods"].keys():
                result = self.record(path.stem)
                found[model_of(result)] = pick(result["summary"]["methods"], *wanted)
        if len(found) < 2:
            raise Missing(f"fewer than two models have a quality record with {' and '.join(wanted)}")
        return found

    def chapter(self, name: str, *wanted: str) -> list[float]:
        """Rest on a chapter, and return the `wanted` numbers that its cells gave to `for_scoreboard`."""
        path = f"notebooks/{name}.ipynb"
        outputs = [out for cell in _read(self.root / path)["cells"] for out in cell.get("outputs", [])]
        self.commands.append(f"pytest --nbval-lax --nbval-current-env {path}")
        saved: dict[str, float] = {}
        for output in outputs:
            for key, value in output.get("metadata", {}).get(METADATA_KEY, {}).items():
                if key in saved:
                    raise ValueError(f"{path} saves two results named {key!r}: rename one")
                saved[key] = value
        if absent := [key for key in wanted if key not in saved]:
            raise ValueError(
                f"{path} saves no result named {absent[0]!r} (it has {', '.join(saved) or 'none'}): call "
                f"for_scoreboard({absent[0]}=...) in a cell, then run the notebook and save it"
            )
        return [saved[key] for key in wanted]


def command_of(result: dict[str, Any]) -> str:
    """A record's command, without --data if the experiment would fetch the very same files by itself."""
    fetched = digests(result["experiment"], result["settings"]["scale"])
    same = result["data"] and result["data"]["sha256"] == combined(fetched)
    return result["command"].replace(" --data DATA", "") if same else result["command"]


def pick(methods: dict[str, Any], *wanted: str) -> list[Any]:
    if absent := [name for name in wanted if name not in methods]:
        raise Missing(f"the record leaves out `{absent[0]}`")
    return [methods[name] for name in wanted]


def model_of(result: dict[str, Any]) -> str:
    return result["settings"]["model"].rpartition("/")[2].removesuffix("-Instruct").replace("gpt2", "GPT-2")


def _read(path: Path) -> dict[str, Any]:
    if not path.is_file():
        raise Missing(f"there is no `{path.name}`")
    try:
        return json.loads(path.read_text(encoding="utf-8-sig"))
    except ValueError as error:
        raise ValueError(f"{path} is not JSON: {error}") from None
