"""Bit packing: index j takes bits [j * bits, (j + 1) * bits) of a little-endian stream of bytes.

Eight indices fill exactly `bits` bytes, so both directions work on groups of eight in one 64-bit word.
"""

import torch
from torch import Tensor
from torch.nn.functional import pad


def packed_size(count: int, bits: int) -> int:
    """The bytes that `count` indices take. Only the last one can have unused bits."""
    if bits not in range(1, 9):
        raise ValueError(f"bits must be a whole number from 1 to 8, not {bits!r}")
    return (count * bits + 7) // 8


def pack(indices: Tensor, bits: int) -> Tensor:
    """(..., count) integers -> (..., packed_size) uint8. Only the low `bits` bits of each are kept."""
    count = indices.shape[-1]
    size, groups = packed_size(count, bits), (count + 7) // 8
    eights = pad(indices.long() & (2**bits - 1), (0, 8 * groups - count)).unflatten(-1, (groups, 8))
    shifts = bits * torch.arange(8, device=indices.device)
    words = (eights << shifts).sum(-1, keepdim=True)
    used_bytes = words.view(torch.uint8)[..., :bits]
    return used_bytes.flatten(-2)[..., :size].contiguous()


def unpack(packed: Tensor, bits: int, count: int) -> Tensor:
    """(..., packed_size) uint8 -> (..., count) int64."""
    size, groups = packed_size(count, bits), (count + 7) // 8
    if packed.dtype != torch.uint8 or packed.shape[-1] != size:
        raise ValueError(
            f"{count} indices of {bits} bits take {size} uint8 bytes, "
            f"not {packed.shape[-1]} of {packed.dtype}"
        )
    words = packed.new_zeros(*packed.shape[:-1], groups, 8)
    words[..., :bits] = pad(packed, (0, bits * groups - size)).unflatten(-1, (groups, bits))
    shifts = bits * torch.arange(8, device=packed.device)
    eights = (words.view(torch.int64) >> shifts) & (2**bits - 1)
    return eights.flatten(-2)[..., :count]
