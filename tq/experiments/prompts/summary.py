"""Every cache against the plain one on the same prompts, and whether the scores can tell caches apart."""

from collections import Counter
from typing import Any

import numpy as np

from tq.experiments.harness.statistics import mean_interval, paired_interval, sign_test
from tq.experiments.methods import EXACT, FULL

Record = dict[str, Any]  # Each field is a fact about the prompt, or a dict with an entry for each method.
AVERAGE = "Average"  # The part of a summary that has all the prompts of the other parts.
CONTROL = "mse-1"  # One bit ruins a cache, so a task on which that loses nothing measures nothing.


def compare(records: dict[Any, Record], names: list[str] | None, pass_mark: float) -> dict[str, Any]:
    """One part of a summary, of these methods or else of all. A prompt that one lacks has the score None."""
    held = dict.fromkeys(name for record in records.values() for name in record["score"])
    methods = {name: _method(records, name) for name in names or held if name in held}
    idle = [name for name, x in methods.items() if not x["codes_read"] and name not in (FULL, EXACT)]
    if idle and names and CONTROL in methods:
        raise ValueError(
            f"{idle[0]} kept every prompt exactly, so nothing compressed was read and its score would mean "
            "nothing. The prompts must be longer than the tokens that it keeps exact"
        )
    return {
        "prompts": len(records),
        "tasks": Counter(example.task for example in records),
        "mean_tokens": np.mean([record["tokens"] for record in records.values()]),
        "cut_prompts": sum(record.get("at_limit", False) for record in records.values()),
        "not_evidence": objection(methods, pass_mark) if pass_mark else None,
        "methods": methods,
    }


def _method(records: dict[Any, Record], name: str) -> dict[str, Any]:
    tasks = [example.task for example, record in records.items() if name in record["score"]]
    own, counts = [record for record in records.values() if name in record["score"]], Counter(tasks)
    scores, plain = (np.array([record["score"][x] for record in own]) for x in (name, FULL))
    weights = len(own) / len(counts) / np.array([counts[task] for task in tasks])  # Tasks weigh the same.
    method = {
        "bits": np.mean([record["bits"][name] for record in own]),
        "codes_read": sum(bool((record.get("read") or record["kl"])[name]) for record in own),
        "score": mean_interval(weights * scores),
        "change": paired_interval(weights * scores, weights * plain),
        "signs": sign_test(scores, plain),
        "scores": [round(x["score"][name], 4) if name in x["score"] else None for x in records.values()],
    }
    # An example of format 1 may lack these two. It may also lack `read`, and then any KL counts as a read.
    if all("answer_kl" in record for record in own):
        method["answer_kl"] = mean_interval([record["answer_kl"][name] for record in own])
    if all("reply" in record for record in own):
        method["same_reply"] = np.mean([record["reply"][name] == record["reply"][FULL] for record in own])
    return method


def objection(methods: dict[str, Any], pass_mark: float) -> str | None:
    """Why the scores are not evidence, or None if they are."""
    reasons = ["the plain cache fails this task"] if methods[FULL]["score"]["mean"] < pass_mark else []
    if not (control := methods.get(CONTROL)):
        reasons.append("the run lacks the controls, a lossless cache and a deliberately bad one")
    # On a few prompts the interval has little or no width, so the sign test must agree.
    elif not reasons and (control["change"]["high"] >= 0 or control.get("signs", {}).get("p", 0) > 0.05):
        reasons.append(f"{CONTROL}, a deliberately bad cache, is not clearly worse than the plain one")
    return ", and ".join(reasons) or None
