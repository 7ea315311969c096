"""An experiment that takes no time and logs what it computes. As a script, it is the command."""

import itertools
import os
import signal
import sys
from typing import NamedTuple

import matplotlib.pyplot as plt

from tq.experiments.__main__ import main
from tq.experiments.experiment import EXPERIMENTS, Experiment
from tq.experiments.harness.table import Table

IDS = ["a/0", "../b", "c:2", "é 3", "E/4"]


class Toy(Experiment):
    class Example(NamedTuple):
        name: str

    needs = "9 GB of memory."

    @classmethod
    def defaults(cls, scale):
        return {"model": "some/model", "methods": ("one",), "data": None, "seed": 0, "device": "cpu"}

    def inputs(self):
        data = self.settings.data
        return [] if data is None else [data] if data.is_file() else sorted(data.iterdir())

    def examples(self):
        return [self.Example(name) for name in IDS]

    def compute(self, example):
        if log := os.environ.get("TOY_LOG"):
            with open(log, "a", encoding="utf-8") as file:
                file.write(f"{os.environ.get('RANK', 0)}\t{example.name}\n")
        return self.rng(example.name).normal(size=2)

    def summarise(self, computed):
        return {"ids": [example.name for example in computed], "values": list(computed.values())}

    @classmethod
    def figures(cls, *results):
        figure, ax = plt.subplots(figsize=(1, 1), layout="none")
        for result in results:
            ax.plot(result["summary"]["values"])
        ax.axis("off")
        return {"plot": figure}

    @classmethod
    def tables(cls, *results):
        return {"values": Table(["x", "y"], [row for x in results for row in x["summary"]["values"]])}


def register():
    sys.modules["tq.experiments.toy"] = sys.modules[__name__]
    EXPERIMENTS["toy"] = "toy:Toy"


def die_in_write(number, out, log):
    """Run the command, and be killed with the file of that number only half written."""
    writes = itertools.count()

    def fsync(descriptor):
        if next(writes) == number:
            os.ftruncate(descriptor, 10)
            os.kill(os.getpid(), signal.SIGKILL)

    os.fsync, os.environ["TOY_LOG"] = fsync, log
    register()
    main(["toy", "--out", out])


if __name__ == "__main__":
    register()
    sys.exit(main())
