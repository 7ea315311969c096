"""The online softmax: weights for a tile at a time, and the merging of parts that threads did apart.

A row keeps the highest score so far (its peak), and its weights' sum and weighted total relative to that.
"""

import math

from tq.kernels.cpu.floats import LOWEST, TINY, exp
from tq.kernels.cpu.job import AttendJob, Task
from tq.kernels.cpu.products import BLOCK
from tq.kernels.cpu.simd import (
    Floats,
    clear,
    from_bits,
    inlined,
    kernel,
    largest,
    load,
    store,
    to_bits,
    total,
    where,
)

# A row of `task.softmax` holds BLOCK partial sums of weights, then these two.
PEAK = BLOCK
STEADY = BLOCK + 1  # what the mean of the keys adds to every score that comes from codes


@inlined
def mass_of(state: Floats) -> float:
    return total(load(state, BLOCK))


@kernel
def weigh(job: AttendJob, task: Task, totals: Floats) -> None:
    """Turn the scores into weights. Where a peak rises, shrink what that row has gathered."""
    group, pitch = job.group, job.pitch
    for query in range(task.queries):
        seen = from_bits(task.seen[query], BLOCK)
        for row in range(query * group, (query + 1) * group):
            state, place = task.softmax + row * pitch, task.scores + row * pitch
            scores = where(seen, load(place, BLOCK) + state[STEADY], LOWEST)
            mass, peak = load(state, BLOCK), state[PEAK]
            if to_bits(scores > peak):  # rare after the first few tiles
                state[PEAK] = largest(where(scores > peak, scores, peak))
                decay, peak = math.exp(peak - state[PEAK]), state[PEAK]
                mass = mass * decay
                for j in range(row * pitch, (row + 1) * pitch, BLOCK):
                    store(totals + j, load(totals + j, BLOCK) * decay)
            weights = where(seen, exp(scores - peak), 0.0)
            store(place, weights)
            store(state, mass + weights)


@kernel
def merge(partials: Floats, parts: int, apart: int, dim: int, out: Floats) -> None:
    """One row's output from its parts, each of them a peak, a sum of weights and `dim` totals."""
    peak, mass = LOWEST, 0.0
    for part in range(parts):
        peak = max(peak, partials[part * apart])
    for part in range(parts):
        mass += math.exp(partials[part * apart] - peak) * partials[part * apart + 1]
    clear(out, dim)
    for part in range(parts):
        partial = partials + part * apart
        share = math.exp(partial[0] - peak) / max(mass, TINY)
        for j in range(dim):
            out[j] += share * partial[2 + j]
