"""A whole model's time for each token, alone: the part of `speed` that a fitted recipe can take part in."""

from dataclasses import replace
from functools import cached_property
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
import torch
from matplotlib.figure import Figure

from tq.experiments.experiment import Experiment
from tq.experiments.harness.models import DEFAULT_MODEL, load_model
from tq.experiments.harness.own_methods import naming_failures
from tq.experiments.harness.settings import Settings
from tq.experiments.harness.table import Table
from tq.experiments.methods import check_methods, method_label
from tq.experiments.speed.model import ModelBench
from tq.experiments.speed.plan import plan_for
from tq.kv.names import FULL, QUANTO


class Decode(Experiment):
    """An example is one length of context, at which all the caches take turns."""

    timed = True

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        check_methods(settings.methods)
        if others := [name for name in settings.methods if name in (FULL, QUANTO)]:
            raise ValueError(
                f"decode takes only recipes, not {others[0]!r}: it always times the plain caches"
            )
        self.plan = replace(plan_for(settings.scale, settings.device), quantized=())
        self.lengths = settings.lengths or ((160,) if settings.scale == "smoke" else (256, 2048, 8000))

    @staticmethod
    def defaults(scale: str) -> dict[str, Any]:
        methods = ("mse-4",) if scale == "smoke" else ("book-3", "fast-3", "fitted-3")
        return {"model": DEFAULT_MODEL, "methods": methods, "seed": 0} | dict.fromkeys(
            ("lengths", "device", "dtype")
        )

    def needs(self) -> str:
        return "8 GB of memory, and a 270 MB download."

    @cached_property
    def bench(self) -> ModelBench:
        model = load_model(self.settings.model, self.settings.device, self.settings.torch_dtype)[0]
        return ModelBench(self.plan, self.settings, model)

    @torch.no_grad()
    def prepare(self) -> None:
        for name in self.settings.methods:
            with naming_failures(name, f"be timed on {type(self.bench.model).__name__}"):
                self.bench.try_method(name)

    def examples(self) -> list[str]:
        return [str(length) for length in self.lengths]

    @torch.no_grad()
    def compute(self, example: str) -> Any:
        return self.bench.decode(int(example))

    def summarise(self, computed: dict[str, Any]) -> dict[str, Any]:
        """Each cache's median time, and its time over the best plain cache's in the same round."""
        rows = []
        for length, record in computed.items():
            samples = {name: np.array(times) for name, times in record["samples"].items()}
            best = min(self.plan.plain, key=lambda name: np.median(samples[name]))
            times = {
                name: {
                    "seconds": np.median(x),
                    "ratio_quartiles": np.quantile(x / samples[best], (0.25, 0.5, 0.75)),
                }
                for name, x in samples.items()
            }
            rows.append(
                {"tokens": int(length), "best_plain": best, "caches": times, "backends": record["backends"]}
            )
        return {"lengths": rows}

    @staticmethod
    def figures(result: dict[str, Any]) -> dict[str, Figure]:
        rows, (figure, axis) = result["summary"]["lengths"], plt.subplots()
        for name in rows[0]["caches"]:
            times = [1e3 * row["caches"][name]["seconds"] for row in rows]
            axis.plot([row["tokens"] for row in rows], times, marker="o", label=method_label(name))
        axis.set(xlabel="tokens in the context", ylabel="milliseconds per token", ylim=(0, None))
        figure.legend(loc="outside right upper")
        return {"decode": figure}

    @staticmethod
    def tables(result: dict[str, Any]) -> dict[str, Table]:
        rows, cell = result["summary"]["lengths"], "{1:.2f} ({0:.2f} to {2:.2f})"
        body = [
            [name, *(cell.format(*row["caches"][name]["ratio_quartiles"]) for row in rows)]
            for name in rows[0]["caches"]
        ]
        caption = (
            "Time per token over that of the best plain cache: the median of the rounds, and its quartiles."
        )
        return {"decode": Table(["Cache", *(f"{row['tokens']:,} tokens" for row in rows)], body, caption)}
