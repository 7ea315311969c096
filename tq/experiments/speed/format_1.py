"""Results and run folders of format 1, as today's rows. What is no longer measured keeps its numbers."""

from pathlib import Path
from typing import Any

from tq.experiments.harness.clock import compare
from tq.experiments.speed.plan import Row

ONE_LAYER = ("step", "naive", "recipes")


def _where(task: str, settings: Row) -> Row:
    """The model and the batch, which format 1 left to the settings."""
    shape = "random-tiny" if settings["scale"] == "smoke" else "random-8B"
    default = "SmolLM2-135M-Instruct" if (settings["device"], shape) == ("cpu", "random-8B") else shape
    return {"model": shape if task in ONE_LAYER else Path(settings["model"] or default).name, "batch": 1}


def summary(result: Row) -> dict[str, list[Row]]:
    old = result["summary"]
    new = {task: old[task] for task in ("step", "decode", "parts", "rotations") if task in old}
    new |= {task: [old[task]] for task in ("limits", "naive", "prefill") if old.get(task)}
    for row in old.get("lengths", ()):  # `decode` gave a median, and the quartiles of a ratio of times.
        caches, ratios = row["caches"], {}
        for name in row["backends"]:
            high, median, low = (1 / x for x in caches[name]["ratio_quartiles"])
            ratios[name] = {"median": median, "low": low, "high": high, "against": row["best_plain"]}
        seconds = {name: {"median": x["seconds"]} for name, x in caches.items()}
        new.setdefault("decode", []).append(row | {"seconds": seconds, "speed_up": {"plain": ratios}})
    rest = {key: x for key, x in old.items() if key not in (*new, "lengths", "targets")}
    found = {task: [_where(task, result["settings"]) | row for row in rows] for task, rows in new.items()}
    return found | ({"other": [{"retired": rest}]} if rest else {})


def row(task: str, which: str, value: Any, settings: Row) -> Row:
    """An example such as `step/4096` or `memory/mse-3`."""
    where = _where(task, settings) | ({"tokens": int(which)} if task in ("step", "decode") else {"of": which})
    if value is None:
        return where | {"failed": {"all": "out of memory"}}
    if task == "prefill":  # Each round was an example of its own.
        value = {"samples": {name: [time] for name, time in value.items()}}
    if "samples" not in value:
        return where | (value if task in ("limits", "memory", "model") else {"retired": {task: value}})
    samples, groups = value.pop("samples"), {"plain": ["dynamic", "dynamic-folded", "static-folded"]}
    if task in ONE_LAYER:
        dtypes = [name.removesuffix("-folded") for name in samples if name.endswith("-folded")]
        groups = {dtype: [f"{dtype}-folded", f"{dtype}-gqa"] for dtype in dtypes}
    ours = [name for name in samples if not any(name in group for group in groups.values())]
    return where | value | compare(samples, ours, groups)
