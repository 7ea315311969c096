"""Running one prompt through several caches for little more than the price of one.

The prompt attends exactly under every method, so it is computed once and its keys and values are handed
to each cache. After it the methods travel as one batch, in which row i attends through cache i.
"""

from collections.abc import Callable, Sequence
from typing import Any, Self

import torch
from torch import Tensor
from transformers import Cache
from transformers.cache_utils import LinearAttentionCacheLayerMixin

from tq.experiments.harness.models import cache_argument
from tq.experiments.methods import FULL, bits_per_value, make_cache
from tq.kv.interface import Handle, exact_attention
from tq.kv.layer import PackedLayer
from tq.kv.models import select_attention
from tq.kv.scoring import Scoring
from tq.kv.step import Step
from tq.numerics import blocks


class _Caches(Cache):
    """Stands in for several caches. They agree on lengths and masks, so the first answers for all."""

    def __init__(self, caches: dict[str, Cache]) -> None:
        first = next(iter(caches.values()))
        super().__init__(layers=first.layers)
        self.caches, self.is_prompt = caches, first.get_seq_length() == 0
        self.lossy: set[str] = set()  # The methods that did not keep the prompt exactly, in some layer.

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

    def __init__(self, owner: _Caches, layer: int, keys: Tensor, values: Tensor) -> None:
        self.owner, self.layer, self.new_keys, self.new_values = owner, layer, keys, values
        self.visible, self.is_stored = keys.shape[2], False

    def attend(self, query: Tensor, scoring: Scoring, position_ids: Tensor | None = None) -> Tensor:
        keys, values = self.new_keys, self.new_values
        if not self.is_stored:  # Layers that share keys and values attend through the same step.
            for name, cache in self.owner.caches.items():
                step = cache.update(keys, values, self.layer)[0]
                if isinstance(step, Step):
                    step.store(query, scoring)
                is_known = name == FULL or name in self.owner.lossy
                if not is_known and not _holds_exactly(cache.layers[self.layer], keys, values):
                    self.owner.lossy.add(name)
            self.is_stored = True
        return exact_attention(query, keys, values, scoring)


class _BatchStep(_SharedStep):
    """Row i of the batch is stored in cache i, and attends through it."""

    def __init__(self, owner: _Caches, layer: int, keys: Tensor, values: Tensor) -> None:
        rows = zip(owner.caches.values(), keys.split(1), values.split(1), strict=True)
        self.stored = [cache.update(k, v, layer) for cache, k, v in rows]
        first = self.stored[0][0]
        self.visible = first.visible if isinstance(first, Handle) else first.shape[2]

    def attend(self, query: Tensor, scoring: Scoring, position_ids: Tensor | None = None) -> Tensor:
        outputs = []
        for row, (q, (keys, values)) in enumerate(zip(query.split(1), self.stored, strict=True)):
            own = scoring._replace(mask=_row_of(scoring.mask, row), bias=_row_of(scoring.bias, row))
            is_packed = isinstance(keys, Handle)
            outputs.append(keys.attend(q, own) if is_packed else exact_attention(q, keys, values, own))
        return torch.cat(outputs)


def _row_of(x: Tensor | None, row: int) -> Tensor | None:
    """One sequence's part of a mask or a bias, which the whole batch may share."""
    return x if x is None or len(x) == 1 else x[row : row + 1]


def _holds_exactly(layer: Any, keys: Tensor, values: Tensor) -> bool:
    """Whether the next query would read this prompt unchanged. It is False where that cannot be seen.

    Logits cannot tell this, because the order of the arithmetic alone moves them a little.
    """
    if not isinstance(layer, PackedLayer) or (history := layer.history) is None:
        return False
    first = layer.get_mask_sizes(1)[1]
    if max(history.keys.origin, history.values.origin) > first:  # Some tokens were evicted.
        return False
    now = torch.tensor([[history.length]], device=keys.device)
    for tokens in blocks(first, history.length, keys[:, :, 0].numel(), keys.device):
        for exact, block in zip((keys, values), history.read(tokens.start, tokens.stop, now), strict=True):
            differs = (block.vectors != exact[:, :, tokens]).any(-1)
            if block.is_exact is not None:
                differs[..., -block.is_exact.shape[1] :] &= ~block.is_exact[0]
            if differs.any():
                return False
    return True


class SideBySide:
    """Every method's cache after one prompt. The plain cache is always the first.

    The prompt's last token is held back and sent after the rest. Otherwise the first token of a reply would
    come from the exact prefill, and a one-token answer would never touch a code.

    Attributes:
        bits: Each cache's all-in bits a value, once it holds the prompt.
        kl: For each method, KL(plain ‖ method) in nats, on the first token after the prompt.
        read: For each method, whether that token read anything compressed, or missed anything evicted.
    """

    @torch.no_grad()
    def __init__(self, model: Any, methods: Sequence[str], prompt: Sequence[int], seed: int = 0) -> None:
        if len(prompt) < 2:
            raise ValueError(f"a prompt needs at least 2 tokens, not {len(prompt)}")
        self.model, self.held_back = model, prompt[-1]
        self.caches = {name: make_cache(model, name, seed) for name in (FULL, *methods)}
        if any(isinstance(x, LinearAttentionCacheLayerMixin) for x in self.caches[FULL].layers):
            raise ValueError(f"{type(model).__name__} has recurrent layers, whose prefill cannot be shared")
        limit = getattr(model.config.get_text_config(), "max_position_embeddings", len(prompt))
        if len(prompt) > limit:
            raise ValueError(f"the model reads {limit} tokens at most, and a prompt has {len(prompt)}")
        select_attention(model)
        self._call(caches := _Caches(self.caches), [prompt[:-1]], keep=1)
        self._lossy = caches.lossy
        self.bits = {name: bits_per_value(cache) for name, cache in self.caches.items()}
        self.kl: dict[str, float] = {}
        self.read: dict[str, bool] = {}

    def _call(self, caches: _Caches, ids: Sequence[Sequence[int]], keep: int) -> Tensor:
        batch = torch.tensor(ids, device=self.model.device)
        return self.model(
            batch, use_cache=True, logits_to_keep=keep, **cache_argument(self.model, caches)
        ).logits

    @torch.no_grad()
    def logits(self, text: Sequence[int] = ()) -> Tensor:
        """Send the held-back token and then `text` -> (methods, 1 + tokens, vocabulary). Call it once."""
        if self.kl:
            raise RuntimeError("these caches have already gone past the prompt")
        names, ids, parts = list(self.caches), [self.held_back, *text], []
        # transformers' QuantizedCache leaves a call's own tokens exact, so it says how many it may be given.
        piece = min(getattr(cache, "piece", len(ids)) for cache in self.caches.values())
        for start in range(0, len(ids), piece):
            part = ids[start : start + piece]
            parts.append(self._call(_Caches(self.caches), [part] * len(names), keep=len(part)))
        logits = torch.cat(parts, dim=1) if len(parts) > 1 else parts[0]
        first = logits[:, 0].double().log_softmax(-1)
        self.kl = dict(zip(names, (first[0].exp() * (first[0] - first)).sum(-1).tolist(), strict=True))
        self.read = {name: name in self._lossy and kl != 0 for name, kl in self.kl.items()}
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
            unfinished = _Caches({name: self.caches[name] for name in names})
            logits = self._call(unfinished, [replies[name][-1:] for name in names], keep=1)


def codes_read(records: Sequence[dict[str, Any]]) -> dict[str, int]:
    """In how many examples each method read something compressed. A method that never did is refused."""
    # The examples of an earlier release have no `read`. There, any change in the logits counts.
    reads = [record.get("read", record["kl"]) for record in records]
    counts = {name: sum(bool(read[name]) for read in reads) for name in reads[0]}
    if idle := [name for name, count in counts.items() if not count and name != FULL]:
        raise ValueError(
            f"{idle[0]} kept every prompt exactly, so nothing compressed was read and its score would mean "
            "nothing. The prompts must be longer than the tokens that it keeps exact"
        )
    return counts
