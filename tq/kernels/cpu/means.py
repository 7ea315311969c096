"""A faster `tq.kv.centring.Centred`: subtracting the mean from a key, and adding it to the scores.

At position t, RoPE rotates the mean's i-th pair of channels by an angle w t. So a query's product with that
mean is the sum over pairs of A cos(w t) + B sin(w t), where the amplitudes A and B do not depend on t.
Rotating (A, B) to a tile's first position leaves only the angles within a tile, and those come from one small
table however long the context is.
"""

from tq.kernels.cpu.floats import cosine, sine
from tq.kernels.cpu.products import BLOCK, add_product
from tq.kernels.cpu.simd import LANES, Floats, kernel, load, store
from tq.kernels.cpu.tables import RopeTables


@kernel
def subtract_mean(x: Floats, dim: int, mean: Floats, rope: RopeTables, position: int, spare: Floats) -> None:
    """x -= apply_rope(mean, rope, position)."""
    cos, sin = spare, spare + rope.padded
    for i in range(0, rope.padded, LANES):
        phase = load(rope.steps + i, LANES) * position  # Overflow is harmless, since 2^32 stands for 2π.
        store(cos + i, cosine(phase))
        store(sin + i, sine(phase))
    for i in range(rope.pairs):
        a, b = i * rope.stride, i * rope.stride + rope.partner_offset
        x[a] -= mean[a] * cos[i] - mean[b] * sin[i]
        x[b] -= mean[b] * cos[i] + mean[a] * sin[i]
    for j in range(2 * rope.pairs, dim):
        x[j] -= mean[j]


@kernel
def find_amplitudes(query: Floats, dim: int, mean: Floats, rope: RopeTables, amplitudes: Floats) -> float:
    """Write every A, then every B. Return query · mean over the channels that RoPE leaves alone."""
    for i in range(rope.pairs):
        a, b = i * rope.stride, i * rope.stride + rope.partner_offset
        amplitudes[i] = query[a] * mean[a] + query[b] * mean[b]
        amplitudes[rope.padded + i] = query[b] * mean[a] - query[a] * mean[b]
    product = 0.0
    for j in range(2 * rope.pairs, dim):
        product += query[j] * mean[j]
    return product


@kernel
def add_mean_scores(
    amplitudes: Floats,
    rows: int,
    row_stride: int,
    rope: RopeTables,
    position: int,
    shifted: Floats,
    scores: Floats,
) -> None:
    """Add the mean's share to the scores of the tile that starts at `position`. `shifted` is scratch."""
    padded = rope.padded
    for i in range(0, padded, LANES):
        phase = load(rope.steps + i, LANES) * position
        cos, sin = cosine(phase), sine(phase)
        for row in range(rows):
            at = row * row_stride + i
            a, b = load(amplitudes + at, LANES), load(amplitudes + (at + padded), LANES)
            store(shifted + at, a * cos + b * sin)
            store(shifted + (at + padded), b * cos - a * sin)
    add_product(shifted, rows, row_stride, rope.cos_sin, 2 * padded, 2 * padded, BLOCK, scores)
