"""A whole model: decoding, prefill, peak memory, and where a step's time goes.

To reach a long context the caches are given random keys and values, not a prompt. Each step is the model's
own forward pass on one token, without the sampling that `generate` adds to every cache alike.
"""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor
from transformers import (
    AttentionInterface,
    AttentionMaskInterface,
    AutoModelForCausalLM,
    DynamicCache,
    LlamaConfig,
    QuantizedCache,
    StaticCache,
)
from transformers.masking_utils import sdpa_mask

from tq.experiments.harness.clock import now, seconds, take_turns
from tq.experiments.harness.models import cache_argument
from tq.experiments.harness.settings import Settings
from tq.experiments.methods import recipe_for
from tq.experiments.speed.layer import folded_sdpa
from tq.experiments.speed.memory import peak_above, settle
from tq.experiments.speed.plan import TRIAL_LENGTH, Plan, layers_that_fit
from tq.kv.cache import Step, TurboQuantCache
from tq.kv.interface import NAME, attention
from tq.kv.models import select_attention
from tq.kv.scoring import Scoring
from tq.kv.store import Store

FOLDED, TIMED = "tq-folded", "tq-timed"
PACKAGES = {"hqq": "hqq", "quanto": "optimum.quanto"}
WARM_UP = 2  # So many steps come before any that is timed.


class _Enough(Exception):
    """Ends a forward pass early."""


def folded_attention(module: Any, query: Tensor, key: Any, value: Any, mask: Any, **options: Any) -> Any:
    """SDPA in its fastest form for one token on a CPU. transformers folds the heads only under a mask."""
    is_plain = all(options.get(name) is None for name in ("softcap", "s_aux", "position_bias"))
    if query.shape[2] > 1 or not isinstance(key, Tensor) or not is_plain:
        return attention(module, query, key, value, mask, **options)
    return folded_sdpa(query, key, value, attn_mask=mask, scale=options.get("scaling")), None


def _register(name: str, function: Callable[..., Any]) -> None:
    AttentionInterface.register(name, function)
    AttentionMaskInterface.register(name, sdpa_mask)


def installed(backend: str) -> bool:
    """Whether the package behind this backend of `QuantizedCache` is there."""
    module = PACKAGES[backend]
    return find_spec(module.partition(".")[0]) is not None and find_spec(module) is not None


def random_llama(shape: dict[str, Any], device: str, dtype: torch.dtype) -> Any:
    """A model that needs no download. A GPU gets as many of its layers as fit in half its free memory."""
    config = LlamaConfig(**shape)
    if device.startswith("cuda"):
        config.num_hidden_layers = layers_that_fit(shape, torch.cuda.mem_get_info(device)[0], dtype.itemsize)
    with torch.device(device):
        return AutoModelForCausalLM.from_config(config, dtype=dtype).eval().requires_grad_(False)


def _content_bytes(store: Store) -> int:
    """The codes in use, and the tokens that still wait for theirs."""
    coded = sum(part[:, :, : store.coded - store.origin].nbytes for part in store.codes)
    return coded + store.waits * store.recent[:, :, store.coded - store.recent_start :].nbytes


class ModelBench:
    """Each public method that returns a record is one example of the experiment."""

    def __init__(self, plan: Plan, settings: Settings, model: Any) -> None:
        self.plan, self.settings, self.device, self.model = plan, settings, settings.device, model
        config = model.config.get_text_config(decoder=True)
        self.layers, self.query_heads = config.num_hidden_layers, config.num_attention_heads
        self.heads = getattr(config, "num_key_value_heads", None) or self.query_heads
        self.dim = getattr(config, "head_dim", None) or config.hidden_size // self.query_heads
        self.generator = torch.Generator().manual_seed(settings.seed)
        self.token = torch.ones(1, 1, dtype=torch.int64, device=self.device)
        _register(FOLDED, folded_attention)
        select_attention(model)

    def try_method(self, name: str) -> None:
        """Take one step on a short context."""
        self._turn(name, self._filled(name, TRIAL_LENGTH, 1), 1)

    def describe(self) -> dict[str, Any]:
        """What a reader needs to count a step's bytes."""
        shape = {"layers": self.layers, "query_heads": self.query_heads, "heads": self.heads, "dim": self.dim}
        return shape | {"weight_bytes": sum(p.nbytes for p in self.model.parameters())}

    def _empty(self, name: str, room: int) -> Any:
        config = self.model.config
        if name in self.settings.methods:
            return TurboQuantCache(self.model, replace(recipe_for(self.model, name), seed=self.settings.seed))
        if name.startswith("dynamic"):
            return DynamicCache(config=config)
        if name.startswith("static"):
            return StaticCache(config=config, max_cache_len=room)
        return QuantizedCache(name, config, nbits=4)

    def _add_random_tokens(self, cache: Any, tokens: int) -> None:
        both = torch.randn(2, 1, self.heads, tokens, self.dim, generator=self.generator)
        keys, values = both.to(self.device, self.model.dtype)
        query = keys[:, :1].expand(-1, self.query_heads, -1, -1)  # A method's `fit` may ask for queries.
        for layer in range(self.layers):
            if isinstance(step := cache.update(keys, values, layer)[0], Step):
                step.store(query, Scoring(self.dim**-0.5))

    def _filled(self, name: str, length: int, steps: int) -> Any:
        cache = self._empty(name, length + steps)
        self._add_random_tokens(cache, length)
        return cache

    def _select(self, name: str) -> None:
        folded = name.endswith("-folded") or name in PACKAGES
        self.model.set_attn_implementation(FOLDED if folded else "sdpa" if name == "dynamic" else NAME)

    def _forward(self, cache: Any, ids: Tensor) -> None:
        self.model(ids, use_cache=True, logits_to_keep=1, **cache_argument(self.model, cache))

    def _turn(self, name: str, cache: Any, steps: int) -> float:
        self._select(name)
        return seconds(partial(self._forward, cache, self.token), self.device, steps)

    def decode(self, length: int) -> dict[str, Any]:
        """Seconds a token. Too few steps for `QuantizedCache` to quantize anew, which flatters it."""
        plan = self.plan
        wanted = plan.quantized if length in (plan.decode_lengths[0], plan.decode_lengths[-1]) else ()
        names = (*self.settings.methods, *plan.plain, *filter(installed, wanted))
        caches = {name: self._filled(name, length, WARM_UP + plan.rounds * plan.steps) for name in names}
        for name, cache in caches.items():
            self._turn(name, cache, WARM_UP)
        turns = {name: partial(self._turn, name, cache, plan.steps) for name, cache in caches.items()}
        return {
            "samples": take_turns(turns, plan.rounds),
            "backends": {name: caches[name].backend for name in self.settings.methods},
            "not_run": {name: "not installed" for name in wanted if name not in names},
        }

    def _prompt(self, name: str, ids: Tensor) -> float:
        cache = self._empty(name, 0)
        update = cache.update

        def until_enough(keys: Tensor, values: Tensor, layer: int, *args: Any, **options: Any) -> Any:
            if layer >= self.plan.prefill_layers:
                raise _Enough
            return update(keys, values, layer, *args, **options)

        cache.update = until_enough
        self._select(name)
        start = now(self.device)
        with suppress(_Enough):
            self._forward(cache, ids)
        return now(self.device) - start

    def prefill(self, number: int) -> dict[str, float]:
        """One round: seconds for a prompt, with each cache."""
        ids = torch.randint(64, (1, self.plan.prefill_length), generator=self.generator).to(self.device)
        names = ["dynamic", *self.settings.methods]
        for name in names:
            self._prompt(name, ids if ids.is_cuda else ids[:, :64])
        first = number % len(names)
        return {name: self._prompt(name, ids) for name in names[first:] + names[:first]}

    def memory(self, name: str) -> dict[str, Any]:
        """The peak while decoding, above the model alone. A packed cache's buffers grow meanwhile."""
        length, steps = self.plan.decode_lengths[-1], 4
        self._turn(name, self._filled(name, 8, steps), steps)  # Tables and compiled code are not counted.
        level, packed = settle(self.device), name in self.settings.methods
        cache = self._filled(name, length * 16 // 17 if packed else length, steps)
        if packed and (store := cache.packed[-1].history.keys).codes:
            # Fill the spare capacity to its last row, so that the buffers have to grow during these steps.
            room = store.origin + store.codes[0].shape[2] - cache.get_seq_length() - 1
            if room > 0:
                self._add_random_tokens(cache, room)
        settle(self.device)
        self._turn(name, cache, steps)
        peak, tokens = peak_above(level, self.device), int(cache.get_seq_length())
        if packed:
            histories = [layer.history for layer in cache.packed]
            content = sum(_content_bytes(store) for x in histories for store in (x.keys, x.values))
        else:
            content = self.layers * self.heads * tokens * 2 * self.dim * self.model.dtype.itemsize
        return {"tokens": tokens, "peak_bytes": peak, "content_bytes": content}

    def parts(self, length: int) -> dict[str, dict[str, list[float]]]:
        """Seconds a token spent storing, attending and on all else. Stopping a GPU to look slows it."""
        spent, plan = {"storing": 0.0, "attention": 0.0}, self.plan

        def timed(part: str, function: Callable[..., Any], *args: Any, **options: Any) -> Any:
            start = now(self.device)
            result = function(*args, **options)
            spent[part] += now(self.device) - start
            return result

        names, rounds = (*self.settings.methods, *plan.plain[-2:]), min(plan.rounds, 5)
        caches = {name: self._filled(name, length, (rounds + 1) * plan.steps) for name in names}
        for cache in caches.values():
            cache.update = partial(timed, "storing", cache.update)
        found: dict[str, Any] = {name: {"storing": [], "attention": [], "rest": []} for name in names}
        for number in range(rounds + 1):
            for name, cache in caches.items():
                function = folded_attention if name.endswith("-folded") else attention
                _register(TIMED, partial(timed, "attention", function))
                self.model.set_attn_implementation(TIMED)
                spent.update(storing=0.0, attention=0.0)
                whole = plan.steps * seconds(
                    partial(self._forward, cache, self.token), self.device, plan.steps
                )
                if number:  # The first round only warms up.
                    for part, time in (spent | {"rest": whole - sum(spent.values())}).items():
                        found[name][part].append(time / plan.steps)
        return found
