"""From tensors to the kernels' records. The kernels trust their addresses, so sizes are checked here."""

import sys

import torch
from torch import Tensor

from tq.kernels.arguments import Codes, Context, Recent, Sinks
from tq.kernels.cpu import threads
from tq.kernels.cpu.attention import shared_words
from tq.kernels.cpu.encoder import ENCODE_JOB, SCRATCH_ROWS, TOKENS_A_TASK, EncodeJob
from tq.kernels.cpu.floats import FORMATS
from tq.kernels.cpu.job import ATTEND_JOB, EXACT, MASK, AttendJob, ExactTokens, Mask, scratch_rows
from tq.kernels.cpu.tables import (
    CODES,
    STATES,
    CodeTables,
    Prepared,
    prepare_layout,
    prepare_rope,
    tap_places,
)
from tq.layout import Layout

ROWS_A_TASK = 32  # more queries than this would push the tile out of the fastest cache
SHORTEST_PART = 256  # tokens. Each part rotates the query for itself
TASKS_A_THREAD = 6  # so that a thread that is held up delays little
_NO_TOKENS, _NO_MASK = EXACT.pack(ExactTokens()), MASK.pack(Mask())


def check_supported(keys: Layout, values: Layout, dtype: torch.dtype, device: torch.device) -> None:
    """Raise NotImplementedError, with the reason, if these kernels cannot serve such a layer."""
    if device.type != "cpu" or sys.byteorder != "little":
        raise NotImplementedError("they need a little-endian CPU")
    if dtype not in FORMATS:
        raise NotImplementedError(f"they read float32, bfloat16 and float16, not {dtype}")
    for layout in (keys, values):
        if layout.scale_dtype not in (torch.float32, torch.bfloat16):
            raise NotImplementedError(f"they store scales as float32 or bfloat16, not {layout.scale_dtype}")
        if any(stage.taps and (stage.bits > 4 or not tap_places(stage.taps)) for stage in layout.stages):
            raise NotImplementedError(
                f"they follow Ungerboeck's trellises of up to {STATES} states and 4 bits"
            )


def _address(x: Tensor | None, shape: tuple[int, ...], dtype: torch.dtype) -> int:
    if x is None:
        return 0
    if x.shape != shape or x.dtype is not dtype or not x.is_cpu or not x.is_contiguous():
        raise ValueError(
            f"expected a contiguous {dtype} tensor of shape {shape} on the CPU, not {x.dtype} of shape "
            f"{tuple(x.shape)} and strides {x.stride()} on {x.device}"
        )
    return x.data_ptr()


def _readable(x: Tensor, dim: int) -> Tensor:
    if x.shape[3] != dim or x.dtype not in FORMATS or not x.is_cpu:
        raise ValueError(
            f"expected float32, bfloat16 or float16 vectors of width {dim} on the CPU, "
            f"not {x.dtype} of width {x.shape[3]} on {x.device}"
        )
    return x if x.stride(3) == 1 else x.contiguous()


def _codes(codes: Codes, batch: int, heads: int, start: int, stop: int) -> tuple[bytes, int, Prepared]:
    """The record, the pitch that it needs, and tables that must outlive the call."""
    layout, indices, scales, order, mean, rope = codes
    capacity, dim, tables = indices.shape[2], layout.dim, prepare_layout(layout)
    if not 0 <= start <= stop <= capacity:
        raise ValueError(f"rows {start} to {stop} lie outside codes of {capacity} rows")
    if rope is not None and 2 * len(rope.steps) > dim:
        raise ValueError(f"{len(rope.steps)} rotary pairs do not fit in a width of {dim}")
    turning = prepare_rope(None if mean is None else rope)
    record = CodeTables(
        tables.record,
        turning.record,
        capacity,
        _address(indices, (batch, heads, capacity, layout.index_bytes), torch.uint8),
        _address(scales, (batch, heads, capacity, len(layout.stages)), layout.scale_dtype),
        _address(order, (batch, heads, dim), torch.int16),
        _address(mean, (batch, heads, dim), torch.float32),
    )
    return CODES.pack(record), tables.pitch, turning


def encode(x: Tensor, codes: Codes, row: int, position: int) -> None:
    """Write the codes of x, (batch, heads, tokens, dim) and from `position` on, at `row`."""
    batch, heads, tokens, dim = x.shape
    x = _readable(x, codes.layout.dim)
    record, pitch, _tables = _codes(codes, batch, heads, row, row + tokens)
    strides = x.stride()
    job = EncodeJob(
        record,
        x.data_ptr(),
        FORMATS[x.dtype],
        strides[0],
        strides[1],
        strides[2],
        heads,
        tokens,
        row,
        position,
        pitch,
    )
    tasks = batch * heads * -(-tokens // TOKENS_A_TASK)
    count = threads.thread_count(batch * heads * tokens * dim * dim)
    threads.run(threads.ENCODE, ENCODE_JOB.pack(job), tasks, count, SCRATCH_ROWS * pitch)


def _exact(tokens: Sinks | Recent | None, batch: int, heads: int, key_dim: int, value_dim: int) -> bytes:
    if tokens is None:
        return _NO_TOKENS
    rows, dtype = tokens.keys.shape[2], tokens.keys.dtype
    keys = _address(tokens.keys, (batch, heads, rows, key_dim), dtype)
    values = _address(tokens.values, (batch, heads, rows, value_dim), dtype)
    if isinstance(tokens, Sinks):
        positions = _address(tokens.positions, (batch, rows), torch.int64)
        return EXACT.pack(ExactTokens(keys, values, FORMATS[dtype], rows, positions))
    return EXACT.pack(
        ExactTokens(keys, values, FORMATS[dtype], rows, start=tokens.start, window=tokens.window)
    )


def _mask(mask: Tensor | None, batch: int, queries: int, tokens: int) -> bytes:
    if mask is None:
        return _NO_MASK
    shape, strides = mask.shape, mask.stride()
    fits = shape in ((1, 1, queries, tokens), (batch, 1, queries, tokens))
    if not fits or mask.dtype != torch.bool or not mask.is_cpu:
        raise ValueError(
            f"expected a boolean mask for {batch} sequences, {queries} queries and {tokens} tokens on the CPU, "
            f"not {mask.dtype} of shape {tuple(shape)} on {mask.device}"
        )
    return MASK.pack(Mask(mask.data_ptr(), strides[0] if shape[0] > 1 else 0, strides[2], strides[3]))


def attend(query: Tensor, context: Context, mask: Tensor | None, scaling: float) -> Tensor:
    """As `tq.kv.attention.attend`."""
    context.check()
    keys, values, length, origin, first = (
        context.keys,
        context.values,
        context.length,
        context.origin,
        context.first,
    )
    batch, query_heads, queries, key_dim = query.shape
    heads, value_dim = keys.indices.shape[1], values.layout.dim
    if query_heads % heads:
        raise ValueError(f"{query_heads} query heads cannot share {heads} key heads evenly")
    query = _readable(query, keys.layout.dim)
    key_record, key_pitch, _key_tables = _codes(keys, batch, heads, first - origin, length - origin)
    value_record, value_pitch, _value_tables = _codes(values, batch, heads, first - origin, length - origin)
    output = query.new_empty((batch, queries, query_heads, value_dim), dtype=torch.float32)
    if not output.numel():
        return output.to(query.dtype)

    group, pitch, strides = query_heads // heads, max(key_pitch, value_pitch), query.stride()
    queries_a_task = max(min(queries, ROWS_A_TASK // group), 1)
    units, rows = batch * heads * -(-queries // queries_a_task), queries_a_task * group
    count = threads.thread_count(batch * query_heads * queries * (length - first) * (key_dim + value_dim))
    parts = (
        1
        if count == 1
        else max(min(-(-TASKS_A_THREAD * count // units), (length - first) // SHORTEST_PART), 1)
    )
    job = AttendJob(
        key_record,
        value_record,
        _exact(context.sinks, batch, heads, key_dim, value_dim),
        _exact(context.recent, batch, heads, key_dim, value_dim),
        _mask(mask, batch, queries, length - first),
        query.data_ptr(),
        FORMATS[query.dtype],
        strides[0],
        strides[1],
        strides[2],
        scaling,
        heads,
        group,
        queries,
        origin,
        first,
        length,
        queries_a_task,
        parts,
        pitch,
        output.data_ptr(),
    )
    scratch, shared = scratch_rows(rows) * pitch, shared_words(units, parts, rows, value_dim)
    threads.run(threads.ATTEND, ATTEND_JOB.pack(job), units * parts, count, scratch, shared)
    return output if query.dtype is torch.float32 else output.to(query.dtype)
