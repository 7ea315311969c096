"""A model with caches that are filled to any length, and the time that it takes on them.

The caches are given random keys and values, not a prompt: no kernel's work depends on what the numbers are.
A step is the model's own forward pass on one token, without the sampling that `generate` adds to all alike.
"""

from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface, DynamicCache, StaticCache
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from tq import Recipe, TurboQuantCache
from tq.experiments.harness.clock import seconds
from tq.experiments.methods import make_cache
from tq.experiments.speed import plain
from tq.experiments.speed.random_models import synthetic_profile
from tq.kv.argument import cache_argument
from tq.kv.interface import Handle, attention
from tq.kv.models import select_attention
from tq.kv.names import fitted_budget
from tq.kv.scoring import Scoring

PIECE = 8192  # So many tokens are drawn at random. A longer context repeats them.
BEYOND_SDPA = ("softcap", "s_aux", "position_bias")


def backend_of(cache: TurboQuantCache) -> str:
    """What ran its latest call, with "+torch" if any of its kernels has declined or failed its check."""
    has_fallen_back = cache.packed[0].backend.warned and "torch" not in cache.backend
    return cache.backend + "+torch" * has_fallen_back


class Bench:
    """A `name` is that of a method, or one of `plain.caches`."""

    def __init__(self, model: Any, seed: int = 0, is_random: bool = False) -> None:
        self.model, self.seed, self.is_random, self.device = model, seed, is_random, str(model.device)
        select_attention(model)
        config = model.config.get_text_config(decoder=True)
        self.layers, self.query_heads = config.num_hidden_layers, config.num_attention_heads
        self.heads = getattr(config, "num_key_value_heads", None) or self.query_heads
        self.dim = getattr(config, "head_dim", None) or config.hidden_size // self.query_heads
        self.scoring, self.visible = Scoring(self.dim**-0.5), 0  # The tokens that the running step reads.
        self._recipes: dict[str, Recipe] = {}  # The caches of one fitted recipe share its tables.
        self.backends: dict[str, str] = {}  # What ran each packed cache in its latest turn.
        both = torch.randn(2, 1, self.heads, PIECE, self.dim, generator=torch.Generator().manual_seed(seed))
        self._piece = both.to(self.device, model.dtype)

    def tokens(self, length: int) -> tuple[Tensor, ...]:
        """Keys and values, each (1, heads, length, dim)."""
        return torch.cat([self._piece[..., : length - i, :] for i in range(0, length, PIECE)], dim=3).unbind()

    def empty(self, name: str, room: int = 0) -> Any:
        """A new cache. A `StaticCache` reserves `room` tokens, rounded up as a GPU's products prefer."""
        if name in plain.caches(self.device):
            static = partial(StaticCache, max_cache_len=-(-room // 16) * 16)
            return (static if name.startswith("static") else DynamicCache)(config=self.model.config)
        if self.is_random and (budget := fitted_budget(name)):
            if name not in self._recipes:
                self._recipes[name] = replace(synthetic_profile(self.model).recipe(*budget), seed=self.seed)
            return TurboQuantCache(self.model, self._recipes[name])
        return make_cache(self.model, name, self.seed)

    def filled(self, name: str, length: int, room: int = 0, batch: int = 1) -> Any:
        """A cache that holds `length` tokens of each sequence, and that can take `room` more."""
        cache = self.empty(name, length + room)
        is_packed = isinstance(cache, TurboQuantCache)  # Copying its codes is quicker than encoding again.
        keys, values = (x.repeat(1 if is_packed else batch, 1, 1, 1) for x in self.tokens(length))
        query = keys[:, :1].expand(-1, self.query_heads, -1, -1)  # A method's `fit` may ask for queries.
        for layer in range(self.layers):
            if hasattr(step := cache.update(keys, values, layer)[0], "store"):
                step.store(query, self.scoring)
        if is_packed and batch > 1:
            cache.batch_repeat_interleave(batch)
        return cache

    def _attend(self, name: str, *arguments: Any, **options: Any) -> Any:
        """The attention function of a decode step on that cache."""
        _, query, key, value, mask = arguments
        if isinstance(key, Handle) or any(options.get(x) is not None for x in BEYOND_SDPA):
            return attention(*arguments, **options)
        if name in ("dynamic", "dynamic-no-cudnn"):
            return sdpa_attention_forward(*arguments, **options)
        if "sliced" in name:
            key, value, mask = key[:, :, : self.visible], value[:, :, : self.visible], None
        form = plain.matmul if "matmul" in name else plain.folded
        return form(query, key, value, mask, options.get("scaling")), None

    def decode(self, name: str, cache: Any, steps: int, batch: int = 1) -> float:
        """Decode so many tokens, and return the seconds that each took."""
        self.visible = int(cache.get_seq_length())
        return self._time(name, cache, partial(self._attend, name), (batch, 1), steps)

    def prefill(self, name: str, length: int, batch: int = 1) -> float:
        """The seconds for a prompt. The plain cache, "full", gets the attention that ours have.

        transformers' own would hold every score at once on a T4, as `tq.kv.sdpa` explains.
        """
        return self._time(name, self.empty(name), attention, (batch, length), 1)

    def _time(self, name: str, cache: Any, attend: Any, shape: tuple[int, int], calls: int) -> float:
        AttentionInterface.register("tq-timed", attend)
        AttentionMaskInterface.register("tq-timed", sdpa_mask)
        self.model.set_attn_implementation("tq-timed")
        ids = (torch.arange(shape[1], device=self.device) % 16).repeat(shape[0], 1)
        argument = cache_argument(self.model, cache)

        def forward() -> None:
            self.visible += 1
            self.model(ids, use_cache=True, logits_to_keep=1, **argument)

        with torch.no_grad(), plain.kernels_for(name):
            time = seconds(forward, self.device, calls)
        if isinstance(cache, TurboQuantCache):
            self.backends[name] = backend_of(cache)
        return time
