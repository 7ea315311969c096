"""Attention's third kernel: merge the splits, rotate their sum back once, and let the exact tokens join."""

import torch
import triton.language as tl
from torch import Tensor

from tq.kernels.arguments import Context
from tq.kernels.cuda.floats import LOWEST, TINY, narrow, widen
from tq.kernels.cuda.launch import kernel, launch, optional
from tq.kernels.cuda.plan import plan
from tq.kernels.cuda.scan import MAX_SPLITS, Partials
from tq.kernels.cuda.visibility import View, hide


@kernel("query", "mask")
def combine_kernel(
    query: tl.tensor,
    output: tl.tensor,
    matrix: tl.tensor,
    order: tl.tensor,
    mean: tl.tensor,
    sink_keys: tl.tensor,
    sink_values: tl.tensor,
    recent_keys: tl.tensor,
    recent_values: tl.tensor,
    peaks: tl.tensor,
    masses: tl.tensor,
    totals: tl.tensor,
    mask: tl.tensor,
    sink_positions: tl.tensor,
    masked: tl.int32,
    mask_batch_stride: tl.int64,
    mask_query_stride: tl.int64,
    sink_count: tl.int32,
    first: tl.int32,
    length: tl.int32,
    recent_start: tl.int32,
    window: tl.int32,
    heads: tl.int32,
    group: tl.int32,
    queries: tl.int32,
    batch_stride: tl.int64,
    head_stride: tl.int64,
    query_stride: tl.int64,
    channel_stride: tl.int64,
    splits: tl.int32,
    ordered: tl.int32,
    centred: tl.int32,
    scaling: float,
    KEYS: tl.constexpr,
    VALUES: tl.constexpr,
    SPLITS: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    """One program for each query of each query head."""
    row = tl.program_id(0)
    head = (row // queries // group).to(tl.int64)  # counted through the batch
    batch, query_head, nth = head // heads, row // queries % (heads * group), row % queries

    # Each split measured its weights from its own peak. Bring them to a common one.
    split = tl.arange(0, SPLITS)
    slot, used = row.to(tl.int64) * splits + split, split < splits
    split_peaks = tl.load(peaks + slot, used, LOWEST)
    peak = tl.max(split_peaks, 0)
    share = tl.exp(split_peaks - peak)
    mass = tl.sum(share * tl.load(masses + slot, used, 0.0), 0)

    place = tl.arange(0, VALUES.padded_dim)
    total = tl.full((VALUES.padded_dim,), 0.0, tl.float32)
    for start in range(0, VALUES.width, CHUNK):
        column = start + tl.arange(0, CHUNK)
        inside = column < VALUES.width
        parts = tl.load(
            totals + slot[:, None] * VALUES.width + column[None, :], used[:, None] & inside[None, :], 0.0
        )
        rows = tl.load(matrix + column[:, None] * VALUES.padded_dim + place[None, :], inside[:, None], 0.0)
        total += tl.sum(tl.sum(parts * share[:, None], 0)[:, None] * rows, 0)

    # The sum stays in the codes' order of channels: what joins it is gathered, and the output is scattered.
    channel, real = place, place < VALUES.dim
    if ordered:
        channel = tl.load(order + head * VALUES.dim + place, real, 0).to(tl.int32)
    if centred:
        total += mass * tl.load(mean + head * VALUES.dim + channel, real, 0.0)

    key_channel = tl.arange(0, KEYS.padded_dim)
    query += batch * batch_stride + query_head.to(tl.int64) * head_stride + nth.to(tl.int64) * query_stride
    q = widen(tl.load(query + key_channel * channel_stride, key_channel < KEYS.dim, 0.0)) * scaling
    mask += batch * mask_batch_stride + nth.to(tl.int64) * mask_query_stride
    now = length - queries + nth
    window_start = tl.maximum(recent_start, now - window + 1)
    for SINKS in tl.static_range(2):
        for start in range(0, sink_count if SINKS else length - window_start, CHUNK):
            i = start + tl.arange(0, CHUNK)
            if SINKS:
                position = tl.load(sink_positions + batch * sink_count + i, i < sink_count, -1).to(tl.int32)
                wanted = (position >= 0) & (position < window_start)
                keys, values, token = sink_keys, sink_values, head * sink_count + i
            else:
                position = window_start + i
                wanted = position < length
                keys, values = recent_keys, recent_values
                token = head * (length - recent_start) + (position - recent_start)
            keys += token[:, None] * KEYS.dim + key_channel[None, :]
            values += token[:, None] * VALUES.dim + channel[None, :]
            k = widen(tl.load(keys, wanted[:, None] & (key_channel[None, :] < KEYS.dim), 0.0))
            v = widen(tl.load(values, wanted[:, None] & real[None, :], 0.0))
            scores = hide(tl.sum(k * q[None, :], 1), position, wanted, now, mask, masked, first)
            new_peak = tl.maximum(peak, tl.max(scores, 0))
            weights, decay = tl.exp(scores - new_peak), tl.exp(peak - new_peak)
            peak, mass = new_peak, mass * decay + tl.sum(weights, 0)
            total = total * decay + tl.sum(weights[:, None] * v, 0)

    output += ((batch * queries + nth) * heads * group + query_head) * VALUES.dim
    tl.store(output + channel, narrow(total / tl.maximum(mass, TINY), output.dtype.element_ty), real)


def combine(query: Tensor, context: Context, view: View, partials: Partials, scaling: float) -> Tensor:
    """-> (batch, queries, query heads, value dim), in the query's dtype."""
    keys, values, sinks, recent = context.keys, context.values, context.sinks, context.recent
    key_shape, (value_shape, matrix, *_) = plan(keys.layout).shape, plan(values.layout)
    batch, query_heads, queries, _ = query.shape
    exact = (*(sinks or (None, None))[:2], *(recent or (None, None))[:2])
    output = query.new_empty(batch, queries, query_heads, value_shape.dim)
    launch(
        combine_kernel,
        (len(partials.peaks),),
        query,
        output,
        matrix,
        optional(values.order, torch.int16, query.device),
        optional(values.mean, torch.float32, query.device),
        *(optional(x, query.dtype, query.device) for x in exact),
        *partials,
        *view,
        *query.stride(),
        partials.peaks.shape[1],
        int(values.order is not None),
        int(values.mean is not None),
        float(scaling),
        KEYS=key_shape,
        VALUES=value_shape,
        SPLITS=MAX_SPLITS,
        CHUNK=32,
        num_warps=8,
        num_stages=1,
    )
    return output
