"""A faster `tq.Index._score_all`. It scores a code in full only if `signs` cannot rule it out.

A task searches a part of the codes for a group of queries, a tile at a time. A code is decoded when the first
query needs it, and the rest of the group use that copy. Each query keeps its best answers in a heap.
"""

import math
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from tq.index.planes import BLOCK, TILE, Planes
from tq.kernels.cpu.signs import WORDS, add_up, candidates, make_tables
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
LOW_TAPS, HIGH_TAPS = TAPS[32]


class SearchJob(NamedTuple):
    signs: Ints
    rest: Bytes
    scalars: Ints  # A float16 scale in the low half, and the offset in the high half.
    scale_unit: float
    offset_unit: float
    vectors: int
    dim: int
    width: int  # That is dim, rounded up to a multiple of 64.
    bits: int
    is_trellis: int
    levels: Floats  # Padded to `TABLE`.
    gain: float
    noise: float
    queries: Floats  # (query_count, dim), rotated.
    along: Floats  # (query_count,): what each multiplies the offsets by.
    query_count: int
    group: int
    parts: int
    kept: int
    scores: Floats  # (query_count, parts, kept): the heaps.
    rows: Longs


SEARCH_JOB = Record(SearchJob)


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
def _dot(levels: Any, numbers: Ints, query: Floats, width: int) -> float:
    products = zeros(BLOCK)
    for j in range(0, width, BLOCK):
        x = load(numbers + j // 4, WORDS)
        products += look_up(levels, join(join(x, x >> 8), join(x >> 16, x >> 24))) * load(query + j, BLOCK)
    low, high = halves(products)
    low, high = halves(low + high)
    return total(low + high)


@inlined
def _product(job: SearchJob, numbers: Ints, query: Floats) -> float:
    """A vector's size is fixed when compiling, so each size of table has its own call."""
    size = 1 << job.bits + job.is_trellis
    if IN_REGISTERS and size <= LANES:
        return _dot(load(job.levels, LANES), numbers, query, job.width)
    if IN_REGISTERS and size <= 32:
        return _dot(load(job.levels, 32), numbers, query, job.width)
    return _dot(job.levels, numbers, query, job.width)


@kernel
def _replace_least(scores: Floats, rows: Longs, size: int, score: float, row: int) -> None:
    """The heap's least score is at 0, and place i has children at 2 i + 1 and 2 i + 2."""
    place, child = 0, 1
    while child < size:
        if child + 1 < size and scores[child + 1] < scores[child]:
            child += 1
        if scores[child] >= score:
            break
        scores[place], rows[place] = scores[child], rows[child]
        place, child = child, 2 * child + 1
    scores[place], rows[place] = score, row


@inlined
def _query_size(width: int) -> int:
    """The floats that a query takes in the scratch: its coordinates, its tables, and three coefficients."""
    return 2 * width + 16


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
def search_task(team: Team, address: Bytes, task: int, scratch: Floats) -> None:
    job = view(address, SEARCH_JOB)
    part, first_query, width, size = task % job.parts, task // job.parts * job.group, job.width, job.dim // 8
    group, row_bytes = min(job.group, job.query_count - first_query), (job.bits - 1) * size
    scales, offsets, decoded_in = scratch, scratch + TILE, view(scratch + 2 * TILE, LONGS)
    short_list, totals = view(scratch + 4 * TILE, INTS), view(scratch + 5 * TILE, INTS)
    signs, numbers = view(scratch + 7 * TILE, BYTES), view(scratch + (7 * TILE + width), INTS)
    queries, query_size = scratch + (7 * TILE + (1 + TILE // 4) * width), _query_size(width)
    for i in range(group):
        given, query = job.queries + (first_query + i) * job.dim, queries + i * query_size
        make_tables(given, job.dim, job.gain, job.noise, view(query + width, BYTES), query + 2 * width)
        query[2 * width + 2] = job.along[first_query + i]
        for j in range(width):  # `_dot` takes each lane's first byte, then each one's second, and so on.
            query[(j & -BLOCK) + (j & 3) * WORDS + (j >> 2 & 15)] = given[j] if j < job.dim else 0
    for t in range(TILE):
        decoded_in[t] = -1

    for start in range(part * TILE, job.vectors, job.parts * TILE):
        count, tile = min(TILE, job.vectors - start), job.signs + start * size // 4
        for t in range(0, count, WORDS):
            both = load(job.scalars + (start + t), WORDS)
            store(scales + t, _widen(both) * job.scale_unit)
            store(offsets + t, _widen(both >> 16) * job.offset_unit)
        for i in range(group):
            query, heap = queries + i * query_size, ((first_query + i) * job.parts + part) * job.kept
            tables, scores, own, step = view(query + width, BYTES), job.scores + heap, totals, WORDS
            if i >= group & -4:  # This query is left over, so it takes the tile's four blocks at once.
                add_up(tile, size * WORDS, tables, 0, size, totals)
            else:  # Four queries share each block.
                for b in range(4 if i & 3 == 0 else 0):
                    add_up(tile + b * size * WORDS, 0, tables, 4 * query_size, size, totals + 2 * BLOCK * b)
                own, step = totals + (i & 3) * WORDS, 2 * BLOCK
            line, listed = query + 2 * width, 0
            for t in range(0, count, BLOCK):
                sums = own + t // BLOCK * step
                found = candidates(sums, line, scales + t, offsets + t, scores[0])
                listed = _list_candidates(found, t, count, short_list, listed)
            for entry in range(listed if i == 0 else 0):  # A lone query would wait for each code in turn.
                for byte in range(0, row_bytes + 63, 64):
                    prefetch(job.rest + ((start + short_list[entry]) * row_bytes + byte))
            for entry in range(listed):
                t = short_list[entry]
                code = numbers + t * (width // 4)
                if decoded_in[t] != start:
                    _decode(job, start + t, signs, code)
                    decoded_in[t] = start
                score = _product(job, code, query) * scales[t] + line[2] * offsets[t]
                if score > scores[0]:
                    _replace_least(scores, job.rows + heap, job.kept, score, start + t)


_WORKER = compile_worker(search_task)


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

    def __call__(
        self, rotated: Tensor, along: Tensor, planes: Planes, count: int, k: int
    ) -> tuple[Tensor, Tensor]:
        """Queries (m, dim) float32 -> their k best scores among the first `count` codes, and those rows."""
        queries, width, kept = rotated.contiguous(), round_up(planes.dim, BLOCK), max(k, FEWEST_KEPT)
        threads = thread_count(len(queries) * count * planes.dim // 8)
        # Threads share out the queries if there are enough, and otherwise the codes.
        parts = threads if len(queries) < 4 * threads else 1
        group = min(GROUP, math.ceil(len(queries) * parts / threads))
        scores = np.full((len(queries), parts * kept), -np.inf, np.float32)
        rows = np.zeros(scores.shape, np.int64)
        job = SearchJob(
            signs=planes.signs.data_ptr(),
            rest=planes.rest.data_ptr(),
            scalars=planes.scalars.data_ptr(),
            scale_unit=2.0 ** planes.exponents[0],
            offset_unit=2.0 ** planes.exponents[1],
            vectors=count,
            dim=planes.dim,
            width=width,
            bits=planes.bits,
            is_trellis=self.is_trellis,
            levels=self.levels.ctypes.data,
            gain=self.gain,
            noise=self.noise,
            queries=queries.data_ptr(),
            along=along.data_ptr(),
            query_count=len(queries),
            group=group,
            parts=parts,
            kept=kept,
            scores=scores.ctypes.data,
            rows=rows.ctypes.data,
        )
        tasks = math.ceil(len(queries) / group) * parts
        scratch = 7 * TILE + (1 + TILE // 4) * width + group * _query_size(width)
        run(_WORKER, 0, SEARCH_JOB.pack(job), tasks, threads, scratch)
        best, places = torch.from_numpy(scores).topk(k)
        return best, torch.from_numpy(rows).gather(1, places)
