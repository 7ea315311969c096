"""The figure and the table that the commands of this family share."""

from collections.abc import Callable, Sequence
from itertools import compress, cycle
from typing import Any

import matplotlib.pyplot as plt
from matplotlib.figure import Figure

from tq.experiments.experiment import Result
from tq.experiments.harness.table import Table
from tq.experiments.methods import EXACT, FULL, method_label
from tq.experiments.style import source_label

Rows = dict[str, dict[str, Any]]  # A summary's methods, by name.
Columns = dict[str, Callable[[dict[str, Any]], object]]  # By heading, what makes a cell from a method's row.


def interval(value: dict[str, float] | None, spec: str) -> str:
    """A mean, and its interval if it has one."""
    if not value or value["low"] == value["high"]:
        return f"{value['mean']:{spec}}" if value else ""
    return f"{value['mean']:{spec}} ({value['low']:{spec}} to {value['high']:{spec}})"


QUALITY: Columns = {
    "Bits per coordinate": lambda row: f"{row['bits']:.2f}",
    "KL": lambda row: interval(row["kl"], ".2g"),
    "Perplexity": lambda row: f"{row['perplexity']:.2f}",
    "Change in perplexity": lambda row: interval(row["perplexity_change"], "+.1%"),
}


def caption(result: Result) -> str:
    """What was scored, what the intervals cover, and any reason for doubt."""
    summary, seeds = result["summary"], result["settings"].get("seeds", 1)
    text = f"Not evidence: {summary['not_evidence']}. " if summary["not_evidence"] else ""
    text += "{0}, {documents} × {length:,} tokens".format(result["settings"]["model"], **summary["protocol"])
    text += f". In brackets, 95% intervals over {summary['intervals']}"
    text += f" and {seeds} seeds." if seeds > 1 else "."
    if floor := summary["methods"].get(EXACT):
        text += (
            f" Rounding alone costs the lossless cache a KL of {floor['kl']['mean']:.2g}, which is the floor."
        )
    return text


def table(results: Sequence[Result], columns: Columns, labels: dict[str, str]) -> Table:
    """A row for each method of each result. A column that no method fills is left out."""
    rows: list[list[object]] = [
        [
            labels.get(name, name),
            source_label(result) * (len(results) > 1),
            *(x(row) for x in columns.values()),
        ]
        for result in results
        for name, row in result["summary"]["methods"].items()
        if name != FULL or "Perplexity" in columns  # Its other scores are zero.
    ]
    filled = [True, *(any(row[i] != "" for row in rows) for i in range(1, 2 + len(columns)))]
    header = list(compress(["Method", "Source", *columns], filled))
    return Table(header, [list(compress(row, filled)) for row in rows], " ".join(map(caption, results)))


def series(results: Sequence[Result], by_bits: bool) -> dict[str, Rows]:
    """Each result's methods under its label, with the fewest bits first or else in the order of the run."""
    rows = (result["summary"]["methods"].items() for result in results)
    ordered = (sorted(each, key=lambda item: item[1]["bits"] * by_bits) for each in rows)
    return {source_label(result): dict(each) for result, each in zip(results, ordered, strict=True)}


def by_method(sources: dict[str, Rows], labels: dict[str, str]) -> Figure:
    """Each method's KL with its interval, from the top down, and its bits at the right."""
    # A KL of zero, such as the plain cache's, has no place on the axis.
    sources = {key: {k: x for k, x in rows.items() if x["kl"]["mean"] > 0} for key, rows in sources.items()}
    names = list(dict.fromkeys(name for rows in sources.values() for name in rows))
    figure, axis = plt.subplots(figsize=(7.5, 1.3 + (0.16 + 0.12 * len(sources)) * len(names)))
    for (place, (source, rows)), marker in zip(enumerate(sources.items()), cycle("osD^v"), strict=False):
        places = [names.index(name) + 0.7 * ((place + 0.5) / len(sources) - 0.5) for name in rows]
        mean, low, high = ([row["kl"][key] for row in rows.values()] for key in ("mean", "low", "high"))
        (dots,) = axis.plot(mean, places, marker, ms=5, label=source)
        axis.hlines(places, low, high, color=dots.get_color())
    axis.set_yticks(range(len(names)), [method_label(labels.get(x, x), 40) for x in names])
    axis.set(xscale="log", xlabel="KL from the plain cache (nats per token)", ylim=(len(names) - 0.5, -0.6))
    axis.xaxis.set_major_formatter("{x:g}")
    axis.grid(axis="x", which="both", alpha=0.3)
    bits = [dict.fromkeys(f"{x[name]['bits']:.2f}" for x in sources.values() if name in x) for name in names]
    right = axis.secondary_yaxis("right", ylabel="bits per coordinate")
    right.set_yticks(range(len(names)), [", ".join(each) for each in bits])
    if len(sources) > 1:
        figure.legend(loc="outside lower center", ncols=3)
    return figure
