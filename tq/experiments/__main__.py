"""The command: python -m tq.experiments NAME --scale SCALE --out DIR, or draw PATH, or fetch [NAME]."""

import argparse
import sys
from pathlib import Path
from typing import Any

import matplotlib

from tq.command import run
from tq.experiments.experiment import EXPERIMENTS, Result, find
from tq.experiments.fetch.cache import fill
from tq.experiments.harness.processes import launched
from tq.experiments.harness.settings import FLAGS, SCALES
from tq.experiments.results import read_result, write_report, write_result
from tq.experiments.runner import execute, open_run


def parser(command: str = "") -> argparse.ArgumentParser:
    """The flags of `draw` or `fetch`, or else those of an experiment."""
    parser = argparse.ArgumentParser(prog=f"python -m tq.experiments {command}".strip(), allow_abbrev=False)
    add = parser.add_argument
    if command == "draw":
        parser.description = "Draw results side by side. A run's folder gives all the examples that it has."
        add("paths", nargs="+", type=Path, metavar="PATH", help="a result file, or a run's folder")
        add("--out", type=Path, default=Path("runs/drawn"), metavar="DIR", help="runs/drawn by default")
    elif command == "fetch":
        parser.description = "Download and check data, and print the folder that holds them: see TQ_CACHE."
        add("names", nargs="*", metavar="NAME", help="an experiment or a data set; by default all of them")
        add("--scale", choices=SCALES[1:], default="small", help="the scale of those experiments; small")
    else:
        parser.description = "Run one of the book's experiments. Repeat the command to resume it."
        parser.epilog = "A list takes commas or spaces. See also `draw --help` and `fetch --help`."
        add("name", choices=EXPERIMENTS)
        add("--scale", choices=SCALES, help="smoke by default, but small for speed; gpu suits your card")
        add("--out", type=Path, metavar="DIR", help="the run's folder; runs/NAME-SCALE by default")
        for name, flag in FLAGS.items():
            add(f"--{name}", nargs="+" if flag["is_list"] else None, help=flag["help"])
    add("--traceback", action="store_true", help="show where an error came from")
    return parser


def _run(name: str, scale: str | None, out: Path | None, **flags: Any) -> None:
    scale = scale or ("small" if name == "speed" else "smoke")  # A smoke test's timings say nothing.
    out = out or Path("runs", f"{name}-{scale}")
    with launched() as processes:
        result = execute(name, scale, out, flags, processes, progress=True)
    if processes.rank == 0:
        _print([result], f"wrote {out / name}.json, with its figures and tables beside it")


def _draw(paths: list[Path], out: Path) -> None:
    results = [open_run(path) if path.is_dir() else read_result(path) for path in paths]
    if len(names := {result.get("experiment") for result in results}) > 1 or "summary" not in results[0]:
        raise ValueError(f"draw takes results of one experiment, and these are of {sorted(map(str, names))}")
    if (out / "run.json").exists():
        raise ValueError(f"{out} holds a run, whose figures would be overwritten: choose another --out")
    out.mkdir(parents=True, exist_ok=True)
    for number, (path, result) in enumerate(zip(paths, results, strict=True), start=1):
        result["label"] = f"{number}: {path.resolve().name.removesuffix('.json')}"
        if path.is_dir():
            write_result(result, out / f"{result['experiment']}-drawn-{number}.json")
    write_report(results, out)
    _print(results, f"wrote the figures and tables in {out}")


def _fetch(names: list[str], scale: str) -> None:
    print(fill(names, scale))


def _print(results: list[Result], message: str) -> None:
    first_table, *_ = find(results[0]["experiment"]).tables(*results).values()
    print(first_table.text(), message, sep="\n")


def main(arguments: list[str] | None = None) -> int:
    """Run the command and return its exit status."""
    arguments = sys.argv[1:] if arguments is None else arguments
    command = arguments[0] if arguments[:1] in (["draw"], ["fetch"]) else ""
    work: Any = {"draw": _draw, "fetch": _fetch, "": _run}[command]
    matplotlib.use("agg")
    stopped = "stopped: the same command goes on from what is finished"
    return run(parser(command), work, arguments[1:] if command else arguments, stopped)


if __name__ == "__main__":
    sys.exit(main())
