"""Reading format 1, in which `recall`, `index-time` and `search` each had a layout of its own."""

from typing import Any

from tq.experiments.experiment import Result
from tq.experiments.harness.clock import spread


def _steps(times: dict[str, list[float]]) -> dict[str, Any]:
    return {step.replace("single", "alone"): spread(seconds) for step, seconds in times.items()}


def example(name: str, old: dict[str, Any], most: int) -> tuple[Any, dict[str, Any]]:
    """A saved example's fields, and its value as it is now computed."""
    match name.split("/"):
        case which, fold, bits, method:  # recall
            return (which, most, int(fold), int(bits), method), {method: old.pop("set") | old}
        case dim, bits, method:  # index-time, which did not name its set
            row = old | _steps(old["times"]) | {"dim": int(dim), "queries": 200}
            return (f"vectors-{dim}", most, 0, int(bits), method), {method: row}
    (which, bits), methods = name.split("/"), old.pop("methods")
    rows = {name: old | x | _steps({"alone": x["alone"], "batch": x["batch"]}) for name, x in methods.items()}
    return (which, most, 0, int(bits), ""), rows


def summary(result: Result) -> dict[str, Any]:
    """An old summary as rows. What is no longer measured, such as a method's `lead` over a rival, is kept."""
    old, rows = result["summary"], []
    for name, facts in old.get("sets", {}).items():  # recall
        for bits, case in facts.pop("bits").items():
            shared = {"set": name, "bits": int(bits), **facts, "best_faiss": case["best_faiss"]}
            rows += [shared | {"method": method} | row for method, row in case["methods"].items()]
    for case in old.get("rows", ()):
        if "times" in case:  # index-time
            name = f"{'vectors' if result['data'] else 'random'}-{case['dim']}"
            steps = {"alone" if x == "single" else x: case.pop(x) for x in case["times"]}  # The medians.
            spans = {step: span | {"median": steps[step]} for step, span in _steps(case["times"]).items()}
            rows.append({"set": name, "queries": old["queries"]} | case | spans)
        for method, row in case.pop("methods", {}).items():  # search, with quartiles in milliseconds
            keys = {"recall": "mean", "low": "low", "high": "high"}
            recall = {new: [x[key] for x in row["recall"].values()] for new, key in keys.items()}
            for step in ("alone", "batch"):
                low, median, high = (round(x / 1e3, 6) for x in row[step])
                row[step] = {"median": median, "low": low, "high": high}
            rows.append(case | {"method": method} | row | recall)
    return {"ks": old.get("ks") or [1, old["k"]], "rows": rows}
