"""Looking up float16 levels without touching memory.

The instruction `prmt` takes two registers as a table of eight bytes, and four nibbles as indices into it.
So a codebook is kept as the levels' low bytes, then their high bytes, and is read four entries at a time.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


def byte_table(levels: Tensor) -> Tensor:
    """(count,) float16, with count at least 8 -> the same bytes in the order that `eight_levels` reads."""
    return levels.view(torch.uint8).view(-1, 2).T.flatten().view(torch.float16)


@triton.jit
def _pick(a: tl.tensor, b: tl.tensor, nibbles: tl.tensor) -> tl.tensor:
    """Byte i of the result is the byte of (a, b) that nibble i names, from 0 to 7. All are uint32."""
    if INTERPRETED:  # The interpreter cannot run assembly, so this imitates `prmt`.
        table, picked = (b.to(tl.uint64) << 32) | a.to(tl.uint64), 0
        for i in tl.static_range(4):
            picked |= ((table >> (8 * ((nibbles >> (4 * i)) & 15))) & 255).to(tl.uint32) << (8 * i)
        return picked
    else:
        return tl.inline_asm_elementwise(
            "prmt.b32 $0, $1, $2, $3;", "=r,r,r,r", [a, b, nibbles], tl.uint32, is_pure=True, pack=1
        )


@triton.jit
def _four_bytes(
    table: tl.tensor, nibbles: tl.tensor, fifth_bits: tl.tensor, COUNT: tl.constexpr
) -> tl.tensor:
    """Four entries of a table of COUNT bytes. Above eight, both halves are read and the top bit chooses."""
    if COUNT == 8:
        # Loaded as scalars, these would live in uniform registers and be copied out for every `prmt`.
        half = tl.arange(0, 2)
        words = tl.load(table + half)
        return _pick(
            tl.sum(tl.where(half == 0, words, 0)), tl.sum(tl.where(half == 1, words, 0)), nibbles & 0x7777
        )
    else:
        lower = _four_bytes(table, nibbles, fifth_bits, COUNT // 2)
        upper = _four_bytes(table + COUNT // 8, nibbles, fifth_bits, COUNT // 2)
        top = nibbles >> 1 if COUNT == 16 else fifth_bits << 2
        return _pick(lower, upper, (top & 0x4444) | 0x3210)


@triton.jit
def _four_levels(
    table: tl.tensor, nibbles: tl.tensor, fifth_bits: tl.tensor, COUNT: tl.constexpr
) -> tl.tensor:
    """(...) -> (..., 2): two registers, each with two levels."""
    low = _four_bytes(table, nibbles, fifth_bits, COUNT)
    high = _four_bytes(table + COUNT // 4, nibbles, fifth_bits, COUNT)
    return tl.join(_pick(low, high, tl.cast(0x5140, tl.uint32)), _pick(low, high, tl.cast(0x7362, tl.uint32)))


@triton.jit
def eight_levels(
    table: tl.tensor, nibbles: tl.tensor, fifth_bits: tl.tensor, COUNT: tl.constexpr
) -> tl.tensor:
    """(...) uint32 with eight level numbers each -> (..., 2, 2, 2) float16."""
    table = table.to(tl.pointer_type(tl.uint32))
    pairs = _four_levels(table, tl.join(nibbles, nibbles >> 16), tl.join(fifth_bits, fifth_bits >> 16), COUNT)
    return tl.join(pairs.to(tl.uint16), (pairs >> 16).to(tl.uint16)).to(tl.float16, bitcast=True)
