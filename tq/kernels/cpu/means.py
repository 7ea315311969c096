"""A faster `tq.kv.centring`: subtracting the mean from a key, and adding it to the scores.

At position t, RoPE rotates the mean's i-th pair of channels by an angle w t. So a query's product with that
mean is the sum over pairs of A cos(w t) + B sin(w t), where the amplitudes A and B do not depend on t.
Rotating (A, B) to a tile's first position leaves only the angles within a tile, and those come from one small
table however long the context is.
"""

import numpy as np

from tq.kernels.cpu.floats import cosine, sine
from tq.kernels.cpu.job import AttendJob, Task
from tq.kernels.cpu.products import BLOCK, add_product
from tq.kernels.cpu.simd import (
    LANES,
    Floats,
    from_bits,
    inlined,
    kernel,
    load,
    present,
    reinterpret,
    store,
    where,
    zeros,
)
from tq.kernels.cpu.softmax import SCORE_OFFSET
from tq.kernels.cpu.tables import CodeTables, RopeTables


@kernel
def add_rotated(
    x: Floats, weight: float, y: Floats, dim: int, rope: RopeTables, position: int, spare: Floats
) -> None:
    """x += weight * apply_rope(y, rope, position)."""
    cos, sin, factor = spare, spare + rope.padded, np.float32(weight)
    for i in range(0, rope.padded, LANES):
        phase = load(rope.steps + i, LANES) * position  # Overflow is harmless, since 2^32 stands for 2π.
        store(cos + i, cosine(phase))
        store(sin + i, sine(phase))
    for i in range(rope.pairs):
        a, b = i * rope.stride, i * rope.stride + rope.partner_offset
        x[a] += factor * (y[a] * cos[i] - y[b] * sin[i])
        x[b] += factor * (y[b] * cos[i] + y[a] * sin[i])
    for j in range(2 * rope.pairs, dim):
        x[j] += factor * y[j]


@inlined
def rope_position(codes: CodeTables, batch: int, position: int) -> int:
    """The position at which RoPE shows the mean. Keys coded before RoPE count it without padding."""
    return position - codes.padding[batch] if present(codes.padding) else position


@inlined
def gain(codes: CodeTables, head: int, channel: int) -> float | np.float32:
    """What the channel was multiplied by before it was coded."""
    if not present(codes.gains):
        return np.float32(1)
    return reinterpret(np.int32(codes.gains[head * codes.layout.dim + channel] << 16))


@kernel
def add_mean(x: Floats, weight: float, codes: CodeTables, head: int, position: int, spare: Floats) -> None:
    """Add `weight` times the mean, as RoPE shows it at this position, to a vector or to a block of them."""
    dim = codes.layout.dim
    for j in range(0, dim, codes.head_dim):
        add_rotated(x + j, weight, codes.mean + (head * dim + j), codes.head_dim, codes.rope, position, spare)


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
def add_mean_scores(job: AttendJob, task: Task, position: int, uncentred: int) -> None:
    """Add the mean's share to the scores of the tile from `position`, except in the bit mask `uncentred`."""
    rope, padded, rows, row_stride = job.keys.rope, job.keys.rope.padded, task.rows, job.row_stride
    amplitudes, shifted = task.amplitudes, task.temporary
    for i in range(0, padded, LANES):
        phase = load(rope.steps + i, LANES) * position
        cos, sin = cosine(phase), sine(phase)
        for row in range(rows):
            at = row * row_stride + i
            a, b = load(amplitudes + at, LANES), load(amplitudes + (at + padded), LANES)
            store(shifted + at, a * cos + b * sin)
            store(shifted + (at + padded), b * cos - a * sin)
    shares = task.scores + (BLOCK if uncentred else 0)  # A row has zeros after its scores.
    add_product(shifted, rows, row_stride, rope.cos_sin, 2 * padded, 2 * padded, BLOCK, shares)
    if uncentred:
        for row in range(0, rows * row_stride, row_stride):
            # The softmax will add the offset to every score, so an uncentred key's is lowered by as much.
            offset = task.softmax[row + SCORE_OFFSET]
            share = where(from_bits(uncentred, BLOCK), -offset, load(shares + row, BLOCK))
            store(task.scores + row, load(task.scores + row, BLOCK) + share)
            store(shares + row, zeros(BLOCK))
