"""Running one prompt through several caches for little more than the price of one.

The prompt attends exactly under every method, so it is computed once and its keys and values are handed
to each cache. After it the methods travel as one batch, in which row i attends through cache i.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import Cache
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from tq.baselines.base import BaselineCache
from tq.experiments.harness.models import cache_argument
from tq.experiments.methods import FULL, bits_per_value, make_cache
from tq.kv.attention import Handle, attention, exact, select_attention


class _Fan(Cache):
    """Stands in for several caches. They agree on lengths and masks, so the first answers for all."""

    def __init__(self, caches: list[Cache]) -> None:
        super().__init__(layers=caches[0].layers)
        self.caches, self.is_prompt = caches, caches[0].get_seq_length() == 0

    def update(self, keys: Tensor, values: Tensor, layer_idx: int, *args: Any, **kwargs: Any) -> Any:
        step = _Step(self, layer_idx, keys, values)
        return step, step


@dataclass(eq=False)
class _Step(Handle):
    fan: _Fan
    layer: int
    new_keys: Tensor
    new_values: Tensor

    def attend(self, module: Any, query: Tensor, mask: Tensor | None, scaling: float) -> Tensor:
        keys, values = self.new_keys, self.new_values
        if self.fan.is_prompt:
            for cache in self.fan.caches:
                if isinstance(cache, BaselineCache):
                    cache.store(self.layer, query, keys, values, scaling)
                else:
                    cache.update(keys, values, self.layer)
            return exact(module, query, keys, values, mask, scaling)
        mask, rows = None if mask is None else mask[:1], []
        for cache, q, k, v in zip(self.fan.caches, *(x.split(1) for x in (query, keys, values)), strict=True):
            k, v = cache.update(k, v, self.layer)
            rows.append(attention(module, q, k, v, mask, scaling=scaling)[0])
        return torch.cat(rows)

    def undo(self) -> None:
        """The caches serve one example, which a failure ends."""


class SideBySide:
    """Every method's cache after one prompt. The plain cache is always the first.

    The prompt's last token is held back and sent after the rest. Otherwise the first token of a reply would
    come from the exact prefill, and a one-token answer would never touch a code.

    Attributes:
        bits: Each cache's all-in bits a value, once it holds the prompt.
        kl: For each method, KL(plain ‖ method) in nats, on the first token after the prompt.
    """

    @torch.no_grad()
    def __init__(self, model: Any, methods: Sequence[str], prompt: Sequence[int], seed: int = 0) -> None:
        if len(prompt) < 2:
            raise ValueError(f"a prompt needs at least 2 tokens, not {len(prompt)}")
        self.model, self.held_back = model, prompt[-1]
        self.caches = {name: make_cache(model, name, seed) for name in (FULL, *methods)}
        if any(type(x) not in (DynamicLayer, DynamicSlidingWindowLayer) for x in self.caches[FULL].layers):
            raise ValueError(f"{type(model).__name__} has recurrent layers, whose prefill cannot be shared")
        limit = getattr(model.config.get_text_config(), "max_position_embeddings", len(prompt))
        if len(prompt) > limit:
            raise ValueError(f"the model reads {limit} tokens at most, and a prompt has {len(prompt)}")
        select_attention(model)
        self._call(list(self.caches), [prompt[:-1]], keep=1)
        self.bits = {name: bits_per_value(cache) for name, cache in self.caches.items()}
        self.kl: dict[str, float] = {}

    def _call(self, names: list[str], ids: Sequence[Sequence[int]], keep: int) -> Tensor:
        fan = cache_argument(self.model, _Fan([self.caches[name] for name in names]))
        batch = torch.tensor(ids, device=self.model.device)
        return self.model(batch, use_cache=True, logits_to_keep=keep, **fan).logits

    @torch.no_grad()
    def logits(self, text: Sequence[int] = ()) -> Tensor:
        """Send the held-back token and then `text` -> (methods, 1 + tokens, vocabulary). Call it once."""
        if self.kl:
            raise RuntimeError("these caches have already gone past the prompt")
        names = list(self.caches)
        logits = self._call(names, [[self.held_back, *text]] * len(names), keep=1 + len(text))
        first = logits[:, 0].double().log_softmax(-1)
        self.kl = dict(zip(names, (first[0].exp() * (first[0] - first)).sum(-1).tolist(), strict=True))
        return logits

    @torch.no_grad()
    def generate(self, limit: int, done: Callable[[list[int]], bool]) -> dict[str, list[int]]:
        """Each method's greedy reply. One ends at `limit` tokens, an end-of-text token, or when `done`."""
        ends = self.model.generation_config.eos_token_id
        ends = ends if isinstance(ends, list) else [ends]
        replies: dict[str, list[int]] = {name: [] for name in self.caches}
        names, logits = list(replies), self.logits()
        while True:
            for name, token in zip(names.copy(), logits[:, -1].argmax(-1).tolist(), strict=True):
                if token not in ends:
                    replies[name].append(token)
                if token in ends or len(replies[name]) >= limit or done(replies[name]):
                    names.remove(name)
            if not names:
                return replies
            logits = self._call(names, [replies[name][-1:] for name in names], keep=1)


def codes_read(records: Sequence[dict[str, Any]]) -> dict[str, int]:
    """From examples' `kl`, in how many each method moved the logits. A method that never did is refused."""
    counts = {name: sum(record["kl"][name] != 0 for record in records) for name in records[0]["kl"]}
    if idle := [name for name, count in counts.items() if not count and name != FULL]:
        raise ValueError(
            f"{idle[0]} gave exactly the plain cache's logits on every prompt, so nothing compressed was "
            "read and its score would mean nothing. The prompts must be longer than the tokens it keeps exact"
        )
    return counts
