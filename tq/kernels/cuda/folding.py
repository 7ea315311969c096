"""Running `tq.kv.transform`'s methods on the CUDA kernels, by moving their bases onto the query and output.

If keys are stored as k M, then the query q M⁻ᵀ has the same scores with them. If values are stored as v M,
then the output times M⁻¹ is the same. The kernels see a block of heads as one wide head, and each query is
zero outside its own part of it. The CPU's kernels do all this themselves.
"""

from dataclasses import replace
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from tq.kernels.arguments import Codes, Context
from tq.kernels.cuda import attention
from tq.kv.rope import Rope
from tq.kv.transform import BeforeRope, TransformCode
from tq.numerics import full_precision


class Fold(NamedTuple):
    """The matrix M of one layer's keys or values, and what it leaves for the kernels to do."""

    matrix: Tensor  # (blocks, n, n)
    inverse: Tensor  # (heads, n, dim): each head's columns of M⁻¹.
    order: Tensor | None  # These two are as in `Codes`.
    rope: Rope | None


_FOLDS: WeakKeyDictionary[TransformCode, dict[Rope | None, Fold]] = WeakKeyDictionary()


@torch.inference_mode(False)
def _make_fold(code: TransformCode, rope: Rope | None) -> Fold:
    """RoPE comes between a key's basis and its query, so M can be only a part that commutes with RoPE."""
    n, dim = code.basis.shape[1], code.mean.shape[1]
    matrix, inverse, order = code.basis, code.inverse, None
    if rope:  # M sorts the channels for one wide RoPE and scales them. The kernels reorder them.
        channels, rope = rope.widened(n // dim, dim)
        sorting, scales = torch.eye(n, device=matrix.device)[:, channels], matrix.sum(2, keepdim=True)
        order = (sorting.T @ matrix).abs().argmax(1).short()
        matrix, inverse = scales * sorting, (sorting / scales).mT
    by_head = inverse.unflatten(2, (-1, dim)).transpose(1, 2).flatten(0, 1).contiguous()
    return Fold(matrix, by_head, order, rope)


def _fold_of(codes: Codes) -> Fold:
    """It is made once, and all caches share it."""
    assert codes.transform is not None
    code = codes.transform.to(codes.indices.device)
    known = _FOLDS.setdefault(code, {})
    if codes.rope not in known:
        known[codes.rope] = _make_fold(code, codes.rope)
    return known[codes.rope]


def _folded(x: Tensor, codes: Codes) -> Tensor:
    """(batch, heads, tokens, dim) -> x M, (batch, blocks, tokens, n) float32."""
    assert codes.transform is not None
    return codes.transform.joined(x).float() @ _fold_of(codes).matrix


def _without_basis(codes: Codes) -> Codes:
    """The same codes, as codes of the folded vectors."""
    assert codes.mean is not None
    fold, mean = _fold_of(codes), _folded(codes.mean[:, :, None], codes)[:, :, 0].contiguous()
    order = None if fold.order is None else fold.order.expand_as(mean).contiguous()
    return replace(codes, order=order, mean=mean, rope=fold.rope, transform=None)


def fold_vectors(x: Tensor, codes: Codes, position: int) -> tuple[Tensor, Codes]:
    """What to give the encoder, for vectors whose first token is at `position`."""
    assert codes.transform is not None and codes.mean is not None
    with full_precision(x.device):
        if codes.padding is None:
            return _folded(x, codes), _without_basis(codes)
        # With RoPE undone, the whole basis can be applied here.
        code = codes.transform.to(x.device)
        positions = torch.arange(position, position + x.shape[2], device=x.device)
        x = BeforeRope(code, codes.rope).centred(x.float(), positions, codes.mean, codes.padding)
        return code.joined(x) @ code.basis, Codes(codes.layout, codes.indices, codes.scales)


def attend(query: Tensor, context: Context, mask: Tensor | None, scaling: float) -> Tensor | None:
    """`attention.attend`, between a folded query and an unfolded output."""
    (batch, query_heads, queries, dim), keys, values = query.shape, context.keys, context.values
    with full_precision(query.device):
        key_inverse, value_inverse = _fold_of(keys).inverse, _fold_of(values).inverse
        exact: dict[str, Any] = {
            name: x._replace(keys=_folded(x.keys, keys), values=_folded(x.values, values))
            for name, x in (("sinks", context.sinks), ("recent", context.recent))
            if x is not None
        }
        context = context._replace(keys=_without_basis(keys), values=_without_basis(values), **exact)
        heads = len(key_inverse)
        folded = query.float().reshape(batch, heads, -1, dim) @ key_inverse.mT
        dtype = torch.bfloat16 if query.dtype.itemsize == 2 else torch.float32  # float16 could overflow.
        folded = folded.view(batch, query_heads, queries, -1).to(dtype)
        if (output := attention.attend(folded, context, mask, scaling)) is None:
            return None
        output = output.float().transpose(1, 2).reshape(batch, heads, -1, output.shape[3])
        output = (output @ value_inverse).view(batch, query_heads, queries, -1)
    return output.transpose(1, 2).to(query.dtype).contiguous()
