"""The first stage of a search: bounding scores from the codes' signs, by look-ups within registers.

Four signs have 16 patterns, so a query's inner products with all of them make a table of 16 bytes. One
instruction looks up a whole register of vectors in it, as in faiss's FastScan. The signs of a code point
about 37 degrees away from it, which gives an estimate of its score with a known noise, as in RaBitQ.
"""

import math

import numpy as np

from tq.index.planes import BLOCK
from tq.kernels.cpu.floats import TINY
from tq.kernels.cpu.simd import (
    Bytes,
    Floats,
    Ints,
    Lanes,
    inlined,
    join,
    kernel,
    load,
    look_up_bytes,
    reinterpret,
    store,
    to_floats,
    zeros,
)

WORDS = BLOCK // 4  # A 32-bit lane holds a byte of each of four vectors.
TOP = 31  # The largest entry. Eight then add up within a byte, and those of 8,192 signs within 16 bits.


@kernel
def make_tables(
    query: Floats, dim: int, gain: float, noise: float, margin: float, tables: Bytes, line: Floats
) -> None:
    """Fill dim / 4 tables. Before its scale, a code's bound is line[0] * (sum of entries) + line[1].

    `gain` times a code's signs is the code, plus an error at right angles to it of `noise` per coordinate.
    The bound is `margin` standard deviations above the estimate.
    """
    widest, absolute, squared = float(np.float64(TINY)), 0.0, 0.0
    for j in range(0, dim, 4):
        width = 0.0
        for i in range(j, j + 4):
            width += abs(query[i])
            squared += np.float64(query[i]) ** 2
        widest, absolute = max(widest, width), absolute + width
    step = widest / TOP
    for j in range(0, dim, 4):
        for pattern in range(16):
            agreeing = 0.0  # Over the four signs, the inner product is twice this, less `width`.
            for i in range(4):
                agreeing += max(query[j + i] if pattern >> i & 1 else -query[j + i], 0.0)
            tables[4 * j + pattern] = int(agreeing / step + 0.5)
    rounding = (2 * gain * step) ** 2 / 12 * (dim / 4)
    line[0] = 2 * gain * step
    line[1] = margin * math.sqrt(noise**2 * squared + rounding) - gain * absolute


@inlined
def _entries(signs: Ints, tables: Bytes, byte: int) -> Lanes:
    """For every vector of a block, the sum of the two entries that one byte of its signs chooses."""
    both, pair = load(signs + byte * WORDS, WORDS), tables + 32 * byte
    return look_up_bytes(pair, both & 0x0F0F0F0F) + look_up_bytes(pair + 16, both >> 4 & 0x0F0F0F0F)


@inlined
def _four_entries(signs: Ints, sign_step: int, tables: Bytes, table_step: int, byte: int) -> Lanes:
    return join(
        join(_entries(signs, tables, byte), _entries(signs + sign_step, tables + table_step, byte)),
        join(
            _entries(signs + 2 * sign_step, tables + 2 * table_step, byte),
            _entries(signs + 3 * sign_step, tables + 3 * table_step, byte),
        ),
    )


@inlined
def add_up(signs: Ints, sign_step: int, tables: Bytes, table_step: int, size: int, totals: Ints) -> None:
    """Sum the entries that `size` bytes of signs choose, for four pairs of a block and a query's tables.

    One of the steps from pair to pair is 0, so that the compiler shares those loads. Of a lane's four sums,
    `totals` gets the even two and, `BLOCK` words on, the odd two, in 16 bits each.
    """
    whole = odd = reinterpret(zeros(BLOCK))
    for byte in range(0, size - 3, 4):
        sums = _four_entries(signs, sign_step, tables, table_step, byte)
        for more in range(1, 4):
            sums += _four_entries(signs, sign_step, tables, table_step, byte + more)
        whole, odd = whole + sums, odd + (sums >> 8 & 0x00FF00FF)
    for byte in range(size & -4, size):
        sums = _four_entries(signs, sign_step, tables, table_step, byte)
        whole, odd = whole + sums, odd + (sums >> 8 & 0x00FF00FF)
    store(totals, whole - (odd << 8))
    store(totals + BLOCK, odd)


@inlined
def upper_bounds(totals: Ints, line: Floats, scales: Floats, offsets: Floats) -> Lanes:
    """From one pair's totals, a block's bounds. line[2] multiplies the offsets, and line[3] is added."""
    even, odd = load(totals, WORDS), load(totals + BLOCK, WORDS)
    sums = to_floats(join(join(even & 0xFFFF, odd & 0xFFFF), join(even >> 16, odd >> 16)))
    return (sums * line[0] + line[1]) * load(scales, BLOCK) + (load(offsets, BLOCK) * line[2] + line[3])
