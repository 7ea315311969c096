"""What the kernels know about a layout and a rotary encoding, worked out once for each."""

from functools import lru_cache
from typing import Annotated, Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from tq import viterbi
from tq.kernels.cpu.floats import FORMATS
from tq.kernels.cpu.products import BLOCK, in_strips
from tq.kernels.cpu.simd import (
    LANES,
    TABLE,
    Bytes,
    Floats,
    Ints,
    Record,
    Shorts,
    inlined,
    spread_pattern,
    view,
)
from tq.kv.rope import Rope
from tq.layout import Layout, Stage
from tq.scales import SCALES

MEMORY = 5  # the earlier branch bits that a trellis may use. With its own, 6 indices of 4 bits fit in a lane
STATES = 1 << MEMORY
ALIGNMENT = 64  # a load that straddles two cache lines costs double


class StageTables(NamedTuple):
    """A `Stage`. Its coordinates take whole strips of `LANES`, from `column` on."""

    start: int
    count: int  # type: ignore[assignment]
    column: int
    bits: int
    scale: int  # its place in SCALES
    feeds_later: int  # whether a later stage codes what this one leaves
    first_byte: int
    forward: Floats  # matrix.T, in strips
    backward: Floats  # matrix, in strips
    size: int  # the number of levels
    levels: Floats
    thresholds: Floats  # above thresholds[n], level n is nearer than the one before it in its subset
    decoding: (
        Floats  # the levels in the order that `unpack` wants, repeated so that stray high bits are harmless
    )
    bytes_in: Ints  # (strips,): where each strip's bytes start in a row
    patterns: Ints  # (strips, LANES), for `spread`
    shifts: Ints  # (strips, LANES): the bits that then lie below each lane's oldest index
    subsets: Ints  # (2 STATES,): the subset on each branch of the trellis, if there is one
    low_tap: int  # how many places back the subset's low bit is found
    near_tap: int  # its high bit is the parity of the index's own branch bit, this one,
    far_tap: int  # and this one, unless it is 0


class LayoutTables(NamedTuple):
    dim: int
    width: int  # of all stages' strips
    index_bytes: int
    scale_form: int
    stage_count: int
    stages: Bytes


class RopeTables(NamedTuple):
    pairs: int
    padded: int  # pairs, rounded up to whole registers
    stride: int  # pair i is channel i * stride and the one `gap` after it
    gap: int
    steps: Ints
    waves: (
        Floats  # (2 padded, BLOCK) in strips: each pair's cosine at positions 0 to BLOCK - 1, then its sine
    )


STAGE, LAYOUT, ROPE = Record(StageTables), Record(LayoutTables), Record(RopeTables)
_STAGE_SIZE = STAGE.size


class CodeTables(NamedTuple):
    """A `Codes`. Batch and heads count as one axis, which the kernels call `head`."""

    layout: Annotated[Any, LAYOUT]
    rope: Annotated[Any, ROPE]
    capacity: int
    indices: Bytes
    scales: Bytes
    order: Shorts
    mean: Floats


CODES = Record(CodeTables)


@inlined
def stage_of(layout: LayoutTables, number: int) -> StageTables:
    return view(layout.stages + number * _STAGE_SIZE, STAGE)


def round_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple


class Prepared:
    """A packed record, and the arrays that its addresses point into."""

    record: bytes
    pitch: int  # floats enough for any row that a kernel makes from this layout, overhang included

    def __init__(self) -> None:
        self._arrays: list[np.ndarray] = []

    def keep(self, array: np.ndarray, dtype: type = np.float32) -> int:
        """The address of an aligned copy."""
        content = np.ascontiguousarray(array, dtype).reshape(-1).view(np.uint8)
        room = np.empty(content.size + ALIGNMENT, np.uint8)
        skip = -room.ctypes.data % ALIGNMENT
        room[skip : skip + content.size] = content
        self._arrays.append(room)
        return room.ctypes.data + skip


def tap_places(taps: viterbi.Taps) -> tuple[int, int, int] | None:
    """The low, near and far taps, or None for a trellis of another shape than `unpack` handles."""
    low, high = ([back for back in range(tap.bit_length()) if tap >> back & 1] for tap in taps)
    if len(low) == 1 and low[0] < MEMORY and len(high) in (2, 3) and high[0] == 0 and high[-1] <= MEMORY:
        return low[0], high[1], high[2] if len(high) == 3 else 0
    return None


def _stage(layout: Layout, number: int, column: int, prepared: Prepared) -> StageTables:
    stage: Stage = layout.stages[number]
    keep, taps = prepared.keep, stage.taps
    matrix, levels = stage.matrix.numpy(), stage.levels.numpy()
    apart = 4 if taps else 1  # from a level to the next in its subset
    thresholds = np.concatenate((levels[:apart], (levels[apart:] + levels[:-apart]) / 2))
    coordinates = np.arange(round_up(stage.count, LANES)).reshape(-1, LANES)
    starts, shifts = np.divmod((coordinates - (MEMORY if taps else 0)) * stage.bits, 8)
    bytes_in = starts[:, :1].clip(min=0)
    return StageTables(
        stage.start,
        stage.count,
        column,
        stage.bits,
        SCALES.index(stage.scale),
        any(later.start < stage.channels.stop for later in layout.stages[number + 1 :]),
        layout.offsets[number],
        keep(in_strips(matrix.T)),
        keep(in_strips(matrix)),
        len(levels),
        keep(np.resize(levels, TABLE)),
        keep(np.resize(thresholds, TABLE)),
        keep(np.resize(levels.reshape(-1, 2).T if taps else levels, TABLE)),
        keep(layout.offsets[number] + bytes_in, np.int32),
        keep(spread_pattern(starts - bytes_in), np.int32),
        keep(shifts, np.int32),
        keep(np.array([viterbi.subset(h, taps) for h in range(2 * STATES)]), np.int32) if taps else 0,
        *((taps and tap_places(taps)) or (0, 0, 0)),
    )


_LAYOUTS: WeakKeyDictionary[Layout, Prepared] = WeakKeyDictionary()


def prepare_layout(layout: Layout) -> Prepared:
    """They last as long as the layout does."""
    if (known := _LAYOUTS.get(layout)) is not None:
        return known
    prepared, stages, width = Prepared(), b"", 0
    for number, stage in enumerate(layout.stages):
        stages += STAGE.pack(_stage(layout, number, width, prepared))
        width += round_up(stage.count, LANES)
    address = prepared.keep(np.frombuffer(stages, np.uint8), np.uint8)
    form = FORMATS[layout.scale_dtype]
    prepared.record = LAYOUT.pack(
        LayoutTables(layout.dim, width, layout.index_bytes, form, len(layout.stages), address)
    )
    prepared.pitch = round_up(max(width, layout.dim, len(layout.stages)), BLOCK) + BLOCK
    return _LAYOUTS.setdefault(layout, prepared)


@lru_cache(maxsize=64)
def prepare_rope(rope: Rope | None) -> Prepared:
    """No encoding is one with no pairs."""
    rope, prepared = rope or Rope(()), Prepared()
    pairs = len(rope.steps)
    steps = np.pad(np.array(rope.steps, np.int64), (0, -pairs % LANES))
    angles = steps[:, None] * np.arange(BLOCK) % 2**32 * (2 * np.pi / 2**32)
    waves = prepared.keep(in_strips(np.concatenate((np.cos(angles), np.sin(angles)))))
    stride, gap = (2, 1) if rope.interleaved else (1, pairs)
    prepared.record = ROPE.pack(
        RopeTables(pairs, len(steps), stride, gap, prepared.keep(steps, np.int32), waves)
    )
    return prepared
