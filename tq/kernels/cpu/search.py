"""A faster `tq.base.Quantizer.scorer` for a few queries, which scores codes as attention scores keys.

Torch unpacks codes through 64-bit temporaries. A batch of queries shares that cost, and a lone one cannot.
This kernel runs on one thread.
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
    queries: Floats  # (rows, row_stride), with each stage padded with zeros to whole strips.
    rows: int
    row_stride: int
    scratch: Floats  # Three tiles, and then (rows, row_stride) for one tile's scores.
    scores: Floats  # (rows, codes.capacity)


SCAN_JOB = Record(ScanJob)


def _compile() -> Any:
    digest = source_digest()

    def scan(address: Any) -> None:
        _ = digest  # This makes the digest part of the key in Numba's cache.
        job = view(address, SCAN_JOB)
        codes, row_stride, tile = job.codes, job.row_stride, job.scratch
        spare, products = tile + BLOCK * row_stride, tile + 3 * BLOCK * row_stride
        for first in range(0, codes.capacity, BLOCK):
            count = min(BLOCK, codes.capacity - first)
            unpack(codes, 0, first, count, tile, spare)
            dot_rows(job.queries, job.rows, row_stride, tile, codes.layout.width, products)
            for row in range(job.rows):
                for t in range(count):
                    job.scores[row * codes.capacity + first + t] = products[row * row_stride + t]

    return c_function(scan)


_SCAN = _compile()


def scores(rotated: Tensor, codes: Tensor, layout: Layout) -> Tensor:
    """`rotated @ layout.scaled_levels(codes).T`: (m, total count) and (n, bytes_per_vector) -> (m, n)."""
    tables, (indices, scales) = prepare_layout(layout), layout.split(codes)
    indices, row_stride, column = indices.contiguous(), tables.row_stride, 0
    queries = codes.new_zeros(len(rotated), row_stride, dtype=torch.float32)
    for part in rotated.split([stage.count for stage in layout.stages], dim=1):
        queries[:, column : column + part.shape[1]] = part
        column += round_up(part.shape[1], LANES)
    scratch, out = (
        queries.new_zeros(3 * BLOCK + len(queries), row_stride),
        queries.new_empty(len(queries), len(codes)),
    )
    record = CodeTables(
        layout=tables.record,
        rope=prepare_rope(None).record,
        capacity=len(codes),
        indices=indices.data_ptr(),
        scales=scales.data_ptr(),
        order=0,
        mean=0,
    )
    job = ScanJob(
        codes=CODES.pack(record),
        queries=queries.data_ptr(),
        rows=len(queries),
        row_stride=row_stride,
        scratch=scratch.data_ptr(),
        scores=out.data_ptr(),
    )
    packed = array("q", SCAN_JOB.pack(job))
    _SCAN.ctypes(packed.buffer_info()[0])
    return out
