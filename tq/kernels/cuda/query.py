"""Attention's first kernel, a faster `Quantizer.rotate`: rotate each query, so that no key need be."""

import torch
import triton.language as tl
from torch import Tensor

from tq.kernels.arguments import Codes
from tq.kernels.cuda.floats import widen
from tq.kernels.cuda.launch import kernel, launch, optional
from tq.kernels.cuda.plan import plan
from tq.kernels.cuda.rope import rope_table


@kernel("query")
def rotate_kernel(
    query: tl.tensor,
    matrix: tl.tensor,
    order: tl.tensor,
    mean: tl.tensor,
    rope_channels: tl.tensor,
    rotated: tl.tensor,
    batch_stride: tl.int64,
    head_stride: tl.int64,
    query_stride: tl.int64,
    channel_stride: tl.int64,
    heads: tl.int32,
    group: tl.int32,
    queries: tl.int32,
    ordered: tl.int32,
    centred: tl.int32,
    scaling: float,
    KEYS: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    """One program runs for each query of each query head."""
    D: tl.constexpr = KEYS.padded_dim
    row = tl.program_id(0)
    head = (row // queries // group).to(tl.int64)  # The key head, counted through the whole batch.
    query += head // heads * batch_stride + (row // queries % (heads * group)).to(tl.int64) * head_stride
    query += (row % queries).to(tl.int64) * query_stride
    rotated += row.to(tl.int64) * (KEYS.width + D)

    place = tl.arange(0, D)
    channel = place
    if ordered:
        channel = tl.load(order + head * KEYS.dim + place, place < KEYS.dim, 0).to(tl.int32)
    q = widen(tl.load(query + channel * channel_stride, place < KEYS.dim, 0.0)) * scaling
    for start in range(0, KEYS.width, CHUNK):
        column = start + tl.arange(0, CHUNK)
        rows = tl.load(matrix + column[:, None] * D + place[None, :], column[:, None] < KEYS.width, 0.0)
        tl.store(rotated + column, tl.sum(rows * q[None, :], 1), column < KEYS.width)

    # At position t, the product of q with the mean under RoPE is a sum over the pairs of channels. Each term
    # is A cos(w t) + B sin(w t). Store every amplitude A, and then every B.
    if centred:
        pair = tl.arange(0, D // 2)
        b = tl.load(rope_channels + 2 * D + pair)
        a = tl.load(rope_channels + D + b)
        qa = widen(tl.load(query + a * channel_stride, a < KEYS.dim, 0.0)) * scaling
        qb = widen(tl.load(query + b * channel_stride, b < KEYS.dim, 0.0)) * scaling
        ma = tl.load(mean + head * KEYS.dim + a, a < KEYS.dim, 0.0)
        mb = tl.load(mean + head * KEYS.dim + b, b < KEYS.dim, 0.0)
        tl.store(rotated + KEYS.width + pair, qa * ma + qb * mb)
        tl.store(rotated + KEYS.width + D // 2 + pair, qb * ma - qa * mb)


def rotate(query: Tensor, keys: Codes, scaling: float) -> Tensor:
    """(batch, query heads, queries, dim) -> a float32 row for each: rotated, then its amplitudes."""
    key_plan = plan(keys.layout)
    shape, matrix = key_plan.shape, key_plan.matrix
    batch, query_heads, queries, _ = query.shape
    heads, device = keys.indices.shape[1], query.device
    rotated = matrix.new_empty(batch * query_heads * queries, shape.width + shape.padded_dim)
    launch(
        rotate_kernel,
        (len(rotated),),
        query,
        matrix,
        optional(keys.order, torch.int16, device),
        optional(keys.mean, torch.float32, device),
        rope_table(keys.rope, shape.padded_dim, device),
        rotated,
        *query.stride(),
        heads,
        query_heads // heads,
        queries,
        int(keys.order is not None),
        int(keys.mean is not None),
        float(scaling),
        KEYS=shape,
        CHUNK=min(64, 8192 // shape.padded_dim),
    )
    return rotated
