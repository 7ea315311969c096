"""Means that RoPE turns: subtracting one from a key, and adding its part to the scores.

With pair i at the angle w t, a query's product with the turned mean is the sum over pairs of
A cos(w t) + B sin(w t). Turning A and B to a block's first position leaves only angles within the block,
and those come from one small table however long the context is.
"""

from tq.kernels.cpu.floats import cosine, sine
from tq.kernels.cpu.products import BLOCK, add_product
from tq.kernels.cpu.simd import LANES, Floats, kernel, load, store
from tq.kernels.cpu.tables import RopeTables


@kernel
def subtract_mean(x: Floats, dim: int, mean: Floats, rope: RopeTables, position: int, spare: Floats) -> None:
    cos, sin = spare, spare + rope.padded
    for i in range(0, rope.padded, LANES):
        phase = load(rope.steps + i, LANES) * position  # wraps, as a phase should
        store(cos + i, cosine(phase))
        store(sin + i, sine(phase))
    for i in range(rope.pairs):
        a, b = i * rope.stride, i * rope.stride + rope.gap
        x[a] -= mean[a] * cos[i] - mean[b] * sin[i]
        x[b] -= mean[b] * cos[i] + mean[a] * sin[i]
    for j in range(2 * rope.pairs, dim):
        x[j] -= mean[j]


@kernel
def find_amplitudes(query: Floats, dim: int, mean: Floats, rope: RopeTables, amplitudes: Floats) -> float:
    """Write every A, then every B. Return the product over the channels that do not turn."""
    for i in range(rope.pairs):
        a, b = i * rope.stride, i * rope.stride + rope.gap
        amplitudes[i] = query[a] * mean[a] + query[b] * mean[b]
        amplitudes[rope.padded + i] = query[b] * mean[a] - query[a] * mean[b]
    steady = 0.0
    for j in range(2 * rope.pairs, dim):
        steady += query[j] * mean[j]
    return steady


@kernel
def add_mean_scores(
    amplitudes: Floats, rows: int, pitch: int, rope: RopeTables, position: int, turned: Floats, scores: Floats
) -> None:
    """For the block of keys from `position` on. `turned` is scratch of the amplitudes' shape."""
    padded = rope.padded
    for i in range(0, padded, LANES):
        phase = load(rope.steps + i, LANES) * position
        cos, sin = cosine(phase), sine(phase)
        for row in range(rows):
            at = row * pitch + i
            a, b = load(amplitudes + at, LANES), load(amplitudes + (at + padded), LANES)
            store(turned + at, a * cos + b * sin)
            store(turned + (at + padded), b * cos - a * sin)
    add_product(turned, rows, pitch, rope.waves, 2 * padded, 2 * padded, BLOCK, scores)
