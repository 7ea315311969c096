"""Recognising work that a kernel can do, and handing it the tensors.

The core calls these functions through `tq.backends`. Each declines by raising NotImplementedError, with a
reason that completes the sentence "tq is using plain PyTorch because ...".
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from tq.backends import COMPILERS
from tq.base import Quantizer
from tq.kernels.arguments import Codes, Context, Recent, Sinks, Token
from tq.kernels.folding import Folded, Transformed
from tq.kv.centring import Centred
from tq.kv.history import History
from tq.kv.method import Method, schedule
from tq.kv.outliers import OutliersFirst
from tq.kv.scoring import Scoring
from tq.kv.store import SHORT_WINDOW, Store
from tq.layout import Layout, Stage


@dataclass(frozen=True)
class LayerKernels:
    """One layer's faster `Store._encode` and `tq.kv.attention.attend`. It holds no tokens."""

    name: str
    layouts: tuple[Layout, Layout]  # Those of the keys and of the values.
    encode_kernel: Callable[[Tensor, Codes, int, int], None]
    attend_kernel: Callable[..., Tensor | None]
    takes_stores: bool = False  # Whether they take fitted bases and an 8-bit window as a store holds them.
    folded: Folded | None = None  # Otherwise this stands in for them if the methods have fitted bases.
    decode_steps: Any = None  # The class `tq.kernels.cpu.DecodeSteps`, where it serves.
    prepare_step: Any = None  # `tq.kernels.cuda.prepare_step`, where it serves. It needs a token's query.

    def extended(
        self, history: History, keys: Tensor, values: Tensor, query: Tensor | None, scoring: Scoring | None
    ) -> History | None:
        """A faster `History.extended` for one token, or None if this is not an ordinary decode step."""
        if self.prepare_step:
            if query is None or scoring is None or not self._is_steady(history, keys, values):
                return None
            return with_token(self.prepare_step, history, keys, values, query, scoring.scaling)
        steps = history.decode_steps
        if steps is None and self.decode_steps and self._is_steady(history, keys, values):
            steps = self.decode_steps(context_of(history, history.oldest, self.takes_stores), keys, values)
        return steps and steps.extended(history, keys, values)

    def encode(self, x: Tensor, store: Store) -> bool:
        """Write the codes of x, (batch, heads, tokens, dim), after those that the store has."""
        if self.folded:
            self.folded.encode(x, store)
        else:
            self.encode_kernel(x, codes_of(store), store.coded - store.origin, store.coded)
        return True

    def attend(self, query: Tensor, history: History, first: int, scoring: Scoring) -> Tensor | None:
        """The attention output, or None where the general path is the faster one."""
        if not scoring.is_plain:
            raise NotImplementedError("they have no soft cap, sink logits, bias or mask for each head")
        mask, steps, prepared = scoring.mask, history.decode_steps, tuple[Any, ...]()
        if steps and self.prepare_step:  # A layer that shares these keys brings another query.
            history.decode_steps, (own_query, scaling, work) = None, steps
            prepared = (work,) if own_query.is_set_to(query) and scaling == scoring.scaling else ()
        elif steps and mask is None:
            if (output := steps.attend(query, history, first, scoring.scaling)) is not None:
                return output
            steps.prepare(query, context_of(history, first, self.takes_stores), scoring.scaling)
        if mask is not None and mask.shape[3] > history.length - first:  # Eviction has dropped the rest.
            mask = mask[..., first - history.length :]
        if self.folded:
            return self.folded.attend(query, history, first, mask, scoring.scaling)
        context = context_of(history, first, self.takes_stores)
        return self.attend_kernel(query, context, mask, scoring.scaling, *prepared)

    def _is_steady(self, history: History, keys: Tensor, values: Tensor) -> bool:
        """Whether storing this token takes only a free row of codes, and moving a short, full window on."""
        for store, x in ((history.keys, keys), (history.values, values)):
            recent, has_room = store.recent, history.length - store.origin < store.codes[0].shape[2]
            is_full = history.length - store.recent_start == store.window == recent.shape[2] <= SHORT_WINDOW
            is_known = self.takes_stores if recent.dtype is torch.uint8 else recent.dtype is x.dtype
            can_move = not store.window or (is_known and x.dtype is keys.dtype and recent.is_contiguous())
            if not (has_room and is_full and can_move and x.stride(3) == 1):
                return False
        return not history.needs_sinks


def with_token(
    prepare: Any, history: History, keys: Tensor, values: Tensor, query: Tensor, scaling: float
) -> History:
    """The history with one more token, stored by the launch that also rotates that token's query."""
    new = history.copy()
    new.length += 1
    for store in (new.keys, new.values):
        store.coded, store.recent_start = new.length, new.length - store.window
        if store.window:  # The old history keeps its own window, so that the step can be undone.
            store.recent = torch.empty_like(store.recent)
    token = Token(keys, values, history.keys.recent, history.values.recent)
    new.decode_steps = query, scaling, prepare(query, context_of(new, new.oldest), scaling, token)
    return new


def codes_of(store: Store) -> Codes:
    """The store's tensors by name. The store keeps this until they move, so they are checked only once."""
    if store.for_kernels is None:
        assert store.layout is not None
        order, mean = store.statistics.get("order"), store.statistics.get("prompt_mean")
        rope = getattr(store.method, "rope", None)
        transform = store.method.inner if isinstance(store.method, Transformed) else None
        padding = store.statistics.get("padding") if transform and rope else None
        indices, scales = store.codes
        store.for_kernels = Codes(store.layout, indices, scales, order, mean, rope, transform, padding)
    return store.for_kernels


def context_of(history: History, first: int, in_bytes: bool = False) -> Context:
    """What attention reads. An 8-bit window is decoded, unless the kernel takes it `in_bytes`."""
    keys, values, sinks, recent = history.keys, history.values, None, None
    if history.sink_positions.shape[1]:
        sinks = Sinks(keys.sinks, values.sinks, history.sink_positions)
    if keys.window:
        # Where the store kept the model's own tensors, they may be strided, and under autocast of two dtypes.
        recent_keys, recent_values = keys.recent.contiguous(), values.recent.contiguous()
        if recent_keys.dtype is torch.uint8 and not in_bytes:
            recent_keys, recent_values = (x.exact(x.recent_start, history.length) for x in (keys, values))
        elif recent_keys.dtype is not recent_values.dtype:
            recent_keys, recent_values = recent_keys.to(keys.sinks.dtype), recent_values.to(keys.sinks.dtype)
        centred = keys.window_centred, values.window_centred
        recent = Recent(recent_keys, recent_values, keys.recent_start, keys.window, centred)
    return Context(codes_of(keys), codes_of(values), history.length, keys.origin, first, sinks, recent)


def layer_kernels(keys: Method, values: Method, dtype: torch.dtype, device: torch.device) -> LayerKernels:
    """The kernels for a layer with these two methods."""
    is_fitted = isinstance(keys, Transformed) and type(keys) is type(values)
    if is_fitted and len(keys.inner.basis) != len(values.inner.basis):
        raise NotImplementedError("they need keys and values in the same blocks of heads")
    quantizers = [
        method.inner.quantizer if is_fitted else inner_quantizer(method) for method in (keys, values)
    ]
    if device.type not in COMPILERS:
        raise NotImplementedError(f"there are none for the device {device.type!r}")
    kernels = _load(device.type)
    layouts = quantizers[0].to(device).layout, quantizers[1].to(device).layout
    takes_stores = getattr(kernels, "TAKES_STORES", False)
    is_folded = is_fitted and not takes_stores
    if is_folded:  # Folded vectors could overflow float16.
        dtype = torch.bfloat16 if dtype.itemsize == 2 else torch.float32
    kernels.check_supported(*layouts, dtype, device)
    folded = Folded(kernels.encode, kernels.attend, dtype) if is_folded else None
    steps = [None if is_folded else getattr(kernels, name, None) for name in ("DecodeSteps", "prepare_step")]
    name = COMPILERS[device.type]
    return LayerKernels(name, layouts, kernels.encode, kernels.attend, takes_stores, folded, *steps)


def encoder(quantizer: Quantizer, device: torch.device) -> Callable[[Tensor], Tensor]:
    """A faster `quantizer.encode_unchecked`, for a float32 matrix of vectors on this device."""
    kernels = layer_kernels(quantizer, quantizer, torch.float32, device)
    layout = kernels.layouts[0]

    def encode(x: Tensor) -> Tensor:
        indices = x.new_empty(1, 1, len(x), layout.index_bytes, dtype=torch.uint8)
        scales = x.new_empty(1, 1, len(x), len(layout.stages), dtype=layout.scale_dtype)
        kernels.encode_kernel(x[None, None], Codes(layout, indices, scales), 0, 0)
        return layout.join(indices[0, 0], scales[0, 0])

    encode(layout.stages[0].matrix.new_zeros(1, layout.dim))  # A kernel may decline at its first launch.
    return encode


def scorer(quantizer: Quantizer, queries: Tensor) -> Callable[[Tensor], Tensor]:
    """A faster `quantizer.scorer(queries)`, for a few queries on a CPU."""
    layout = layer_kernels(quantizer, quantizer, torch.float32, queries.device).layouts[0]
    return partial(_load("cpu.search").scores, quantizer.rotate(queries.detach()), layout=layout)


def index_search(stage: Stage) -> Any:
    """A faster `tq.Index._score_all`, on a CPU."""
    return _load("cpu.index").Search(stage)


def inner_quantizer(method: Method) -> Quantizer:
    """The kernels know a quantizer that does what its layout says, alone or inside these two wrappers."""
    inner = method.inner if type(method) is Centred else method
    inner = inner.inner if type(inner) is OutliersFirst else inner
    if (
        not isinstance(inner, Quantizer)
        or inner.overrides()
        or hasattr(inner, "fit")
        or schedule(inner) != (1, 0)
    ):
        raise NotImplementedError(f"they do not know the method {type(inner).__name__}")
    return inner


def _load(name: str) -> Any:
    module = _import(name)
    if isinstance(module, str):
        raise NotImplementedError(module)
    return module


@cache
def _import(name: str) -> Any:
    """The module, or the reason that it failed. Importing compiles, so a failure is not tried again."""
    try:
        return import_module(f"tq.kernels.{name}")
    except Exception as error:  # Numba, LLVM, Triton and their files on disk share no narrower class.
        return f"they failed to import or compile ({type(error).__name__}: {error})"
