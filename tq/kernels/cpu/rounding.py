"""Choosing levels for rotated coordinates: the nearest one, or the best path through a trellis."""

import numpy as np

from tq.kernels.cpu.simd import (
    IN_REGISTERS,
    INTS,
    LANES,
    Floats,
    Ints,
    Lanes,
    halves,
    inlined,
    interleave,
    kernel,
    lane_numbers,
    load,
    look_up,
    store,
    to_bits,
    view,
    where,
    zeros,
)
from tq.kernels.cpu.tables import MEMORY, STATES, StageTables

_BRANCHES, _QUARTER = 2 * STATES, LANES // 4


@inlined
def _entries(table: Floats, size: int, numbers: Lanes) -> Lanes:
    if IN_REGISTERS and size <= 32:
        return look_up(load(table, 32), numbers)
    return look_up(table, numbers)


@inlined
def _nearest(stage: StageTables, y: Lanes, numbers: Lanes, apart: int) -> Lanes:
    """A binary search in every lane, among the levels `numbers`, `numbers + apart` and so on."""
    step = stage.size >> 1
    while step >= apart:
        higher = numbers + step
        numbers = where(y > _entries(stage.thresholds, stage.size, higher), higher, numbers)
        step >>= 1
    return numbers


@kernel
def round_each(stage: StageTables, y: Floats, indices: Ints, levels: Floats) -> None:
    for j in range(0, stage.count, LANES):
        numbers = _nearest(stage, load(y + j, LANES), lane_numbers(LANES) & 0, 1)
        store(indices + j, numbers)
        store(levels + j, _entries(stage.levels, stage.size, numbers))


@kernel
def round_along_trellis(
    stage: StageTables, y: Floats, indices: Ints, levels: Floats, spare: Floats, pitch: int
) -> None:
    """Viterbi's algorithm with one state in each lane, so one token alone is as quick as one of many.

    A smaller trellis runs as one of `STATES` whose oldest bits change nothing. `spare` holds nine rows.
    """
    errors, nearest, choices = spare, view(spare + 4 * pitch, INTS), view(spare + 8 * pitch, INTS)
    for j in range(0, stage.count, _QUARTER):  # four lanes a coordinate: one for each subset
        few = load(y + j, _QUARTER)
        twice = interleave(few, few)
        wanted = interleave(twice, twice)
        numbers = _nearest(stage, wanted, lane_numbers(LANES) & 3, 4)
        miss = _entries(stage.levels, stage.size, numbers) - wanted
        store(nearest + 4 * j, numbers)
        store(errors + 4 * j, miss * miss)

    # Branch h leaves state h >> 1 and enters state h % STATES, so its two halves compete lane by lane.
    subsets = load(stage.subsets, _BRANCHES)
    cost = where(lane_numbers(STATES) > 0, np.inf, zeros(STATES))
    for j in range(stage.count):
        low, high = halves(interleave(cost, cost) + look_up(load(errors + 4 * j, LANES), subsets))
        choices[j] = to_bits(high < low)
        cost = where(high < low, high, low)

    store(errors, cost)
    state = 0
    for other in range(STATES):
        if errors[other] < errors[state]:
            state = other
    for j in range(stage.count - 1, -1, -1):
        branch = state | (choices[j] >> state & 1) << MEMORY
        number = nearest[4 * j + stage.subsets[branch]]
        indices[j], levels[j] = 2 * (number >> 2) + (branch & 1), stage.levels[number]
        state = branch >> 1
