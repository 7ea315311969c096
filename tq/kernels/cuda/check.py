"""Whether the kernels can serve a layer. Before its first launch, each variant must agree with PyTorch.

A check is given a launcher and the arguments that it was about to launch with. It calls the launcher on
random tensors of the same layouts, dtypes and group of query heads, and so compiles that variant and no
other. Sinks, a window, a mask and the order of channels are chosen at run time, so it tries with and without.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad
from torch.overrides import TorchFunctionMode

from tq.base import Quantizer
from tq.kernels.arguments import Codes, Context, Recent, Sinks, Token
from tq.kernels.cuda.plan import plan
from tq.kernels.cuda.rope import rope_table
from tq.kv.rope import apply_rope
from tq.layout import Layout

MAX_DIM = 256
TOLERANCE = {torch.float32: 1e-3, torch.float16: 1e-2, torch.bfloat16: 3e-2}  # A share of the largest output.
BATCH, HEADS, WINDOW = 2, 2, 5


def check_supported(keys: Layout, values: Layout, dtype: torch.dtype, device: torch.device) -> None:
    """Raise NotImplementedError, with the reason, if these kernels cannot serve such a layer."""
    if dtype not in TOLERANCE:
        raise NotImplementedError(f"they take float32, float16 or bfloat16, not {dtype}")
    for layout in (keys, values):
        if layout.dim > MAX_DIM:
            raise NotImplementedError(f"they take heads of up to {MAX_DIM} channels, not {layout.dim}")
        if any(s.states and (s.states > 32 or s.bits > 4) for s in plan(layout).shape.stages):
            raise NotImplementedError("they take a trellis of up to 32 states and 4 bits")


class WithoutTF32(TorchFunctionMode):
    """Multiply matrices in float64. TF32, which a user may allow, rounds enough to fail a correct encoder.

    PyTorch's own switch would also act on other threads, and its two forms refuse to be mixed.
    """

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in (Tensor.matmul, Tensor.__matmul__):
            return (args[0].double() @ args[1].double()).to(args[0].dtype)
        return function(*args, **kwargs or {})


def check_encode(encode: Callable[..., None], x: Tensor, like: Codes) -> None:
    for options in (False, True):
        vectors, expected, _ = _sample(like, x.dtype, 12, options, options, seed=0)
        ours = _erased(expected, 3)
        encode(vectors[:, :, 3:], ours, 3, 3)
        _compare_codes(ours, expected)


def check_prepare(prepare: Callable[..., Any], query: Tensor, like: Context, dtypes: tuple[Any, ...]) -> None:
    """The `dtypes` are those of the new key and value."""
    q, length = _queries(query, like), WINDOW + 1
    for options in (False, True):
        k, keys, _ = _sample(like.keys, dtypes[0], length, options, options, seed=1)
        v, values, _ = _sample(like.values, dtypes[1], length, options, options, seed=2)
        old = k[:, :, :-1].contiguous(), v[:, :, :-1].contiguous()
        recent = Recent(torch.zeros_like(old[0]), torch.zeros_like(old[1]), 1, WINDOW) if options else None
        context = Context(_erased(keys, WINDOW), _erased(values, WINDOW), length, recent=recent)
        rotated, finished = prepare(q, context, 0.1, Token(k[:, :, -1:], v[:, :, -1:], *old))
        _compare_codes(context.keys, keys)
        _compare_codes(context.values, values)
        if recent:
            has_moved = recent.keys.equal(k[:, :, 1:]) and recent.values.equal(v[:, :, 1:])
            _require(has_moved, "the window is wrong")
        written = None if options else plan(keys.layout).shape.width  # Only a mean has amplitudes.
        _compare("a rotated query", rotated[:, :written], _rotated(q, keys, 0.1)[:, :written], 1e-3)
        _require(not finished.any(), "the counts of finished splits do not start at zero")


def check_attend(attend: Callable[..., Any], query: Tensor, like: Context, dtypes: tuple[Any, ...]) -> None:
    """The `dtypes` are those of the recent tokens and of the sinks."""
    q, length, device, centred = _queries(query, like), 300, query.device, like.keys.mean is not None
    scaling, positions = q.shape[3] ** -0.5, torch.arange(length, device=device)
    age = positions[-q.shape[2] :, None] - positions
    for options in (False, True):
        k, keys, k_decoded = _sample(like.keys, dtypes[0], length, options, centred, seed=1)
        v, values, v_decoded = _sample(like.values, dtypes[0], length, options, options, seed=2)
        places = (positions[1:3] if options else torch.full_like(positions[:2], -1)).repeat(BATCH, 1)
        sinks = Sinks(k[:, :, 1:3].to(dtypes[1], copy=True), v[:, :, 1:3].to(dtypes[1], copy=True), places)
        k[:, :, 1:3], v[:, :, 1:3] = sinks.keys, sinks.values  # Their dtype may have rounded them.
        context = Context(keys, values, length, sinks=sinks, recent=Recent(k, v, 0, WINDOW * options))
        seen = (age >= 0) & ((_draw(3, device, BATCH, 1, 1, length) > -1) | (not options))
        rotated = _rotated(q, keys, scaling)
        prepared = rotated, rotated.new_zeros(len(rotated), dtype=torch.int32)
        ours = attend(q, context, seen if options else None, scaling, prepared, max_splits=2)

        is_exact = (age < WINDOW * options) | torch.isin(positions, places)
        k, v, k_decoded, v_decoded = (
            x.float().repeat_interleave(q.shape[1] // HEADS, 1) for x in (k, v, k_decoded, v_decoded)
        )
        scores = torch.where(is_exact, q.float() @ k.mT, q.float() @ k_decoded.mT) * scaling
        weights = scores.where(seen, -torch.inf).softmax(-1)
        expected = (weights * is_exact) @ v + (weights * ~is_exact) @ v_decoded
        _compare("attention", ours, expected.transpose(1, 2), TOLERANCE[q.dtype])


def _draw(seed: int, device: torch.device, *shape: int) -> Tensor:
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu").to(device)


def _queries(like: Tensor, context: Context) -> Tensor:
    group = like.shape[1] // context.keys.indices.shape[1]
    return _draw(0, like.device, BATCH, HEADS * group, *like.shape[2:]).to(like.dtype)


def _sample(
    like: Codes, dtype: torch.dtype, tokens: int, ordered: bool, centred: bool, seed: int
) -> tuple[Tensor, Codes, Tensor]:
    """Random vectors, the codes that the core gives them, and what those codes decode to."""
    layout, device, quantizer = like.layout, like.indices.device, Quantizer(like.layout)
    drawn = _draw(seed, device, BATCH, HEADS, tokens + 2, layout.dim)
    x, mean = drawn[:, :, 2:].to(dtype, copy=True), drawn[:, :, :1] * centred
    order = (drawn[:, :, 1:2] * ordered).argsort(stable=True)
    means = apply_rope(mean, like.rope, torch.arange(tokens, device=device))
    rows = quantizer.encode_unchecked((x - means).take_along_dim(order, 3))
    decoded = quantizer.decode(rows).take_along_dim(order.argsort(), 3) + means
    options = order[:, :, 0].short() if ordered else None, mean[:, :, 0] if centred else None
    indices, scales = layout.split(rows)
    return x, Codes(layout, indices.contiguous(), scales, *options, like.rope), decoded


def _rotated(query: Tensor, keys: Codes, scaling: float) -> Tensor:
    """The rows that `prepare` writes for the queries."""
    tables, dim = plan(keys.layout), query.shape[3]
    q, width = query.float().view(BATCH, HEADS, -1, dim) * scaling, tables.shape.padded_dim
    ordered = q if keys.order is None else q.take_along_dim(keys.order[:, :, None].long(), 3)
    mean = torch.zeros_like(q) if keys.mean is None else keys.mean[:, :, None]
    _, partners, seconds = rope_table(keys.rope, width, q.device)
    b = seconds[: width // 2]
    qa, qb, ma, mb = (pad(x, (0, width - dim))[..., half] for x in (q, mean) for half in (partners[b], b))
    parts = ordered @ tables.matrix[:, :dim].T, qa * ma + qb * mb, qb * ma - qa * mb
    return torch.cat(parts, 3).flatten(0, 2)


def _erased(codes: Codes, start: int) -> Codes:
    copy = replace(codes, indices=codes.indices.clone(), scales=codes.scales.clone())
    copy.indices[:, :, start:], copy.scales[:, :, start:] = 0, 0
    return copy


def _compare_codes(ours: Codes, expected: Codes) -> None:
    """A coordinate on a boundary may fall either way, so most vectors, not all, must get the same code."""
    a, b = (c.layout.scaled_levels(c.layout.join(c.indices, c.scales)) for c in (ours, expected))
    differ = ~((a - b).norm(dim=-1) <= 0.01 * b.norm(dim=-1))
    wrong = int(differ.sum())
    _require(wrong <= 1 + differ.numel() // 32, f"{wrong} codes differ from PyTorch's")


def _compare(what: str, ours: Tensor, expected: Tensor, tolerance: float) -> None:
    error = float((ours.float() - expected).abs().max() / expected.abs().max())
    _require(error <= tolerance, f"{what} differs from PyTorch's by {error:.2g} of its largest value")


def _require(condition: bool, fault: str) -> None:
    if not condition:
        raise ArithmeticError(fault)
