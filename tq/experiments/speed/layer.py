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

from tq.backends import Backend
from tq.base import Quantizer
from tq.experiments.harness.clock import now, race
from tq.experiments.harness.settings import Settings
from tq.experiments.methods import recipe_for
from tq.experiments.speed.memory import peak_above, settle
from tq.experiments.speed.plan import TRIAL_LENGTH, Plan
from tq.kv import attention
from tq.kv.history import History
from tq.kv.layer import PackedLayer
from tq.kv.rope import Rope
from tq.kv.scoring import Scoring
from tq.kv.store import Store
from tq.numerics import blocks

PIECE = 8192  # So many tokens are drawn at random. A longer context holds copies of them.


def folded_sdpa(query: Tensor, keys: Tensor, values: Tensor, **options: Any) -> Tensor:
    """One query's attention, with the query heads that share a key head passed as its several queries."""
    folded = query.reshape(len(query), keys.shape[1], -1, query.shape[3])
    output = scaled_dot_product_attention(folded, keys, values, **options)
    return output.reshape(len(query), 1, query.shape[1], -1)


def decode_then_attend(query: Tensor, history: History) -> Tensor:
    """The naive step: rebuild every key and value from its codes, then call SDPA."""
    position = torch.full((1, 1), history.length - 1, device=query.device)
    keys, values = (block.vectors.to(query.dtype) for block in history.read(0, history.length, position))
    return folded_sdpa(query, keys, values)


def rotate_the_query(query: Tensor, history: History, scaling: float) -> Tensor:
    """The step in PyTorch that never rotates a key or a value back. It reads their levels a block at a time.

    It serves the histories for which `can_rotate_the_query` holds.
    """
    keys, values = history.keys, history.values
    batch, heads, _, dim = keys.sinks.shape

    def levels(store: Store, tokens: slice) -> Tensor:
        layout, parts = store.method.to(query.device).layout, [part[:, :, tokens] for part in store.codes]
        return layout.scaled_levels(layout.join(*parts) if store.layout else parts[0])

    rotated = keys.method.rotate(query.reshape(-1, dim)).unflatten(0, (batch, heads, -1)) * scaling
    spans = blocks(0, history.length, batch * heads * dim, query.device)
    weights = torch.cat([rotated @ levels(keys, tokens).mT for tokens in spans], dim=-1).softmax(-1)
    total: Any = sum(weights[..., tokens] @ levels(values, tokens) for tokens in spans)
    # Only the weighted sum is rotated back, once for each stage of the code.
    stages, output = values.method.to(query.device).layout.stages, total.new_zeros(*total.shape[:3], dim)
    for stage, part in zip(stages, total.split([stage.count for stage in stages], dim=-1), strict=True):
        output[..., stage.channels] += part @ stage.matrix
    return output.reshape(batch, 1, -1, dim).to(query.dtype)


def can_rotate_the_query(history: History) -> bool:
    """Whether every token is read from the codes of one of tq's quantizers, with nothing wrapped round it."""
    return all(
        isinstance(store.method, Quantizer)
        and not (store.method.overrides() or store.window or store.waits or store.sinks.numel())
        for store in (history.keys, history.values)
    )


class LayerBench:
    """Each public method that returns a record is one example of the experiment."""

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
        self.scoring = Scoring(dim**-0.5)

    def _filled(self, name: str, length: int, backend: str = "auto") -> PackedLayer:
        recipe = replace(recipe_for(None, name), seed=self.settings.seed)
        layer = PackedLayer(recipe, Backend(backend, self.query.device), rope=self.rope)
        while (left := length - layer.get_seq_length()) > 0:
            keys, values = self.keys[:, :, :left], self.values[:, :, :left]
            layer.append(keys, values, self.query.expand(-1, -1, keys.shape[2], -1), self.scoring)
        return layer

    def _step(self, layer: PackedLayer) -> Callable[[], Tensor]:
        return partial(layer.attend, self.query, layer.history, self.scoring)

    def try_method(self, name: str) -> None:
        """Take one step on a short context."""
        self._step(self._filled(name, TRIAL_LENGTH))()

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
        """The kernels about to be timed, against the general path. A method that has none is not checked."""
        found: dict[str, Any] = {}
        for name in self.settings.methods:
            fused = self._filled(name, 333)
            output = self._step(fused)().float()
            if fused.kernels is None:
                found[name] = {"backend": fused.path}
                continue
            plain = self._filled(name, 333, "torch")
            assert fused.history is not None and plain.history is not None
            expected = attention.attend(self.query, fused.history.read, 0, 333, self.scoring).float()
            error = float((output - expected).norm() / expected.norm())
            # The kernels keep the indices apart. The general path has them at the start of each row.
            indices, rows = (layer.keys.codes[0][:, :, :333] for layer in (fused.history, plain.history))
            same = float((indices == rows[..., : indices.shape[3]]).float().mean())
            # A coordinate on an edge may round either way, and a GPU multiplies in 16 bits.
            if not (error < 0.02 and same > 0.95):
                raise ValueError(
                    f"the {fused.path} kernels disagree with torch on {name}: the output is off by "
                    f"{error:.2g} of its length, and {same:.1%} of the bytes are the same"
                )
            found[name] = {"backend": fused.path, "relative_error": error, "same_bytes": same}
        return found

    def step(self, length: int) -> dict[str, Any]:
        """A step's time, the time to store that many tokens, and the peak memory while stepping."""
        works, sizes, storing, peaks = {}, {}, {}, {}
        for name in self.settings.methods:
            self._step(self._filled(name, 2))()  # Tables and compiled code are not the cache's memory.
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
        """The first method in up to three ways: decoding it all, rotating the query in PyTorch, and fused.

        A method that has no kernels takes the cache's general path, which is recorded as "general".
        """
        layer = self._filled(self.settings.methods[0], self.plan.step_target)
        assert layer.history is not None
        works: dict[str, Any] = {"decode-then-attend": partial(decode_then_attend, self.query, layer.history)}
        if can_rotate_the_query(layer.history):
            works["torch"] = partial(rotate_the_query, self.query, layer.history, self.scoring.scaling)
        works["fused" if layer.kernels else "general"] = self._step(layer)
        plain, _ = self._plain(self.plan.step_target, self.plan.precisions[:1])
        return {"samples": self._race(works | plain, min(self.plan.rounds, 3))}

    def recipes(self, names: Sequence[str]) -> dict[str, Any]:
        """A step under each of these recipes."""
        layers = {name: self._filled(name, self.plan.recipe_length) for name in names}
        plain, _ = self._plain(self.plan.recipe_length, self.plan.precisions[:1])
        works = {name: self._step(layer) for name, layer in layers.items()}
        samples = self._race(works | plain, min(self.plan.rounds, 5))
        return {"samples": samples, "backends": {name: layer.path for name, layer in layers.items()}}
