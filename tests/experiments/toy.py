"""An experiment that takes no time and logs what it computes. As a script, it is the command."""

import itertools
import os
import signal
import sys

import matplotlib.pyplot as plt

from tq.experiments.__main__ import main
from tq.experiments.experiment import EXPERIMENTS, Experiment
from tq.experiments.harness.table import Table

IDS = ["a/0", "../b", "c:2", "é 3", "E/4"]


class Toy(Experiment):
    @staticmethod
    def defaults(scale):
        return {"model": "some/model", "methods": ("one",), "data": None, "seed": 0, "device": "cpu"}

    def needs(self):
        return "9 GB of memory."

    def examples(self):
        return IDS

    def compute(self, example):
        if log := os.environ.get("TOY_LOG"):
            with open(log, "a", encoding="utf-8") as file:
                file.write(f"{os.environ.get('RANK', 0)}\t{example}\n")
        return self.rng(example).normal(size=2)

    def summarise(self, computed):
        return {"ids": list(computed), "values": list(computed.values())}

    @staticmethod
    def figures(result):
        figure, ax = plt.subplots(figsize=(1, 1), layout="none")
        ax.plot(result["summary"]["values"])
        ax.axis("off")
        return {"plot": figure}

    @staticmethod
    def tables(result):
        return {"values": Table(["x", "y"], result["summary"]["values"])}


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
