"""Changes to `book-3` that a recipe's settings cannot express, each written as a reader's method would be."""

from dataclasses import replace

import torch
from torch import Tensor

from tq import TrellisQuantizer, TurboQuantMSE
from tq.base import Quantizer
from tq.baselines.snapkv import OBSERVED
from tq.kv.centring import Centred
from tq.kv.method import Statistics
from tq.kv.outliers import OutliersFirst
from tq.kv.rope import Rope
from tq.layout import Layout

BITS = 3


def centred_after_rope(dim: int, seed: int) -> Centred:
    """Algorithm 1 on each vector less the plain mean, which for keys is taken with RoPE still applied."""
    return Centred(TurboQuantMSE(dim, BITS, seed), rope=None)


def by_depth(dim: int, seed: int, layer: int, layers: int, early: int) -> TrellisQuantizer:
    """The first third of the layers get `early` more bits, and the last third as many fewer."""
    third = layers // 3
    change = early if layer < third else -early if layer >= layers - third else 0
    return TrellisQuantizer(dim, BITS + change, seed)


class ByFrequency(OutliersFirst):
    """For keys: the RoPE frequencies that weigh most in the prompt's scores get one more bit.

    They are half of all. The other half get one bit fewer, and each half has its own scale.
    """

    def __init__(self, dim: int, seed: int, layer: int, rope: Rope | None) -> None:
        if rope is None or 2 * len(rope.steps) != dim:
            raise ValueError("sharing bits by frequency needs RoPE on every channel of every layer")
        self.pairs = torch.stack([torch.arange(dim)[half] for half in rope.halves], -1)
        # The recorded results seed these rotations with the recipe's seed, the upper bits, plus the layer.
        seed = (seed >> 32) + layer
        finer, coarser = (
            TrellisQuantizer(dim // 2, bits, seed, "unbiased").layout.stages[0]
            for bits in (BITS + 1, BITS - 1)
        )
        super().__init__(Quantizer(Layout((finer, replace(coarser, start=dim // 2)))))

    def fit(self, x: Tensor, query: Tensor) -> Statistics:  # type: ignore[override]
        """Each head's channels, pair by pair, by the last queries' energy times the keys'."""
        (batch, heads, _, dim), pairs = x.shape, self.pairs.to(x.device)
        query_energy, key_energy = (
            vectors.float().reshape(batch, heads, -1, dim).square().sum(2)[..., pairs].sum(-1)
            for vectors in (query[:, :, -OBSERVED:], x)
        )
        return {"order": pairs[(query_energy * key_energy).argsort(descending=True)].flatten(2).short()}
