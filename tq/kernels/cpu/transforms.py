"""A faster `tq.kv.transform`: fitted bases, in which a block of heads is coded as one vector.

Attention treats the block as one wide head, whose queries are zero outside their own head's channels. The
basis then moves onto the query and the output, as a rotation does. Only keys coded before RoPE are rebuilt.
"""

from tq.kernels.cpu.floats import cosine, sine
from tq.kernels.cpu.job import AttendJob, Task, own_head
from tq.kernels.cpu.means import add_rotated, rope_position
from tq.kernels.cpu.products import BLOCK, PAIR, add_product, dot_strips
from tq.kernels.cpu.simd import LANES, Floats, clear, inlined, kernel, load, present, store
from tq.kernels.cpu.tables import CodeTables


@inlined
def _of_block(matrices: Floats, block: int, height: int, dim: int) -> Floats:
    return matrices + block * height * ((dim + PAIR - 1) // PAIR * PAIR)


@kernel
def to_components(
    codes: CodeTables, block: int, position: int, x: Floats, stride: int, spare: Floats
) -> None:
    """Replace a centred vector by its components. `spare` holds two rows."""
    dim, one = codes.layout.dim, 1
    if present(codes.transform.sorting):  # Undo RoPE.
        clear(spare, stride)
        for j in range(0, dim, codes.head_dim):
            add_rotated(spare + j, 1.0, x + j, codes.head_dim, codes.rope, -position, spare + stride)
    else:
        for j in range(dim):
            spare[j] = x[j]
    clear(x, stride)
    add_product(spare, one, stride, _of_block(codes.transform.basis, block, dim, dim), dim, dim, dim, x)


@kernel
def fold_queries(job: AttendJob, task: Task) -> None:
    """Fill `task.rotated` with what meets the keys' levels, or else the rebuilt keys."""
    keys, row_stride = job.keys, job.row_stride
    width, dim, sorting = keys.layout.width, keys.layout.dim, keys.transform.sorting
    if not present(sorting):
        matrix = _of_block(keys.transform.rebuild, task.head % job.heads, width, dim)
        for row in range(task.rows):  # Only the strips of the row's own head are not zero.
            own, one = own_head(job, row) * keys.head_dim, 1
            start, out = own & -LANES, task.rotated + row * row_stride
            query, strips = task.query + (row * row_stride + start), matrix + start * width
            dot_strips(query, one, row_stride, strips, width, own + keys.head_dim - start, out)
        return
    for j in range(dim):
        task.amplitudes[j] = keys.mean[task.head * dim + sorting[j]]  # `rebuild` adds the mean itself.
        for row in range(0, task.rows * row_stride, row_stride):
            task.rotated[row + j] = task.query[row + sorting[j]]


@kernel
def unfold_values(job: AttendJob, task: Task) -> None:
    """Add the vectors that the numerator's levels stand for to `task.result`."""
    width, dim = job.values.layout.width, job.values.layout.dim
    matrix = _of_block(job.values.transform.rebuild, task.head % job.heads, width, dim)
    add_product(task.numerator, task.rows, job.row_stride, matrix, width, width, dim, task.result)


@kernel
def rebuild(job: AttendJob, task: Task, position: int) -> None:
    """Replace the tile's levels by the keys that they stand for. Its first token is at `position`."""
    keys, tile, row_stride = job.keys, task.tile, job.row_stride
    width, dim, pairs = keys.layout.width, keys.layout.dim, keys.transform.pairs
    levels, vectors = task.spare, task.spare + BLOCK * row_stride
    for t in range(BLOCK):
        for j in range(0, width, LANES):
            store(levels + (t * row_stride + j), load(tile + (j * BLOCK + t * LANES), LANES))
        for j in range(0, dim, LANES):
            store(vectors + (t * row_stride + j), load(task.amplitudes + j, LANES))
    matrix = _of_block(keys.transform.rebuild, task.head % job.heads, width, dim)
    add_product(levels, BLOCK, row_stride, matrix, width, width, dim, vectors)

    position = rope_position(keys, task.batch, position)
    for t in range(BLOCK):
        vector, out = vectors + t * row_stride, tile + t * LANES
        for j in range(0, pairs, LANES):
            phase = load(keys.transform.steps + j, LANES) * (position + t)
            cos, sin = cosine(phase), sine(phase)
            a, b = load(vector + j, LANES), load(vector + (pairs + j), LANES)
            store(out + j * BLOCK, a * cos - b * sin)
            store(out + (pairs + j) * BLOCK, b * cos + a * sin)
        for j in range(2 * pairs, dim, LANES):
            store(out + j * BLOCK, load(vector + j, LANES))
