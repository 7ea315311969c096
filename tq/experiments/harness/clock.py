"""The experiments' one timer, for a CPU or a GPU.

A machine's speed drifts, so contenders take turns within each round and are compared round by round.
"""

import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch

Samples = dict[str, list[float]]  # contender -> its seconds a call in each round
Turn = Callable[[], float]  # It does some work, and returns the seconds that a call took.


def now(device: str) -> float:
    """The time in seconds, once the device has finished what it was given."""
    if device.startswith("cuda"):
        torch.cuda.synchronize(device)
    return time.perf_counter()


def seconds(work: Callable[[], Any], device: str, calls: int = 1) -> float:
    """The mean time of a call."""
    start = now(device)
    for _ in range(calls):
        work()
    return (now(device) - start) / calls


def take_turns(turns: Mapping[str, Turn], rounds: int, patience: float = np.inf) -> Samples:
    """Each turn times itself. Every round starts one further on, so that no contender is always first.

    One whose samples add up to more than `patience` seconds sits the other rounds out.
    """
    names = list(turns)
    samples: Samples = {name: [] for name in names}
    for number in range(rounds):
        for name in names[number % len(names) :] + names[: number % len(names)]:
            if sum(samples[name]) <= patience:
                samples[name].append(turns[name]())
    return samples


def repeating(work: Callable[[], Any], device: str, least: float) -> Turn:
    """The turn of a call that can be repeated at will. After a warm-up, it lasts about `least` seconds."""
    work()
    calls = max(round(least / seconds(work, device)), 1)
    return lambda: seconds(work, device, calls)


def race(works: Mapping[str, Callable[[], Any]], device: str, rounds: int, least: float) -> Samples:
    """Time such calls in turns."""
    return take_turns({name: repeating(work, device, least) for name, work in works.items()}, rounds)


def spread(samples: Sequence[float] | np.ndarray) -> dict[str, float]:
    """The median with the lower and upper quartiles, to four figures."""
    quartiles = np.quantile(samples, (0.5, 0.25, 0.75))
    return {name: float(f"{x:.4g}") for name, x in zip(("median", "low", "high"), quartiles, strict=True)}


def speed_up(samples: Samples, name: str, baselines: Sequence[str]) -> dict[str, Any] | None:
    """How many times as fast `name` is as the fastest of the baselines that ran. None if none did."""
    ran = [baseline for baseline in baselines if baseline in samples]
    if not ran or name not in samples:
        return None
    best = min(ran, key=lambda baseline: float(np.median(samples[baseline])))
    return {**spread(np.divide(samples[best], samples[name])), "against": best}


def compare(samples: Samples, names: Sequence[str], baselines: Mapping[str, Sequence[str]]) -> dict[str, Any]:
    """Everyone's seconds, and the speed-up of each of these names over each group of baselines."""
    ratios = {group: {name: speed_up(samples, name, x) for name in names} for group, x in baselines.items()}
    return {"seconds": {name: spread(times) for name, times in samples.items()}, "speed_up": ratios}
