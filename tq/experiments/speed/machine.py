"""What the machine can do at best, and what a rotation costs on it."""

import math
from functools import partial
from typing import Any

import torch
from torch import Tensor

from tq.experiments.harness.clock import race, spread
from tq.experiments.harness.settings import Settings
from tq.experiments.speed.plan import Plan
from tq.rotation import fwht

ROUNDS = 3  # of signs and a transform, as in `tq.rotation.hadamard`


def limits(plan: Plan, settings: Settings) -> dict[str, Any]:
    """Bytes read a second by the quicker of two streaming operations, and a large product's arithmetic."""
    stream = torch.ones(plan.stream_bytes // 4096, 1024, device=settings.device)
    side = math.isqrt(plan.stream_bytes) // (8 if stream.is_cuda else 32)
    square = torch.rand(side, side, device=settings.device, dtype=settings.torch_dtype)
    works: dict[str, Any] = {
        "sum": stream.sum,
        "matrix-vector": partial(torch.mv, stream, stream[0]),
        "product": partial(torch.mm, square, square),
    }
    samples = race(works, settings.device, plan.rounds, plan.least)
    rates = [spread([stream.nbytes / t for t in samples[name]]) for name in ("sum", "matrix-vector")]
    return {
        "bytes_a_second": max(rates, key=lambda rate: rate["median"]),
        "multiply_adds_a_second": spread([side**3 / t for t in samples["product"]]),
    }


def by_butterflies(x: Tensor, signs: Tensor) -> Tensor:
    """The fewest additions, but in torch each of the log2(dim) levels is a pass over memory."""
    for flips in signs:
        x = fwht(x * flips)
    return x


def by_factors(x: Tensor, signs: Tensor, left: Tensor, right: Tensor) -> Tensor:
    """The same transform as the Kronecker product of two small ones: two small matrix products a round."""
    for flips in signs:
        x = (left @ ((x * flips).view(-1, len(left), len(right)) @ right)).flatten(1)
    return x


def rotation_forms(dim: int, device: str) -> dict[str, Any]:
    """Three ways to apply one randomized Hadamard rotation to (vectors, dim). A Haar rotation is as dense."""
    signs = 2.0 * torch.randint(2, (ROUNDS, dim), generator=torch.Generator().manual_seed(0)).to(device) - 1
    rows = 1 << (dim.bit_length() - 1) // 2
    left, right = (fwht(torch.eye(size, device=device)) for size in (rows, dim // rows))
    factored = partial(by_factors, signs=signs, left=left, right=right)
    matrix = factored(torch.eye(dim, device=device))
    return {
        "dense": lambda x: x @ matrix,
        "butterflies": partial(by_butterflies, signs=signs),
        "factored": factored,
    }


def rotations(plan: Plan, settings: Settings) -> list[dict[str, Any]]:
    """Seconds to rotate one token's keys, and a prompt's, at each width."""
    rows = []
    for dim in plan.rotation_dims:
        forms = rotation_forms(dim, settings.device)
        for vectors in (plan.shape.heads, plan.prefill_length // 4):
            x = torch.rand(vectors, dim, device=settings.device)
            works = {name: partial(form, x) for name, form in forms.items()}
            samples = race(works, settings.device, min(plan.rounds, 5), plan.least / 4)
            rows.append(
                {"dim": dim, "vectors": vectors, "seconds": {k: spread(t) for k, t in samples.items()}}
            )
    return rows
