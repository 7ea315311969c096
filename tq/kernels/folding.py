"""Running `tq.kv.transform`'s methods on the CUDA kernels, by moving their bases onto the query and output.

If keys are stored as k M, then the query q M⁻ᵀ has the same scores with them. If values are stored as v M,
then the output times M⁻¹ is the same. The kernels see a block of heads as one wide head, and each query is
zero outside its own part of it. The CPU's kernels do all this themselves.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from tq.kernels.arguments import Codes, Context, Recent, Sinks
from tq.kv.history import History
from tq.kv.rope import Rope
from tq.kv.store import Store
from tq.kv.transform import AfterRope, BeforeRope, TransformCode
from tq.numerics import full_precision

Transformed = AfterRope | BeforeRope


class Fold(NamedTuple):
    """The matrix M of one layer's keys or values, and what it leaves for the kernels to do."""

    matrix: Tensor  # (blocks, n, n)
    inverse: Tensor  # (heads, n, dim): each head's columns of M⁻¹.
    order: Tensor | None = None  # These two are as in `Codes`.
    rope: Rope | None = None

    def __call__(self, x: Tensor) -> Tensor:
        """(batch, heads, tokens, dim) -> (batch, blocks, tokens, n) float32."""
        if x.shape[1] != len(self.matrix):
            x = x.unflatten(1, (len(self.matrix), -1)).transpose(2, 3).flatten(3)
        return x.float() @ self.matrix


_FOLDS: WeakKeyDictionary[TransformCode, dict[Rope | None, Fold]] = WeakKeyDictionary()


def fold_of(method: Transformed, device: torch.device) -> Fold:
    """The method's fold. It is made once, and all caches share it."""
    code = method.inner.to(device)
    known = _FOLDS.setdefault(code, {})
    if method.rope not in known:
        with torch.inference_mode(False), full_precision(device):
            known[method.rope] = _make_fold(code, method.rope)
    return known[method.rope]


def _make_fold(code: TransformCode, rope: Rope | None) -> Fold:
    """RoPE comes between a key's basis and its query, so M can be only a part that commutes with RoPE."""
    n, dim, device = code.basis.shape[1], code.mean.shape[1], code.basis.device

    def fold(matrix: Tensor, inverse: Tensor) -> Fold:
        return Fold(matrix, inverse.unflatten(2, (-1, dim)).transpose(1, 2).flatten(0, 1).contiguous())

    if rope is None:
        return fold(code.basis, code.inverse)
    # M sorts the block's channels into the halves of one wide RoPE and scales them. The kernels reorder them.
    channels = torch.arange(n, device=device).view(-1, dim)
    parts = (*rope.halves, slice(2 * len(rope.steps), dim))
    sorting = torch.eye(n, device=device)[:, torch.cat([channels[:, part].flatten() for part in parts])]
    scales, order = code.basis.sum(2, keepdim=True), (sorting.T @ code.basis).abs().argmax(1).short()
    wide = Rope(rope.steps * len(channels))
    return fold(scales * sorting, (sorting / scales).mT)._replace(order=order, rope=wide)


def _is_rebuilt(store: Store) -> bool:
    """Whether these are keys whose basis cannot fold, because RoPE comes between it and the query."""
    return isinstance(store.method, BeforeRope) and store.method.rope is not None


def _codes_of(store: Store, fold: Fold) -> Codes:
    """It is made anew at each step, since a store that kept it would hold the mean twice."""
    assert store.layout is not None
    mean = fold(store.statistics["prompt_mean"][:, :, None])[:, :, 0].contiguous()
    order = None if fold.order is None else fold.order.expand_as(mean).contiguous()
    return Codes(store.layout, store.codes[0], store.codes[1], order, mean, fold.rope)


@dataclass(frozen=True)
class Folded:
    """A layer's kernels, with the folds of its keys and of its values around them."""

    encode_kernel: Callable[[Tensor, Codes, int, int], None]
    attend_kernel: Callable[[Tensor, Context, Tensor | None, float], Tensor | None]
    dtype: torch.dtype  # That of the folded query and output.

    def encode(self, x: Tensor, store: Store) -> None:
        with full_precision(x.device):
            if _is_rebuilt(store):
                assert store.layout is not None
                code = store.method.inner.to(x.device)
                positions = torch.arange(store.coded, store.coded + x.shape[2], device=x.device)
                x = code.joined(store.method.centred(x.float(), positions, **store.statistics)) @ code.basis
                codes = Codes(store.layout, store.codes[0], store.codes[1])
            else:
                fold = fold_of(store.method, x.device)
                x, codes = fold(x), _codes_of(store, fold)
        self.encode_kernel(x, codes, store.coded - store.origin, store.coded)

    def attend(
        self, query: Tensor, history: History, first: int, mask: Tensor | None, scaling: float
    ) -> Tensor | None:
        keys, values = history.keys, history.values
        if _is_rebuilt(keys):
            return None
        key_fold, value_fold = fold_of(keys.method, query.device), fold_of(values.method, query.device)
        (batch, query_heads, queries, dim), heads = query.shape, len(key_fold.inverse)
        with full_precision(query.device):
            sinks = recent = None
            if history.sink_positions.shape[1]:
                sinks = Sinks(key_fold(keys.sinks), value_fold(values.sinks), history.sink_positions)
            if keys.window:
                k, v = (store.exact(store.recent_start, history.length) for store in (keys, values))
                recent = Recent(key_fold(k), value_fold(v), keys.recent_start, keys.window)
            codes = _codes_of(keys, key_fold), _codes_of(values, value_fold)
            context = Context(*codes, history.length, keys.origin, first, sinks, recent)
            folded = query.float().reshape(batch, heads, -1, dim) @ key_fold.inverse.mT
            folded = folded.view(batch, query_heads, queries, -1).to(self.dtype)
            if (output := self.attend_kernel(folded, context, mask, scaling)) is None:
                return None
            output = output.float().transpose(1, 2).reshape(batch, heads, -1, output.shape[3])
            output = (output @ value_fold.inverse).view(batch, query_heads, queries, -1)
        return output.transpose(1, 2).to(query.dtype).contiguous()
