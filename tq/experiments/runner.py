"""Running an experiment: compute the examples that are not yet saved, then summarise them all."""

import sys
from pathlib import Path
from typing import Any

from tqdm import tqdm

from tq.experiments.experiment import Experiment, find
from tq.experiments.harness.own_methods import source_checksums
from tq.experiments.harness.processes import Processes
from tq.experiments.harness.report import write_report
from tq.experiments.harness.result import FORMAT, as_json, checksum, commit, hardware, versions
from tq.experiments.harness.settings import SCALES, command, published, resolve
from tq.experiments.harness.store import Store


def run(name: str, scale: str = "smoke", out: str | Path | None = None, **flags: Any) -> dict[str, Any]:
    """Run an experiment in this process, with no progress output, and return what its result file holds.

    `flags` are the command's: model, methods, data, seed, device and dtype. With `out`, the run can be
    resumed and its files are written there. Without it nothing is written.
    """
    return execute(name, scale, None if out is None else Path(out), flags, Processes(), progress=False)


def execute(
    name: str, scale: str, out: Path | None, flags: dict[str, Any], processes: Processes, progress: bool
) -> dict[str, Any]:
    """`run`, as one of several processes. All return the result, and the first writes it."""
    if scale not in SCALES:
        raise ValueError(f"--scale must be one of {', '.join(SCALES)}, not {scale!r}")
    kind = find(name)
    settings = resolve(name, scale, kind.defaults(scale), flags)
    if processes.count > 1 and kind.timed:
        raise ValueError(
            f"{name} measures time, which processes would take from each other: run it with python"
        )
    if processes.count > 1 and settings.device.startswith("cuda:"):
        raise ValueError(f"--device {settings.device} would put every process on one GPU: give --device cuda")
    experiment = kind(settings)
    if scale == "paper" and processes.rank == 0:
        print(f"{name} at the paper's scale needs: {experiment.needs()}", file=sys.stderr, flush=True)

    values, data = published(settings, kind.defaults(scale)), checksum(experiment.inputs())
    origin = {"commit": commit(), "versions": versions(), "hardware": hardware(settings.device)}
    identity = {"experiment": name, **values, "data checksum": data and data["sha256"]}
    identity |= source_checksums(settings.methods)
    if settings.model and Path(settings.model).is_dir():  # Two folders of one name may hold other weights.
        identity["model folder"] = str(Path(settings.model).resolve())
    if kind.timed:
        identity["hardware"] = origin["hardware"]
    if any(other != identity for other in processes.gather(identity)):
        raise ValueError("the processes were given different settings or data: use the same on every machine")

    records = _compute(experiment, Store(out, identity) if out else None, origin, processes, progress)
    summary = experiment.summarise({example: record["value"] for example, record in records.items()})
    # The numbers are credited to what computed them, which after a resume need not be this process.
    first, *others = {repr(record["origin"]): record["origin"] for record in records.values()}.values()
    result = {"format": FORMAT, "experiment": name, "command": command(name, values), "settings": values}
    result |= first | ({"other_origins": others} if others else {})
    result |= {"data": data, "summary": as_json(summary, "the summary")}
    if out and processes.rank == 0:
        write_report(result, out)
    return result


def _compute(
    experiment: Experiment, store: Store | None, origin: dict[str, Any], processes: Processes, progress: bool
) -> dict[str, dict[str, Any]]:
    """Every example's record, in order. What is left is dealt out afresh, so any number can resume a run."""
    examples = experiment.examples()
    if not examples or len(set(examples)) < len(examples):
        raise ValueError("these settings and data give no examples, or two with the same id")
    records = store.load(examples) if store else {}
    finished = set().union(*processes.gather(set(records)))
    share = [example for example in examples if example not in finished][processes.rank :: processes.count]
    if share:
        experiment.prepare()
    done = len(finished) // processes.count
    label = f"process {processes.rank}" if processes.count > 1 else None
    for example in tqdm(share, label, done + len(share), initial=done, unit="example", disable=not progress):
        records[example] = {"value": as_json(experiment.compute(example), example), "origin": origin}
        if store:
            store.save(example, records[example])
    for theirs in processes.gather(records):
        for example in theirs.keys() - records.keys():
            records[example] = theirs[example]
            if store and processes.rank == 0:  # The first machine's folder is then complete by itself.
                store.save(example, records[example])
    return {example: records[example] for example in examples}
