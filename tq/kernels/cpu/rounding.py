"""A faster `tq.layout.Stage.nearest`: the nearest level for each coordinate, or the best trellis path."""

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
from tq.kernels.cpu.tables import STATES, TRELLIS_MEMORY, StageTables

_BRANCHES, _QUARTER = 2 * STATES, LANES // 4


@inlined
def _entries(table: Floats, size: int, numbers: Lanes) -> Lanes:
    """table[numbers], from registers if the table's `size` entries fit there."""
    if IN_REGISTERS and size <= 32:
        return look_up(load(table, 32), numbers)
    return look_up(table, numbers)


@inlined
def _nearest(stage: StageTables, y: Lanes, numbers: Lanes, spacing: int) -> Lanes:
    """A binary search in every lane, among the levels `numbers`, `numbers + spacing` and so on."""
    step = stage.size >> 1
    while step >= spacing:
        higher = numbers + step
        numbers = where(y > _entries(stage.thresholds, stage.size, higher), higher, numbers)
        step >>= 1
    return numbers


@kernel
def round_each(stage: StageTables, y: Floats, indices: Ints, levels: Floats) -> None:
    """Write the index of each coordinate's nearest level, and that level."""
    for j in range(0, stage.count, LANES):
        numbers = _nearest(stage, load(y + j, LANES), lane_numbers(LANES) & 0, 1)
        store(indices + j, numbers)
        store(levels + j, _entries(stage.levels, stage.size, numbers))


@kernel
def round_along_trellis(
    stage: StageTables, y: Floats, indices: Ints, levels: Floats, spare: Floats, row_stride: int
) -> None:
    """`tq.viterbi.search` with one state in each lane, so one token alone is as quick as one of many.

    A smaller trellis runs as one of `STATES` whose oldest bits change nothing. `spare` holds nine rows.
    """
    errors, nearest, choices = spare, view(spare + 4 * row_stride, INTS), view(spare + 8 * row_stride, INTS)
    # Find each coordinate's nearest level in each of the four subsets, with one lane for each subset.
    for j in range(0, stage.count, _QUARTER):
        coordinates = load(y + j, _QUARTER)
        twice = interleave(coordinates, coordinates)
        four_times = interleave(twice, twice)
        numbers = _nearest(stage, four_times, lane_numbers(LANES) & 3, 4)
        error = _entries(stage.levels, stage.size, numbers) - four_times
        store(nearest + 4 * j, numbers)
        store(errors + 4 * j, error * error)

    # Branch h leaves state h >> 1 and enters state h % STATES, so its two halves compete lane by lane.
    subsets = load(stage.subsets, _BRANCHES)
    cost = where(lane_numbers(STATES) > 0, np.inf, zeros(STATES))
    for j in range(stage.count):
        low, high = halves(interleave(cost, cost) + look_up(load(errors + 4 * j, LANES), subsets))
        choices[j] = to_bits(high < low)
        cost = where(high < low, high, low)

    store(errors, cost)  # Find the cheapest final state, and follow its choices backwards.
    state = 0
    for other in range(STATES):
        if errors[other] < errors[state]:
            state = other
    for j in range(stage.count - 1, -1, -1):
        branch = state | (choices[j] >> state & 1) << TRELLIS_MEMORY
        number = nearest[4 * j + stage.subsets[branch]]
        indices[j], levels[j] = 2 * (number >> 2) + (branch & 1), stage.levels[number]
        state = branch >> 1
