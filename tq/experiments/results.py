"""The result file: putting one together, reading one, and writing it with its figures and tables."""

import json
import re
from io import BytesIO
from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt

from tq.experiments.experiment import EXPERIMENTS, Experiment, Result, find
from tq.experiments.harness.settings import command
from tq.experiments.harness.store import FORMAT, Record, as_json, read_json, write_atomically
from tq.experiments.style import use_style

# Without a date in them, the same result gives the same files.
_METADATA: dict[str, dict[str, Any]] = {"png": {"Software": None}, "pdf": {"CreationDate": None}}


def result_of(
    name: str, experiment: Experiment, settings: dict[str, Any], data: Any, records: dict[Any, Record]
) -> Result:
    """The summary of these examples, with the published settings and the checksum of the data."""
    summary = experiment.summarise({example: record["value"] for example, record in records.items()})
    # The numbers are credited to what computed them, which after a resume need not be this process.
    origins = [x for record in records.values() for x in (record["origin"], *record.get("later_origins", ()))]
    first, *others = {repr(x): x for x in origins}.values()
    result = {"format": FORMAT, "experiment": name, "command": command(name, settings), "settings": settings}
    result |= first | ({"other_origins": others} if others else {})
    return result | {"data": data, "summary": as_json(summary, "the summary")}


def read_result(path: str | Path) -> Result:
    """A result file of any format, in today's."""
    result = read_json(path)
    if result["format"] == 1 and (name := result.get("experiment")) in EXPERIMENTS:
        from tq.experiments.format1 import upgrade_summary

        result |= {"format": FORMAT, "command": command(name, result["settings"])}
        result["summary"] = as_json(upgrade_summary(result), path)
    return result


def write_result(result: Result, path: Path) -> None:
    """Write indented JSON with each list of numbers on one line. No string holds a raw newline to match."""
    text = json.dumps(result, indent=1)
    text = re.sub(r"\[\n([-+.,\de\s]+)\]", lambda match: f"[{' '.join(match[1].split())}]", text)
    write_atomically(path, f"{text}\n".encode())


def write_report(results: list[Result], folder: Path) -> None:
    """Write each figure and table of these results, which are of one experiment, under its own stem."""
    experiment = find(results[0]["experiment"])
    for stem, table in experiment.tables(*results).items():
        write_atomically(folder / f"{stem}.md", table.markdown().encode())
        write_atomically(folder / f"{stem}.tex", table.latex().encode())
    with plt.rc_context():
        use_style()
        # Publishers ask for 300 dots an inch and for TrueType fonts, which PDF calls type 42.
        plt.rcParams.update({"savefig.dpi": 300, "pdf.fonttype": 42})
        for stem, figure in experiment.figures(*results).items():
            for suffix, metadata in _METADATA.items():
                image = BytesIO()
                figure.savefig(image, format=suffix, metadata=metadata)
                write_atomically(folder / f"{stem}.{suffix}", image.getvalue())
            plt.close(figure)
