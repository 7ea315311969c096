"""The end of `tq.kv.attention.attend`: merge the splits, rotate back, and add the exact tokens."""

import triton
import triton.language as tl
from torch import Tensor

from tq.kernels.arguments import Context
from tq.kernels.cuda.floats import LOWEST, TINY, narrow, widen
from tq.kernels.cuda.launch import optional
from tq.kernels.cuda.visibility import MASKED

MAX_SPLITS = tl.constexpr(128)


def exact_tokens(context: Context, query: Tensor) -> tuple[Tensor, ...]:
    """The recent keys and values, and then those of the sinks."""
    pairs = ((x.keys, x.values) if x else (None, None) for x in (context.recent, context.sinks))
    return tuple(optional(x, query.dtype, query.device) for pair in pairs for x in pair)


@triton.jit
def _from_others(pointers: tl.tensor, wanted: tl.tensor, otherwise: tl.constexpr) -> tl.tensor:
    """Load what other programs stored, from the cache that all multiprocessors share."""
    return tl.load(pointers, wanted, otherwise, cache_modifier=".cg")


@triton.jit
def combine(
    query: tl.tensor,
    strides: tl.tuple,
    scaling: tl.tensor,
    output: tl.tensor,
    group_row: tl.tensor,
    partials: tl.tuple,
    codes: tl.tuple,
    options: tl.tuple,
    exact: tl.tuple,
    recent_capacity: tl.tensor,
    seen: tl.tuple,
    KEYS: tl.constexpr,
    VALUES: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    """Write the output of one of the queries that share this program's head. The `codes` are the values'."""
    maxima, denominators, numerators = partials
    ordered, centred = options
    head, splits = tl.program_id(0).to(tl.int64), tl.num_programs(1)  # It counts through the whole batch.
    batch, query_index = head // seen.heads, group_row % seen.queries
    query_head = head % seen.heads * seen.group + group_row // seen.queries

    # Each split's sums are relative to its own largest score. Rescale them to the largest of all.
    split = tl.arange(0, MAX_SPLITS)
    slot, used = (head * seen.group * seen.queries + group_row) * splits + split, split < splits
    split_maxima = _from_others(maxima + slot, used, LOWEST)
    running_max = tl.max(split_maxima, 0)
    split_weight = tl.exp(split_maxima - running_max)
    denominator = tl.sum(split_weight * _from_others(denominators + slot, used, 0.0), 0)

    # Add up the splits' numerators and undo the values' rotation, CHUNK rows of the matrix at a time.
    place = tl.arange(0, VALUES.padded_dim)
    numerator = tl.full((VALUES.padded_dim,), 0.0, tl.float32)
    for start in range(0, VALUES.width, CHUNK):
        column = start + tl.arange(0, CHUNK)
        inside = column < VALUES.width
        parts = numerators + slot[:, None] * VALUES.width + column[None, :]
        merged = tl.sum(_from_others(parts, used[:, None] & inside[None, :], 0.0) * split_weight[:, None], 0)
        rows = codes.matrix + column[:, None] * VALUES.padded_dim + place[None, :]
        numerator += tl.sum(merged[:, None] * tl.load(rows, inside[:, None], 0.0), 0)

    # The numerator's channels stay in the codes' order, outliers first. So the mean and the exact values are
    # gathered into that order, and the output is scattered out of it.
    channel, in_bounds = place, place < VALUES.dim
    if ordered:
        channel = tl.load(codes.order + head * VALUES.dim + place, in_bounds, 0).to(tl.int32)
    if centred:
        numerator += denominator * tl.load(codes.mean + head * VALUES.dim + channel, in_bounds, 0.0)

    key_channel = tl.arange(0, KEYS.padded_dim)
    query += batch * strides[0] + query_head * strides[1] + query_index * strides[2]
    q = widen(tl.load(query + key_channel * strides[3], key_channel < KEYS.dim, 0.0)) * scaling
    mask = seen.mask + batch * seen.mask_batch_stride + query_index * seen.mask_query_stride
    now, sink_count = seen.length - seen.queries + query_index, seen.sink_count
    window_start = tl.maximum(seen.recent_start, now - seen.window + 1)
    # Continue the online softmax over the recent tokens, and then over the sinks.
    for SINKS in tl.static_range(2):
        for start in range(0, sink_count if SINKS else seen.length - window_start, CHUNK):
            i = start + tl.arange(0, CHUNK)
            if SINKS:
                position = tl.load(seen.sink_positions + batch * sink_count + i, i < sink_count, -1)
                position = position.to(tl.int32)
                wanted, token = (position >= 0) & (position < window_start), head * sink_count + i
            else:
                position = window_start + i
                wanted = position < seen.length
                token = head * recent_capacity + (position - seen.recent_start)
            keys = exact[2 * SINKS] + token[:, None] * KEYS.dim + key_channel[None, :]
            values = exact[2 * SINKS + 1] + token[:, None] * VALUES.dim + channel[None, :]
            k = widen(tl.load(keys, wanted[:, None] & (key_channel[None, :] < KEYS.dim), 0.0))
            v = widen(tl.load(values, wanted[:, None] & in_bounds[None, :], 0.0))
            wanted &= position >= seen.first
            if seen.masked:
                wanted = tl.load(mask + (position - seen.first), wanted, 0) != 0
            else:
                wanted &= position <= now
            scores = tl.where(wanted, tl.sum(k * q[None, :], 1), MASKED)
            new_max = tl.maximum(running_max, tl.max(scores, 0))
            weights, rescale = tl.exp(scores - new_max), tl.exp(running_max - new_max)
            running_max, denominator = new_max, denominator * rescale + tl.sum(weights, 0)
            numerator = numerator * rescale + tl.sum(weights[:, None] * v, 0)

    output += ((batch * seen.queries + query_index) * seen.heads * seen.group + query_head) * VALUES.dim
    numerator /= tl.maximum(denominator, TINY)
    tl.store(output + channel, narrow(numerator, output.dtype.element_ty), in_bounds)
