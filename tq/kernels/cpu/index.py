"""A faster `tq.Index._score_all`. It scores a code in full only if `signs` cannot rule it out.

A task searches a part of the codes for a group of queries, a tile at a time. A code is decoded when the first
query needs it, and the rest of the group use that copy. Each query keeps its best answers in a heap.

The heap ranks a vector by its key, which is the lesser of its score and its bound, and then by its row.
A vector whose bound is below the heap's least key could not have entered, so skipping it changes nothing.
The answers are therefore those with the best keys, however the codes are shared out among threads.
"""

import math
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from tq.index.centring import Segments
from tq.index.planes import BLOCK, TILE, Planes
from tq.kernels.cpu.signs import WORDS, add_up, make_tables, upper_bounds
from tq.kernels.cpu.simd import (
    BYTES,
    IN_REGISTERS,
    INTS,
    LANES,
    LONGS,
    TABLE,
    Bytes,
    Floats,
    Ints,
    Lanes,
    Longs,
    Record,
    byte_masks,
    halves,
    inlined,
    join,
    kernel,
    load,
    load_word,
    look_up,
    lowest_bit,
    prefetch,
    reinterpret,
    store,
    to_bits,
    total,
    view,
    zeros,
)
from tq.kernels.cpu.tables import round_up
from tq.kernels.cpu.threads import Team, compile_worker, run, thread_count
from tq.layout import Stage
from tq.trellis import TAPS

GROUP = 512  # The most queries in a task.
# A heap holds at least so many. The threshold is then well below the best score, which is so seldom missed.
FEWEST_KEPT = 10
# For 1 to 8 bits, a bound is so many standard deviations above its estimate. Finer codes have more recall to
# lose. Each margin lost under 0.005 of the ten true neighbours on GloVe and on random directions.
MARGINS = (2.0, 2.0, 2.15, 2.3, 2.6, 2.6, 2.6, 2.6)
ROWS_PER_TASK = 32  # Those of the matrix, in `multiply`.
LOW_TAPS, HIGH_TAPS = TAPS[32]


class SearchJob(NamedTuple):
    signs: Ints
    rest: Bytes
    scalars: Ints  # A float16 scale in the low half, and the offset in the high half.
    scale_unit: float
    offset_unit: float
    segments: int
    starts: Longs  # Those of the segments, and then the number of vectors.
    directions: Floats  # (segments, dim), rotated.
    dim: int
    width: int  # That is dim, rounded up to a multiple of 64.
    bits: int
    is_trellis: int
    levels: Floats  # Padded to `TABLE`.
    gain: float
    noise: float
    margin: float
    queries: Floats  # (query_count, dim), rotated.
    terms: Floats  # (query_count, 2 segments + 1): their products with `Segments.probes`.
    query_count: int
    group: int
    parts: int
    kept: int
    keys: Floats  # (query_count, parts, kept): the heaps.
    scores: Floats
    rows: Longs


class ProductJob(NamedTuple):
    queries: Floats
    query_count: int
    matrix: Floats
    height: int
    dim: int
    products: Floats


SEARCH_JOB, PRODUCT_JOB = Record(SearchJob), Record(ProductJob)


@inlined
def _widen(halves: Lanes) -> Lanes:
    """The float16 in the low half of each lane -> float32. The product moves the exponent's bias."""
    return reinterpret((halves & 0x7FFF) << 13 | (halves & 0x8000) << 16) * 2.0**112


@inlined
def _parity(branches: int, earlier: int, taps: int) -> int:
    """One bit of `tq.viterbi.subset` for 64 coordinates, from their branch bits and the 64 before."""
    parity = 0
    for back in range(6):
        if taps >> back & 1:
            parity ^= branches << back | (earlier >> 63 - back >> 1) & (1 << back) - 1
    return parity


@kernel
def _decode(job: SearchJob, row: int, signs: Bytes, numbers: Ints) -> None:
    """Write each coordinate's place among the levels, as a byte. Those past `dim` meet zeros in the query."""
    size, bits, up, earlier = job.dim // 8, job.bits, job.is_trellis, 0
    column = view(job.signs, BYTES) + (row // BLOCK * size * BLOCK + 4 * (row & 15) + (row >> 4 & 3))
    for byte in range(size):
        signs[byte] = column[byte * BLOCK]
    rest = job.rest + row * (bits - 1) * size
    for byte in range(0, size, 8):
        number = byte_masks(load_word(signs + byte)) & 0x01010101 << bits - 1 + up
        for plane in range(up, bits - 1):
            number = number | byte_masks(load_word(rest + (plane * size + byte))) & 0x01010101 << plane + up
        if up:
            branches = load_word(rest + byte)
            number = number | byte_masks(_parity(branches, earlier, HIGH_TAPS)) & 0x02020202
            number = number | byte_masks(_parity(branches, earlier, LOW_TAPS)) & 0x01010101
            earlier = branches
        store(numbers + 2 * byte, number)


@inlined
def _sum(x: Lanes) -> float:
    """The total of `BLOCK` lanes."""
    low, high = halves(x)
    low, high = halves(low + high)
    return total(low + high)


@inlined
def _dot(levels: Any, numbers: Ints, query: Floats, width: int) -> float:
    products = zeros(BLOCK)
    for j in range(0, width, BLOCK):
        x = load(numbers + j // 4, WORDS)
        products += look_up(levels, join(join(x, x >> 8), join(x >> 16, x >> 24))) * load(query + j, BLOCK)
    return _sum(products)


@inlined
def _product(job: SearchJob, numbers: Ints, query: Floats) -> float:
    """A vector's size is fixed when compiling, so each size of table has its own call."""
    size = 1 << job.bits + job.is_trellis
    if IN_REGISTERS and size <= LANES:
        return _dot(load(job.levels, LANES), numbers, query, job.width)
    if IN_REGISTERS and size <= 32:
        return _dot(load(job.levels, 32), numbers, query, job.width)
    return _dot(job.levels, numbers, query, job.width)


@inlined
def _is_worse(key: float, row: int, other_key: float, other_row: int) -> bool:
    return key < other_key or (key == other_key and row > other_row)


@kernel
def _replace_worst(job: SearchJob, heap: int, key: float, score: float, row: int) -> None:
    """The heap's worst entry is at 0, and place i has children at 2 i + 1 and 2 i + 2."""
    keys, scores, rows, place, child = job.keys + heap, job.scores + heap, job.rows + heap, 0, 1
    while child < job.kept:
        if child + 1 < job.kept and _is_worse(keys[child + 1], rows[child + 1], keys[child], rows[child]):
            child += 1
        if _is_worse(key, row, keys[child], rows[child]):
            break
        keys[place], scores[place], rows[place] = keys[child], scores[child], rows[child]
        place, child = child, 2 * child + 1
    keys[place], scores[place], rows[place] = key, score, row


@inlined
def _query_size(width: int) -> int:
    """The floats that a query takes in the scratch: its coordinates, its tables, and four coefficients."""
    return 2 * width + 16


@kernel
def _prepare(job: SearchJob, number: int, segment: int, across: Floats, query: Floats) -> None:
    """Write a query's part across the segment's mean to `across`, and all that a search needs to `query`."""
    terms, line = job.terms + (number * (2 * job.segments + 1) + segment), query + 2 * job.width
    given, direction = job.queries + number * job.dim, job.directions + segment * job.dim
    for j in range(0, job.dim, 8):
        store(across + j, load(given + j, 8) - load(direction + j, 8) * terms[0])
    make_tables(across, job.dim, job.gain, job.noise, job.margin, view(query + job.width, BYTES), line)
    line[2], line[3] = terms[0], terms[job.segments]
    for j in range(job.width):  # `_dot` takes each lane's first byte, then each one's second, and so on.
        query[(j & -BLOCK) + (j & 3) * WORDS + (j >> 2 & 15)] = across[j] if j < job.dim else 0


@inlined
def _list_candidates(found: int, first: int, count: int, short_list: Ints, listed: int) -> int:
    """Append the places, from `first` and below `count`, whose bits are set -> the list's new length."""
    if count - first < BLOCK:
        found &= (1 << count - first) - 1
    while found:
        short_list[listed] = first + lowest_bit(found)
        found, listed = found & found - 1, listed + 1
    return listed


@kernel
def _search_segment(job: SearchJob, segment: int, task: int, scratch: Floats) -> None:
    part, first_query, width, size = task % job.parts, task // job.parts * job.group, job.width, job.dim // 8
    group, row_bytes = min(job.group, job.query_count - first_query), (job.bits - 1) * size
    scales, offsets, decoded_in = scratch, scratch + TILE, view(scratch + 2 * TILE, LONGS)
    short_list, totals = view(scratch + 4 * TILE, INTS), view(scratch + 5 * TILE, INTS)
    bounds, spare = scratch + 7 * TILE, scratch + 8 * TILE
    signs, numbers = view(spare, BYTES), view(spare + width, INTS)
    queries, query_size = spare + (1 + TILE // 4) * width, _query_size(width)
    first, stop = job.starts[segment], job.starts[segment + 1]
    for i in range(group):
        _prepare(job, first_query + i, segment, spare, queries + i * query_size)
    for t in range(TILE):
        decoded_in[t] = -1

    for start in range((first // TILE + part) * TILE, stop, job.parts * TILE):
        count, tile = min(TILE, stop - start), job.signs + start * size // 4
        for t in range(0, count, WORDS):
            both = load(job.scalars + (start + t), WORDS)
            store(scales + t, _widen(both) * job.scale_unit)
            store(offsets + t, _widen(both >> 16) * job.offset_unit)
        for i in range(group):
            query, heap = queries + i * query_size, ((first_query + i) * job.parts + part) * job.kept
            tables, keys, own, step = view(query + width, BYTES), job.keys + heap, totals, WORDS
            if i >= group & -4:  # This query is left over, so it takes the tile's four blocks at once.
                add_up(tile, size * WORDS, tables, 0, size, totals)
            else:  # Four queries share each block.
                for b in range(4 if i & 3 == 0 else 0):
                    add_up(tile + b * size * WORDS, 0, tables, 4 * query_size, size, totals + 2 * BLOCK * b)
                own, step = totals + (i & 3) * WORDS, 2 * BLOCK
            line, listed = query + 2 * width, 0
            for t in range(0, count, BLOCK):
                block = upper_bounds(own + t // BLOCK * step, line, scales + t, offsets + t)
                store(bounds + t, block)
                listed = _list_candidates(to_bits(block > keys[0]), t, count, short_list, listed)
            for entry in range(listed if i == 0 else 0):  # A lone query would wait for each code in turn.
                for byte in range(0, row_bytes + 63, 64):
                    prefetch(job.rest + ((start + short_list[entry]) * row_bytes + byte))
            for entry in range(listed):
                t = short_list[entry]
                if start + t < first:  # It belongs to the segment before.
                    continue
                code = numbers + t * (width // 4)
                if decoded_in[t] != start:
                    _decode(job, start + t, signs, code)
                    decoded_in[t] = start
                score = np.float32(_product(job, code, query) * scales[t] + (line[2] * offsets[t] + line[3]))
                key = min(score, bounds[t])
                if key > keys[0]:
                    _replace_worst(job, heap, key, score, start + t)


@inlined
def search_task(team: Team, address: Bytes, task: int, scratch: Floats) -> None:
    job = view(address, SEARCH_JOB)
    for segment in range(job.segments):
        _search_segment(job, segment, task, scratch)


@kernel
def product_task(team: Team, address: Bytes, task: int, scratch: Floats) -> None:
    job = view(address, PRODUCT_JOB)
    for i in range(job.query_count):
        for row in range(task * ROWS_PER_TASK, min((task + 1) * ROWS_PER_TASK, job.height)):
            a, b, most, rest = job.queries + i * job.dim, job.matrix + row * job.dim, zeros(BLOCK), zeros(8)
            for j in range(0, job.dim & -BLOCK, BLOCK):
                most += load(a + j, BLOCK) * load(b + j, BLOCK)
            for j in range(job.dim & -BLOCK, job.dim, 8):
                rest += load(a + j, 8) * load(b + j, 8)
            job.products[i * job.height + row] = _sum(most) + total(rest)


_SEARCH, _MULTIPLY = compile_worker(search_task), compile_worker(product_task)


class Search:
    """The kernel for one stage's levels."""

    def __init__(self, stage: Stage) -> None:
        assert stage.taps in (None, TAPS[32]) and len(stage.levels) <= TABLE
        self.is_trellis, levels = stage.taps is not None, stage.levels
        self.levels = np.pad(levels.numpy(), (0, TABLE - len(levels)))
        # A typical code is a Gaussian's quantiles, rounded to the levels.
        quantiles = torch.special.ndtri((torch.arange(1000, device="cpu") + 0.5) / 1000) / stage.count**0.5
        typical = levels[(quantiles[:, None] - levels).abs().argmin(1)]
        energy = float(typical.square().mean())
        self.gain = energy / float(typical.abs().mean())
        self.noise = math.sqrt(max(self.gain**2 - energy, 0))

    @staticmethod
    def multiply(queries: Tensor, matrix: Tensor) -> Tensor:
        """`queries @ matrix.T`. Unlike torch's, its rounding depends on neither the batch nor the threads."""
        queries, (height, dim) = queries.contiguous(), matrix.shape
        products = queries.new_empty(len(queries), height)
        job = ProductJob(
            queries.data_ptr(), len(queries), matrix.data_ptr(), height, dim, products.data_ptr()
        )
        threads = thread_count(queries.numel() * height)
        run(_MULTIPLY, 0, PRODUCT_JOB.pack(job), math.ceil(height / ROWS_PER_TASK), threads, 0)
        return products

    def __call__(
        self, queries: Tensor, terms: Tensor, segments: Segments, planes: Planes, count: int, k: int
    ) -> tuple[Tensor, Tensor]:
        """Rotated queries -> their k best scores among the first `count` codes, and those rows."""
        width, kept = round_up(planes.dim, BLOCK), max(k, FEWEST_KEPT)
        threads = thread_count(len(queries) * count * planes.dim // 8)
        # Threads share out the queries if there are enough, and otherwise the codes.
        parts = threads if len(queries) < 4 * threads else 1
        group = min(GROUP, math.ceil(len(queries) * parts / threads))
        keys, scores = np.full((2, len(queries), parts * kept), -np.inf, np.float32)
        rows, starts = np.zeros(scores.shape, np.int64), np.array((*segments.starts, count), np.int64)
        job = SearchJob(
            signs=planes.signs.data_ptr(),
            rest=planes.rest.data_ptr(),
            scalars=planes.scalars.data_ptr(),
            scale_unit=2.0 ** planes.exponents[0],
            offset_unit=2.0 ** planes.exponents[1],
            segments=len(segments.starts),
            starts=starts.ctypes.data,
            directions=segments.rotated.data_ptr(),
            dim=planes.dim,
            width=width,
            bits=planes.bits,
            is_trellis=self.is_trellis,
            levels=self.levels.ctypes.data,
            gain=self.gain,
            noise=self.noise,
            margin=MARGINS[planes.bits - 1],
            queries=queries.data_ptr(),
            terms=terms.data_ptr(),
            query_count=len(queries),
            group=group,
            parts=parts,
            kept=kept,
            keys=keys.ctypes.data,
            scores=scores.ctypes.data,
            rows=rows.ctypes.data,
        )
        tasks = math.ceil(len(queries) / group) * parts
        scratch = 8 * TILE + (1 + TILE // 4) * width + group * _query_size(width)
        run(_SEARCH, 0, SEARCH_JOB.pack(job), tasks, threads, scratch)
        each = np.arange(len(queries))[:, None]
        scores[each, np.lexsort((rows, -keys))[:, kept:]] = -np.inf  # One heap would not have kept these.
        best = each, np.lexsort((rows, -scores))[:, :k]
        return torch.from_numpy(scores[best]), torch.from_numpy(rows[best])
