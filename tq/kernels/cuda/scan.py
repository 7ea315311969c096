"""Attention's second kernel, the only one that reads the codes.

A decode step has too few heads to fill a GPU, so the context is cut into splits, a program for each
(flash-decoding). A program walks its split a tile at a time with an online softmax, for all the query heads
that share its keys. It leaves their largest score, their sum of weights and their weighted sum of levels.
"""

from typing import NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from tq.kernels.arguments import Context
from tq.kernels.cuda.floats import LOWEST, dot, largest, widen
from tq.kernels.cuda.launch import card, kernel, launch
from tq.kernels.cuda.plan import padded, plan
from tq.kernels.cuda.turning import cos_sin, turn_table
from tq.kernels.cuda.unpack import fetch, look_up
from tq.kernels.cuda.visibility import HIDDEN, View, hide

MAX_SPLITS = 128
PROGRAMS_A_PROCESSOR = 8  # enough that some compute while others wait for memory


@kernel("mask")
def scan_kernel(
    rotated: tl.tensor,
    key_indices: tl.tensor,
    key_scales: tl.tensor,
    key_levels: tl.tensor,
    value_indices: tl.tensor,
    value_scales: tl.tensor,
    value_levels: tl.tensor,
    turns: tl.tensor,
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
    origin: tl.int32,
    capacity: tl.int64,
    span: tl.int32,
    KEYS: tl.constexpr,
    VALUES: tl.constexpr,
    CENTRED: tl.constexpr,
    ROWS: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """The grid is (batch * heads, splits, blocks of ROWS queries). A split is `span` tokens."""
    head, split = tl.program_id(0).to(tl.int64), tl.program_id(1)
    member = tl.program_id(2) * ROWS + tl.arange(0, ROWS)[:, None]
    real = member < group * queries
    row = head * group * queries + member
    now = length - queries + member % queries
    window_start = tl.maximum(recent_start, now - window + 1)
    mask += head // heads * mask_batch_stride + (member % queries).to(tl.int64) * mask_query_stride
    sink_positions += head // heads * sink_count
    last_sink = -1
    for sink in range(sink_count):
        last_sink = tl.maximum(last_sink, tl.load(sink_positions + sink).to(tl.int32))

    # Operands of a product are brought within [-1, 1], and their size is put back afterwards in float32.
    rotated += row * (KEYS.width + KEYS.padded_dim)
    q: tl.tuple = ()
    q_size: tl.tuple = ()
    total: tl.tuple = ()
    for s in tl.static_range(len(KEYS.stages)):
        key_column = KEYS.stages[s].column + tl.arange(0, KEYS.stages[s].width)
        part = tl.load(rotated + key_column[None, :], real, 0.0)
        q_size += (largest(part),)
        q += (part / q_size[s],)
    for s in tl.static_range(len(VALUES.stages)):
        total += (tl.full((ROWS, VALUES.stages[s].width), 0.0, tl.float32),)
    peak, mass = tl.full((ROWS, 1), LOWEST, tl.float32), tl.full((ROWS, 1), 0.0, tl.float32)

    if CENTRED:  # an angle is its tile's plus its own within the tile, and the second never changes
        PAIRS: tl.constexpr = KEYS.padded_dim // 2
        pair = tl.arange(0, PAIRS)
        step = tl.load(turns + tl.load(turns + 4 * PAIRS + pair))
        cosines, sines = cos_sin(step[:, None] * tl.arange(0, TILE)[None, :])
        cosines, sines = cosines.to(key_levels.dtype.element_ty), sines.to(key_levels.dtype.element_ty)
        a = tl.load(rotated + KEYS.width + pair[None, :], real, 0.0)
        b = tl.load(rotated + KEYS.width + PAIRS + pair[None, :], real, 0.0)
        mean_size = tl.maximum(largest(a), largest(b))
        a, b = a / mean_size, b / mean_size

    begin = first + split * span
    end = tl.minimum(begin + span, tl.maximum(recent_start, length - window))
    for start in range(begin, end, TILE):
        position = start + tl.arange(0, TILE)
        live, token = position < end, head * capacity + (start - origin)
        # Ask for all of the tile first, so that the waits for memory overlap.
        k = fetch(key_indices, key_scales, token, live, KEYS)
        v = fetch(value_indices, value_scales, token, live, VALUES)

        scores = tl.full((ROWS, TILE), 0.0, tl.float32)
        for s in tl.static_range(len(KEYS.stages)):
            runs, earlier, scale = k[s]
            levels = look_up(runs, earlier, key_levels, KEYS, s)
            scores += dot(q[s], tl.trans(levels)) * q_size[s] * widen(scale)[None, :]
        if CENTRED:
            cos, sin = cos_sin(step[None, :] * start)
            scores += (dot(a * cos + b * sin, cosines) + dot(b * cos - a * sin, sines)) * mean_size

        for sink in range(tl.where(start <= last_sink, sink_count, 0)):
            exact = position[None, :] == tl.load(sink_positions + sink).to(tl.int32)
            scores = tl.where(exact, HIDDEN, scores)
        coded = position[None, :] < tl.minimum(end, window_start)
        scores = hide(scores, position[None, :], coded, now, mask, masked, first)

        new_peak = tl.maximum(peak, tl.max(scores, 1, keep_dims=True))
        weights, decay = tl.exp(scores - new_peak), tl.exp(peak - new_peak)
        peak, mass = new_peak, mass * decay + tl.sum(weights, 1, keep_dims=True)

        updated: tl.tuple = ()
        for s in tl.static_range(len(VALUES.stages)):
            runs, earlier, scale = v[s]
            levels = look_up(runs, earlier, value_levels, VALUES, s)
            scaled = weights * widen(scale)[None, :]
            size = largest(scaled)
            updated += (total[s] * decay + dot(scaled * (1 / size), levels) * size,)
        total = updated

    slot = row * tl.num_programs(1) + split
    tl.store(peaks + slot, peak, real)
    tl.store(masses + slot, mass, real)
    for s in tl.static_range(len(VALUES.stages)):
        column = VALUES.stages[s].column + tl.arange(0, VALUES.stages[s].width)
        tl.store(totals + slot * VALUES.width + column[None, :], total[s], real)


class Partials(NamedTuple):
    """What each split found, for each query of each query head."""

    peaks: Tensor  # (rows, splits)
    masses: Tensor  # (rows, splits): the sum of exp(score - peak)
    totals: Tensor  # (rows, splits, width): the same sum over the values, in their rotated space


def scan(rotated: Tensor, context: Context, view: View, dtype: torch.dtype) -> Partials:
    """Summarise the coded tokens for the `rotated` queries of a model in `dtype`."""
    keys, values = context[:2]
    key_plan, value_plan, gpu = plan(keys.layout), plan(values.layout), card(rotated.device)
    half = dtype != torch.float32  # a 16-bit model's products are in float16
    members, heads = view.group * view.queries, len(keys.indices) * view.heads
    rows = min(padded(members, 4), 16 if half and gpu.tensor_cores else 8)
    widest = padded(max(key_plan.shape.width, value_plan.shape.width))
    tile = max(16, min(64, (8192 if half else 4096) // widest))  # about 16 KiB of levels

    blocks, tiles = -(-members // rows), max(1, -(-(view.length - view.first) // tile))
    wanted = min(MAX_SPLITS, -(-PROGRAMS_A_PROCESSOR * gpu.processors // (heads * blocks)))
    tiles_a_split = -(-tiles // wanted)
    splits = -(-tiles // tiles_a_split)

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
        turn_table(keys.rope, key_plan.shape.padded_dim, rotated.device),
        *partials,
        *view,
        context.origin,
        keys.indices.shape[2],
        tiles_a_split * tile,
        KEYS=key_plan.shape,
        VALUES=value_plan.shape,
        CENTRED=keys.mean is not None,
        ROWS=rows,
        TILE=tile,
        num_stages=1,
        maxnreg=255,  # left to choose, ptxas sometimes takes 64 and spills the rest
    )
    return partials
