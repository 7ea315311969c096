"""The paper's Figures 1 to 3: errors of reconstruction and of inner products, on unit vectors.

An example is one method at one width under one rotation. It is measured on two views of the data, as
given and with the stored vectors' mean removed, because inner-product errors depend on how much the
vectors have in common. As in the paper's plots, an error is the true inner product less the estimate.
"""

from collections import Counter
from collections.abc import Callable
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from matplotlib.figure import Figure

from tq.experiments import paper
from tq.experiments.data.files import locate
from tq.experiments.data.vectors import dbpedia_files, read_vectors, split, unit
from tq.experiments.distortion import report
from tq.experiments.experiment import Experiment
from tq.experiments.harness.own_methods import is_own
from tq.experiments.harness.own_quantizer import OwnQuantizer, find_maker, try_own
from tq.experiments.harness.settings import Settings
from tq.experiments.harness.table import Table
from tq.qjl import TurboQuantProd
from tq.quantizer import Quantizer, TurboQuantMSE

METHODS: dict[str, Callable[..., Quantizer]] = {
    "prod": TurboQuantProd,
    "prod-orthogonal": partial(TurboQuantProd, sketch="orthogonal"),
    "mse": TurboQuantMSE,
    "unbiased": partial(TurboQuantMSE, scale="unbiased"),
}
# The most stored vectors, the most queries, and the number of rotations.
SIZES = {"smoke": (500, 100, 2), "small": (10_000, 200, 3), "paper": (100_000, 1_000, 3)}
BLOCK = 4096  # So many vectors are measured at a time, so that the paper's 10^8 errors are never all held.


class Errors:
    """The running moments and histogram of a stream of errors. Bin i covers [i, i + 1) times the step."""

    def __init__(self, step: float) -> None:
        self.step, self.pairs, self.total, self.squares = step, 0, 0.0, 0.0
        self.bins: Counter[int] = Counter()

    def add(self, errors: np.ndarray) -> None:
        errors = errors.astype(np.float64).ravel()
        self.pairs += len(errors)
        self.total += errors.sum()
        self.squares += np.square(errors).sum()
        bins, counts = np.unique(np.floor(errors / self.step).astype(np.int64), return_counts=True)
        self.bins.update(dict(zip(bins.tolist(), counts.tolist(), strict=True)))


class Distortion(Experiment):
    """Both algorithms, at 1 to 5 bits, against the paper's bounds and its plotted points."""

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        for method in settings.methods:
            if is_own(method):
                find_maker(method)
            elif method not in METHODS:
                raise ValueError(
                    f"distortion has no method {method!r}: choose from {', '.join(METHODS)}, "
                    "or give your own as module:name"
                )
        self.most_stored, self.most_queries, self.rotations = SIZES[settings.sizes]

    @staticmethod
    def defaults(scale: str) -> dict[str, Any]:
        return {"methods": tuple(METHODS), "data": None, "seed": 0, "device": None}

    def needs(self) -> str:
        return (
            "about 4 GB of memory and no GPU. Unless --data holds them, it downloads 3 of the 26 files of "
            "the DBpedia embeddings from the Hugging Face Hub, under 1.5 GB."
        )

    def inputs(self) -> list[Path]:
        scale, data = self.settings.sizes, self.settings.data
        if scale == "paper":
            return dbpedia_files(1536, self.most_stored + self.most_queries, data)
        return [] if scale == "smoke" and not data else locate(data, "vectors/openai_1536d*.npy")

    @cached_property
    def views(self) -> dict[str, tuple[np.ndarray, np.ndarray]]:
        """Unit stored vectors and unit queries, for each view."""
        if files := self.inputs():
            rows = self.most_stored + self.most_queries
            vectors = read_vectors(files, rows if self.settings.sizes == "paper" else None)
            if len(vectors) < 10:
                raise ValueError(f"{files[0]} holds {len(vectors)} vectors, and distortion needs at least 10")
        else:  # A common offset gives these a mean inner product near 0.09, like the paper's.
            vectors = self.rng("vectors").normal(0.315, 1, (self.most_stored + self.most_queries, 256))
        held_out = min(self.most_queries, len(vectors) // 5)
        stored, queries = split(vectors, held_out, self.rng("split"), self.most_stored)
        if not np.ptp(stored, axis=0).any():
            raise ValueError(f"the vectors in {files[0]} all point the same way, so they cannot be centred")
        mean = stored.mean(axis=0, dtype=np.float64).astype(np.float32)
        return {"given": (stored, queries), "centred": (unit(stored - mean), unit(queries - mean))}

    def prepare(self) -> None:
        try_own(self.settings.methods, self.views["given"][0].shape[1], report.BITS, self.settings.device)

    def examples(self) -> list[str]:
        return [
            f"{method}/{bits}/{rotation}"
            for rotation in range(self.rotations)
            for method in self.settings.methods
            for bits in report.BITS
        ]

    def compute(self, example: str) -> dict[str, Any]:
        method, bits, rotation = example.split("/")
        dim = self.views["given"][0].shape[1]
        make: Callable[..., Any] = partial(OwnQuantizer, method) if is_own(method) else METHODS[method]
        quantizer = make(dim, int(bits), int(self.rng("rotation", rotation).integers(2**31)))
        measured = {view: self._measure(quantizer, int(bits), *pair) for view, pair in self.views.items()}
        return {"stored_bits": 8 * quantizer.bytes_per_vector / dim, **measured}

    def _measure(
        self, quantizer: Quantizer | OwnQuantizer, bits: int, stored: np.ndarray, queries: np.ndarray
    ) -> dict:
        if isinstance(quantizer, OwnQuantizer):
            quantizer.fit(torch.from_numpy(stored), self.settings.device)
        step = 2.0**-bits / (3 * quantizer.dim**0.5)  # A standard deviation spans a few bins.
        every, groups = Errors(step), [Errors(step) for _ in paper.FIGURE_2_PRODUCTS if bits == 2]
        q, squares = torch.from_numpy(queries).to(self.settings.device), 0.0
        for block in torch.from_numpy(stored).split(BLOCK):
            x = block.to(q.device)
            residual = x - quantizer.decode(quantizer.encode(x))[: len(x)]
            squares += np.square(residual.cpu().numpy()).sum(dtype=np.float64)
            every.add(errors := (q @ residual.T).cpu().numpy())
            if groups:
                products = (q @ x.T).cpu().numpy()
                for centre, group in zip(paper.FIGURE_2_PRODUCTS, groups, strict=True):
                    group.add(errors[abs(products - centre) < report.GROUP_RADIUS])
        return {"d_mse": squares / len(stored), "errors": vars(every), "groups": [vars(g) for g in groups]}

    def summarise(self, computed: dict[str, Any]) -> dict[str, Any]:
        views = {}
        for view, (stored, queries) in self.views.items():
            blocks = range(0, len(stored), BLOCK)
            products = Errors(1.0)
            for start in blocks:
                products.add(queries @ stored[start : start + BLOCK].T)
            views[view] = {
                "mean_product": _rounded(products.total / products.pairs),
                "mean_square_product": _rounded(products.squares / products.pairs),
                "methods": {
                    method: [self._point(computed, view, method, bits) for bits in report.BITS]
                    for method in self.settings.methods
                },
            }
        sizes = {"dim": stored.shape[1], "vectors": len(stored), "queries": len(queries)}
        return {**sizes, "rotations": self.rotations, "views": views}

    def _point(self, computed: dict[str, Any], view: str, method: str, bits: int) -> dict[str, Any]:
        runs = [computed[f"{method}/{bits}/{rotation}"] for rotation in range(self.rotations)]
        errors = [run[view]["errors"] for run in runs]
        return {
            "bits": bits,
            "stored_bits": _rounded(runs[0]["stored_bits"]),
            # One number for each rotation.
            "d_mse": [_rounded(run[view]["d_mse"]) for run in runs],
            "d_prod": [_rounded(each["squares"] / each["pairs"]) for each in errors],
            "bias": [_rounded(each["total"] / each["pairs"]) for each in errors],
            "errors": _pooled(errors),
            "groups": [
                _pooled(list(group)) for group in zip(*(r[view]["groups"] for r in runs), strict=True)
            ],
        }

    @staticmethod
    def figures(result: dict[str, Any]) -> dict[str, Figure]:
        drawings = {"figure1": report.figure1, "figure2": report.figure2, "figure3": report.figure3}
        return {
            f"{stem}-{view}": draw(result, view)
            for view in result["summary"]["views"]
            for stem, draw in drawings.items()
        }

    @staticmethod
    def tables(result: dict[str, Any]) -> dict[str, Table]:
        return {f"errors-{view}": report.table(result, view) for view in result["summary"]["views"]}


def _rounded(value: float) -> float:
    return float(f"{value:.5g}")


def _pooled(runs: list[dict[str, Any]]) -> dict[str, Any] | None:
    """All rotations' errors as one histogram, less the tails too thin to see. None if there are no pairs."""
    if not (pairs := sum(run["pairs"] for run in runs)):
        return None
    bins = sum((Counter({int(i): count for i, count in run["bins"].items()}) for run in runs), Counter())
    tallest = max(bins.values())
    seen = [i for i, count in bins.items() if count > tallest / 500]
    mean, square = (sum(run[moment] for run in runs) / pairs for moment in ("total", "squares"))
    return {
        "pairs": pairs,
        "mean": _rounded(mean),
        "deviation": _rounded(max(square - mean**2, 0) ** 0.5),
        "step": runs[0]["step"],
        "first_bin": min(seen),
        "counts": [bins[i] for i in range(min(seen), max(seen) + 1)],
    }
