"""The encoding kernel: centre, reorder, rotate, round, pack and scale, one vector at a time.

A token takes the same instructions alone as in a prompt, so it gets the same codes.
"""

import math
from typing import Annotated, Any, NamedTuple

import numpy as np

from tq.kernels.cpu.floats import TINY, read, write
from tq.kernels.cpu.means import subtract_mean
from tq.kernels.cpu.products import add_product
from tq.kernels.cpu.rounding import round_along_trellis, round_each
from tq.kernels.cpu.simd import (
    INTS,
    LANES,
    Bytes,
    Floats,
    Ints,
    Lanes,
    Record,
    clear,
    inlined,
    kernel,
    lane_numbers,
    largest,
    load,
    present,
    store,
    total,
    view,
    where,
    zeros,
)
from tq.kernels.cpu.tables import CODES, StageTables, stage_of
from tq.scales import SCALES

TOKENS_A_TASK = 64
SCRATCH_ROWS = 14
_NORM, _UNBIASED, _LEAST_SQUARES = (SCALES.index(name) for name in ("norm", "unbiased", "least-squares"))


class EncodeJob(NamedTuple):
    codes: Annotated[Any, CODES]
    x: Bytes
    form: int
    batch_stride: int
    head_stride: int
    token_stride: int
    heads: int
    tokens: int
    row: int
    position: int
    pitch: int


ENCODE_JOB = Record(EncodeJob)


@inlined
def _part(x: Floats, j: int, count: int) -> Lanes:
    """One register of x, with zeros from `count` on."""
    return where(lane_numbers(LANES) < count - j, load(x + j, LANES), 0.0)


@kernel
def _dot(a: Floats, b: Floats, count: int) -> float:
    products = zeros(LANES)
    for j in range(0, count, LANES):
        products += _part(a, j, count) * _part(b, j, count)
    return total(products)


@kernel
def _normalise(x: Floats, count: int, unit: Floats) -> float:
    """Write x / ‖x‖ and return ‖x‖. Dividing by the peak first keeps the squares in range."""
    peaks = zeros(LANES) + TINY
    for j in range(0, count, LANES):
        part = _part(x, j, count)
        size = where(part < 0.0, 0.0 - part, part)
        peaks = where(size > peaks, size, peaks)
    peak = largest(peaks)
    for j in range(0, count, LANES):
        store(unit + j, load(x + j, LANES) / peak)
    length = math.sqrt(_dot(unit, unit, count))
    for j in range(0, count, LANES):
        store(unit + j, load(unit + j, LANES) / (length if length > TINY else TINY))
    return peak * length


@inlined
def _scale(stage: StageTables, norm: float, y: Floats, levels: Floats) -> float:
    if stage.scale == _NORM:
        return norm
    overlap, energy = _dot(y, levels, stage.count), _dot(levels, levels, stage.count)
    if stage.scale == _UNBIASED:
        return norm / (overlap if overlap > TINY else TINY)
    if stage.scale == _LEAST_SQUARES:
        return norm * (overlap / energy)
    return norm / math.sqrt(energy)


@inlined
def _pack(indices: Ints, count: int, bits: int, packed: Bytes) -> None:
    """Eight indices fill exactly `bits` bytes."""
    for first in range(0, count, 8):
        word, some = np.int64(0), min(8, count - first)
        for i in range(some):
            word |= np.int64(indices[first + i]) << i * bits
        for i in range((some * bits + 7) >> 3):
            packed[(first >> 3) * bits + i] = word >> 8 * i


@kernel
def encode_task(job: EncodeJob, task: int, scratch: Floats) -> None:
    """Encode up to `TOKENS_A_TASK` tokens of one head."""
    codes, layout, pitch = job.codes, job.codes.layout, job.pitch
    x, unit, y, levels = scratch, scratch + pitch, scratch + 2 * pitch, scratch + 3 * pitch
    indices, spare = view(scratch + 4 * pitch, INTS), scratch + 5 * pitch
    pieces, dim, one = (job.tokens + TOKENS_A_TASK - 1) // TOKENS_A_TASK, layout.dim, 1
    head, first = task // pieces, task % pieces * TOKENS_A_TASK
    source = head // job.heads * job.batch_stride + head % job.heads * job.head_stride

    for token in range(first, min(first + TOKENS_A_TASK, job.tokens)):
        arrived = spare if present(codes.order) else x
        read(job.x, job.form, source + token * job.token_stride, dim, arrived)
        if present(codes.mean):
            subtract_mean(arrived, dim, codes.mean + head * dim, codes.rope, job.position + token, y)
        if present(codes.order):
            for j in range(dim):
                x[j] = arrived[codes.order[head * dim + j]]

        row = head * codes.capacity + job.row + token
        for number in range(layout.stage_count):
            stage = stage_of(layout, number)
            count = stage.count
            norm = _normalise(x + stage.start, count, unit)
            clear(y, pitch)
            add_product(unit, one, pitch, stage.forward, count, count, count, y)
            if present(stage.subsets):
                round_along_trellis(stage, y, indices, levels, spare, pitch)
            else:
                round_each(stage, y, indices, levels)
            _pack(indices, count, stage.bits, codes.indices + (row * layout.index_bytes + stage.first_byte))
            scale = _scale(stage, norm, y, levels)
            scale = write(codes.scales, layout.scale_form, row * layout.stage_count + number, scale)
            if stage.feeds_later:
                for j in range(count):
                    levels[j] *= -scale
                add_product(levels, one, pitch, stage.backward, count, count, count, x + stage.start)
