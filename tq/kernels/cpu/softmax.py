"""The online softmax: weights for a tile at a time, and the merging of splits that different threads did.

Each row keeps the running maximum m of its scores, the denominator Σ exp(score - m), and the numerator
Σ exp(score - m) value. The attention output is the numerator over the denominator.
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

# A row of `task.softmax` holds BLOCK partial sums of the denominator, and then these two numbers.
RUNNING_MAX = BLOCK
SCORE_OFFSET = BLOCK + 1  # What the keys' mean adds to every coded score, in channels without RoPE.


@inlined
def denominator_of(state: Floats) -> float:
    return total(load(state, BLOCK))


@kernel
def update_softmax(job: AttendJob, task: Task, numerators: Floats) -> None:
    """Replace the tile's scores by weights. Where a running maximum rises, rescale that row's sums."""
    group, row_stride = job.group, job.row_stride
    for query in range(task.queries):
        seen = from_bits(task.seen[query], BLOCK)
        for row in range(query * group, (query + 1) * group):
            state, place = task.softmax + row * row_stride, task.scores + row * row_stride
            scores = where(seen, load(place, BLOCK) + state[SCORE_OFFSET], LOWEST)
            denominator, running_max = load(state, BLOCK), state[RUNNING_MAX]
            if to_bits(scores > running_max):  # This is rare after the first few tiles.
                state[RUNNING_MAX] = largest(where(scores > running_max, scores, running_max))
                rescale, running_max = math.exp(running_max - state[RUNNING_MAX]), state[RUNNING_MAX]
                denominator = denominator * rescale
                for j in range(row * row_stride, (row + 1) * row_stride, BLOCK):
                    store(numerators + j, load(numerators + j, BLOCK) * rescale)
            weights = where(seen, exp(scores - running_max), 0.0)
            store(place, weights)
            store(state, denominator + weights)


@kernel
def merge(partials: Floats, splits: int, split_stride: int, dim: int, out: Floats) -> None:
    """One row's output from its splits. Each is a running maximum, a denominator and a numerator of `dim`."""
    running_max, denominator = LOWEST, 0.0
    for split in range(splits):
        running_max = max(running_max, partials[split * split_stride])
    for split in range(splits):
        denominator += (
            math.exp(partials[split * split_stride] - running_max) * partials[split * split_stride + 1]
        )
    clear(out, dim)
    for split in range(splits):
        partial = partials + split * split_stride
        weight = math.exp(partial[0] - running_max) / max(denominator, TINY)
        for j in range(dim):
            out[j] += weight * partial[2 + j]
