"""The attention kernel: rotate the query once, stream the codes a tile at a time, rotate back once."""

from tq.kernels.cpu.floats import LOWEST, read
from tq.kernels.cpu.job import AttendJob, ExactTokens, Task, mark_coded, visible, window_start
from tq.kernels.cpu.means import add_mean_scores, find_amplitudes
from tq.kernels.cpu.products import BLOCK, add_product, dot_rows
from tq.kernels.cpu.simd import (
    FLOATS,
    LANES,
    LONGS,
    Bytes,
    Floats,
    Longs,
    clear,
    inlined,
    kernel,
    load,
    present,
    store,
    take_ticket,
    view,
)
from tq.kernels.cpu.softmax import PEAK, STEADY, mass_of, merge, weigh
from tq.kernels.cpu.tables import stage_of
from tq.kernels.cpu.unpack import unpack


@kernel
def _rotate_queries(job: AttendJob, task: Task) -> None:
    keys, pitch, dim = job.keys, job.pitch, job.keys.layout.dim
    ordered = task.turned if present(keys.order) else task.query
    for row in range(task.rows):
        query, state = task.query + row * pitch, task.softmax + row * pitch
        start = task.batch * job.batch_stride + (task.first_query + row // job.group) * job.query_stride
        start += (task.head % job.heads * job.group + row % job.group) * job.head_stride
        read(job.query, job.form, start, dim, query)
        for j in range(0, dim, LANES):
            store(query + j, load(query + j, LANES) * job.scaling)
        if present(keys.order):
            for j in range(dim):
                ordered[row * pitch + j] = query[keys.order[task.head * dim + j]]
        if present(keys.mean):
            mean = keys.mean + task.head * dim
            state[STEADY] = find_amplitudes(query, dim, mean, keys.rope, task.amplitudes + row * pitch)
        state[PEAK] = LOWEST
    for number in range(keys.layout.stage_count):
        stage = stage_of(keys.layout, number)
        count, out = stage.count, task.rotated + stage.column
        add_product(ordered + stage.start, task.rows, pitch, stage.forward, count, count, count, out)


@kernel
def _read_codes(job: AttendJob, task: Task, start: int, stop: int) -> None:
    """The loop that takes the time. Nothing that it writes is larger than a tile."""
    keys, values, rows, pitch = job.keys, job.values, task.rows, job.pitch
    last_sink = -1
    for i in range(job.sinks.rows):
        last_sink = max(last_sink, job.sinks.positions[task.batch * job.sinks.rows + i])
    for position in range(start, stop, BLOCK):
        count = min(BLOCK, stop - position)
        if not mark_coded(job, task, position, count, last_sink):
            continue
        unpack(keys, task.head, position - job.origin, count, task.tile, task.spare)
        dot_rows(task.rotated, rows, pitch, task.tile, keys.layout.width, task.scores)
        if keys.rope.pairs:
            add_mean_scores(task.amplitudes, rows, pitch, keys.rope, position, task.turned, task.scores)
        weigh(job, task, task.total)
        unpack(values, task.head, position - job.origin, count, task.tile, task.spare)
        add_product(task.scores, rows, pitch, task.tile, BLOCK, count, values.layout.width, task.total)


@kernel
def _rotate_back(job: AttendJob, task: Task) -> None:
    values, pitch, dim = job.values, job.pitch, job.values.layout.dim
    for number in range(values.layout.stage_count):
        stage = stage_of(values.layout, number)
        count, out = stage.count, task.result + stage.start
        add_product(task.total + stage.column, task.rows, pitch, stage.backward, count, count, count, out)
    for row in range(task.rows):
        result, state = task.result + row * pitch, task.softmax + row * pitch
        if present(values.order):
            for j in range(dim):
                task.spare[values.order[task.head * dim + j]] = result[j]
            for j in range(dim):
                result[j] = task.spare[j]
        if present(values.mean):
            mass, mean = mass_of(state), values.mean + task.head * dim
            for j in range(dim):
                result[j] += mass * mean[j]
        state[STEADY] = 0


@kernel
def _copy_to_tile(exact: ExactTokens, tensor: Bytes, dim: int, task: Task, first: int, count: int) -> None:
    clear(task.spare + dim, LANES)
    for t in range(count):
        read(tensor, exact.form, (task.head * exact.rows + first + t) * dim, dim, task.spare)
        for j in range(0, dim, LANES):
            store(task.tile + (j * BLOCK + t * LANES), load(task.spare + j, LANES))


@kernel
def _read_exact(job: AttendJob, task: Task, exact: ExactTokens, start: int, stop: int) -> None:
    """Attend to rows `start` to `stop` of the sinks, or of the recent tokens."""
    are_sinks, rows, pitch = present(exact.positions), task.rows, job.pitch
    key_dim, value_dim = job.keys.layout.dim, job.values.layout.dim
    for first in range(start, stop, BLOCK):
        count = min(BLOCK, stop - first)
        for i in range(task.queries):
            query, seen = task.first_query + i, 0
            for t in range(count):
                row = first + t
                position = exact.positions[task.batch * exact.rows + row] if are_sinks else exact.start + row
                if (position < window_start(job, query)) == are_sinks:
                    seen |= visible(job, task.batch, query, position) << t
            task.seen[i] = seen
        _copy_to_tile(exact, exact.keys, key_dim, task, first, count)
        dot_rows(task.query, rows, pitch, task.tile, key_dim, task.scores)
        weigh(job, task, task.result)
        _copy_to_tile(exact, exact.values, value_dim, task, first, count)
        add_product(task.scores, rows, pitch, task.tile, BLOCK, count, value_dim, task.result)


@inlined
def _begin(job: AttendJob, unit: int, scratch: Floats) -> Task:
    pieces = (job.queries + job.queries_a_task - 1) // job.queries_a_task
    head, first_query = unit // pieces, unit % pieces * job.queries_a_task
    queries = min(job.queries_a_task, job.queries - first_query)
    rows, tile = queries * job.group, BLOCK * job.pitch
    p, n = scratch + 3 * tile, ((rows + 3) & -4) * job.pitch
    clear(p, 9 * n)
    return Task(
        head // job.heads, head, first_query, queries, rows, scratch, scratch + tile, view(p, LONGS),
        p + n, p + 2 * n, p + 3 * n, p + 4 * n, p + 5 * n, p + 6 * n, p + 7 * n, p + 8 * n,
    )  # fmt: skip


@kernel
def attend_task(job: AttendJob, number: int, scratch: Floats, shared: Longs) -> None:
    """One part of the context. The tasks that differ only in their part make a unit.

    `shared` has, for each unit, a count of its finished parts and then their partial results.
    """
    unit, part = number // job.parts, number % job.parts
    task, recent = _begin(job, unit, scratch), job.recent
    share = (job.length - job.first + job.parts * BLOCK - 1) // (job.parts * BLOCK) * BLOCK
    _rotate_queries(job, task)
    _read_codes(job, task, job.first + part * share, min(job.first + (part + 1) * share, job.length))
    _rotate_back(job, task)
    if part == job.parts - 1:
        _read_exact(job, task, job.sinks, 0, job.sinks.rows)
        start, stop = max(job.first, window_start(job, task.first_query)), job.length
        if not present(job.mask.seen):
            stop -= job.queries - task.first_query - task.queries
        _read_exact(job, task, recent, start - recent.start, stop - recent.start)

    dim = job.values.layout.dim
    apart = job.queries_a_task * job.group * (dim + 2)
    finished = shared + unit * (1 + (job.parts * apart + 1) // 2)
    partials = view(finished + 1, FLOATS)
    for row in range(task.rows):
        partial, state = partials + (part * apart + row * (dim + 2)), task.softmax + row * job.pitch
        partial[0], partial[1] = state[PEAK], mass_of(state)
        for j in range(dim):
            partial[2 + j] = task.result[row * job.pitch + j]
    if take_ticket(finished) == job.parts - 1:  # the last to finish merges, so no thread waits
        for row in range(task.rows):
            query = task.batch * job.queries + task.first_query + row // job.group
            place = (query * job.heads + task.head % job.heads) * job.group + row % job.group
            merge(partials + row * (dim + 2), job.parts, apart, dim, job.output + place * dim)


def shared_words(units: int, parts: int, rows: int, dim: int) -> int:
    """The length of `shared`."""
    return units * (1 + (parts * rows * (dim + 2) + 1) // 2)
