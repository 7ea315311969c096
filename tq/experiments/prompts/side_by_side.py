"""Running one prompt through several caches for little more than the price of one.

The prompt is computed once. The plain cache then writes its reply, and all other methods read that reply in
one call. This gives their KL on it, and shows where each would have parted from it. Only a method that does
part has to decode a token at a time, and only from there.
"""

from collections.abc import Callable, Sequence
from copy import copy
from typing import Any, Self

import torch
from torch import Tensor
from transformers import Cache
from transformers.cache_utils import LinearAttentionCacheLayerMixin

from tq.experiments.harness.scoring import compressed_tokens, kl_and_loss
from tq.experiments.methods import FULL, bits_per_value, make_cache
from tq.kv.argument import cache_argument
from tq.kv.cache import Step
from tq.kv.interface import Handle, exact_attention
from tq.kv.models import select_attention
from tq.kv.scoring import Scoring

Finished = Callable[[list[int]], bool]


class SideBySide:
    """Every method's cache after one prompt. The plain cache is always the first.

    The prompt's last token is held back and sent after the rest. Otherwise the first token of a reply would
    come from the exact prefill, and a one-token answer would never touch a code.

    Attributes:
        bits: Each cache's all-in bits per coordinate, once it holds the prompt.
        read: For each method, whether that token reads anything compressed, or misses anything evicted.
        kl: For each method, KL(plain ‖ method) in nats, on the first token after the prompt.
        answer_kl: The same, averaged over the plain cache's reply or over the text that was sent.
        plain_tokens: The plain cache's reply, with its end-of-text token if it wrote one.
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
        self._call(list(self.caches), [prompt[:-1]])
        self.bits = {name: bits_per_value(cache) for name, cache in self.caches.items()}
        self.read = {name: compressed_tokens(x, len(prompt) - 1) > 0 for name, x in self.caches.items()}
        self.kl: dict[str, float] = {}
        self.answer_kl: dict[str, float] = {}
        self.plain_tokens: list[int] = []

    def _call(self, names: Sequence[str], ids: Sequence[Sequence[int]], keep: int = 1) -> Tensor:
        caches = cache_argument(self.model, Caches({name: self.caches[name] for name in names}))
        batch = torch.tensor(ids, device=self.model.device)
        return self.model(batch, use_cache=True, logits_to_keep=keep, **caches).logits

    def _send(self, names: Sequence[str], text: Sequence[int]) -> Tensor:
        """Give these caches the held-back token and then `text` -> (methods, 1 + tokens, vocabulary)."""
        ids, parts = [self.held_back, *text], []
        # transformers' QuantizedCache leaves a call's own tokens exact, so it says how many it may be given.
        piece = min(getattr(self.caches[name], "piece", len(ids)) for name in names)
        for start in range(0, len(ids), piece):
            part = ids[start : start + piece]
            parts.append(self._call(names, [part] * len(names), keep=len(part)))
        return torch.cat(parts, dim=1) if len(parts) > 1 else parts[0]

    def _check_unused(self) -> None:
        if self.kl:
            raise RuntimeError("these caches have already gone past the prompt")

    def _compare(self, logits: dict[str, Tensor]) -> None:
        """Set the KLs from each method's logits on the same text, (tokens, vocabulary)."""
        plain = logits[FULL]
        for name, ours in logits.items():
            kl = kl_and_loss(ours, plain, plain.argmax(-1))[0].clamp_min(0)
            self.kl[name], self.answer_kl[name] = kl[0].item(), kl.mean().item()

    @torch.no_grad()
    def logits(self, text: Sequence[int] = ()) -> Tensor:
        """Send the held-back token and then `text` -> (methods, 1 + tokens, vocabulary). Call it once."""
        self._check_unused()
        logits = self._send(list(self.caches), text)
        self._compare(dict(zip(self.caches, logits, strict=True)))
        return logits

    @torch.no_grad()
    def generate(
        self, limit: int, done: Finished, plain_tokens: Sequence[int] | None = None
    ) -> dict[str, list[int]]:
        """Each method's greedy reply. One ends at `limit` tokens, an end-of-text token, or when `done`.

        Given the `plain_tokens` of an earlier run, it keeps to them, so that all KLs are on the same text.
        """
        self._check_unused()
        ends = self.model.generation_config.eos_token_id
        ends = ends if isinstance(ends, list) else [ends]

        def finished(reply: list[int]) -> bool:
            return reply[-1] in ends or len(reply) >= limit or done(reply)

        logits = {FULL: self._write_plain(finished, plain_tokens)}
        plain, others = self.plain_tokens, list(self.caches)[1:]
        # A step overwrites nothing that is in use, so shallow copies of the layers keep the prompt's state.
        saved = {name: [copy(layer) for layer in self.caches[name].layers] for name in others}
        if others:
            logits |= zip(others, self._send(others, plain[:-1]), strict=True)
        self._compare(logits)
        replies = {FULL: plain} | {name: _until_parting(logits[name], plain) for name in others}
        parted = {name: replies[name] for name in others if not finished(replies[name])}
        for name in parted:
            self.caches[name].layers = saved[name]
        del saved, logits
        self._finish(parted, finished)
        return {name: [token for token in reply if token not in ends] for name, reply in replies.items()}

    def _write_plain(self, finished: Finished, given: Sequence[int] | None) -> Tensor:
        """Fill `plain_tokens`, and return their logits. It runs alone, so no other method can move them."""
        tokens, logits = self.plain_tokens, []
        while not tokens or not (len(tokens) == len(given) if given else finished(tokens)):
            logits.append(self._call([FULL], [tokens[-1:] or [self.held_back]])[0, 0])
            tokens.append(given[len(tokens)] if given else int(logits[-1].argmax()))
        return torch.stack(logits)

    def _finish(self, replies: dict[str, list[int]], finished: Finished) -> None:
        """Extend these replies to their ends. Their caches hold only the prompt.

        The rows of a batch must be at one position, so a method joins when the batch is as long as its reply.
        """
        waiting, active, length = list(replies), list[str](), 0
        while waiting or active:
            length += 1
            if joining := [name for name in waiting if len(replies[name]) == length]:
                self._send(joining, self.plain_tokens[: length - 1])
                waiting, active = [name for name in waiting if name not in joining], active + joining
            if active:
                logits = self._call(active, [replies[name][-1:] for name in active])
                for name, token in zip(active, logits[:, -1].argmax(-1).tolist(), strict=True):
                    replies[name].append(token)
                active = [name for name in active if not finished(replies[name])]


def _until_parting(logits: Tensor, plain: list[int]) -> list[int]:
    """A method's greedy tokens, up to and including the first that is not the plain cache's."""
    choices = logits.argmax(-1).tolist()
    parting = next((i for i, token in enumerate(plain) if choices[i] != token), len(plain))
    return choices[: parting + 1]


class Caches(Cache):
    """Several caches as one, for one forward pass. They agree on lengths and masks, so the first gives them.

    The prompt attends exactly under every method, so it is computed once and its keys and values are handed
    to each cache. After it the methods travel as one batch, in which row i attends through cache i.
    """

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
