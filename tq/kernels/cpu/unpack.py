"""A faster `tq.layout.Layout.scaled_levels`: load bytes, spread them over lanes, shift, and look up."""

from typing import Any

from tq.kernels.cpu.floats import read
from tq.kernels.cpu.products import BLOCK
from tq.kernels.cpu.simd import (
    BYTES,
    IN_REGISTERS,
    LANES,
    SPREAD_BYTES,
    Bytes,
    Floats,
    kernel,
    load,
    look_up,
    prefetch,
    present,
    reinterpret,
    spread,
    store,
    to_bits,
    view,
)
from tq.kernels.cpu.tables import TRELLIS_MEMORY, CodeTables, LayoutTables, StageTables, stage_of


@kernel
def _unpack_stage(
    layout: LayoutTables,
    stage: StageTables,
    table: Any,
    rows: Bytes,
    scales: Floats,
    count: int,
    tile: Floats,
) -> None:
    """Unpack one stage a strip at a time, so that a strip's pattern and shifts stay in registers."""
    bits, row_bytes, stages = stage.bits, layout.index_bytes, layout.stage_count
    for j in range(0, stage.count, LANES):
        packed, out = rows + stage.byte_offsets[j // LANES], tile + (stage.column + j) * BLOCK
        pattern, shift = load(stage.patterns + j, LANES), load(stage.shifts + j, LANES)
        if not present(stage.subsets):
            for t in range(count):
                index = spread(packed + t * row_bytes, pattern) >> shift
                store(out + t * LANES, look_up(table, index) * scales[t * stages])
            continue
        # This is `tq.viterbi.level_numbers`. A lane holds its own index above the five before it, whose
        # lowest bits are the branch bits that choose the subset. The subset's high bit takes the place of the
        # index's branch bit, and its low bit goes on top: `stage.decoding` is in that order.
        own = shift + TRELLIS_MEMORY * bits
        near, far, low = (
            own - stage.near_tap * bits,
            own - stage.far_tap * bits,
            own - (stage.low_tap + 1) * bits,
        )
        has_far, top = min(stage.far_tap, 1), 1 << bits
        for t in range(count):
            window = spread(packed + t * row_bytes, pattern)
            index = (window >> own) ^ (window >> near & 1) ^ (window >> far & has_far)
            index = (index & ~top) | (window >> low & top)
            store(out + t * LANES, look_up(table, index) * scales[t * stages])


@kernel
def unpack(codes: CodeTables, head: int, row: int, count: int, tile: Floats, spare: Floats) -> int:
    """Fill the tile from `count` rows of one head, and return a bit mask of those that chose no centring.

    `spare` has room for two tiles.
    """
    layout = codes.layout
    first, size = head * codes.capacity + row, count * layout.index_bytes
    rows = codes.indices + first * layout.index_bytes
    for i in range(size, 2 * size, 64):  # The next tile's codes then arrive while this one's are in use.
        prefetch(rows + i)
    # Near the end of the buffer a wide load would pass beyond it, so read from a copy.
    if (codes.capacity - row) * layout.index_bytes < size + SPREAD_BYTES:
        copy = view(spare + BLOCK * layout.stage_count, BYTES)
        for i in range(size):
            copy[i] = rows[i]
        rows = copy
    read(codes.scales, layout.scale_dtype_code, first * layout.stage_count, count * layout.stage_count, spare)
    uncentred = 0
    if codes.by_choice:  # The sign is read as a bit, since a vector of zeros has the scale -0.
        words = reinterpret(load(spare, BLOCK))
        uncentred = to_bits(words < 0) & ((1 << count) - 1)
        store(spare, reinterpret(words & 0x7FFFFFFF))
    for number in range(layout.stage_count):
        # A vector's size is fixed when compiling, so each size of table has its own call.
        stage, scales = stage_of(layout, number), spare + number
        if IN_REGISTERS and stage.size <= LANES:
            _unpack_stage(layout, stage, load(stage.decoding, LANES), rows, scales, count, tile)
        elif IN_REGISTERS and stage.size <= 16:
            _unpack_stage(layout, stage, load(stage.decoding, 16), rows, scales, count, tile)
        elif IN_REGISTERS and stage.size <= 32:
            _unpack_stage(layout, stage, load(stage.decoding, 32), rows, scales, count, tile)
        else:
            _unpack_stage(layout, stage, stage.decoding, rows, scales, count, tile)
    return uncentred
