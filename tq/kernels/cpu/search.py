"""Scores of a few queries on one CPU thread, from the two pieces that attention's kernel uses on keys.

Torch unpacks codes through 64-bit temporaries. A batch of queries shares that cost, and a lone one cannot.
"""

from array import array
from typing import Annotated, Any, NamedTuple

import torch
from torch import Tensor

from tq.kernels.cpu.compilation import c_function, source_digest
from tq.kernels.cpu.products import BLOCK, dot_rows
from tq.kernels.cpu.simd import LANES, Floats, Record, view
from tq.kernels.cpu.tables import CODES, CodeTables, prepare_layout, prepare_rope, round_up
from tq.kernels.cpu.unpack import unpack
from tq.layout import Layout


class ScanJob(NamedTuple):
    codes: Annotated[Any, CODES]
    queries: Floats  # (rows, pitch), each stage padded with zeros to whole strips
    rows: int
    pitch: int
    scratch: Floats  # three tiles, then (rows, pitch) for one tile's scores
    scores: Floats  # (rows, codes.capacity)


SCAN_JOB = Record(ScanJob)


def _compile() -> Any:
    digest = source_digest()

    def scan(address: Any) -> None:
        _ = digest  # This makes the digest part of the key in Numba's cache.
        job = view(address, SCAN_JOB)
        codes, pitch, tile = job.codes, job.pitch, job.scratch
        spare, products = tile + BLOCK * pitch, tile + 3 * BLOCK * pitch
        for first in range(0, codes.capacity, BLOCK):
            count = min(BLOCK, codes.capacity - first)
            unpack(codes, 0, first, count, tile, spare)
            dot_rows(job.queries, job.rows, pitch, tile, codes.layout.width, products)
            for row in range(job.rows):
                for t in range(count):
                    job.scores[row * codes.capacity + first + t] = products[row * pitch + t]

    return c_function(scan)


_SCAN = _compile()


def scores(rotated: Tensor, codes: Tensor, layout: Layout) -> Tensor:
    """`rotated @ layout.scaled_levels(codes).T`: (m, total count) and (n, bytes_per_vector) -> (m, n)."""
    tables, (indices, scales) = prepare_layout(layout), layout.split(codes)
    indices, pitch, column = indices.contiguous(), tables.pitch, 0
    queries = codes.new_zeros(len(rotated), pitch, dtype=torch.float32)
    for part in rotated.split([stage.count for stage in layout.stages], dim=1):
        queries[:, column : column + part.shape[1]] = part
        column += round_up(part.shape[1], LANES)
    scratch, out = (
        queries.new_zeros(3 * BLOCK + len(queries), pitch),
        queries.new_empty(len(queries), len(codes)),
    )
    record = CodeTables(
        tables.record, prepare_rope(None).record, len(codes), indices.data_ptr(), scales.data_ptr(), 0, 0
    )
    job = ScanJob(
        CODES.pack(record), queries.data_ptr(), len(queries), pitch, scratch.data_ptr(), out.data_ptr()
    )
    packed = array("q", SCAN_JOB.pack(job))
    _SCAN.ctypes(packed.buffer_info()[0])
    return out
