"""A decode step's first launch: rotate the queries, encode the new key and value, and move the window on.

These jobs are small and independent. Python takes longer to launch one than the GPU takes to do it, so they
share a launch, and a program's number says which is its own.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from tq.kernels.arguments import Context, Token
from tq.kernels.cuda.check import check_prepare
from tq.kernels.cuda.encoding import encode_rows, rows_of
from tq.kernels.cuda.floats import widen
from tq.kernels.cuda.launch import kernel, launch, optional
from tq.kernels.cuda.plan import plan
from tq.kernels.cuda.tensors import options_of, tensors_of


@triton.jit
def _rotate(
    query: tl.tensor,
    channel_stride: tl.tensor,
    scaling: tl.tensor,
    rotated: tl.tensor,
    keys: tl.tuple,
    head: tl.tensor,
    ordered: tl.tensor,
    centred: tl.tensor,
    KEYS: tl.constexpr,
) -> None:
    """One query -> a float32 row: rotated, so that no key need be, and then its amplitudes."""
    D: tl.constexpr = KEYS.padded_dim
    CHUNK: tl.constexpr = 64 if D <= 128 else 32
    place = tl.arange(0, D)
    channel = place
    if ordered:
        channel = tl.load(keys.order + head * KEYS.dim + place, place < KEYS.dim, 0).to(tl.int32)
    q = widen(tl.load(query + channel * channel_stride, place < KEYS.dim, 0.0)) * scaling
    for start in range(0, KEYS.width, CHUNK):
        column = start + tl.arange(0, CHUNK)
        rows = tl.load(keys.matrix + column[:, None] * D + place[None, :], column[:, None] < KEYS.width, 0.0)
        tl.store(rotated + column, tl.sum(rows * q[None, :], 1), column < KEYS.width)

    # At position t, the product of q with the mean under RoPE is a sum over the pairs of channels. Each term
    # is A cos(w t) + B sin(w t). Store every amplitude A, and then every B.
    if centred:
        pair = tl.arange(0, D // 2)
        b = tl.load(keys.rope_channels + 2 * D + pair)
        a = tl.load(keys.rope_channels + D + b)
        qa = widen(tl.load(query + a * channel_stride, a < KEYS.dim, 0.0)) * scaling
        qb = widen(tl.load(query + b * channel_stride, b < KEYS.dim, 0.0)) * scaling
        ma = tl.load(keys.mean + head * KEYS.dim + a, a < KEYS.dim, 0.0)
        mb = tl.load(keys.mean + head * KEYS.dim + b, b < KEYS.dim, 0.0)
        tl.store(rotated + KEYS.width + pair, qa * ma + qb * mb)
        tl.store(rotated + KEYS.width + D // 2 + pair, qb * ma - qa * mb)


@triton.jit
def _move_window(
    old: tl.tensor, new: tl.tensor, x: tl.tensor, head: tl.tensor, window: tl.tensor, SHAPE: tl.constexpr
) -> None:
    """One head's `new` window is its `old` one, less the first token and with x after the last."""
    old, new = old + head * window * SHAPE.dim, new + head * window * SHAPE.dim
    kept = (window - 1) * SHAPE.dim
    for start in range(0, kept, 2048):
        i = start + tl.arange(0, 2048)
        tl.store(new + i, tl.load(old + SHAPE.dim + i, i < kept), i < kept)
    place = tl.arange(0, SHAPE.padded_dim)
    tl.store(new + kept + place, tl.load(x + place, place < SHAPE.dim), place < SHAPE.dim)


@kernel("query", "key", "value")
def prepare_kernel(
    query: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    rotated: tl.tensor,
    finished: tl.tensor,
    codes: tl.tuple,
    old_windows: tl.tuple,
    new_windows: tl.tuple,
    batch_stride: tl.int64,
    head_stride: tl.int64,
    query_stride: tl.int64,
    channel_stride: tl.int64,
    key_batch_stride: tl.int64,
    key_head_stride: tl.int64,
    value_batch_stride: tl.int64,
    value_head_stride: tl.int64,
    keys_ordered: tl.int32,
    keys_centred: tl.int32,
    values_ordered: tl.int32,
    values_centred: tl.int32,
    heads: tl.int32,
    group: tl.int32,
    queries: tl.int32,
    capacity: tl.int64,
    row: tl.int32,
    position: tl.int32,
    window: tl.int32,
    scaling: float,
    KEYS: tl.constexpr,
    VALUES: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """The grid is (queries of all heads, jobs). Job 0 is the queries, 1 the key and 2 the value."""
    program, job = tl.program_id(0).to(tl.int64), tl.program_id(1)
    if job == 0:
        head = program // (group * queries)  # It counts through the whole batch.
        query += head // heads * batch_stride + program // queries % (heads * group) * head_stride
        query += program % queries * query_stride
        rotated += program * (KEYS.width + KEYS.padded_dim)
        _rotate(query, channel_stride, scaling, rotated, codes[0], head, keys_ordered, keys_centred, KEYS)
        tl.store(finished + program, 0)

    count = tl.num_programs(0) // (group * queries)  # The key heads of the whole batch.
    key_strides = key_batch_stride, key_head_stride, 0, 1
    value_strides = value_batch_stride, value_head_stride, 0, 1
    for side in tl.static_range(2):
        x = value if side else key
        strides = value_strides if side else key_strides
        options = (values_ordered, values_centred) if side else (keys_ordered, keys_centred)
        if (job == 1 + side) & (program * ROWS < count):
            sizes, place = (count, heads, 1), (capacity, row, position)
            encode_rows(x, strides, sizes, codes[side], options, place, VALUES if side else KEYS, ROWS)
        if (job == 1 + side) & (program < count) & (window > 0):
            own = x + program // heads * strides[0] + program % heads * strides[1]
            _move_window(old_windows[side], new_windows[side], own, program, window, VALUES if side else KEYS)


class Prepared(NamedTuple):
    """What the second launch starts from. It serves one such launch only."""

    rotated: Tensor  # A float32 row for each query of each query head.
    finished: Tensor  # Zeros, in which the scan counts its finished splits.


def prepare(query: Tensor, context: Context, scaling: float, token: Token | None = None) -> Prepared:
    """Rotate the queries, (batch, query heads, queries, dim). A `token` is stored as the context's last."""
    context.check()
    keys, values, recent = context.keys, context.values, context.recent
    key_shape, value_shape = plan(keys.layout).shape, plan(values.layout).shape
    (batch, query_heads, queries, _), (_, heads, capacity, _) = query.shape, keys.indices.shape
    rotated = query.new_empty(
        batch * query_heads * queries, key_shape.width + key_shape.padded_dim, dtype=torch.float32
    )
    prepared = Prepared(rotated, query.new_empty(len(rotated), dtype=torch.int32))
    key, value = (token.key, token.value) if token else (query, query)
    old = new = optional(None, key.dtype, key.device), optional(None, value.dtype, key.device)
    if token and recent:
        old, new = (token.old_keys, token.old_values), (recent.keys, recent.values)
    launch(
        prepare_kernel,
        (len(rotated), 3 if token else 1),
        (query.dtype, key.dtype, value.dtype),
        lambda: check_prepare(prepare, query, context, (key.dtype, value.dtype)),
        query,
        key,
        value,
        *prepared,
        (tensors_of(keys), tensors_of(values)),
        old,
        new,
        *query.stride(),
        *key.stride()[:2],
        *value.stride()[:2],
        *options_of(keys),
        *options_of(values),
        heads,
        query_heads // heads,
        queries,
        capacity,
        context.length - 1 - context.origin,
        context.length - 1,
        recent.window if recent else 0,
        float(scaling),
        KEYS=key_shape,
        VALUES=value_shape,
        ROWS=min(rows_of(key_shape), rows_of(value_shape)),
        num_warps=8,
        num_stages=1,
    )
    return prepared
