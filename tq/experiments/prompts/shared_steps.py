"""Several caches behind the interface of one, so that a single forward pass serves them all.

The prompt attends exactly under every method, so it is computed once and its keys and values are handed
to each cache. After it the methods travel as one batch, in which row i attends through cache i.
"""

from typing import Any, Self

import torch
from torch import Tensor
from transformers import Cache

from tq.kv.cache import Step
from tq.kv.interface import Handle, exact_attention
from tq.kv.scoring import Scoring


class Caches(Cache):
    """Stands in for several caches. They agree on lengths and masks, so the first answers for all."""

    def __init__(self, caches: dict[str, Cache]) -> None:
        first = next(iter(caches.values()))
        super().__init__(layers=first.layers)
        self.caches, self.is_prompt = caches, first.get_seq_length() == 0

    def update(self, keys: Tensor, values: Tensor, layer_idx: int, *args: Any, **kwargs: Any) -> Any:
        step = (_PromptStep if self.is_prompt else _BatchStep)(self, layer_idx, keys, values)
        return step, step


class _SharedStep(Handle):
    """One layer's part in one forward pass, for all the caches."""

    def undo(self) -> None:
        """There is nothing to undo: the caches serve one example, which a failure ends."""

    def to(self, *args: Any, **kwargs: Any) -> Self:
        """A layer that shares another's keys and values calls this. The model is all on one device."""
        return self


class _PromptStep(_SharedStep):
    """Every cache stores the same prompt, and its attention is computed once."""

    def __init__(self, owner: Caches, layer: int, keys: Tensor, values: Tensor) -> None:
        self.owner, self.layer, self.new_keys, self.new_values = owner, layer, keys, values
        self.visible, self.is_stored = keys.shape[2], False

    def attend(self, query: Tensor, scoring: Scoring) -> Tensor:
        keys, values = self.new_keys, self.new_values
        if not self.is_stored:  # Layers that share keys and values attend through the same step.
            for cache in self.owner.caches.values():
                step = cache.update(keys, values, self.layer)[0]
                if isinstance(step, Step):
                    step.store(query, scoring)
            self.is_stored = True
        return exact_attention(query, keys, values, scoring)


class _BatchStep(_SharedStep):
    """Row i of the batch is stored in cache i, and attends through it."""

    def __init__(self, owner: Caches, layer: int, keys: Tensor, values: Tensor) -> None:
        rows = zip(owner.caches.values(), keys.split(1), values.split(1), strict=True)
        self.stored = [cache.update(k, v, layer) for cache, k, v in rows]
        first = self.stored[0][0]
        self.visible = first.visible if isinstance(first, Handle) else first.shape[2]

    def attend(self, query: Tensor, scoring: Scoring) -> Tensor:
        outputs = []
        for row, (q, (keys, values)) in enumerate(zip(query.split(1), self.stored, strict=True)):
            own = scoring._replace(mask=_row_of(scoring.mask, row), bias=_row_of(scoring.bias, row))
            is_packed = isinstance(keys, Handle)
            outputs.append(keys.attend(q, own) if is_packed else exact_attention(q, keys, values, own))
        return torch.cat(outputs)


def _row_of(x: Tensor | None, row: int) -> Tensor | None:
    """One sequence's part of a mask or a bias, which the whole batch may share."""
    return x if x is None or len(x) == 1 else x[row : row + 1]
