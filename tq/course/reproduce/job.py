"""The notebook's steps: say what a choice needs, run it, compare its result, and keep it."""

import os
import shlex
import subprocess
import sys
import time
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NoReturn

from IPython.display import Pretty, display

from tq.course.reproduce import items, needs
from tq.course.reproduce.runs import folder_name, held_runs, new_run, obstacle
from tq.experiments.__main__ import parser
from tq.experiments.experiment import find
from tq.experiments.harness.models import pick_device
from tq.experiments.harness.settings import SCALES, Settings, command
from tq.experiments.harness.table import Table
from tq.experiments.results import read_result
from tq.experiments.runner import open_run, settings_for

DRIVE = Path("/content/drive")  # On Colab it is the only disk that outlives the session.
NO_GPU = "There is no GPU now. On Colab, choose Runtime → Change runtime type, and then Run all."
TIMES = {"smoke": "A minute", "small": "Under an hour on two cores, but hours for Figure 4 and Table 1"}


def _refuse(message: str) -> NoReturn:
    raise ValueError(f"the form cannot be used: {message}")


def read_flags(item: items.Item, model: str, methods: str, flags: str) -> dict[str, Any]:
    """The flags that were given, read by the command's own parser. No shell sees them."""
    fields = [f"--{flag}={x.strip()}" for flag, x in (("model", model), ("methods", methods)) if x.strip()]
    reader = parser()
    reader.error = _refuse  # type: ignore[method-assign]  # It would end the cell with SystemExit.
    given = vars(reader.parse_args([item.experiment, *shlex.split(f"{item.flags} {flags}"), *fields]))
    if given["scale"] or given["out"] or given["traceback"]:
        _refuse("leave out --traceback, and --scale and --out, which have fields of their own")
    # These values name a folder on readers' Drives, so their spelling must stay as it is.
    given["methods"] = " ".join(given["methods"] or ()).replace(",", " ").split()
    return {flag: int(x) if str(x).isdecimal() else x for flag, x in given.items() if x and flag != "name"}


class Job:
    """One figure or table. `folder` is on Drive on Colab, under `runs/` elsewhere, and temporary if empty."""

    def __init__(
        self,
        item: str,
        scale: str = "auto",
        model: str = "",
        methods: str = "",
        flags: str = "",
        folder: str = "",
    ) -> None:
        if item not in items.ITEMS or scale not in ("auto", *SCALES):
            _refuse(f"the items are {', '.join(items.ITEMS)}, and the scales auto, {', '.join(SCALES)}")
        self.item, self.folder, name = item, Path(folder.strip()), items.ITEMS[item].experiment
        if self.folder.is_absolute() or ".." in self.folder.parts:
            _refuse(f"the folder must be a name such as turboquant or course/week3, not {folder!r}")
        self.given = given = read_flags(items.ITEMS[item], model, methods, flags)
        self._temporary, self.is_kept = TemporaryDirectory(), bool(self.folder.parts)
        self.on_colab, has_gpu = "google.colab" in sys.modules, pick_device() == "cuda"
        if item == items.GPU_CHECK:
            scale = "gpu"
        elif scale == "auto":  # A session that was refused a GPU still reports on a run that had one.
            wants_gpu = has_gpu or held_runs(self._root() / folder_name(name, "gpu", given))
            scale = os.environ.get("TQ_AUTO_SCALE") or ("gpu" if wants_gpu else "smoke")
        self.is_kept &= scale != "smoke" or self.on_colab  # So each build of the book computes it anew.
        self.scale, self.can_run = scale, has_gpu or scale != "gpu"
        held = held_runs(home := self._root() / folder_name(name, scale, given))
        if not (self.can_run or held):
            _refuse(f"{item} at the gpu scale needs a GPU. {NO_GPU}")
        new = new_run(home, name, scale, given, held) if self.can_run else held[0]
        self.held = [(run, obstacle(run, new, given) if self.can_run else None) for run in held]
        possible = [run for run, reason in self.held if not reason]
        self.current = max(possible, key=lambda run: (run.memory, run.settings == new.settings), default=new)

    def _root(self) -> Path:
        """Every step calls this first, since `keep` unmounts Drive. Mounting it asks for permission."""
        if not self.is_kept:
            return Path(self._temporary.name)
        if self.on_colab and not (DRIVE / "MyDrive").is_dir():
            import_module("google.colab.drive").mount(str(DRIVE))
        return (DRIVE / "MyDrive" if self.on_colab else Path("runs")) / self.folder

    def _place(self, path: Path) -> str:
        return str(path).removeprefix(f"{DRIVE}/") if self.is_kept else "A temporary one"

    def _settings(self) -> Settings:
        return Settings(**settings_for(self.current.experiment, self.scale, self.current.flags(self.given)))

    def _command(self) -> str:
        return command(self.current.experiment, self.current.settings | self.given)

    def _status(self) -> str:
        advice = "" if self.current.is_finished else " Run all goes on." if self.can_run else f" {NO_GPU}"
        return f"This run: {self.current.progress}.{advice}"

    def plan(self) -> Table:
        """What will be run, downloaded and installed, for how long, and what earlier sessions have left."""
        self._root()
        name, rows = self.current.experiment, [["Folder", self._place(self.current.folder)]]
        for run, reason in self.held:
            began = f"Begun on {run.hardware['gpu'] or 'a CPU'}: {run.progress}."
            why = f" It is left as it is: {reason}." if reason else ""
            rows.append(["So far" if run is self.current else "Another run", began + why])
        if self.can_run and not self.current.is_finished:
            with suppress(ImportError):  # A package that is missing now is installed before the run.
                find(name)(settings := self._settings()).check()
            estimates = {
                "gpu": f"{items.ITEMS[self.item].time} on a T4",
                "paper": f"Hours. {find(name).needs}",
            }
            rows += [
                ["Data to download", needs.data(name, settings)],
                ["Model to download", needs.model(name, settings)],
                ["Packages to install", ", ".join(needs.missing(name, settings)) or "None"],
                ["Estimated time", (TIMES | estimates)[self.scale]],
            ]
        print(self._command())  # In a table, the site would set each flag's two hyphens as a dash.
        return Table([self.item, f"At the {self.scale} scale"], rows)

    def run(self) -> None:
        """Compute what is missing, under one line of progress. An interrupt loses one example at most."""
        self._root()
        self._line = display(Pretty("Starting."), display_id=True)
        try:
            if self.can_run and not self.current.is_finished:
                self.current.begin()  # If Drive refuses a write, that shows before any download.
                if packages := needs.missing(self.current.experiment, self._settings()):
                    self._line.update(Pretty(f"Installing {', '.join(packages)}."))
                    needs.install(packages)
                self._follow([sys.executable, *shlex.split(self._command())[1:-1], str(self.current.folder)])
        except KeyboardInterrupt:
            pass
        finally:
            self._line.update(Pretty(self._status()))

    def _follow(self, words: list[str]) -> None:
        """As a process of its own, the command sees new packages at once, and gives the GPU's memory back."""
        with (log := Path(self._temporary.name, "log")).open("wb") as file:
            process, start = subprocess.Popen(words, stdout=file, stderr=file), time.monotonic()
        try:
            while True:
                status, lines = process.poll(), log.read_text(errors="replace").strip().splitlines() or [""]
                if status is not None:
                    break
                so_far = f"After {(time.monotonic() - start) / 60:.1f} minutes: {self.current.progress}."
                self._line.update(Pretty(f"{so_far}\n{lines[-1]}"))
                time.sleep(1)
        finally:
            process.kill()  # A run's folder is safe against a kill at any moment.
        if status < 0:
            raise RuntimeError(f"The run was ended by signal {-status}. 9 often means too little RAM.")
        if status:
            cause = lines[-1:] if lines[-1].startswith("error:") else lines[-20:]
            raise RuntimeError("\n".join(["The run stopped.", *cause]))

    def compare(self) -> None:
        """Show the result, or as much of it as is saved, beside the paper's numbers and the book's."""
        self._root()
        run = self.current
        if not run.is_finished:
            display(Pretty(self._status()))
        has_some = run.saved and (run.folder / "run.json").exists() and not run.is_finished
        so_far = open_run(run.folder) if has_some else None
        items.compare(self.item, read_result(run.record) if run.is_finished else so_far)

    def keep(self) -> None:
        """Say where the record is. On Colab, wait until Drive has everything, which takes unmounting it."""
        self._root()
        if not self.is_kept:
            return print("This run was in a temporary folder, so its record is not kept.")
        run = self.current
        print(f"Your record is {self._place(run.record)}" if run.is_finished else self._status())
        if self.on_colab:
            import_module("google.colab.drive").flush_and_unmount()
            print("Drive has every file, and the session can be closed.")
