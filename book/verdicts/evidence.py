"""What a verdict may rest on: a recorded result, or a number that a chapter saved under a name."""

import json
import re
from pathlib import Path
from typing import Any

from tq.course.recorded import all_records
from tq.course.scoreboard import METADATA_KEY
from tq.experiments.fetch.sources import digests
from tq.experiments.harness.models import DEFAULT_MODEL
from tq.experiments.harness.origin import combined

PAPER_MODEL = "Llama-3.1-8B"
SCALES = ("paper", "gpu", "small")  # The strongest comes first. A `smoke` run is too small to be evidence.


class Missing(Exception):
    """The evidence has not been produced, so the row is "not run"."""


class Evidence:
    """One row's view of a checkout. It notes each record that the row reads, and the command behind it."""

    def __init__(self, root: Path, choice: int = 0) -> None:
        self.root, self.commands, self.records = root, list[str](), list[str]()
        # An experiment may have several records. This view reads one, and notes how many there were.
        self.choice, self.choices = choice, 1

    def ranked(self, experiment: str) -> dict[str, dict[str, Any]]:
        """An experiment's records by name, whatever their files are called, with the strongest first."""

        def rank(name: str) -> tuple[int, bool, bool, bool]:
            result = found[name]
            scale = SCALES.index(result["settings"]["scale"])
            return scale, model_of(result) != PAPER_MODEL, not result["hardware"]["gpu"], name != experiment

        found = {
            name: result
            for name, result in all_records(self.root / "book" / "results").items()
            if result["experiment"] == experiment and result["settings"]["scale"] in SCALES
            if not result["summary"].get("not_evidence")
        }
        return {name: found[name] for name in sorted(found, key=rank)}

    def record(self, experiment: str) -> dict[str, Any]:
        """This view's choice among an experiment's records."""
        results = [(name, x) for name, x in self.ranked(experiment).items() if not _compares_models(name, x)]
        if not results:
            raise Missing(f"there is no `{experiment}.json` above the `smoke` scale")
        self.choices = len(results)
        return self._noted(*results[self.choice])

    def _noted(self, name: str, result: dict[str, Any]) -> dict[str, Any]:
        self.records.append(name)
        self.commands.append(command_of(result))
        return result

    def methods(self, name: str, *wanted: str) -> list[dict[str, Any]]:
        """Some methods' entries in a record's summary."""
        return pick(self.record(name)["summary"]["methods"], *wanted)

    def by_model(self, *wanted: str) -> dict[str, list[dict[str, Any]]]:
        """The same from each model's strongest quality record that has them."""
        strongest: dict[str, tuple[str, dict[str, Any]]] = {}
        for name, result in self.ranked("quality").items():
            if set(wanted) <= result["summary"]["methods"].keys():
                strongest.setdefault(model_of(result), (name, result))
        found = {}
        for name, result in sorted(strongest.values()):
            found[model_of(result)] = pick(self._noted(name, result)["summary"]["methods"], *wanted)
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


def is_larger(result: dict[str, Any]) -> bool:
    """Whether a record was made on a GPU, or at a scale above `small`."""
    scale = result["settings"]["scale"]
    return scale in SCALES and (scale != "small" or bool(result["hardware"]["gpu"]))


def _compares_models(name: str, result: dict[str, Any]) -> bool:
    """A short quality run on another model counts only in the rows that read `by_model`."""
    is_extra = result["experiment"] == "quality" and name != "quality" and not is_larger(result)
    return is_extra and result["settings"]["model"] != DEFAULT_MODEL


def command_of(result: dict[str, Any]) -> str:
    """A record's command, without --data if the experiment would fetch the very same files by itself."""
    fetched = digests(result["experiment"], result["settings"]["scale"])
    same = result["data"] and result["data"]["sha256"] == combined(fetched)
    return result["command"].replace(" --data DATA", "") if same else result["command"]


def pick(methods: dict[str, Any], *wanted: str) -> list[Any]:
    if absent := [name for name in wanted if methods.get(name) is None]:
        raise Missing(f"the record leaves out `{absent[0]}`")
    return [methods[name] for name in wanted]


def model_of(result: dict[str, Any]) -> str:
    name = (result["settings"].get("model") or "").rpartition("/")[2]
    return name.removeprefix("Meta-").removesuffix("-Instruct").replace("gpt2", "GPT-2")


def billions(model: str) -> float | None:
    """A model's parameters in billions, if its name gives them so."""
    match = re.search(r"(\d+(?:\.\d+)?)B\b", model, re.IGNORECASE)
    return float(match[1]) if match else None


def _read(path: Path) -> dict[str, Any]:
    if not path.is_file():
        raise Missing(f"there is no `{path.name}`")
    try:
        return json.loads(path.read_text(encoding="utf-8-sig"))
    except ValueError as error:
        raise ValueError(f"{path} is not JSON: {error}") from None
