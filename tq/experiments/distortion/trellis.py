"""What more states buy: the trellis's distortion, and the time that its search takes."""

from functools import partial
from itertools import product
from typing import Any, NamedTuple

import numpy as np
import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from tq.experiments.experiment import Experiment, Result
from tq.experiments.harness.clock import race
from tq.experiments.harness.quantizers import find_encoder
from tq.experiments.harness.statistics import mean_interval
from tq.experiments.harness.table import Table
from tq.experiments.style import blocks, colour, source_label
from tq.quantizer import Quantizer, TurboQuantMSE
from tq.trellis import TAPS, TrellisQuantizer

BITS, TIMED_BITS = (2, 3, 4), 3
# The number of vectors, their dimensions, and the numbers of states. One state stands for Algorithm 1.
SIZES = {"smoke": (512, (64,), (1, 4)), "small": (2048, (128, 64), (1, *TAPS))}
SIZES["paper"] = (65536, *SIZES["small"][1:])


class Trellis(Experiment):
    """Times are of the cache's encoder, rotation included: the best of seven rounds."""

    class Example(NamedTuple):
        kind: str  # "error", or "time", in which all the numbers of states take turns.
        dim: int
        bits: int = TIMED_BITS
        states: int = 1

    needs, timed = "a few minutes of an otherwise idle CPU, and no download.", True

    @classmethod
    def defaults(cls, scale: str) -> dict[str, Any]:
        return {"seed": 0, "device": "cpu"}

    def examples(self) -> list[Example]:
        _, dims, states = SIZES[self.settings.sizes]
        errors = [self.Example("error", *case) for case in product(dims, BITS, states)]
        return errors + [self.Example("time", dim) for dim in dims]

    def compute(self, example: Example) -> Any:
        kind, dim, bits, count = example
        vectors, _, states = SIZES[self.settings.sizes]
        seed, device = self.settings.seed, self.settings.device
        x = torch.from_numpy(self.rng(dim).standard_normal((vectors, dim), "float32")).to(device)

        def make(n: int) -> Quantizer:
            return TrellisQuantizer(dim, bits, seed, states=n) if n > 1 else TurboQuantMSE(dim, bits, seed)

        if kind == "error":
            errors = (x - (quantizer := make(count)).decode(quantizer.encode(x))).square().sum(-1)
            return mean_interval(4**bits * (errors / x.square().sum(-1)).cpu().numpy())
        found = [find_encoder(make(n).to(x.device), x.device) for n in states]
        samples = race({str(i): partial(encode, x) for i, (_, encode) in enumerate(found)}, device, 7, 0)
        best = [1e6 * min(seconds) / vectors for seconds in samples.values()]
        return {"microseconds": best, "backends": [backend for backend, _ in found]}

    def summarise(self, computed: dict[Any, Any]) -> dict[str, Any]:
        """By dimension, lists that follow `states`. `distortion` is 4^b D_mse, by b, with 95% intervals."""
        (vectors, _, states), dims = SIZES[self.settings.sizes], {}
        for dim in sorted({example.dim for example in computed}, reverse=True):
            errors = {bits: [computed.get(("error", dim, bits, n)) for n in states] for bits in BITS}
            dims[dim] = computed.get(self.Example("time", dim), {}) | {"distortion": errors}
        return {"vectors": vectors, "states": states, "dims": dims}

    @classmethod
    def figures(cls, *results: Result) -> dict[str, Figure]:
        titles = [source_label(result) if results[1:] else "" for result in results]
        figure, parts = blocks(titles, 7.5, [3.4] * len(results))
        for part, summary in zip(parts, (result["summary"] for result in results), strict=True):
            states, (left, right) = summary["states"], part.subplots(1, 2, sharey=True)
            for (dim, row), line in zip(summary["dims"].items(), ("-", ":"), strict=False):
                *errors, times = _columns(row)
                for bits, y, marker in zip(BITS, errors, "os^", strict=True):
                    _draw(left, states, y, marker, line, f"{bits} bits" if line == "-" else "")
                _draw(right, times / times[0], errors[BITS.index(TIMED_BITS)], "s", line, f"$d$ = {dim}")
            for ax in (left, right):
                ax.axhline(1, color=colour("bound"), ls="--", label="Shannon's bound" if ax is left else "")
                ax.set_xscale("log")
                ax.xaxis.set_major_formatter("{x:g}")
                ax.minorticks_off()
                ax.legend(loc="upper right")
            left.set(xticks=states, xlabel="states (1 is Algorithm 1)", ylabel=r"$4^b \, D_{\mathrm{mse}}$")
            right.set_xlabel(f"encoding time ÷ Algorithm 1's, at {TIMED_BITS} bits")
        return {"trellis": figure}

    @classmethod
    def tables(cls, *results: Result) -> dict[str, Table]:
        rows = [
            [f"{dim} ({source_label(result)})" if results[1:] else dim, count if count > 1 else "Algorithm 1"]
            + ["" if np.isnan(x) else f"{x:.3f}" for x in numbers]
            for result in results
            for dim, row in result["summary"]["dims"].items()
            for count, *numbers in zip(result["summary"]["states"], *_columns(row), strict=True)
        ]
        header = ["d", "States", *(f"{b} bits" for b in BITS), f"Microseconds a vector, {TIMED_BITS} bits"]
        return {"trellis": Table(header, rows, "Squared error times 4 to the b, on random vectors.")}


def _draw(ax: Axes, x: Any, y: np.ndarray, marker: str, line: str, label: str) -> None:
    ax.plot(x[0], y[0], marker, ms=4, color=colour("mse"))  # Algorithm 1 stands apart from the curve.
    ax.plot(x[1:], y[1:], line + marker, ms=4, color=colour("book"), label=label)


def _columns(row: dict[str, Any]) -> np.ndarray:
    """One dimension's errors at each of BITS, and its times -> (4, states), with NaN where none is known."""
    errors = [[x["mean"] if x else np.nan for x in points] for points in row["distortion"].values()]
    return np.array([*errors, row.get("microseconds", np.full(len(errors[0]), np.nan))])
