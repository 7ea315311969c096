"""The command that fills the cache ahead of a run: python -m tq.experiments fetch [NAME]."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from tq.experiments.experiment import EXPERIMENTS
from tq.experiments.fetch import cache, sources


def parser() -> argparse.ArgumentParser:
    """The flags that follow the word `fetch`."""
    parser = argparse.ArgumentParser(
        prog="python -m tq.experiments fetch",
        description="Download and check the experiments' data, and print the folder that holds them. "
        "Set TQ_CACHE to choose the folder. Repeat the command to resume it.",
        allow_abbrev=False,
    )
    add = parser.add_argument
    add(
        "names",
        nargs="*",
        metavar="NAME",
        help=f"an experiment, or one of {', '.join(sources.DATA_SETS)}; by default every experiment",
    )
    add("--scale", choices=sources.NEEDS, default="small", help="the scale of those experiments; small")
    add("--traceback", action="store_true", help="show where an error came from")
    return parser


def fill(names: Sequence[str], scale: str) -> Path:
    """Fetch those data sets, and those that the named experiments read. Return the cache folder."""
    wanted: list[str] = []
    for name in names or EXPERIMENTS:
        if name not in sources.DATA_SETS and name not in EXPERIMENTS:
            raise ValueError(
                f"there is nothing named {name!r} to fetch: give an experiment, "
                f"or one of {', '.join(sources.DATA_SETS)}"
            )
        wanted += [name] if name in sources.DATA_SETS else sources.NEEDS[scale].get(name, ())
    for name in dict.fromkeys(wanted):
        cache.fetch_from(name, sources.DATA_SETS[name].files)
    return cache.folder()
