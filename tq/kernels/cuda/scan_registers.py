"""The scan for a card whose tensor cores Triton cannot use, such as a T4.

There `tl.dot` takes both its operands from shared memory, at a load for every few multiplications. This
scan has no matrix product. A few threads share a token, and each keeps its own part of the queries and of
the numerators in registers. They run their own online softmax, and those are merged at the end.

It gains most where no heads share their keys, since `scan` pads a lone query to four and takes about twice
the instructions. It serves one query for each head, and plain codes of up to 4 bits.
Its arguments are those of `scan`.
"""

import triton
import triton.language as tl

from tq.kernels.cuda.byte_tables import level_pairs
from tq.kernels.cuda.floats import LOG2_E, LOWEST, widen
from tq.kernels.cuda.plan import Shape
from tq.kernels.cuda.unpack import fetch, level_numbers
from tq.kernels.cuda.visibility import MASKED, hide_sinks, last_sink

STEPS = tl.constexpr(4)  # A thread takes so many tokens of each tile, and rescales its sums once.
TILE_COORDINATES = 8192  # That is 16 a step for each of 128 threads.
MAX_ROWS = 4  # Each query takes 32 registers.


def serves(keys: Shape, values: Shape) -> bool:
    """Whether this scan can read such codes."""
    stages = (*keys.stages, *values.stages)
    return len(stages) == 2 and keys.width == values.width and all(stage.bits <= 4 for stage in stages)


@triton.jit
def _levels(code: tl.tuple, table: tl.tensor, SHAPE: tl.constexpr) -> tl.tuple:
    """One stage of `fetch` -> the level of each of a run's eight places, (tokens, runs) float32."""
    nibbles, fifth_bits = level_numbers(code[0], code[1], SHAPE, 0)
    pairs = level_pairs(table, nibbles, fifth_bits, SHAPE, 0)
    levels: tl.tuple = ()
    for i in tl.static_range(8):
        levels += ((pairs[i // 2] >> 16 * (i % 2)).to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32),)
    return levels


@triton.jit
def scan_in_registers(
    rotated: tl.tensor,
    keys: tl.tuple,
    values: tl.tuple,
    partials: tl.tuple,
    seen: tl.tuple,
    split: tl.tuple,
    KEYS: tl.constexpr,
    VALUES: tl.constexpr,
    ROWS: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """Tuples stand in for axes, so that no tensor is more than (tokens, runs), and none changes threads."""
    TOKENS: tl.constexpr = TILE // STEPS
    begin, end, first_token = split
    head, first_row, group = tl.program_id(0).to(tl.int64), tl.program_id(2) * ROWS, seen.group
    place, column = tl.arange(0, TOKENS), 8 * tl.arange(0, KEYS.width // 8)[None, :]
    mask = seen.mask + head // seen.heads * seen.mask_batch_stride
    sink_positions = seen.sink_positions + head // seen.heads * seen.sink_count
    sinks_end = last_sink(sink_positions, seen.sink_count)

    q: tl.tuple = ()
    numerator: tl.tuple = ()
    running_max: tl.tuple = ()
    denominator: tl.tuple = ()
    for r in tl.static_range(ROWS):
        query = rotated + (head * group + first_row + r) * (KEYS.width + KEYS.padded_dim) + column
        running_max += (tl.full((TOKENS,), LOWEST, tl.float32),)
        denominator += (tl.full((TOKENS,), 0.0, tl.float32),)
        for i in tl.static_range(8):
            q += (tl.load(query + i, first_row + r < group, 0.0) * LOG2_E,)
            numerator += (tl.full((TOKENS, KEYS.width // 8), 0.0, tl.float32),)

    for start in range(begin, end, TILE):
        # Ask for all of the tile first, so that the waits for memory overlap.
        k: tl.tuple = ()
        v: tl.tuple = ()
        biases: tl.tuple = ()
        for step in tl.static_range(STEPS):
            at = start + step * TOKENS
            valid, token = place < end - at, first_token + at
            k += fetch(keys.indices, keys.scales, token, valid, KEYS)
            v += fetch(values.indices, values.scales, token, valid, VALUES)
            shown = tl.load(mask + (at - seen.first) + place, valid & (seen.masked != 0), 1) != 0
            bias = tl.where(valid & shown, 0.0, MASKED)
            biases += (hide_sinks(bias, place, at, sink_positions, seen.sink_count, sinks_end),)

        scores: tl.tuple = ()
        for step in tl.static_range(STEPS):
            levels = _levels(k[step], keys.levels, KEYS)
            scale = tl.where(biases[step] < 0, 0.0, widen(k[step][2]))  # A masked key may be NaN.
            for r in tl.static_range(ROWS):
                products = q[8 * r] * levels[0]
                for i in tl.static_range(1, 8):
                    products = tl.fma(q[8 * r + i], levels[i], products)
                scores += (tl.sum(products, 1) * scale + biases[step],)

        new_max: tl.tuple = ()
        new_denominator: tl.tuple = ()
        weights: tl.tuple = ()
        sums: tl.tuple = ()
        for r in tl.static_range(ROWS):
            largest = running_max[r]
            for step in tl.static_range(STEPS):
                largest = tl.maximum(largest, scores[step * ROWS + r])
            rescale = tl.exp2(running_max[r] - largest)
            total = denominator[r] * rescale
            for step in tl.static_range(STEPS):
                weight = tl.exp2(scores[step * ROWS + r] - largest)
                total += weight
                weights += (weight * widen(v[step][2]),)
            new_max += (largest,)
            new_denominator += (total,)
            for i in tl.static_range(8):
                sums += (numerator[8 * r + i] * rescale[:, None],)

        for step in tl.static_range(STEPS):
            levels = _levels(v[step], values.levels, VALUES)
            updated: tl.tuple = ()
            for j in tl.static_range(8 * ROWS):
                updated += (tl.fma(weights[j // 8 * STEPS + step][:, None], levels[j % 8], sums[j]),)
            sums = updated
        running_max, denominator, numerator = new_max, new_denominator, sums

    maxima, denominators, numerators = partials
    for r in tl.static_range(ROWS):
        slot = (head * group + first_row + r) * tl.num_programs(1) + tl.program_id(1)
        in_bounds = first_row + r < group
        overall = tl.max(running_max[r], 0)
        share = tl.exp2(running_max[r] - overall)
        tl.store(maxima + slot, overall / LOG2_E, in_bounds)
        tl.store(denominators + slot, tl.sum(denominator[r] * share, 0), in_bounds)
        for i in tl.static_range(8):
            merged = tl.sum(numerator[8 * r + i] * share[:, None], 0, keep_dims=True)
            tl.store(numerators + slot * VALUES.width + column + i, merged, in_bounds)
