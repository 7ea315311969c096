"""The recent window in 8 bits: a fixed rotation, then integers with one bfloat16 step for each vector."""

from functools import lru_cache

import torch
from torch import Tensor

from tq.numerics import full_precision
from tq.rotation import haar
from tq.scales import TINY

STEP_BYTES = 2
# The largest entry is this many steps. Rounding may shorten the step by one part in 256, which makes it 127.
REACH = 126.5


@lru_cache(maxsize=64)
@torch.inference_mode(False)
def rotation(dim: int, device: torch.device) -> Tensor:
    return haar(dim, stream=3).to(device)


def to_bytes(x: Tensor) -> Tensor:
    """(..., dim) float -> (..., dim + 2) uint8. The rotation spreads out a key's outlier channels."""
    with full_precision(x.device):
        y = x.float() @ rotation(x.shape[-1], x.device)
    step = (y.abs().amax(-1, keepdim=True) / REACH).clamp_min(TINY).bfloat16()
    return torch.cat(((y / step).round().char().view(torch.uint8), step.view(torch.uint8)), dim=-1)


def from_bytes(rows: Tensor) -> Tensor:
    """(..., dim + 2) uint8 -> (..., dim) float32."""
    dim = rows.shape[-1] - STEP_BYTES
    step = rows.new_empty(*rows.shape[:-1], 1, dtype=torch.bfloat16)
    step.view(torch.uint8).copy_(rows[..., dim:])
    with full_precision(rows.device):
        return (rows[..., :dim].view(torch.int8) * step.float()) @ rotation(dim, rows.device).T
