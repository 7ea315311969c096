"""A faster `tq.kv.store.Store.write_codes`: `Quantizer.quantize` and `Layout.pack`, one vector at a time.

It also does the work of `tq.kv.centring`, `OutliersFirst` and `tq.kv.transform`. A token takes the same
instructions alone as in a prompt, so it gets the same codes.
"""

import math
from typing import Annotated, Any, NamedTuple

import numpy as np

from tq.kernels.cpu.floats import FLOAT32, LOGARITHM, TINY, read, write
from tq.kernels.cpu.job import IN_BYTES, NOT_IN_BYTES
from tq.kernels.cpu.means import add_mean, gain, rope_position
from tq.kernels.cpu.products import add_product
from tq.kernels.cpu.rounding import round_along_trellis, round_each
from tq.kernels.cpu.simd import (
    BYTES,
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
from tq.kernels.cpu.tables import CODES, CodeTables, StageTables, stage_of
from tq.kernels.cpu.transforms import to_components
from tq.kernels.cpu.window import to_bytes
from tq.kv.window import STEP_BYTES
from tq.scales import SCALES

TOKENS_PER_TASK = 64
SCRATCH_ROWS = 14  # Five rows for `encode_task`, and nine for `round_along_trellis`.
_NORM, _UNBIASED, _LEAST_SQUARES = (SCALES.index(name) for name in ("norm", "unbiased", "least-squares"))


class EncodeJob(NamedTuple):
    """The arguments of `launch.encode`. The strides of x count elements."""

    codes: Annotated[Any, CODES]
    x: Bytes
    dtype_code: int
    batch_stride: int
    head_stride: int
    token_stride: int
    heads: int
    tokens: int
    row: int  # The row of the codes that the first token is written to.
    position: int  # The first token's position, which RoPE needs.
    row_stride: int  # The floats in each row of scratch space.
    # With one token, the window of recent tokens may move on too. Both have x's dtype, or 8 bits.
    window: int = 0
    old_window: Bytes = 0
    new_window: Bytes = 0
    in_bytes: Annotated[Any, IN_BYTES] = NOT_IN_BYTES


ENCODE_JOB = Record(EncodeJob)


@inlined
def _masked_load(x: Floats, j: int, count: int) -> Lanes:
    """One register of x, with zeros from `count` on."""
    return where(lane_numbers(LANES) < count - j, load(x + j, LANES), 0.0)


@kernel
def _dot(a: Floats, b: Floats, count: int) -> float:
    products = zeros(LANES)
    for j in range(0, count, LANES):
        products += _masked_load(a, j, count) * _masked_load(b, j, count)
    return total(products)


@kernel
def _normalise(x: Floats, count: int, unit: Floats) -> float:
    """`tq.scales.normalise`: write x / ‖x‖ to `unit`, and return ‖x‖."""
    maxima = zeros(LANES) + TINY
    for j in range(0, count, LANES):
        part = _masked_load(x, j, count)
        magnitude = where(part < 0.0, 0.0 - part, part)
        maxima = where(magnitude > maxima, magnitude, maxima)
    max_abs = largest(maxima)
    for j in range(0, count, LANES):
        store(unit + j, load(x + j, LANES) / max_abs)
    length = math.sqrt(_dot(unit, unit, count))
    for j in range(0, count, LANES):
        store(unit + j, load(unit + j, LANES) / (length if length > TINY else TINY))
    return max_abs * length


@kernel
def _choose(codes: CodeTables, head: int, x: Floats, uncentred: Floats) -> float:
    """Apply the gains to the centred x and to `uncentred`. Leave the shorter in x, and return its sign."""
    dim = codes.layout.dim
    for j in range(dim):
        x[j] *= gain(codes, head, j)
        uncentred[j] *= gain(codes, head, j)
    if _dot(uncentred, uncentred, dim) < _dot(x, x, dim):
        read(view(uncentred, BYTES), FLOAT32, 0, dim, x)
        return -1.0
    return 1.0


@inlined
def _scale(stage: StageTables, norm: float, y: Floats, levels: Floats) -> float:
    """`tq.scales.stored_scale`."""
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
    """`tq.packing.pack`. Eight indices fill exactly `bits` bytes, so it packs eight at a time."""
    for first in range(0, count, 8):
        word, in_word = np.int64(0), min(8, count - first)
        for i in range(in_word):
            word |= np.int64(indices[first + i]) << i * bits
        for i in range((in_word * bits + 7) >> 3):
            packed[(first >> 3) * bits + i] = word >> 8 * i


@kernel
def _move_window(job: EncodeJob, head: int, source: int, x: Floats, spare: Floats) -> None:
    """Fill a head's new window with all but the oldest token of its old one, and then the new token.

    That is `job.x` from element `source` on. A window in 8 bits takes it from x, where it is in float32.
    """
    dim, element = job.codes.head_dim, 4 if job.dtype_code == FLOAT32 else 2
    size = dim + STEP_BYTES if present(job.in_bytes.rotation) else dim * element
    heads, kept = job.codes.layout.dim // dim, (job.window - 1) * size
    for own in range(heads):
        start = (head * heads + own) * job.window * size
        old, new = job.old_window + (start + size), job.new_window + start
        for i in range(kept):
            new[i] = old[i]
        if present(job.in_bytes.rotation):
            to_bytes(x + own * dim, dim, job.in_bytes, new + kept, job.row_stride, spare)
        else:
            token = job.x + (source + own * job.head_stride) * element
            for i in range(size):
                new[kept + i] = token[i]


@kernel
def encode_task(job: EncodeJob, task: int, scratch: Floats) -> None:
    """Encode up to `TOKENS_PER_TASK` tokens of one head."""
    codes, layout, row_stride = job.codes, job.codes.layout, job.row_stride
    x, unit, y, levels = scratch, scratch + row_stride, scratch + 2 * row_stride, scratch + 3 * row_stride
    indices, spare = view(scratch + 4 * row_stride, INTS), scratch + 5 * row_stride
    tasks_per_head, dim, one = (job.tokens + TOKENS_PER_TASK - 1) // TOKENS_PER_TASK, layout.dim, 1
    head, first = task // tasks_per_head, task % tasks_per_head * TOKENS_PER_TASK
    batch, head_dim = head // job.heads, codes.head_dim
    source = batch * job.batch_stride + head % job.heads * (dim // head_dim) * job.head_stride

    for token in range(first, min(first + TOKENS_PER_TASK, job.tokens)):
        unordered, position = spare if present(codes.order) else x, rope_position(codes, batch, job.position)
        for own in range(dim // head_dim):
            start = source + own * job.head_stride + token * job.token_stride
            read(job.x, job.dtype_code, start, head_dim, unordered + own * head_dim)
        if codes.by_choice:
            read(view(x, BYTES), FLOAT32, 0, dim, unit)
        if job.window and not job.in_bytes.centred:
            _move_window(job, head, source, unordered, y)
        if present(codes.mean):
            add_mean(unordered, -1.0, codes, head, position + token, y)
        if job.window and job.in_bytes.centred:
            _move_window(job, head, source, unordered, y)
        sign = _choose(codes, head, x, unit) if codes.by_choice else 1.0
        if present(codes.transform.basis):
            to_components(codes, head % job.heads, position + token, x, row_stride, spare)
        if present(codes.order):
            for j in range(dim):
                x[j] = unordered[codes.order[head * dim + j]]

        row = head * codes.capacity + job.row + token
        for number in range(layout.stage_count):
            stage = stage_of(layout, number)
            count = stage.count
            norm = _normalise(x + stage.start, count, unit)
            clear(y, row_stride)
            add_product(unit, one, row_stride, stage.forward, count, count, count, y)
            place = row * layout.stage_count + number
            if stage.scale == _NORM and layout.scale_dtype_code == LOGARITHM:
                excess = np.float32(norm / write(codes.scales, LOGARITHM, place, norm))
                for j in range(count):
                    y[j] *= excess
            if present(stage.subsets):
                round_along_trellis(stage, y, indices, levels, spare, row_stride)
            else:
                round_each(stage, y, indices, levels)
            _pack(indices, count, stage.bits, codes.indices + (row * layout.index_bytes + stage.first_byte))
            scale = _scale(stage, norm, y, levels)
            scale = write(codes.scales, layout.scale_dtype_code, place, sign * scale)
            if stage.feeds_later:  # Subtract what this stage decodes to, leaving the residual.
                for j in range(count):
                    levels[j] *= -scale
                add_product(levels, one, row_stride, stage.backward, count, count, count, x + stage.start)
