"""What more states buy: the trellis's distortion, and the time that its search takes."""

import time
from dataclasses import replace
from typing import Any

import matplotlib.pyplot as plt
import torch
from matplotlib.figure import Figure
from torch import Tensor

from tq.experiments.experiment import Experiment
from tq.experiments.harness.encoders import find_encoder
from tq.experiments.harness.models import wait_for
from tq.experiments.harness.statistics import mean_interval
from tq.experiments.harness.table import Table
from tq.experiments.style import colour
from tq.layout import Layout
from tq.quantizer import Quantizer, TurboQuantMSE
from tq.trellis import TAPS, TrellisQuantizer

BITS, TIMED_BITS = (2, 3, 4), 3
VECTORS = {"smoke": 512, "small": 2048, "paper": 65536}


class Trellis(Experiment):
    """One state stands for Algorithm 1. Times are of the cache's encoder, rotation included."""

    timed = True

    @staticmethod
    def defaults(scale: str) -> dict[str, Any]:
        return {"seed": 0, "device": "cpu"}

    def needs(self) -> str:
        return "A few minutes of an otherwise idle CPU. Downloads nothing."

    @property
    def sizes(self) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """The dimensions, and the numbers of states."""
        return ((64,), (1, 4)) if self.settings.sizes == "smoke" else ((128, 64), (1, *TAPS))

    def examples(self) -> list[str]:
        dims, states = self.sizes
        errors = [f"error {dim} {bits} {count}" for dim in dims for bits in BITS for count in states]
        return errors + [f"time {dim}" for dim in dims]

    def compute(self, example: str) -> Any:
        kind, *numbers = example.split()
        dim, *rest = map(int, numbers)
        x = torch.from_numpy(self.rng(dim).standard_normal((VECTORS[self.settings.sizes], dim), "float32"))
        x = x.to(self.settings.device)
        if kind == "time":
            return self._times(x)
        bits, states = rest
        quantizer = self._quantizer(dim, bits, states).to(x.device)
        errors = (quantizer.decode(quantizer.encode(x)) - x).square().sum(-1) / x.square().sum(-1)
        return mean_interval(4**bits * errors.cpu().numpy())

    def _quantizer(self, dim: int, bits: int, states: int) -> Quantizer:
        if states == 1:
            return TurboQuantMSE(dim, bits, self.settings.seed)
        return TrellisQuantizer(dim, bits, self.settings.seed, states=states)

    def _times(self, x: Tensor) -> dict[str, Any]:
        """Microseconds a vector for each number of states: the best of seven interleaved rounds."""
        plain, smallest = (self._quantizer(x.shape[1], TIMED_BITS, states).layout for states in (1, 4))
        # The search's time does not depend on where the levels lie, so one trained set serves for all.
        layouts = [plain, *(Layout((replace(smallest.stages[0], taps=TAPS[n]),)) for n in self.sizes[1][1:])]
        backends, encoders = zip(
            *(find_encoder(Quantizer(layout).to(x.device), x.device) for layout in layouts), strict=True
        )
        best = [float("inf")] * len(layouts)
        for _ in range(7):
            for i, encode in enumerate(encoders):
                wait_for(x.device)
                start = time.perf_counter()
                encode(x)
                wait_for(x.device)
                best[i] = min(best[i], 1e6 * (time.perf_counter() - start) / len(x))
        return {"microseconds": best, "backends": backends}

    def summarise(self, computed: dict[str, Any]) -> dict[str, Any]:
        """By dimension, lists that follow `states`. `distortion` is 4^b D_mse, by b, with 95% intervals."""
        dims, states = self.sizes
        rows = {
            dim: computed[f"time {dim}"]
            | {"distortion": {bits: [computed[f"error {dim} {bits} {n}"] for n in states] for bits in BITS}}
            for dim in dims
        }
        return {"vectors": VECTORS[self.settings.sizes], "states": states, "dims": rows}

    @staticmethod
    def figures(result: dict[str, Any]) -> dict[str, Figure]:
        states, dims = result["summary"]["states"], result["summary"]["dims"]
        figure, (left, right) = plt.subplots(1, 2, sharey=True)
        for (dim, row), line in zip(dims.items(), ("-", ":"), strict=False):
            errors = {int(bits): [x["mean"] for x in points] for bits, points in row["distortion"].items()}
            for bits, marker in zip(BITS, "os^", strict=True):
                label = f"{bits} bits" if line == "-" else None
                left.plot(
                    states[1:], errors[bits][1:], line, marker=marker, ms=4, color=colour("book"), label=label
                )
                left.plot(1, errors[bits][0], marker, ms=4, color=colour("mse"))
            slower, timed = [t / row["microseconds"][0] for t in row["microseconds"]], errors[TIMED_BITS]
            right.plot(
                slower[1:], timed[1:], line, marker="s", ms=4, color=colour("book"), label=f"$d$ = {dim}"
            )
            right.plot(1, timed[0], "s", ms=4, color=colour("mse"))
        note: dict[str, Any] = {"textcoords": "offset points", "size": 9}
        right.annotate("Algorithm 1", (1, timed[0]), (7, -2), color=colour("mse"), **note)
        for backend in dict.fromkeys(row["backends"][1:]):
            served = [i for i in range(1, len(states)) if row["backends"][i] == backend]
            text = f"{states[served[0]]} to {states[served[-1]]} states,\nin {backend}"
            right.annotate(
                text, (slower[served[0]], timed[served[0]]), (-15, 10), color=colour("book"), **note
            )
        for axis in (left, right):
            axis.axhline(1, color=colour("bound"), ls="--")
            axis.set_xscale("log")
            axis.xaxis.set_major_formatter("{x:g}")
            axis.minorticks_off()
            axis.legend(loc="upper right")
        left.annotate("Shannon's bound", (1, 1), (0, 4), color=colour("bound"), **note)
        left.set(xticks=states, xlabel="states (1 is Algorithm 1)", ylabel=r"$4^b \, D_{\mathrm{mse}}$")
        right.set_xlabel(f"encoding time ÷ Algorithm 1's, at {TIMED_BITS} bits")
        return {"trellis": figure}

    @staticmethod
    def tables(result: dict[str, Any]) -> dict[str, Table]:
        summary = result["summary"]
        rows = [
            [dim, count if count > 1 else "Algorithm 1"]
            + [f"{points[i]['mean']:.3f}" for points in row["distortion"].values()]
            + [f"{row['microseconds'][i]:.2f}"]
            for dim, row in summary["dims"].items()
            for i, count in enumerate(summary["states"])
        ]
        header = [
            "d",
            "States",
            *(f"{bits} bits" for bits in BITS),
            f"Microseconds a vector, {TIMED_BITS} bits",
        ]
        return {
            "trellis": Table(
                header, rows, f"Squared error times 4 to the b, on {summary['vectors']:,} vectors."
            )
        }
