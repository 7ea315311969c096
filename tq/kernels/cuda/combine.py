"""The end of `tq.kv.attention.attend`: merge the splits, rotate back, and add the exact tokens."""

import torch
import triton.language as tl
from torch import Tensor

from tq.kernels.arguments import Context
from tq.kernels.cuda.floats import LOWEST, TINY, narrow, widen
from tq.kernels.cuda.launch import kernel, launch, optional
from tq.kernels.cuda.plan import plan
from tq.kernels.cuda.scan import MAX_SPLITS, Partials
from tq.kernels.cuda.visibility import Visibility, apply_mask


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
    maxima: tl.tensor,
    denominators: tl.tensor,
    numerators: tl.tensor,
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
    recent_capacity: tl.int32,
    ordered: tl.int32,
    centred: tl.int32,
    scaling: float,
    KEYS: tl.constexpr,
    VALUES: tl.constexpr,
    SPLITS: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    """One program runs for each query of each query head."""
    row = tl.program_id(0)
    head = (row // queries // group).to(tl.int64)  # The key head, counted through the whole batch.
    batch, query_head, query_index = head // heads, row // queries % (heads * group), row % queries

    # Each split's sums are relative to its own largest score. Rescale them to the largest of all.
    split = tl.arange(0, SPLITS)
    slot, used = row.to(tl.int64) * splits + split, split < splits
    split_maxima = tl.load(maxima + slot, used, LOWEST)
    running_max = tl.max(split_maxima, 0)
    split_weight = tl.exp(split_maxima - running_max)
    denominator = tl.sum(split_weight * tl.load(denominators + slot, used, 0.0), 0)

    # Add up the splits' numerators and undo the values' rotation, CHUNK rows of the matrix at a time.
    place = tl.arange(0, VALUES.padded_dim)
    numerator = tl.full((VALUES.padded_dim,), 0.0, tl.float32)
    for start in range(0, VALUES.width, CHUNK):
        column = start + tl.arange(0, CHUNK)
        inside = column < VALUES.width
        parts = tl.load(
            numerators + slot[:, None] * VALUES.width + column[None, :], used[:, None] & inside[None, :], 0.0
        )
        rows = tl.load(matrix + column[:, None] * VALUES.padded_dim + place[None, :], inside[:, None], 0.0)
        numerator += tl.sum(tl.sum(parts * split_weight[:, None], 0)[:, None] * rows, 0)

    # The numerator's channels stay in the codes' order, outliers first. So the mean and the exact values are
    # gathered into that order, and the output is scattered out of it.
    channel, in_bounds = place, place < VALUES.dim
    if ordered:
        channel = tl.load(order + head * VALUES.dim + place, in_bounds, 0).to(tl.int32)
    if centred:
        numerator += denominator * tl.load(mean + head * VALUES.dim + channel, in_bounds, 0.0)

    key_channel = tl.arange(0, KEYS.padded_dim)
    query += (
        batch * batch_stride + query_head.to(tl.int64) * head_stride + query_index.to(tl.int64) * query_stride
    )
    q = widen(tl.load(query + key_channel * channel_stride, key_channel < KEYS.dim, 0.0)) * scaling
    mask += batch * mask_batch_stride + query_index.to(tl.int64) * mask_query_stride
    now = length - queries + query_index
    window_start = tl.maximum(recent_start, now - window + 1)
    # Continue the online softmax over the recent tokens, and then over the sinks.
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
                token = head * recent_capacity + (position - recent_start)
            keys += token[:, None] * KEYS.dim + key_channel[None, :]
            values += token[:, None] * VALUES.dim + channel[None, :]
            k = widen(tl.load(keys, wanted[:, None] & (key_channel[None, :] < KEYS.dim), 0.0))
            v = widen(tl.load(values, wanted[:, None] & in_bounds[None, :], 0.0))
            scores = apply_mask(tl.sum(k * q[None, :], 1), position, wanted, now, mask, masked, first)
            new_max = tl.maximum(running_max, tl.max(scores, 0))
            weights, rescale = tl.exp(scores - new_max), tl.exp(running_max - new_max)
            running_max, denominator = new_max, denominator * rescale + tl.sum(weights, 0)
            numerator = numerator * rescale + tl.sum(weights[:, None] * v, 0)

    output += ((batch * queries + query_index) * heads * group + query_head) * VALUES.dim
    tl.store(
        output + channel,
        narrow(numerator / tl.maximum(denominator, TINY), output.dtype.element_ty),
        in_bounds,
    )


def combine(
    query: Tensor, context: Context, visibility: Visibility, partials: Partials, scaling: float
) -> Tensor:
    """The attention output, (batch, queries, query heads, value dim), in the query's dtype."""
    keys, values, sinks, recent = context.keys, context.values, context.sinks, context.recent
    key_plan, value_plan = plan(keys.layout), plan(values.layout)
    batch, query_heads, queries, _ = query.shape
    output = query.new_empty(batch, queries, query_heads, value_plan.shape.dim)
    launch(
        combine_kernel,
        (len(partials.maxima),),
        query,
        output,
        value_plan.matrix,
        optional(values.order, torch.int16, query.device),
        optional(values.mean, torch.float32, query.device),
        optional(sinks.keys if sinks else None, query.dtype, query.device),
        optional(sinks.values if sinks else None, query.dtype, query.device),
        optional(recent.keys if recent else None, query.dtype, query.device),
        optional(recent.values if recent else None, query.dtype, query.device),
        *partials,
        *visibility,
        *query.stride(),
        partials.maxima.shape[1],
        recent.keys.shape[2] if recent else 0,
        int(values.order is not None),
        int(values.mean is not None),
        float(scaling),
        KEYS=key_plan.shape,
        VALUES=value_plan.shape,
        SPLITS=MAX_SPLITS,
        CHUNK=32,
        num_warps=8,
        num_stages=1,
    )
    return output
