"""What the attention kernel is told, how its work is cut into tasks, and which keys each query sees.

A task takes one key head, a few queries and one split of the context, which is a range of positions. It has a
row for each of those queries in each query head that shares the key head, so all of them share one pass over
the codes.
"""

from typing import Annotated, Any, NamedTuple

from tq.kernels.cpu.products import BLOCK
from tq.kernels.cpu.simd import Bytes, Floats, Longs, Record, inlined, kernel, present
from tq.kernels.cpu.tables import CODES, round_up


class InBytes(NamedTuple):
    """How to read or write a window that is held in 8 bits. For any other, the rotation is null."""

    rotation: Floats = 0
    inverse: Floats = 0
    centred: int = 0


IN_BYTES = Record(InBytes)
NOT_IN_BYTES = IN_BYTES.pack(InBytes())


class ExactTokens(NamedTuple):
    """A `Sinks` or a `Recent`. It has no rows if the recipe keeps no such tokens."""

    keys: Bytes = 0
    values: Bytes = 0
    dtype_code: int = 0
    rows: int = 0
    positions: Longs = 0  # Only sinks have these.
    start: int = 0  # The position of the recent token in row 0.
    window: int = 0
    key_bytes: Annotated[Any, IN_BYTES] = NOT_IN_BYTES
    value_bytes: Annotated[Any, IN_BYTES] = NOT_IN_BYTES


class Mask(NamedTuple):
    """A boolean mask. Attention is causal if `seen` is null."""

    seen: Bytes = 0
    batch_stride: int = 0
    query_stride: int = 0
    key_stride: int = 0


EXACT, MASK = Record(ExactTokens), Record(Mask)


class AttendJob(NamedTuple):
    """The arguments of `launch.attend`, and how it has divided the work. Strides count elements."""

    keys: Annotated[Any, CODES]
    values: Annotated[Any, CODES]
    sinks: Annotated[Any, EXACT]
    recent: Annotated[Any, EXACT]
    mask: Annotated[Any, MASK]
    query: Bytes
    dtype_code: int
    batch_stride: int
    head_stride: int
    query_stride: int
    scaling: float
    heads: int  # The number of key heads, or of blocks of them if they have a fitted basis.
    group: int  # The number of query heads that share each.
    queries: int
    origin: int  # This and the next two are those of the `Context`.
    first: int
    length: int
    queries_per_task: int
    splits: int
    row_stride: int  # The floats in each row of scratch space.
    output: Floats


ATTEND_JOB = Record(AttendJob)


class Task(NamedTuple):
    """One task, and its thread's scratch space. Every row there is `job.row_stride` floats long."""

    batch: int
    head: int  # The key head, counted through the whole batch.
    first_query: int
    queries: int
    rows: int
    tile: Floats  # The keys or the values of `BLOCK` tokens, as `products` lays them out.
    spare: Floats  # Room for two more tiles.
    seen: Longs  # For each query, a bit mask of the tile's tokens that it reads.
    query: Floats  # The scaled queries. This array and those below have `rows` rows.
    rotated: Floats  # The queries, rotated as the keys were.
    amplitudes: Floats  # The queries' products with the keys' mean. See `means`.
    temporary: Floats
    scores: Floats  # The tile's scores, and then its weights.
    softmax: Floats  # The state of the online softmax. See `softmax`.
    numerator: Floats  # The weighted sum of the values' levels. Its last BLOCK sum uncentred values' weights.
    result: Floats  # That sum rotated back, to which the exact values are then added.


def scratch_rows(rows: int) -> int:
    """The rows that a `Task` takes: three tiles, and nine arrays with room for `add_product` to overrun."""
    return 3 * BLOCK + 9 * round_up(rows, 4)


@inlined
def own_head(job: AttendJob, row: int) -> int:
    """Which of a block's heads the row attends to. Without a fitted basis there is only one."""
    return row % job.group * (job.keys.layout.dim // job.keys.head_dim) // job.group


@inlined
def _own_position(job: AttendJob, query: int) -> int:
    return job.length - job.queries + query


@inlined
def window_start(job: AttendJob, query: int) -> int:
    """The position from which the query reads the exact copies of recent tokens, and not their codes."""
    if job.recent.rows == 0:
        return job.length
    return max(job.recent.start, _own_position(job, query) - job.recent.window + 1)


@inlined
def visible(job: AttendJob, batch: int, query: int, position: int) -> bool:
    """Whether the mask, or else causality, lets this query see this position."""
    mask = job.mask
    if position < job.first or position >= job.length:
        return False
    if not present(mask.seen):
        return position <= _own_position(job, query)
    place = batch * mask.batch_stride + query * mask.query_stride + (position - job.first) * mask.key_stride
    return mask.seen[place] != 0


@kernel
def mark_coded(job: AttendJob, task: Task, start: int, count: int, last_sink: int) -> bool:
    """Mark in `task.seen` the tokens from `start` on that are read from codes, and say whether any is."""
    sinks = seen_by_any = 0
    if start <= last_sink:
        for i in range(job.sinks.rows):
            place = job.sinks.positions[task.batch * job.sinks.rows + i] - start
            if 0 <= place < count:
                sinks |= 1 << place
    for i in range(task.queries):
        query = task.first_query + i
        coded, seen = min(count, window_start(job, query) - start), 0
        if present(job.mask.seen):
            for t in range(coded):
                seen |= visible(job, task.batch, query, start + t) << t
        else:
            seen = (1 << max(min(coded, _own_position(job, query) + 1 - start), 0)) - 1
        task.seen[i] = seen & ~sinks
        seen_by_any |= task.seen[i]
    return seen_by_any != 0
