"""The record that `make gpu-tests` keeps. `python -m tests.device.record FILE` summarises one.

It is JSON Lines, written as the tests end, so a run that is killed keeps what it had. Each run adds a line
with the `format` and the machine, one with the number of tests `collected`, one for each `test`, and last one
with pytest's `exit_status`. A test that also fails in its teardown, or kills its process, has a second line.
"""

import json
import sys
import time
from collections import Counter
from datetime import UTC, datetime
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch

from tq.experiments.harness.origin import checksum, origin

FORMAT = 1
KERNELS = Path(__file__).parents[2] / "tq/kernels/cuda"


class Recorder:
    """A plug-in for pytest."""

    def __init__(self, path):
        if not torch.cuda.is_available():
            raise pytest.UsageError(f"torch {torch.__version__} in {sys.executable} sees no CUDA GPU to test")
        if not find_spec("triton"):
            raise pytest.UsageError(f"the GPU's kernels need Triton, which {sys.executable} does not have")
        path.parent.mkdir(parents=True, exist_ok=True)
        self.path, self.start, self.is_counted = path, time.monotonic(), False
        self.write(
            format=FORMAT,
            started=datetime.now(UTC).isoformat(timespec="seconds"),
            **origin("cuda"),
            capability="{}.{}".format(*torch.cuda.get_device_capability()),
            cuda=torch.version.cuda,
            # A copy without .git has no commit, and this still says which kernels were tested.
            kernels_sha256=checksum(sorted(KERNELS.glob("*.py")))["sha256"],
        )

    def write(self, **line):
        with self.path.open("a", encoding="utf-8") as file:
            file.write(json.dumps(line) + "\n")

    @pytest.hookimpl(optionalhook=True)
    def pytest_xdist_node_collection_finished(self, ids):
        if not self.is_counted:
            self.write(collected=len(ids))
        self.is_counted = True

    def pytest_collection_finish(self, session):
        self.pytest_xdist_node_collection_finished(session.items)

    def pytest_collectreport(self, report):
        if not report.passed:
            self.write(test=report.nodeid, outcome=report.outcome, seconds=0, reason=reason_of(report))

    def pytest_runtest_logreport(self, report):
        if report.when == "call" or not report.passed:
            reason = {} if report.passed else {"reason": reason_of(report)}
            self.write(
                test=report.nodeid, outcome=report.outcome, seconds=round(report.duration, 2), **reason
            )

    def pytest_sessionfinish(self, exitstatus):
        self.write(exit_status=int(exitstatus), seconds=round(time.monotonic() - self.start, 1))


def reason_of(report):
    if report.skipped:
        return report.longrepr[2]
    crash = getattr(report.longrepr, "reprcrash", None)
    return (crash.message if crash else str(report.longrepr))[:1000]


def read(path):
    """Each run in a record, with its tests by name."""
    runs = []
    for line in map(json.loads, filter(str.strip, Path(path).read_text(encoding="utf-8-sig").split("\n"))):
        if line.get("format") == FORMAT:
            runs.append({**line, "tests": {}})
        elif "format" in line or not runs:
            raise ValueError(f"{path} is not a record of GPU tests in format {FORMAT}")
        elif "test" not in line:
            runs[-1] |= line
        elif runs[-1]["tests"].get(line["test"], {}).get("outcome") != "failed":
            runs[-1]["tests"][line["test"]] = line
    return runs


def summary(run):
    counts = Counter(test["outcome"] for test in run["tests"].values())
    outcomes = ", ".join(f"{counts[outcome]} {outcome}" for outcome in ("passed", "failed", "skipped"))
    end = f"in {run['seconds']:.0f} s" if "exit_status" in run else "before the run was cut short"
    versions = ", ".join(f"{name} {run['versions'].get(name)}" for name in ("torch", "triton"))
    lines = [
        f"{run['hardware']['gpu']}, {versions}, commit {run['commit'] or 'unknown'}, {run['started']}",
        f"Of {run.get('collected', 'the')} tests, {outcomes} {end}.",
    ]
    others = (test for test in run["tests"].values() if test["outcome"] != "passed")
    return "\n".join(lines + [f"  {x['outcome']}: {x['test']}: {x['reason']!r:.200}" for x in others])


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit("usage: python -m tests.device.record FILE")
    try:
        print("\n\n".join(map(summary, read(sys.argv[1]))))
    except (OSError, ValueError) as error:
        sys.exit(f"cannot read {sys.argv[1]}: {error}")
