"""Attention's second kernel, and the only one that reads the codes: the loop of `tq.kv.attention.attend`.

A decode step has too few heads to fill a GPU, so the context is cut into splits, a program for each
(flash-decoding). A program walks its split a tile at a time with an online softmax, for all the query heads
that share its keys. For each it leaves the largest score m, the denominator Σ exp(score - m), and the
numerator Σ exp(score - m) value, which is still in the values' rotated space.
"""

from typing import NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from tq.kernels.arguments import Context
from tq.kernels.cuda.floats import LOWEST, dot, row_max_abs, widen
from tq.kernels.cuda.launch import gpu_properties, kernel, launch
from tq.kernels.cuda.plan import padded, plan
from tq.kernels.cuda.rope import cos_sin, rope_table
from tq.kernels.cuda.unpack import fetch, look_up
from tq.kernels.cuda.visibility import MASKED, Visibility, apply_mask

MAX_SPLITS = 128
PROGRAMS_PER_MULTIPROCESSOR = 8  # With this many, some can compute while others wait for memory.


@kernel("mask")
def scan_kernel(
    rotated: tl.tensor,
    key_indices: tl.tensor,
    key_scales: tl.tensor,
    key_levels: tl.tensor,
    value_indices: tl.tensor,
    value_scales: tl.tensor,
    value_levels: tl.tensor,
    rope_channels: tl.tensor,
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
    origin: tl.int32,
    capacity: tl.int64,
    split_length: tl.int32,
    KEYS: tl.constexpr,
    VALUES: tl.constexpr,
    CENTRED: tl.constexpr,
    ROWS: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """The grid is (batch * heads, splits, blocks of ROWS queries). A split is `split_length` tokens."""
    head, split = tl.program_id(0).to(tl.int64), tl.program_id(1)
    group_row = tl.program_id(2) * ROWS + tl.arange(0, ROWS)[:, None]
    in_bounds = group_row < group * queries
    row = head * group * queries + group_row
    now = length - queries + group_row % queries
    window_start = tl.maximum(recent_start, now - window + 1)
    mask += head // heads * mask_batch_stride + (group_row % queries).to(tl.int64) * mask_query_stride
    sink_positions += head // heads * sink_count
    last_sink = -1
    for sink in range(sink_count):
        last_sink = tl.maximum(last_sink, tl.load(sink_positions + sink).to(tl.int32))

    # So that float16 cannot overflow, each operand of a product is divided by its largest entry, and the
    # product is multiplied by that afterwards, in float32.
    rotated += row * (KEYS.width + KEYS.padded_dim)
    q: tl.tuple = ()
    q_max_abs: tl.tuple = ()
    numerator: tl.tuple = ()
    for s in tl.static_range(len(KEYS.stages)):
        key_column = KEYS.stages[s].column + tl.arange(0, KEYS.stages[s].width)
        part = tl.load(rotated + key_column[None, :], in_bounds, 0.0)
        q_max_abs += (row_max_abs(part),)
        q += (part / q_max_abs[s],)
    for s in tl.static_range(len(VALUES.stages)):
        numerator += (tl.full((ROWS, VALUES.stages[s].width), 0.0, tl.float32),)
    running_max, denominator = tl.full((ROWS, 1), LOWEST, tl.float32), tl.full((ROWS, 1), 0.0, tl.float32)

    # A token's RoPE angle is that of its tile's first position plus an angle within the tile. The second is
    # the same for every tile, so its cosines and sines are computed once.
    if CENTRED:
        PAIRS: tl.constexpr = KEYS.padded_dim // 2
        pair = tl.arange(0, PAIRS)
        step = tl.load(rope_channels + tl.load(rope_channels + 4 * PAIRS + pair))
        cosines, sines = cos_sin(step[:, None] * tl.arange(0, TILE)[None, :])
        cosines, sines = cosines.to(key_levels.dtype.element_ty), sines.to(key_levels.dtype.element_ty)
        a = tl.load(rotated + KEYS.width + pair[None, :], in_bounds, 0.0)
        b = tl.load(rotated + KEYS.width + PAIRS + pair[None, :], in_bounds, 0.0)
        mean_max_abs = tl.maximum(row_max_abs(a), row_max_abs(b))
        a, b = a / mean_max_abs, b / mean_max_abs

    begin = first + split * split_length
    end = tl.minimum(begin + split_length, tl.maximum(recent_start, length - window))
    for start in range(begin, end, TILE):
        position = start + tl.arange(0, TILE)
        valid, token = position < end, head * capacity + (start - origin)
        # Ask for all of the tile first, so that the waits for memory overlap.
        k = fetch(key_indices, key_scales, token, valid, KEYS)
        v = fetch(value_indices, value_scales, token, valid, VALUES)

        scores = tl.full((ROWS, TILE), 0.0, tl.float32)
        for s in tl.static_range(len(KEYS.stages)):
            runs, earlier, scale = k[s]
            levels = look_up(runs, earlier, key_levels, KEYS, s)
            scores += dot(q[s], tl.trans(levels)) * q_max_abs[s] * widen(scale)[None, :]
        if CENTRED:
            cos, sin = cos_sin(step[None, :] * start)
            scores += (dot(a * cos + b * sin, cosines) + dot(b * cos - a * sin, sines)) * mean_max_abs

        # `combine` reads the sinks and the window exactly, so their codes are masked here.
        for sink in range(tl.where(start <= last_sink, sink_count, 0)):
            exact = position[None, :] == tl.load(sink_positions + sink).to(tl.int32)
            scores = tl.where(exact, MASKED, scores)
        coded = position[None, :] < tl.minimum(end, window_start)
        scores = apply_mask(scores, position[None, :], coded, now, mask, masked, first)

        new_max = tl.maximum(running_max, tl.max(scores, 1, keep_dims=True))
        weights, rescale = tl.exp(scores - new_max), tl.exp(running_max - new_max)
        running_max, denominator = new_max, denominator * rescale + tl.sum(weights, 1, keep_dims=True)

        updated: tl.tuple = ()
        for s in tl.static_range(len(VALUES.stages)):
            runs, earlier, scale = v[s]
            levels = look_up(runs, earlier, value_levels, VALUES, s)
            scaled = weights * widen(scale)[None, :]
            size = row_max_abs(scaled)
            updated += (numerator[s] * rescale + dot(scaled * (1 / size), levels) * size,)
        numerator = updated

    slot = row * tl.num_programs(1) + split
    tl.store(maxima + slot, running_max, in_bounds)
    tl.store(denominators + slot, denominator, in_bounds)
    for s in tl.static_range(len(VALUES.stages)):
        column = VALUES.stages[s].column + tl.arange(0, VALUES.stages[s].width)
        tl.store(numerators + slot * VALUES.width + column[None, :], numerator[s], in_bounds)


class Partials(NamedTuple):
    """What each split found, for each query of each query head."""

    maxima: Tensor  # (rows, splits): the largest score.
    denominators: Tensor  # (rows, splits): the sum of the weights, exp(score - largest).
    numerators: Tensor  # (rows, splits, width): the weighted sum of the values, in their rotated space.


def scan(rotated: Tensor, context: Context, visibility: Visibility, dtype: torch.dtype) -> Partials:
    """Summarise the coded tokens for the `rotated` queries of a model in `dtype`."""
    keys, values = context.keys, context.values
    key_plan, value_plan, gpu = plan(keys.layout), plan(values.layout), gpu_properties(rotated.device)
    half = dtype != torch.float32  # A 16-bit model's products are in float16.
    group_rows, heads = visibility.group * visibility.queries, len(keys.indices) * visibility.heads
    rows = min(padded(group_rows, 4), 16 if half and gpu.tensor_cores else 8)
    widest = padded(max(key_plan.shape.width, value_plan.shape.width))
    tile = max(16, min(64, (8192 if half else 4096) // widest))  # A tile holds about 16 KiB of levels.

    blocks, tiles = -(-group_rows // rows), max(1, -(-(visibility.length - visibility.first) // tile))
    wanted = min(MAX_SPLITS, -(-PROGRAMS_PER_MULTIPROCESSOR * gpu.multiprocessors // (heads * blocks)))
    tiles_per_split = -(-tiles // wanted)
    splits = -(-tiles // tiles_per_split)

    partials = Partials(
        rotated.new_empty(len(rotated), splits),
        rotated.new_empty(len(rotated), splits),
        rotated.new_empty(len(rotated), splits, value_plan.shape.width),
    )
    launch(
        scan_kernel,
        (heads, splits, blocks),
        rotated,
        keys.indices,
        keys.scales,
        key_plan.half_levels if half else key_plan.levels,
        values.indices,
        values.scales,
        value_plan.half_levels if half else value_plan.levels,
        rope_table(keys.rope, key_plan.shape.padded_dim, rotated.device),
        *partials,
        *visibility,
        context.origin,
        keys.indices.shape[2],
        tiles_per_split * tile,
        KEYS=key_plan.shape,
        VALUES=value_plan.shape,
        CENTRED=keys.mean is not None,
        ROWS=rows,
        TILE=tile,
        num_stages=1,
        maxnreg=255,  # Left to choose, ptxas sometimes takes 64 registers and spills the rest.
    )
    return partials
