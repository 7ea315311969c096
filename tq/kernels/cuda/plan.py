"""A `Layout` as the kernels take it: sizes that are compiled in, and tables that are read at run time.

Triton's tiles have sides that are powers of two, so each stage is padded to one. The padding meets zeros
in `Plan.matrix` and has no effect.
"""

from dataclasses import dataclass
from functools import cache
from typing import NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.nn.functional import pad

from tq import viterbi
from tq.kernels.cuda.byte_tables import byte_table
from tq.layout import Layout


@dataclass(frozen=True)
class StageShape:
    """A `Stage` without its tables."""

    count: int
    width: int  # `count`, padded to a power of two.
    bits: int
    scale: str
    start: int  # Its first channel.
    column: int  # Its first rotated coordinate, and so its first row in `Plan.matrix`.
    byte: int  # Its first byte in a row of indices.
    level: int  # Its first entry in `Plan.levels`.
    level_count: int  # The number of levels, padded to at least 8.
    mirrored: bool  # Whether there are 16 or 32 levels, and the upper half is the lower half negated.
    run: int  # How many indices are unpacked from one 32-bit register.
    feeds_later: bool  # Whether a later stage encodes this one's residual.
    states: int  # The number of states in the trellis, or 0 if there is none.
    memory: int  # How many places back the trellis's taps go.
    low_taps: int
    high_taps: int


@dataclass(frozen=True, eq=False)
class Shape:
    """All that a kernel is compiled for. Layers and seeds share one object, which a launch hashes quickly."""

    stages: tuple[StageShape, ...]
    dim: int
    padded_dim: int
    width: int  # The sum of the stages' widths.
    row_bytes: int
    scale_dtype: torch.dtype


_shared_shape = cache(Shape)


class Plan(NamedTuple):
    """A layout's shape and its tables, on the layout's device."""

    shape: Shape
    matrix: Tensor  # (width, padded_dim): all the stages' matrices, each at its own rows and channels.
    levels: Tensor  # All the stages' levels, in float32.
    half_levels: Tensor  # The same in float16, for tensor cores. Up to 4 bits they are byte tables.


def padded(count: int, least: int = 32) -> int:
    return max(least, 1 << (count - 1).bit_length())


def shape_of(layout: Layout) -> Shape:
    stages, column, level = [], 0, 0
    for i, stage in enumerate(layout.stages):
        width = padded(stage.count, 32 if stage.taps else 16)  # `tl.dot` sums over at least 16.
        states = viterbi.state_count(stage.taps) if stage.taps else 0
        (low_taps, high_taps), half = stage.taps or (0, 0), stage.levels.half()
        stages.append(
            StageShape(
                count=stage.count,
                width=width,
                bits=stage.bits,
                scale=stage.scale,
                start=stage.start,
                column=column,
                byte=layout.offsets[i],
                level=level,
                level_count=padded(len(stage.levels), 8),
                mirrored=len(half) in (16, 32) and torch.equal(half, -half.flip(0)),
                run=8 if stage.bits <= 4 else 4,
                feeds_later=any(later.start < stage.channels.stop for later in layout.stages[i + 1 :]),
                states=states,
                memory=max(states.bit_length() - 1, 0),
                low_taps=low_taps,
                high_taps=high_taps,
            )
        )
        column, level = column + width, level + stages[-1].level_count
    sizes = layout.dim, padded(layout.dim), column, layout.index_bytes
    return _shared_shape(tuple(stages), *sizes, layout.scale_dtype)


_plans: WeakKeyDictionary[Layout, Plan] = WeakKeyDictionary()


def plan(layout: Layout) -> Plan:
    """The layout's plan. It is made once, from tables that are already on the device."""
    if layout not in _plans:
        shape = shape_of(layout)
        matrix = layout.stages[0].matrix.new_zeros(shape.width, shape.padded_dim)
        levels, halves = [], []
        for stage, place in zip(layout.stages, shape.stages, strict=True):
            matrix[place.column : place.column + stage.count, stage.channels] = stage.matrix
            levels.append(pad(stage.levels, (0, place.level_count - len(stage.levels))))
            halves.append(byte_table(levels[-1].half()) if stage.bits <= 4 else levels[-1].half())
        _plans[layout] = Plan(shape, matrix, torch.cat(levels), torch.cat(halves))
    return _plans[layout]
