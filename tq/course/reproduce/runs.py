"""The runs that one choice has had, and which of them this machine goes on with.

At the `gpu` scale the card picks the model, the lengths and the precision, and a run's folder refuses a
change in any of them. So `began.json` keeps what the first card picked, and a later card is given the same.
A machine that cannot take a run over begins its own, in a folder beside it.
"""

import hashlib
import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from tq.experiments.experiment import find
from tq.experiments.harness.models import GIB, card_for, pick_dtype, total_memory
from tq.experiments.harness.origin import checksum, hardware
from tq.experiments.harness.own_methods import import_own, source_checksums
from tq.experiments.harness.settings import FLAGS, published
from tq.experiments.harness.store import read_json, write_atomically
from tq.experiments.runner import check_run, settings_for


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:8]


def folder_name(experiment: str, scale: str, flags: dict[str, Any]) -> str:
    """Where a choice's runs are. An edit to the reader's own module or data file makes it another choice."""
    data, methods = Path(flags.get("data", "")).expanduser(), flags.get("methods", ())
    for name in re.findall(r"[^\s/:]+:\w+", " ".join(methods)):
        import_own(name)  # Only a module that has been imported has a checksum.
    own = source_checksums(methods), checksum([data] if data.is_file() else [])
    return f"{experiment}-{scale}-{_digest([flags, own])}"


@dataclass
class Run:
    """A folder that the command writes to, and what it began with."""

    folder: Path
    experiment: str
    settings: dict[str, Any]
    hardware: dict[str, Any]
    memory: int  # The GiB of the card that it was sized for.
    examples: int | None = None  # How many there are in all, where the folder has no progress.json.

    @property
    def record(self) -> Path:
        return self.folder / f"{self.experiment}.json"

    @property
    def is_finished(self) -> bool:
        return self.record.exists() and "unfinished" not in read_json(self.record)

    @property
    def saved(self) -> list[Path]:
        return list(self.folder.glob("examples/*.json"))

    @property
    def progress(self) -> str:
        noted = read_json(path) if (path := self.folder / "progress.json").exists() else {}
        done, total = noted.get("finished", len(self.saved)), noted.get("examples", self.examples)
        count = f"{done:,} of {total:,}" if total else done or "no"
        return "finished" if self.is_finished else f"{count} examples saved"

    def flags(self, given: dict[str, Any]) -> dict[str, Any]:
        """Those that it began with, and the form's, whose paths are this session's."""
        return {flag: value for flag, value in self.settings.items() if flag in FLAGS} | given

    def begin(self) -> None:
        self.folder.mkdir(parents=True, exist_ok=True)
        facts = {key: value for key, value in vars(self).items() if key != "folder"}
        write_atomically(self.folder / "began.json", json.dumps({"format": 1, **facts}, indent=1).encode())


def held_runs(home: Path) -> list[Run]:
    """A choice's runs that have saved anything: the finished first, and then the furthest along."""
    runs = []
    for began in filter(_survived, sorted(home.glob("*/began.json"))):
        run = Run(began.parent, **{key: x for key, x in read_json(began).items() if key != "format"})
        if not (_survived(run.record) and run.is_finished):
            for path in (began.with_name("run.json"), began.with_name("progress.json"), *run.saved):
                _survived(path)
        runs += [run] if run.saved or run.is_finished else []
    return sorted(runs, key=lambda run: (not run.is_finished, -len(run.saved)))


def _survived(path: Path) -> bool:
    """A disconnect can cut Drive's upload short. Such a file is deleted, and the command makes it again."""
    try:
        return bool(json.loads(path.read_bytes()))
    except (FileNotFoundError, ValueError):
        path.unlink(missing_ok=True)
        return False


def new_run(home: Path, experiment: str, scale: str, given: dict[str, Any], held: list[Run]) -> Run:
    """The run that this machine would begin, in a folder that none of `held` has. Nothing is written."""
    settings = published(settings_for(experiment, scale, given))
    machine = hardware(device := settings.get("device", "cpu"))
    card = re.sub(r"[^a-z0-9]+", "-", (machine["gpu"] or "cpu").lower())
    folder = home / f"{card}-{_digest([settings, sorted(run.folder.name for run in held)])}"
    return Run(folder, experiment, settings, machine, card_for(device).memory if scale == "gpu" else 0)


def obstacle(held: Run, new: Run, given: dict[str, Any]) -> str | None:
    """Why the machine that would begin `new` cannot go on with `held`, or None if it can."""
    if find(held.experiment).timed and held.hardware != new.hardware:
        return "times from two machines cannot be mixed"
    if held.is_finished:
        return None
    if bool(held.hardware["gpu"]) != bool(new.hardware["gpu"]):
        return "it began on another kind of device"
    if held.hardware["gpu"] and held.flags(given) != new.flags(given):
        if total_memory(device := new.settings["device"]) < held.memory * GIB:
            return "it was sized for a card with more memory"
        if held.flags(given).get("dtype") == "bfloat16" and pick_dtype(device) != torch.bfloat16:
            return "it is in bfloat16, which this card only emulates"
    try:
        check_run(held.folder, held.experiment, held.settings["scale"], held.flags(given))
    except ValueError as error:  # Its first sentence is the reason, and the rest is for the command line.
        return str(error).replace(str(held.folder), "it").partition(". ")[0]
    return None
