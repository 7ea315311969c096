"""The runs that one choice has had, and which of them this machine goes on with.

At the `gpu` scale the card picks the model, the lengths and the precision, and a run's folder refuses a
change in any of them. So `began.json` keeps what the first card picked, and a later card is given the same.
A card that cannot take them over gets a folder beside it, and so does other hardware in a timed experiment.
"""

import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from tq.course.reproduce.form import Choice, digest
from tq.experiments.experiment import find
from tq.experiments.harness.cards import card_for
from tq.experiments.harness.models import pick_dtype
from tq.experiments.harness.origin import hardware
from tq.experiments.harness.store import FORMAT, write_atomically
from tq.experiments.results import read_result

BEGAN = "began.json"


def _is_whole(path: Path) -> bool:
    """Drive uploads in the background, so a disconnect can leave a file empty or cut short."""
    try:
        json.loads(path.read_bytes())
    except (FileNotFoundError, ValueError):
        return False
    return True


@dataclass
class Run:
    """A folder that the command writes to, and what it began with."""

    folder: Path
    experiment: str
    settings: dict[str, Any]
    hardware: dict[str, Any]
    memory: int  # The first card's row of `CARDS`, in GiB.
    examples: int | None = None  # How many there are in all, once the command has said.

    @property
    def machine(self) -> str:
        return self.hardware["gpu"] or "a CPU"

    @property
    def record(self) -> Path:
        return self.folder / f"{self.experiment}.json"

    @property
    def is_finished(self) -> bool:
        return _is_whole(self.record)

    @property
    def saved(self) -> int:
        return len(list(self.folder.glob("examples/*.json")))

    @property
    def progress(self) -> str:
        if self.is_finished:
            return "finished"
        if not (saved := self.saved):
            return "no example is saved yet"
        return (
            f"{saved:,} of {self.examples:,} examples saved" if self.examples else f"{saved:,} examples saved"
        )

    def write(self) -> None:
        facts = {key: value for key, value in vars(self).items() if key != "folder"}
        self.folder.mkdir(parents=True, exist_ok=True)
        write_atomically(self.folder / BEGAN, json.dumps({"format": FORMAT, **facts}, indent=1).encode())

    def discard_damaged(self) -> None:
        """Delete the files of ours that did not arrive whole. The command then makes them again."""
        for path in (self.folder / "run.json", self.record, *self.folder.glob("examples/*.json")):
            if not _is_whole(path):
                path.unlink(missing_ok=True)


def held_runs(folder: Path) -> list[Run]:
    """A choice's runs that have saved anything: the finished first, and then the furthest along."""
    runs = []
    for path in filter(_is_whole, sorted(folder.glob(f"*/{BEGAN}"))):
        runs.append(Run(path.parent, **{k: v for k, v in read_result(path).items() if k != "format"}))
    runs = [run for run in runs if run.saved or run.is_finished]
    return sorted(runs, key=lambda run: (not run.is_finished, -run.saved / (run.examples or 1)))


def new_run(choice: Choice, folder: Path) -> Run:
    """The run that this machine would begin. Nothing is written."""
    settings, values = choice.here()
    machine = hardware(settings.device)
    card = re.sub(r"[^a-z0-9]+", "-", (machine["gpu"] or "cpu").lower())
    name = f"{card}-{digest([values, machine if find(choice.experiment).timed else None])}"
    memory = card_for(settings.device).memory if machine["gpu"] else 0
    return Run(folder / name, choice.experiment, values, machine, memory)


def obstacle(held: Run, new: Run, choice: Choice) -> str | None:
    """Why the machine that would begin `new` cannot go on with `held`, or None if it can."""
    if find(held.experiment).timed and held.hardware != new.hardware:
        return "times from two machines cannot be mixed"
    if held.is_finished or held.settings == new.settings:
        return None
    if not (held.hardware["gpu"] and new.hardware["gpu"]):
        return "it began on another kind of device"
    if new.memory < held.memory:
        return "it was sized for a card with more memory"
    if held.settings.get("dtype") == "bfloat16" and pick_dtype(new.settings["device"]) != torch.bfloat16:
        return "it is in bfloat16, which this card only emulates"
    return None if choice.here(held.settings)[1] == held.settings else "this card would change its settings"
