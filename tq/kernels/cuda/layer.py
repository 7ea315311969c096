"""A layer's CUDA kernels. A decode step is one launch in `write_token`, and one in `attend`."""

from typing import Any

import torch
from torch import Tensor

from tq.backends import LayerTensors
from tq.kernels.arguments import Context, Token
from tq.kernels.cuda import attention, encoding, folding, prepare
from tq.kernels.layer import LayerKernels, plain_mask
from tq.kv.centring import CentredByChoice
from tq.kv.method import Method
from tq.kv.scoring import Scoring
from tq.kv.transform import AfterRope, BeforeRope
from tq.kv.window import from_bytes
from tq.layout import Layout


class Layer(LayerKernels):
    name = "triton"
    needs_query = True  # One launch stores a token and rotates its query.
    _rotated: Any = None  # What `write_token` has done for the `attend` that follows, and for which query.

    def __init__(self, methods: tuple[Method, Method], layouts: tuple[Layout, Layout]) -> None:
        if any(isinstance(method, CentredByChoice) for method in methods):
            raise NotImplementedError("on a GPU they serve book-B, but not compact-B")
        super().__init__(methods, layouts)

    def write_codes(self, keys: Tensor, values: Tensor, held: LayerTensors) -> bool:
        position, self._rotated = held.length - keys.shape[2], None
        for side, x in enumerate((keys, values)):
            codes = self.codes(held, side)
            if codes.transform:
                x, codes = folding.fold_vectors(x, codes, position)
            encoding.encode(x, codes, position - held.origin, position)
        return True

    def write_token(
        self, keys: Tensor, values: Tensor, held: LayerTensors, query: Tensor | None, scoring: Scoring | None
    ) -> tuple[Tensor, Tensor] | None:
        old = held.recent
        if query is None or scoring is None or isinstance(self.methods[0], AfterRope | BeforeRope):
            return None
        can_copy = not held.window or old[0].dtype is keys.dtype is values.dtype
        if not (can_copy and keys.stride(3) == values.stride(3) == 1):
            return None
        if held.window:
            held.recent = torch.empty_like(old[0]), torch.empty_like(old[1])
        context = self.context(held, held.origin)
        prepared = prepare.prepare(query, context, scoring.scaling, Token(keys, values, *old))
        self._rotated = query, scoring.scaling, context, prepared
        return held.recent

    def attend(self, query: Tensor, held: LayerTensors, first: int, scoring: Scoring) -> Tensor | None:
        rotated, self._rotated = self._rotated, None
        mask, scaling = plain_mask(scoring, held.length - first), scoring.scaling
        if rotated:
            own_query, own_scaling, context, prepared = rotated
            is_same_step = context.length == held.length and context.keys.indices is held.codes[0][0]
            if own_query is query and own_scaling == scaling and is_same_step:
                return attention.attend(query, context._replace(first=first), mask, scaling, prepared)
        context = self.context(held, first)
        if context.keys.padding is not None:  # No kernel here rebuilds keys that were coded before RoPE.
            return None
        attend = folding.attend if context.keys.transform else attention.attend
        return attend(query, self._with_float_window(context, held), mask, scaling)

    def _with_float_window(self, context: Context, held: LayerTensors) -> Context:
        """These kernels cannot read a window of 8 bits."""
        recent = context.recent
        if recent is None or recent.keys.is_floating_point():
            return context
        positions, windows = torch.arange(recent.start, held.length, device=recent.keys.device), []
        for method, statistics, rows, centred in zip(
            self.methods, held.statistics, held.recent, held.centred, strict=True
        ):
            x = from_bytes(rows[:, :, : len(positions)])
            windows.append(x + method.mean_at(positions=positions, **statistics) if centred else x)
        return context._replace(recent=recent._replace(keys=windows[0], values=windows[1]))
