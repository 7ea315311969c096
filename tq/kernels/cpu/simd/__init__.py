"""Pointers and vector (SIMD) instructions for Numba. No file outside this package needs LLVM to be read.

Functions    `@kernel` and `@inlined` mark those that compiled code may call.
Pointers     `Floats`, `Ints`, `Longs`, `Shorts` and `Bytes` work as in C: `p[i]` and `p + i`. `view(p, FLOATS)`
             casts one, `present(p)` says that it is not null, and `clear`, `prefetch` and `atomic_increment`
             act on the memory there.
Records      A `Record` packs a `NamedTuple` in Python, and compiled code reads its fields by name.
Vectors      A register holds `LANES` numbers, and a `Lanes` value is one or more registers. Operators and
             `where` work lane by lane.
  making     `load(p, size)`, `zeros` and `lane_numbers`, and `store(p, x)` to write one back.
  moving     `join`, `halves` and `interleave`.
  reducing   `total`, `largest` and `sums`.
  converting `to_floats`, `reinterpret`, and `to_bits` and `from_bits` between booleans and a bit mask.
Unpacking    `spread` gives each lane the bytes that a `spread_pattern` names, and reads up to `REACH` bytes.
             `look_up` indexes a table: one in registers if `IN_REGISTERS`, or `TABLE` floats in memory.
"""

from tq.kernels.cpu.simd.memory import (
    BYTES,
    FLOATS,
    INTS,
    LONGS,
    SHORTS,
    Bytes,
    Floats,
    Ints,
    Longs,
    Record,
    Shorts,
    clear,
    inlined,
    kernel,
    prefetch,
    present,
    take_ticket,
    view,
)
from tq.kernels.cpu.simd.shuffles import IN_REGISTERS, LANES, REACH, TABLE, look_up, spread, spread_pattern
from tq.kernels.cpu.simd.vectors import (
    Lanes,
    from_bits,
    halves,
    interleave,
    join,
    lane_numbers,
    largest,
    load,
    reinterpret,
    store,
    sums,
    to_bits,
    to_floats,
    total,
    where,
    zeros,
)

__all__ = [
    "kernel", "inlined", "Record",
    "Floats", "Ints", "Longs", "Shorts", "Bytes", "FLOATS", "INTS", "LONGS", "SHORTS", "BYTES",
    "view", "present", "clear", "prefetch", "take_ticket",
    "LANES", "Lanes", "where", "load", "zeros", "lane_numbers", "store", "join", "halves", "interleave",
    "total", "largest", "sums", "to_floats", "reinterpret", "to_bits", "from_bits",
    "spread", "spread_pattern", "REACH", "look_up", "IN_REGISTERS", "TABLE",
]  # fmt: skip
