"""What the attention kernel is told, how its work is cut into tasks, and which keys each query sees.

A task takes one key head, a few queries and one part of the context. It has a row for each of those
queries in each query head that shares the key head, so all of them share one pass over the codes.
"""

from typing import Annotated, Any, NamedTuple

from tq.kernels.cpu.products import BLOCK
from tq.kernels.cpu.simd import Bytes, Floats, Longs, Record, inlined, kernel, present
from tq.kernels.cpu.tables import CODES, round_up


class ExactTokens(NamedTuple):
    """A `Sinks` or a `Recent`. It has no rows if the recipe keeps no such tokens."""

    keys: Bytes = 0
    values: Bytes = 0
    form: int = 0
    rows: int = 0
    positions: Longs = 0  # Only sinks have these.
    start: int = 0  # The position of the recent token in row 0.
    window: int = 0


class Mask(NamedTuple):
    seen: Bytes = 0
    batch_stride: int = 0
    query_stride: int = 0
    key_stride: int = 0


EXACT, MASK = Record(ExactTokens), Record(Mask)


class AttendJob(NamedTuple):
    keys: Annotated[Any, CODES]
    values: Annotated[Any, CODES]
    sinks: Annotated[Any, EXACT]
    recent: Annotated[Any, EXACT]
    mask: Annotated[Any, MASK]
    query: Bytes
    form: int
    batch_stride: int
    head_stride: int
    query_stride: int
    scaling: float
    heads: int  # of keys
    group: int  # query heads for each
    queries: int
    origin: int
    first: int  # the oldest position that any query sees
    length: int
    queries_a_task: int
    parts: int  # of the context
    pitch: int
    output: Floats


ATTEND_JOB = Record(AttendJob)


class Task(NamedTuple):
    """One task, and its thread's scratch space. Every row there is `job.pitch` floats long."""

    batch: int
    head: int  # counted through the whole batch
    first_query: int
    queries: int
    rows: int
    tile: Floats
    spare: Floats
    seen: Longs  # for each query, one bit for each token of the tile
    query: Floats  # from here on, each has `rows` rows
    rotated: Floats
    amplitudes: Floats
    turned: Floats
    scores: Floats
    softmax: Floats
    total: Floats
    result: Floats


def scratch_rows(rows: int) -> int:
    """What a `Task` takes: three tiles, and nine arrays with room for `add_product` to overrun."""
    return 3 * BLOCK + 9 * round_up(rows, 4)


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
    mask = job.mask
    if position < job.first or position >= job.length:
        return False
    if not present(mask.seen):
        return position <= _own_position(job, query)
    place = batch * mask.batch_stride + query * mask.query_stride + (position - job.first) * mask.key_stride
    return mask.seen[place] != 0


@kernel
def mark_coded(job: AttendJob, task: Task, start: int, count: int, last_sink: int) -> bool:
    """Mark which tokens from `start` on each query reads from codes, and say whether any does."""
    sinks = anyone = 0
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
        anyone |= task.seen[i]
    return anyone != 0
