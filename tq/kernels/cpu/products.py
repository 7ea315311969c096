"""The two small matrix products that do nearly all the arithmetic.

Their second operand lies in strips, one register wide: its element (k, j) is at [j // LANES, k, j % LANES].
A tile is such a matrix with one row for each of `BLOCK` tokens, small enough to stay in the L1 cache.
"""

import numpy as np

from tq.kernels.cpu.simd import LANES, Floats, Lanes, inlined, join, kernel, load, store, sums, zeros

BLOCK = 32  # The number of tokens in a tile.
PAIR, SQUARE = 2 * LANES, LANES * LANES


def in_strips(matrix: np.ndarray) -> np.ndarray:
    """(depth, width) -> (strips, depth, LANES), padded with zeros to an even number of strips."""
    padded = np.pad(matrix, ((0, 0), (0, -matrix.shape[1] % PAIR))).astype(np.float32)
    return padded.reshape(len(matrix), padded.shape[1] // LANES, LANES).transpose(1, 0, 2)


@inlined
def dot_strips(
    a: Floats, rows: int, row_stride: int, b: Floats, height: int, width: int, out: Floats
) -> None:
    """out = a @ b.T, where b has `height` rows, a multiple of LANES. Other rows are `row_stride` apart."""
    for first in range(0, height, LANES):
        for row in range(rows):
            products = zeros(SQUARE)  # Each of LANES rows of b has a register of partial sums.
            for j in range(0, width, LANES):
                products += load(b + (j * height + first * LANES), SQUARE) * load(
                    a + (row * row_stride + j), LANES
                )
            store(out + (row * row_stride + first), sums(products, LANES))


@kernel
def dot_rows(a: Floats, rows: int, row_stride: int, tile: Floats, width: int, out: Floats) -> None:
    """out = a @ tile.T, which is (rows, BLOCK)."""
    dot_strips(a, rows, row_stride, tile, BLOCK, width, out)


@inlined
def _two_strips(strip: Floats, height: int, k: int) -> Lanes:
    """Row k of this strip and of the next, side by side."""
    return join(load(strip + k * LANES, LANES), load(strip + (height + k) * LANES, LANES))


@kernel
def add_product(
    a: Floats, rows: int, row_stride: int, b: Floats, height: int, depth: int, width: int, out: Floats
) -> None:
    """out += a[:, :depth] @ b[:depth], where b has `height` rows in all.

    It rounds `width` up to a pair of strips and may round `rows` up to four, so leave room for both.
    """
    for j in range(0, width, PAIR):
        strip = b + j * height
        for row in range(0, rows - 2, 4):  # Four rows share each load of b.
            x, y = a + row * row_stride, out + (row * row_stride + j)
            y0, y1 = load(y, PAIR), load(y + row_stride, PAIR)
            y2, y3 = load(y + 2 * row_stride, PAIR), load(y + 3 * row_stride, PAIR)
            for k in range(depth):
                shared = _two_strips(strip, height, k)
                y0 += shared * x[k]
                y1 += shared * x[row_stride + k]
                y2 += shared * x[2 * row_stride + k]
                y3 += shared * x[3 * row_stride + k]
            store(y, y0)
            store(y + row_stride, y1)
            store(y + 2 * row_stride, y2)
            store(y + 3 * row_stride, y3)
        for row in range((rows + 1) & -4, rows):  # One or two rows may be left over.
            x, y = a + row * row_stride, out + (row * row_stride + j)
            # With two sums, no addition has to wait for the one before it.
            even, odd = load(y, PAIR), zeros(PAIR)
            for k in range(0, depth - 1, 2):
                even += _two_strips(strip, height, k) * x[k]
                odd += _two_strips(strip, height, k + 1) * x[k + 1]
            if depth & 1:
                even += _two_strips(strip, height, depth - 1) * x[depth - 1]
            store(y, even + odd)
