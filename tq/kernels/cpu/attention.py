"""A faster `tq.kv.attention.attend`, which never decodes a vector.

It rotates the query once, so that it can meet the keys' levels as they are. It sums the values' levels a tile
of tokens at a time, and rotates that sum back once. Start reading at `attend_task`.
"""

from tq.kernels.cpu.floats import LOWEST, read
from tq.kernels.cpu.job import AttendJob, ExactTokens, Task, mark_coded, own_head, visible, window_start
from tq.kernels.cpu.means import add_mean_scores, find_amplitudes, gain
from tq.kernels.cpu.products import BLOCK, add_product, dot_rows
from tq.kernels.cpu.simd import (
    FLOATS,
    LANES,
    LONGS,
    Floats,
    Longs,
    atomic_increment,
    clear,
    from_bits,
    inlined,
    kernel,
    load,
    present,
    store,
    total,
    view,
    where,
)
from tq.kernels.cpu.softmax import RUNNING_MAX, SCORE_OFFSET, denominator_of, merge, update_softmax
from tq.kernels.cpu.tables import stage_of
from tq.kernels.cpu.transforms import fold_queries, rebuild, unfold_values
from tq.kernels.cpu.unpack import unpack
from tq.kernels.cpu.window import copy_to_tile


@kernel
def _rotate_queries(job: AttendJob, task: Task) -> None:
    """Read and scale the task's queries, rotate them as the keys were, and start their softmax."""
    keys, row_stride, dim = job.keys, job.row_stride, job.keys.layout.dim
    as_coded = task.temporary if present(keys.order) or present(keys.gains) else task.query
    for row in range(task.rows):
        own, state = own_head(job, row) * keys.head_dim, task.softmax + row * row_stride
        query = task.query + (row * row_stride + own)
        start = task.batch * job.batch_stride + (task.first_query + row // job.group) * job.query_stride
        start += (task.head % job.heads * job.group + row % job.group) * job.head_stride
        read(job.query, job.dtype_code, start, keys.head_dim, query)
        for j in range(0, keys.head_dim, LANES):
            store(query + j, load(query + j, LANES) * job.scaling)
        if present(keys.order):
            for j in range(dim):
                as_coded[row * row_stride + j] = query[keys.order[task.head * dim + j]]
        elif present(keys.gains):
            for j in range(dim):
                as_coded[row * row_stride + j] = query[j] / gain(keys, task.head, j)
        if present(keys.mean) and not present(keys.transform.sorting):
            mean, amplitudes = keys.mean + (task.head * dim + own), task.amplitudes + row * row_stride
            state[SCORE_OFFSET] = find_amplitudes(query, keys.head_dim, mean, keys.rope, amplitudes)
        state[RUNNING_MAX] = LOWEST
    if present(keys.transform.basis):
        fold_queries(job, task)
        return
    for number in range(keys.layout.stage_count):
        stage = stage_of(keys.layout, number)
        count, out = stage.count, task.rotated + stage.column
        add_product(as_coded + stage.start, task.rows, row_stride, stage.forward, count, count, count, out)


@kernel
def _read_codes(job: AttendJob, task: Task, start: int, stop: int) -> None:
    """Attend to the coded tokens from position `start` to `stop`. This loop takes nearly all the time."""
    keys, values, rows, row_stride = job.keys, job.values, task.rows, job.row_stride
    last_sink = -1
    for i in range(job.sinks.rows):
        last_sink = max(last_sink, job.sinks.positions[task.batch * job.sinks.rows + i])
    tile, scores = task.tile, task.scores
    for position in range(start, stop, BLOCK):
        count = min(BLOCK, stop - position)
        if not mark_coded(job, task, position, count, last_sink):
            continue
        uncentred = unpack(keys, task.head, position - job.origin, count, tile, task.spare)
        if present(keys.transform.sorting):
            rebuild(job, task, position)
            dot_rows(task.rotated, rows, row_stride, tile, keys.layout.dim, scores)
        else:
            dot_rows(task.rotated, rows, row_stride, tile, keys.layout.width, scores)
            if keys.rope.pairs or uncentred:
                add_mean_scores(job, task, position, uncentred)
        update_softmax(job, task, task.numerator)
        uncentred = unpack(values, task.head, position - job.origin, count, tile, task.spare)
        add_product(scores, rows, row_stride, tile, BLOCK, count, values.layout.width, task.numerator)
        if uncentred:  # These values get none of the mean, so `_rotate_back` needs the sum of their weights.
            for row in range(0, rows * row_stride, row_stride):
                sums, weights = task.numerator + (row + row_stride - BLOCK), load(scores + row, BLOCK)
                store(sums, load(sums, BLOCK) + where(from_bits(uncentred, BLOCK), weights, 0.0))


@kernel
def _rotate_back(job: AttendJob, task: Task) -> None:
    """Undo the values' rotation, channel order, gains and centring on the numerator, giving `task.result`."""
    values, row_stride, dim = job.values, job.row_stride, job.values.layout.dim
    if present(values.transform.basis):
        unfold_values(job, task)
    else:
        for number in range(values.layout.stage_count):
            stage = stage_of(values.layout, number)
            count, levels, out = stage.count, task.numerator + stage.column, task.result + stage.start
            add_product(levels, task.rows, row_stride, stage.backward, count, count, count, out)
    for row in range(task.rows):
        result, state = task.result + row * row_stride, task.softmax + row * row_stride
        if present(values.order):
            for j in range(dim):
                task.spare[values.order[task.head * dim + j]] = result[j]
            for j in range(dim):
                result[j] = task.spare[j]
        if present(values.mean):
            uncentred = total(load(task.numerator + ((row + 1) * row_stride - BLOCK), BLOCK))
            weight, mean = denominator_of(state) - uncentred, values.mean + task.head * dim
            for j in range(dim):
                result[j] = result[j] / gain(values, task.head, j) + weight * mean[j]
        state[SCORE_OFFSET] = 0  # The exact keys that follow are not centred.


@kernel
def _read_exact(job: AttendJob, task: Task, exact: ExactTokens, start: int, stop: int) -> None:
    """Attend to rows `start` to `stop` of the sinks, or of the recent tokens."""
    are_sinks, rows, row_stride = present(exact.positions), task.rows, job.row_stride
    key_dim, value_dim = job.keys.layout.dim, job.values.layout.dim
    for first in range(start, stop, BLOCK):
        count = min(BLOCK, stop - first)
        for i in range(task.queries):
            query, seen = task.first_query + i, 0
            for t in range(count):
                row = first + t
                position = exact.positions[task.batch * exact.rows + row] if are_sinks else exact.start + row
                # A sink inside the window is read once, as a recent token.
                if (position < window_start(job, query)) == are_sinks:
                    seen |= visible(job, task.batch, query, position) << t
            task.seen[i] = seen
        copy_to_tile(job, task, exact, 0, first, count)
        dot_rows(task.query, rows, row_stride, task.tile, key_dim, task.scores)
        update_softmax(job, task, task.result)
        copy_to_tile(job, task, exact, 1, first, count)
        add_product(task.scores, rows, row_stride, task.tile, BLOCK, count, value_dim, task.result)


@inlined
def _begin(job: AttendJob, unit: int, scratch: Floats) -> Task:
    """Find the unit's head and queries, and divide the thread's scratch space among the task's arrays."""
    query_blocks = (job.queries + job.queries_per_task - 1) // job.queries_per_task
    head, first_query = unit // query_blocks, unit % query_blocks * job.queries_per_task
    queries = min(job.queries_per_task, job.queries - first_query)
    rows, tile = queries * job.group, BLOCK * job.row_stride
    base, size = scratch + 3 * tile, ((rows + 3) & -4) * job.row_stride
    clear(base, 9 * size)
    return Task(
        batch=head // job.heads,
        head=head,
        first_query=first_query,
        queries=queries,
        rows=rows,
        tile=scratch,
        spare=scratch + tile,
        seen=view(base, LONGS),
        query=base + size,
        rotated=base + 2 * size,
        amplitudes=base + 3 * size,
        temporary=base + 4 * size,
        scores=base + 5 * size,
        softmax=base + 6 * size,
        numerator=base + 7 * size,
        result=base + 8 * size,
    )


@kernel
def attend_task(job: AttendJob, number: int, scratch: Floats, shared: Longs) -> None:
    """Attend to one split of the context. The tasks that differ only in their split make a unit.

    `shared` has, for each unit, a count of its finished splits and then their partial results: for each row,
    the running maximum, the denominator and the numerator.
    """
    unit, split = number // job.splits, number % job.splits
    task, recent = _begin(job, unit, scratch), job.recent
    split_length = (job.length - job.first + job.splits * BLOCK - 1) // (job.splits * BLOCK) * BLOCK
    _rotate_queries(job, task)
    _read_codes(
        job, task, job.first + split * split_length, min(job.first + (split + 1) * split_length, job.length)
    )
    _rotate_back(job, task)
    if split == 0:  # It starts first, so it also takes the exact tokens.
        _read_exact(job, task, job.sinks, 0, job.sinks.rows)
        start, stop = max(job.first, window_start(job, task.first_query)), job.length
        if not present(job.mask.seen):  # Causal queries see nothing after the last of them.
            stop -= job.queries - task.first_query - task.queries
        _read_exact(job, task, recent, start - recent.start, stop - recent.start)

    dim = job.values.head_dim
    split_stride = job.queries_per_task * job.group * (dim + 2)
    finished = shared + unit * (1 + (job.splits * split_stride + 1) // 2)
    partials = view(finished + 1, FLOATS)
    for row in range(task.rows):
        partial = partials + (split * split_stride + row * (dim + 2))
        state = task.softmax + row * job.row_stride
        partial[0], partial[1] = state[RUNNING_MAX], denominator_of(state)
        result = task.result + (row * job.row_stride + own_head(job, row) * dim)
        for j in range(dim):
            partial[2 + j] = result[j]
    # The last task of the unit to finish merges the splits, so no thread waits.
    if atomic_increment(finished) == job.splits - 1:
        for row in range(task.rows):
            query = task.batch * job.queries + task.first_query + row // job.group
            place = (query * job.heads + task.head % job.heads) * job.group + row % job.group
            merge(partials + row * (dim + 2), job.splits, split_stride, dim, job.output + place * dim)


def shared_words(units: int, splits: int, rows: int, dim: int) -> int:
    """The number of 64-bit words that `attend_task` needs in `shared`."""
    return units * (1 + (splits * rows * (dim + 2) + 1) // 2)
