"""Exact tokens, as floats or in the 8 bits of `tq.kv.window`: reading them into a tile, and writing one."""

import numpy as np

from tq.kernels.cpu.floats import BFLOAT16, TINY, read, write
from tq.kernels.cpu.job import AttendJob, ExactTokens, InBytes, Task
from tq.kernels.cpu.means import add_mean, rope_position
from tq.kernels.cpu.products import BLOCK, add_product
from tq.kernels.cpu.simd import LANES, Bytes, Floats, clear, kernel, load, present, store
from tq.kv.window import REACH, STEP_BYTES


@kernel
def to_bytes(x: Floats, dim: int, form: InBytes, out: Bytes, stride: int, spare: Floats) -> None:
    """`tq.kv.window.to_bytes` for one vector. `spare` holds a row."""
    largest, one = TINY, 1
    clear(spare, stride)
    add_product(x, one, stride, form.rotation, dim, dim, dim, spare)
    for j in range(dim):
        if not abs(spare[j]) <= largest:  # This is also true of NaN, which the step then carries.
            largest = abs(spare[j])
    step = write(out + dim, BFLOAT16, 0, TINY if largest < TINY * REACH else largest / REACH)
    for j in range(dim):
        out[j] = np.int64(np.rint(spare[j] / step)) & 0xFF


@kernel
def copy_to_tile(job: AttendJob, task: Task, exact: ExactTokens, side: int, first: int, count: int) -> None:
    """Fill the tile with `count` exact keys (side 0) or values (1) from row `first` on, in float32."""
    codes, tensor, form = job.keys, exact.keys, exact.key_bytes
    if side:
        codes, tensor, form = job.values, exact.values, exact.value_bytes
    dim, head_dim, stride = codes.layout.dim, codes.head_dim, job.row_stride
    vectors, rotated, heads = task.spare, task.spare + BLOCK * stride, dim // head_dim
    clear(vectors, (2 if present(form.rotation) else 1) * BLOCK * stride)
    for head in range(heads):
        row, out = (task.head * heads + head) * exact.rows + first, vectors + head * head_dim
        if not present(form.rotation):
            for t in range(count):
                read(tensor, exact.dtype_code, (row + t) * head_dim, head_dim, out + t * stride)
            continue
        for t in range(count):
            held, y = tensor + (row + t) * (head_dim + STEP_BYTES), rotated + t * stride
            read(held + head_dim, BFLOAT16, 0, 1, y)
            step = y[0]
            for j in range(head_dim):
                y[j] = np.float32(np.int8(held[j])) * step
        add_product(rotated, count, stride, form.inverse, head_dim, head_dim, head_dim, out)
    position = rope_position(codes, task.batch, exact.start + first)
    for t in range(count):
        if form.centred:
            add_mean(vectors + t * stride, 1.0, codes, task.head, position + t, rotated)
        for j in range(0, dim, LANES):
            store(task.tile + (j * BLOCK + t * LANES), load(vectors + (t * stride + j), LANES))
