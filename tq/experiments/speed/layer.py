"""One attention layer, with no model: a decode step on codes against the same step on plain tensors.

Keys and values are random, which changes no timing: no kernel's work depends on what the numbers are.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from tq.experiments.harness.settings import Settings
from tq.experiments.speed.clock import now, peak_above, race, settle
from tq.experiments.speed.plan import Plan
from tq.kernels import coding, reference
from tq.kernels.centring import turned_mean
from tq.kernels.layout import Codes, History, Rope
from tq.kv.layer import PackedLayer
from tq.kv.recipe import as_recipe

PIECE = 8192  # tokens drawn at random. A longer context repeats them, each time in memory of its own


def folded_sdpa(query: Tensor, keys: Tensor, values: Tensor, **options: Any) -> Tensor:
    """One query's attention, with the query heads that share a key head passed as its several queries."""
    folded = query.reshape(len(query), keys.shape[1], -1, query.shape[3])
    output = scaled_dot_product_attention(folded, keys, values, **options)
    return output.reshape(len(query), 1, query.shape[1], -1)


def _decode(codes: Codes, length: int) -> Tensor:
    levels = coding.look_up(codes.indices[:, :, :length], codes.scales[:, :, :length], codes.layout)
    x = reference.rotate_back(levels, codes)
    return x if codes.mean is None else x + turned_mean(codes, 0, length)


def decode_then_attend(query: Tensor, history: History) -> Tensor:
    """The naive step: rebuild every key and value from its codes, then call SDPA."""
    keys, values = (_decode(codes, history.length).to(query.dtype) for codes in history[:2])
    return folded_sdpa(query, keys, values)


class LayerBench:
    """Each public method is one example of the experiment."""

    def __init__(self, plan: Plan, settings: Settings) -> None:
        self.plan, self.settings, self.device = plan, settings, settings.device
        query_heads, heads, dim = plan.shape
        generator = torch.Generator().manual_seed(settings.seed)
        piece = min(PIECE, max(plan.step_lengths))
        self.query, self.keys, self.values = (
            torch.randn(1, *size, dim, generator=generator).to(self.device, settings.torch_dtype)
            for size in ((query_heads, 1), (heads, piece), (heads, piece))
        )
        self.rope = Rope(tuple(round(2**31 / math.pi * 5e5 ** (-2 * i / dim)) for i in range(dim // 2)))
        self.scaling = dim**-0.5

    def _filled(self, name: str, length: int, backend: str = "auto") -> PackedLayer:
        layer = PackedLayer(replace(as_recipe(name), seed=self.settings.seed), 0, backend, rope=self.rope)
        while (left := length - layer.get_seq_length()) > 0:
            layer.append(self.keys[:, :, :left], self.values[:, :, :left])
        return layer

    def _step(self, layer: PackedLayer) -> Callable[[], Tensor]:
        assert layer.backend is not None and layer.history is not None
        return partial(layer.backend.attend, self.query, layer.history, None, self.scaling)

    def _plain(self, length: int, precisions: Sequence[str]) -> tuple[dict[str, Any], dict[str, int]]:
        """SDPA in both its forms at each precision, and the bytes that each reads."""
        works: dict[str, Any] = {}
        sizes: dict[str, int] = {}
        for precision in precisions:
            precision = self.settings.dtype if precision == "16-bit" else precision
            dtype, piece = getattr(torch, precision), self.keys.shape[2]
            keys, values = (
                torch.cat([x[:, :, : length - start] for start in range(0, length, piece)], dim=2)
                for x in (self.keys.to(dtype), self.values.to(dtype))
            )
            inputs = self.query.to(dtype), keys, values
            works[f"{precision}-folded"] = partial(folded_sdpa, *inputs)
            # Without its flash kernel, as on a T4, a GPU copies the keys for each query head in this form.
            if length <= self.plan.step_target or self._has_flash():
                works[f"{precision}-gqa"] = partial(scaled_dot_product_attention, *inputs, enable_gqa=True)
            sizes |= {name: keys.nbytes + values.nbytes for name in works if name not in sizes}
        return works, sizes

    def _has_flash(self) -> bool:
        return self.query.is_cuda and torch.cuda.get_device_capability(self.device)[0] >= 8

    def _race(self, works: dict[str, Any], rounds: int | None = None) -> dict[str, list[float]]:
        return race(works, self.device, rounds or self.plan.rounds, self.plan.least)

    def check(self) -> dict[str, Any]:
        """The kernels about to be timed, against the torch reference. It also compiles them."""
        found = {}
        for name in self.settings.methods:
            fused, plain = self._filled(name, 333), self._filled(name, 333, "torch")
            assert fused.backend is not None and fused.history is not None and plain.history is not None
            expected = reference.attend(self.query, fused.history, None, self.scaling).float()
            error = float((self._step(fused)().float() - expected).norm() / expected.norm())
            same = float(
                (fused.history.keys.indices == plain.history.keys.indices)[:, :, :333].float().mean()
            )
            # A coordinate on an edge may round either way, and a GPU multiplies in 16 bits.
            if not (error < 0.02 and same > 0.95):
                raise ValueError(
                    f"the {fused.backend.name} kernels disagree with torch on {name}: the output is off by "
                    f"{error:.2g} of its length, and {same:.1%} of the bytes are the same"
                )
            found[name] = {"backend": fused.backend.name, "relative_error": error, "same_bytes": same}
        return found

    def step(self, length: int) -> dict[str, Any]:
        """A step's time, the time to store that many tokens, and the peak memory while stepping."""
        works, sizes, storing, peaks = {}, {}, {}, {}
        for name in self.settings.methods:
            self._step(self._filled(name, 2))()  # tables and compiled code are not the cache's memory
            level, start = settle(self.device), now(self.device)
            layer = self._filled(name, length)
            storing[name] = now(self.device) - start
            held, spare, _ = layer.usage()
            works[name], sizes[name] = self._step(layer), held - spare
            settle(self.device)
            works[name]()
            peaks[name] = peak_above(level, self.device)
        plain, plain_sizes = self._plain(length, self.plan.precisions)
        samples = self._race(works | plain)
        return {"samples": samples, "bytes": sizes | plain_sizes, "storing": storing, "peak_bytes": peaks}

    def naive(self) -> dict[str, Any]:
        """The first method three ways: decode-then-attend, blocks in torch, and fused."""
        layer = self._filled(self.settings.methods[0], self.plan.step_target)
        assert layer.history is not None
        works = {
            "decode-then-attend": partial(decode_then_attend, self.query, layer.history),
            "torch": partial(reference.attend, self.query, layer.history, None, self.scaling),
            "fused": self._step(layer),
        }
        plain, _ = self._plain(self.plan.step_target, self.plan.precisions[:1])
        return {"samples": self._race(works | plain, min(self.plan.rounds, 3))}

    def recipes(self, names: Sequence[str]) -> dict[str, Any]:
        """A step under each of these recipes."""
        layers = {name: self._filled(name, self.plan.recipe_length) for name in names}
        plain, _ = self._plain(self.plan.recipe_length, self.plan.precisions[:1])
        works = {name: self._step(layer) for name, layer in layers.items()}
        backends = {name: layer.backend.name for name, layer in layers.items() if layer.backend}
        return {"samples": self._race(works | plain, min(self.plan.rounds, 5)), "backends": backends}
