"""The speed experiment's figures and tables. A row that failed has no times, and only tables show it."""

from typing import Any

import matplotlib.pyplot as plt
from matplotlib.figure import Figure

from tq.experiments.experiment import Result
from tq.experiments.harness.table import Table
from tq.experiments.methods import method_colour, method_label
from tq.experiments.speed.plan import Row
from tq.experiments.style import BLACK, legend_below, literal, source_label

TITLES = {"step": "Attention", "decode": "Decoding", "prefill": "Prefill"}
SPREAD = ("median", "low", "high")
QUARTILES = "Medians of interleaved rounds, with the quartiles in brackets."


def _curve(ax: Any, points: dict[int, Any], unit: float, **style: Any) -> None:
    """A median against the context, in a band between the quartiles."""
    points = {tokens: x for tokens, x in sorted(points.items()) if x}
    median, low, high = ([unit * x.get(key, x["median"]) for x in points.values()] for key in SPREAD)
    ax.plot(list(points), median, markersize=4, **style)
    ax.fill_between(list(points), low, high, color=style["color"], alpha=0.15, linewidth=0)


def _against_context(results: tuple[Result, ...], task: str, label: str) -> Figure:
    """For each result, model and batch: times on the left, and on the right the speed over the best plain."""
    panels: dict[str, list[Row]] = {}
    for result in results:
        source = f"{source_label(result)}: " if len(results) > 1 else ""
        for row in filter(lambda row: "seconds" in row, result["summary"].get(task, ())):
            panels.setdefault(f"{source}{literal(row['model'])}, batch of {row['batch']}", []).append(row)
    methods = dict.fromkeys(name for result in results for name in result["settings"]["methods"])
    count = len(panels) or 1
    figure, axes = plt.subplots(count, 2, figsize=(7.5, 0.7 + 3 * count), squeeze=False)
    for (title, rows), (left, right) in zip(panels.items(), axes, strict=False):
        groups = [x for x in rows[0]["speed_up"] if task == "step" or x == "plain"]
        for group, line in zip(groups, ("-", "--"), strict=False):
            best = {x["tokens"]: x["seconds"].get(_against(x, group)) for x in rows}
            _curve(left, best, 1e3, color=BLACK, linestyle=line, label=f"fastest {group}")
        for number, name in enumerate(methods):  # A family shares its colour, so the markers differ.
            style = {"color": method_colour(name), "marker": "osD^v<>"[number % 7]}
            if name in rows[0]["speed_up"][groups[0]]:
                times = {x["tokens"]: x["seconds"].get(name) for x in rows}
                _curve(left, times, 1e3, label=literal(method_label(name)), **style)
                _curve(right, {x["tokens"]: x["speed_up"][groups[0]][name] for x in rows}, 1, **style)
        right.axhline(1, color=BLACK, linewidth=1)
        across = {"xscale": "log" if task == "step" else "linear", "xlabel": "context (tokens)"}
        left.set(ylabel=label, **across | ({"yscale": "log"} if task == "step" else {"ylim": 0}))
        left.set_title(title, loc="left")
        right.set(ylim=0, ylabel=f"times as fast as {groups[0]}", **across)
    legend_below(figure, 4)
    if not panels:
        figure.suptitle("This was not timed.")
    return figure


def figures(*results: Result) -> dict[str, Figure]:
    """The whole model's time for a token, and one layer's."""
    return {
        "speed": _against_context(results, "decode", "time for a token (ms)"),
        "speed_step": _against_context(results, "step", "one layer's attention (ms)"),
    }


def _against(row: Row, group: str) -> str:
    return next((ratio["against"] for ratio in row["speed_up"][group].values() if ratio), "")


def _cell(value: Any, unit: float = 1, spec: str = ",.4g") -> str:
    if not isinstance(value, dict):
        return f"{value:,}" if isinstance(value, int) else str(value)
    median, *rest = (format(unit * value[key], spec) for key in SPREAD if key in value)
    return f"{median} [{', '.join(rest)}]" if rest else median


def _table(rows: list[Row], caption: str) -> Table:
    """A column for each key that is filled in some row."""
    header = list({key: None for row in rows for key, cell in row.items() if cell}) or ["Nothing is timed"]
    return Table(header, [[row.get(key, "") for key in header] for row in rows], f"{caption} {QUARTILES}")


def tables(*results: Result) -> dict[str, Table]:
    """The ratios, and then each task in full."""
    ratios, full = [], dict[str, list[Row]]()
    for result in results:
        source = {"source": source_label(result) if len(results) > 1 else ""}
        for task, row in ((task, row) for task, rows in result["summary"].items() for row in rows):
            facts = {key: _cell(x) for key, x in row.items() if not isinstance(x, dict) or "median" in x}
            failed, backends = row.get("failed", {}), row.get("backends", {})
            notes = {name: f" {backend}" for name, backend in backends.items()}
            notes |= {name: f"{notes[name]}, error {x:.1g}" for name, x in row.get("error", {}).items()}
            times = {name: _cell(x, 1e3) + notes.get(name, "") for name, x in row.get("seconds", {}).items()}
            full.setdefault(task, []).append(source | facts | times | failed)
            if task in TITLES:
                group, ours = next(iter(row.get("speed_up", {"": {}}).items()))
                marks = {name: f" ({backend})" for name, backend in backends.items() if "torch" in backend}
                cells = {
                    k: _cell(x, spec=".2f") + marks.get(k, "") if x else "failed" for k, x in ours.items()
                }
                where = {"task": TITLES[task]} | {key: facts.get(key) for key in ("model", "batch", "tokens")}
                ratios.append(source | where | {"against": failed.get("all") or _against(row, group)} | cells)
    caption = "Times as fast as the fastest plain form, so below 1 is slower."
    caption += " A fitted recipe on random weights has a synthetic profile." * ("'synthetic'" in str(full))
    details = "Times are in ms, with the backend that ran and its relative error against PyTorch."
    shown = {f"speed_{task}": _table(rows, details) for task, rows in full.items() if task != "other"}
    return {"speed": _table(ratios, caption)} | shown
