"""The notebook's steps: say what a choice needs, run it, compare its result, and keep it."""

import os
import re
import shlex
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory

from IPython.display import Pretty, display

from tq.course.recorded import recorded
from tq.course.reproduce import drive, needs
from tq.course.reproduce.form import Choice, read_flags
from tq.course.reproduce.items import ITEMS, compare
from tq.course.reproduce.runs import Run, held_runs, new_run, obstacle
from tq.experiments.harness.models import pick_device
from tq.experiments.harness.settings import SCALES, command
from tq.experiments.harness.table import Table
from tq.experiments.results import read_result

TOTAL = re.compile(r"\d+/(\d+) \[.*example")  # The command's progress bar.
NO_GPU = "There is no GPU now. On Colab, choose Runtime → Change runtime type, and then Run all."


class Job:
    """One figure or table, as the form chose it.

    `folder` is on Google Drive on Colab, and under `runs/` elsewhere. If it is empty, nothing is kept.
    """

    def __init__(
        self,
        item: str,
        scale: str = "auto",
        model: str = "",
        methods: str = "",
        flags: str = "",
        folder: str = "",
    ) -> None:
        if item not in ITEMS:
            raise ValueError(f"there is no item {item!r}: choose from {', '.join(ITEMS)}")
        if scale not in ("auto", *SCALES):
            raise ValueError(f"the scale must be auto or one of {', '.join(SCALES)}, not {scale!r}")
        self.item, self.folder, experiment = item, Path(folder.strip()), ITEMS[item].experiment
        if self.folder.is_absolute() or ".." in self.folder.parts:
            raise ValueError(f"the folder must be a name such as turboquant or course/week3, not {folder!r}")
        given, has_gpu = read_flags(experiment, model, methods, flags), pick_device() == "cuda"
        self._temporary, self.is_kept = TemporaryDirectory(), bool(self.folder.parts)
        if scale == "auto":
            # A session that was refused a GPU still reports on the run that an earlier one began.
            wants_gpu = has_gpu or held_runs(self._root() / Choice(experiment, "gpu", given).name)
            scale = os.environ.get("TQ_AUTO_SCALE") or ("gpu" if wants_gpu else "smoke")
        self.is_kept &= scale != "smoke" or drive.on_colab()  # So each build of the book computes it anew.
        self.choice, self.can_run = Choice(experiment, scale, given), has_gpu or scale != "gpu"
        home = self._root() / self.choice.name
        held = held_runs(home)
        if self.can_run:
            new = new_run(self.choice, home)
            possible = [run for run in held if not obstacle(run, new, self.choice)]
            self.current = max(possible, key=lambda run: run.memory, default=new)
            self.others = [(run, obstacle(run, new, self.choice)) for run in held if run is not self.current]
        elif held:
            self.current, self.others = held[0], [(run, None) for run in held[1:]]
        else:
            raise ValueError(f"The gpu scale needs a GPU. {NO_GPU} Or choose the scale small.")

    def _root(self) -> Path:
        """Every step calls this first, since `keep` unmounts Drive."""
        if not self.is_kept:
            return Path(self._temporary.name)
        return (drive.mounted() if drive.on_colab() else Path("runs")) / self.folder

    def _place(self, path: Path) -> str:
        if not self.is_kept:
            return "A temporary folder, which is not kept"
        return f"My Drive/{path.relative_to(drive.mounted())}" if drive.on_colab() else str(path)

    def _command(self) -> str:
        return command(self.choice.experiment, self.current.settings | self.choice.flags)

    def _status(self) -> str:
        if self.current.is_finished:
            return "The run is finished."
        advice = "Run all goes on from there." if self.can_run else NO_GPU
        return f"The run is not finished: {self.current.progress}. {advice}"

    def plan(self) -> Table:
        """What will be run, downloaded and installed, for how long, and what earlier sessions have left."""
        self._root()
        run, experiment = self.current, self.choice.experiment
        print(self._command())  # In a table, the site would set each flag's two hyphens as a dash.
        rows = [["Folder", self._place(run.folder)]]
        if run.saved:
            rows.append(["So far", f"Begun on {run.machine}: {run.progress}"])
        for other, reason in self.others:
            why = f" It is left as it is, because {reason}." if reason else ""
            rows.append(["Another run", f"Begun on {other.machine}: {other.progress}.{why}"])
        if self.can_run and not run.is_finished:
            settings = self.choice.here(run.settings)[0]
            rows += [
                ["Data to download", needs.data(experiment, settings)],
                ["Model to download", needs.model(experiment, settings)],
                ["Packages to install", ", ".join(needs.missing(experiment, settings)) or "None"],
                ["Time", needs.duration(experiment, settings)],
            ]
        return Table([self.item, f"At the {self.choice.scale} scale"], rows)

    def run(self) -> None:
        """Compute what is missing, under one line of progress. An interrupt loses one example at most."""
        self._root()
        line = display(Pretty("Starting."), display_id=True)

        def say(text: str) -> None:
            if line:  # Outside a notebook there is no line to rewrite.
                line.update(Pretty(text))

        try:
            if self.can_run and not self.current.is_finished:
                self.current.write()  # If Drive refuses a flush or a rename, that shows before any download.
                self.current.discard_damaged()
                settings = self.choice.here(self.current.settings)[0]
                if requirements := needs.missing(self.choice.experiment, settings):
                    say(f"Installing {', '.join(requirements)}.")
                    needs.install(requirements)
                words = [sys.executable, *shlex.split(self._command())[1:-1], str(self.current.folder)]
                _follow(words, self.current, say)
        except KeyboardInterrupt:
            pass
        finally:
            say(self._status())

    def compare(self) -> None:
        """Show the result beside the paper's and the book's. Until there is one, show those two alone."""
        self._root()
        if not (is_finished := self.current.is_finished):
            display(Pretty(self._status()))
        yours = read_result(self.current.record) if is_finished else None
        compare(self.item, recorded(self.choice.experiment), yours)

    def keep(self) -> None:
        """Say where the record is, and on Colab wait until Drive has everything."""
        self._root()
        if not self.is_kept:
            print("This run was in a temporary folder, so its record is not kept.")
            return
        run = self.current
        message = f"Your record is {self._place(run.record)}" if run.is_finished else self._status()
        if drive.on_colab():
            drive.flush()
            message += "\nDrive has every file, and the session can be closed."
        print(message)


def _follow(words: list[str], run: Run, say: Callable[[str], None]) -> None:
    """Run the command and pass its last line on.

    As a process of its own, it sees new packages with no restart, and gives the GPU's memory back.
    """
    with TemporaryDirectory() as folder, (log := Path(folder, "log")).open("wb") as file:
        process, start = subprocess.Popen(words, stdout=file, stderr=file), time.monotonic()
        try:
            while True:
                with suppress(subprocess.TimeoutExpired):
                    process.wait(1)
                lines = log.read_text(errors="replace").strip().splitlines() or [""]
                totals = (int(found[1]) for line in reversed(lines) if (found := TOTAL.search(line)))
                if (total := next(totals, None)) and total != run.examples:
                    run.examples = total
                    run.write()
                if process.returncode is not None:
                    break
                stage = "Computing" if total else "Fetching and loading the data and any model"
                minutes, seconds = divmod(round(time.monotonic() - start), 60)
                say(f"{stage}, after {minutes}:{seconds:02}.\n{lines[-1]}")
        finally:
            process.kill()  # A run's folder is safe against a kill at any moment.
            process.wait()
    if process.returncode < 0:
        raise RuntimeError(
            f"The run was ended by signal {-process.returncode}. 9 often means too little RAM."
        )
    if process.returncode:
        cause = lines[-1:] if lines[-1].startswith("error:") else lines[-20:]
        raise RuntimeError("\n".join(["The run stopped.", *cause]))
