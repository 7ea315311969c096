"""Two ideas that `TurboQuantCache` does not offer, in a cache written to be read and counted, not to be fast.

With neither, it holds the same bytes and gives the same logits as the recipe that it is given.
"""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from tq.baselines.base import OBSERVED, BaselineCache, Layer
from tq.kernels import backends, coding
from tq.kernels.centring import prompt_mean, turn
from tq.kernels.layout import Codes, Layout, Rope
from tq.kv.recipe import Recipe, quantizers, with_scale
from tq.kv.rope import find_rope
from tq.trellis import TrellisQuantizer

SIDES = ("keys", "values")


def trial_cache(
    model: Any, recipe: Recipe, choose: bool = False, by_frequency: bool = False
) -> BaselineCache:
    """A cache for a recipe that centres and has a window.

    Args:
        choose: Centre a vector only if that shortens it. The sign of its scale, otherwise unused, says which.
        by_frequency: The half of a head's RoPE frequencies that weigh most in the prompt's scores get one
            more bit, and the rest one fewer. Each half has its own scale.
    """
    return BaselineCache(
        model, lambda index, _: _TrialLayer(recipe, index, find_rope(model, index), choose, by_frequency)
    )


class _TrialLayer(Layer):
    def __init__(self, recipe: Recipe, index: int, rope: Rope | None, choose: bool, split: bool) -> None:
        super().__init__()
        self.recipe, self.index, self.choose, self.split = recipe, index, choose, split
        self.ropes = {"keys": rope, "values": None}

    def begin(self, query: Tensor, keys: Tensor, values: Tensor, scaling: float) -> None:
        pair = quantizers(self.recipe, self.index, keys.shape[3], values.shape[3])
        layouts = [quantizer.layout for quantizer in pair]
        counted = torch.arange(keys.shape[2], device=keys.device)[None] > 0
        for side, x in zip(SIDES, (keys, values), strict=True):
            self.held[f"{side} mean"] = prompt_mean(x, counted, self.ropes[side])
        if self.split:
            centred = keys - self._mean("keys", 0, keys.shape[2])
            self.held["order"] = _rank_frequencies(query[:, :, -OBSERVED:], centred, self.ropes["keys"])
            layouts[0] = _two_widths(layouts[0], self.recipe.seed + self.index)
        scales = (self.recipe.key_scale, self.recipe.value_scale)
        layouts = [with_scale(x, scale).on(keys.device) for x, scale in zip(layouts, scales, strict=True)]
        self.layouts = dict(zip(SIDES, layouts, strict=True))
        self.backend = backends.select("auto", layouts[0], layouts[1], torch.float32, keys.device)
        self._store(keys, values)

    def extend(self, query: Tensor, keys: Tensor, values: Tensor, scaling: float) -> Tensor:
        positions = torch.arange(self.length + keys.shape[2], device=keys.device)
        now, old = positions[self.length :, None], positions[: self.length]
        copied = torch.cat((old[self._is_exact(old, self.length - 1)], now[:, 0]))
        copies = self._store(keys, values)
        # Each token appears twice, decoded and exact, and the mask shows a query one of the two.
        k, v = (torch.cat((self._decode(side).to(query.dtype), copies[side]), 2) for side in SIDES)
        seen = torch.cat((~self._is_exact(positions, now), self._is_exact(copied, now) & (copied <= now)), 1)
        return scaled_dot_product_attention(query, k, v, seen, scale=scaling, enable_gqa=True)

    def _is_exact(self, positions: Tensor, now: Tensor | int) -> Tensor:
        return (positions < self.recipe.sinks) | (positions > now - self.recipe.window)

    def _mean(self, side: str, start: int, count: int) -> Tensor:
        mean = self.held[f"{side} mean"]
        return turn(
            mean[:, :, None], self.ropes[side], torch.arange(start, start + count, device=mean.device)
        )

    def _store(self, keys: Tensor, values: Tensor) -> dict[str, Tensor]:
        """Encode new tokens. Returns the exact copies held before, followed by the new tokens."""
        copies = {}
        for side, x in zip(SIDES, (keys, values), strict=True):
            copies[side] = torch.cat((self.held.get(f"{side} exact", x[:, :, :0]), x), 2)
            rows = torch.arange(copies[side].shape[2], device=x.device)
            self.held = self.held | {f"{side} exact": copies[side][:, :, self._is_exact(rows, len(rows) - 1)]}

            x, layout = x.float(), self.layouts[side]
            centred = x - self._mean(side, self.length, x.shape[2])
            as_is = (x.norm(dim=-1, keepdim=True) < centred.norm(dim=-1, keepdim=True)) & self.choose
            indices = x.new_empty(*x.shape[:3], layout.index_bytes, dtype=torch.uint8)
            scales = x.new_empty(*x.shape[:3], len(layout.stages), dtype=layout.scale_dtype)
            order = self.held.get("order") if side == "keys" else None
            self.backend.encode(torch.where(as_is, x, centred), Codes(layout, indices, scales, order), 0, 0)
            self.append(**{side: indices, f"{side} scales": torch.where(as_is, -scales, scales)})
        return copies

    def _decode(self, side: str) -> Tensor:
        layout, scales = self.layouts[side], self.held[f"{side} scales"]
        x = coding.rotate_back(coding.look_up(self.held[side], scales.abs(), layout), layout)
        if side == "keys" and self.split:
            x = x.take_along_dim(self.held["order"].argsort()[:, :, None], -1)
        return torch.where(scales[..., :1].signbit(), x, x + self._mean(side, 0, x.shape[2]))


def _rank_frequencies(query: Tensor, keys: Tensor, rope: Rope | None) -> Tensor:
    """(batch, heads, dim) int16: the channels pair by pair, by the queries' energy times the keys'."""
    batch, heads, _, dim = keys.shape
    if rope is None or 2 * len(rope.steps) != dim:
        raise ValueError("sharing bits by frequency needs RoPE on every channel of every layer")
    pairs = torch.stack([torch.arange(dim, device=keys.device)[half] for half in rope.halves], -1)
    q, k = (
        x.float().reshape(batch, heads, -1, dim).square().sum(2)[..., pairs].sum(-1) for x in (query, keys)
    )
    return pairs[(q * k).argsort(descending=True)].flatten(2).short()


def _two_widths(layout: Layout, seed: int) -> Layout:
    half, bits = layout.dim // 2, layout.stages[0].bits
    (more,), (fewer,) = (TrellisQuantizer(half, bits + change, seed).layout.stages for change in (1, -1))
    return Layout((more, replace(fewer, start=half)))
