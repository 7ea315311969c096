"""`tq.kv.rope.apply_rope` for a mean, written channel by channel:

    result[c] = mean[c] cos(t step[c]) + mean[partner[c]] sin(t step[c])

The first channel of a pair has the negative step. Channels that RoPE leaves alone are paired with step 0.
"""

import math
from functools import lru_cache

import torch
import triton
import triton.language as tl
from torch import Tensor

from tq.kv.rope import Rope

RADIANS = tl.constexpr(2 * math.pi / 2**32)


@lru_cache(maxsize=256)
def rope_table(rope: Rope | None, width: int, device: torch.device) -> Tensor:
    """(3, width) int64: each channel's step, its partner, and a list of the pairs' second channels."""
    channels = torch.arange(width, device="cpu")
    steps, partners, seconds = torch.zeros_like(channels), channels ^ 1, (2 * channels + 1) % width
    if rope is not None:
        a, b = rope.halves
        steps[b] = torch.tensor(rope.steps, device="cpu")
        steps[a] = -steps[b]
        partners[a], partners[b], seconds[: len(rope.steps)] = channels[b], channels[a], channels[b]
    return torch.stack((steps, partners, seconds)).to(device)


@triton.jit
def _sine(phase: tl.tensor) -> tl.tensor:
    """The sine of int64 phases, in which 2^32 stands for 2π.

    Integers reduce the angle exactly and cheaply, and that reduction is most of the work in `tl.sin`.
    """
    # This angle has the same sine, and lies between -π/2 and π/2.
    reduced = tl.abs((phase + 2**30).to(tl.int32).to(tl.int64)) - 2**30
    x = reduced.to(tl.int32).to(tl.float32) * RADIANS
    s = x * x  # The Taylor series below is right to within 6e-8.
    return x * (1 + s * (-1 / 6 + s * (1 / 120 + s * (-1 / 5040 + s * (1 / 362880 - s * (1 / 39916800))))))


@triton.jit
def cos_sin(phase: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    return _sine(phase + 2**30), _sine(phase)
