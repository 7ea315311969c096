"""A faster `tq.kv.attention.attend`, in two launches. Neither waits for the device or copies to it.

After `prepare`, the kernel here scans each split, and the program that finishes last combines them all.
"""

from typing import NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from tq.kernels.arguments import Context
from tq.kernels.cuda.check import check_attend
from tq.kernels.cuda.combine import MAX_SPLITS, combine, exact_tokens
from tq.kernels.cuda.launch import gpu_properties, kernel, launch
from tq.kernels.cuda.plan import Shape, padded, plan
from tq.kernels.cuda.prepare import Prepared, prepare
from tq.kernels.cuda.scan import scan
from tq.kernels.cuda.scan_registers import MAX_ROWS, TILE_COORDINATES, scan_in_registers, serves
from tq.kernels.cuda.tensors import options_of, tensors_of
from tq.kernels.cuda.visibility import Visibility, visibility_of

# The scan unpacks the codes again for every few queries, so with more than this the general path is faster.
MAX_QUERIES = 16
PROGRAMS_PER_MULTIPROCESSOR = 8  # With this many, some can compute while others wait for memory.


@kernel("query", "mask")
def attention_kernel(
    query: tl.tensor,
    output: tl.tensor,
    rotated: tl.tensor,
    finished: tl.tensor,
    partials: tl.tuple,
    keys: tl.tuple,
    values: tl.tuple,
    exact: tl.tuple,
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
    values_ordered: tl.int32,
    values_centred: tl.int32,
    origin: tl.int32,
    capacity: tl.int64,
    recent_capacity: tl.int32,
    split_length: tl.int32,
    scaling: float,
    KEYS: tl.constexpr,
    VALUES: tl.constexpr,
    CENTRED: tl.constexpr,
    TENSOR_CORES: tl.constexpr,
    IN_REGISTERS: tl.constexpr,
    ROWS: tl.constexpr,
    TILE: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    """The grid is (batch * heads, splits, blocks of ROWS queries). A split is `split_length` tokens."""
    seen = Visibility(
        mask, sink_positions, masked, mask_batch_stride, mask_query_stride, sink_count,
        first, length, recent_start, window, heads, group, queries,
    )  # fmt: skip
    head, first_row = tl.program_id(0).to(tl.int64), tl.program_id(2) * ROWS
    begin = first + tl.program_id(1) * split_length
    end = tl.minimum(begin + split_length, tl.maximum(recent_start, length - window))
    split = begin, end, head * capacity - origin
    if IN_REGISTERS:
        scan_in_registers(rotated, keys, values, partials, seen, split, KEYS, VALUES, ROWS, TILE)
    else:
        scan(rotated, keys, values, partials, seen, split, KEYS, VALUES, CENTRED, TENSOR_CORES, ROWS, TILE)

    # Once all of this program's threads have stored their sums, one of them counts the split as finished.
    # That releases those sums to other programs, and acquires the sums of every split counted before.
    tl.debug_barrier()
    rows = head * group * queries
    if tl.atomic_add(finished + rows + first_row, 1, sem="acq_rel", scope="gpu") == tl.num_programs(1) - 1:
        strides = batch_stride, head_stride, query_stride, channel_stride
        options = values_ordered, values_centred
        for row in range(first_row, tl.minimum(first_row + ROWS, group * queries)):
            combine(
                query, strides, scaling, output, row, partials, values, options, exact, recent_capacity, seen,
                KEYS, VALUES, CHUNK,
            )  # fmt: skip


class Tiling(NamedTuple):
    """The size of each program, and which scan it runs."""

    rows: int  # Queries.
    tile: int  # Tokens at a time.
    warps: int
    in_registers: bool = False


def choose_tiling(
    shapes: tuple[Shape, Shape], centred: bool, visibility: Visibility, half: bool, tensor_cores: bool
) -> Tiling:
    """The sizes that compile to the fewest instructions without running out of registers."""
    group_rows, width = visibility.group * visibility.queries, max(shape.width for shape in shapes)
    widest = padded(width)
    if half and tensor_cores:
        rows = min(padded(group_rows, 4), 16)
        is_plain = not centred and all(len(x.stages) == 1 and x.stages[0].bits <= 4 for x in shapes)
        # A warp that works alone never waits at a barrier, but it has the registers for only so much.
        warps = min(4, max(1, widest * max(rows, 8) // 1024) * (1 if is_plain else 2))
        return Tiling(rows, max(16, min(64, 4096 // widest)), warps)
    if half and not centred and visibility.queries == 1 and serves(*shapes):
        return Tiling(min(group_rows, MAX_ROWS), TILE_COORDINATES // width, 4, in_registers=True)
    # At a width of 128, centred keys spill 200 to 300 bytes a thread with any tile, so they keep the larger.
    # Summing the mean's scores without `tl.dot` spills nothing, but takes half as many instructions again.
    tile = 32 if half and (width < 128 or (centred and width == 128)) else 16
    return Tiling(min(padded(group_rows, 4), 8), tile, 4)


def attend(
    query: Tensor,
    context: Context,
    mask: Tensor | None,
    scaling: float,
    prepared: Prepared | None = None,
    max_splits: int = MAX_SPLITS.value,
) -> Tensor | None:
    """A faster `tq.kv.attention.attend`, or None for many queries."""
    keys, values, recent = context.keys, context.values, context.recent
    if query.shape[2] > MAX_QUERIES:
        return None
    visibility, gpu = visibility_of(query, context, mask), gpu_properties(query.device)
    rotated, finished = prepared or prepare(query, context, scaling)
    shapes, centred = (plan(keys.layout).shape, plan(values.layout).shape), keys.mean is not None
    half = query.dtype != torch.float32  # A 16-bit model's products are in float16.
    rows, tile, warps, in_registers = choose_tiling(shapes, centred, visibility, half, gpu.tensor_cores)

    (batch, query_heads, queries, _), heads = query.shape, len(query) * visibility.heads
    blocks = -(-visibility.group * queries // rows)
    tiles = max(1, -(-(context.length - context.first) // tile))
    wanted = min(max_splits, -(-PROGRAMS_PER_MULTIPROCESSOR * gpu.multiprocessors // (heads * blocks)))
    tiles_per_split = -(-tiles // wanted)
    splits = -(-tiles // tiles_per_split)

    output = query.new_empty(batch, queries, query_heads, shapes[1].dim)
    partials = tuple(rotated.new_empty(len(rotated), splits, width) for width in (1, 1, shapes[1].width))
    exact = exact_tokens(context, query)
    dtypes = exact[0].dtype, exact[2].dtype
    launch(
        attention_kernel,
        (heads, splits, blocks),
        (query.dtype, *dtypes),
        lambda: check_attend(attend, query, context, dtypes),
        query,
        output,
        rotated,
        finished,
        partials,
        tensors_of(keys, half),
        tensors_of(values, half),
        exact,
        *visibility,
        *query.stride(),
        *options_of(values),
        context.origin,
        keys.indices.shape[2],
        recent.keys.shape[2] if recent else 0,
        tiles_per_split * tile,
        float(scaling),
        KEYS=shapes[0],
        VALUES=shapes[1],
        CENTRED=centred,
        TENSOR_CORES=half and gpu.tensor_cores,
        IN_REGISTERS=in_registers,
        ROWS=rows,
        TILE=tile,
        CHUNK=1024 * warps // max(MAX_SPLITS.value, *(shape.padded_dim for shape in shapes)),
        num_warps=warps,
        num_stages=1,
        maxnreg=255,  # Left to choose, ptxas sometimes takes 64 registers and spills the rest.
    )
    return output
