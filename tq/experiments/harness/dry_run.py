"""Trying every method on a few tokens, so that one that cannot work stops a run before it has begun."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from transformers import Cache

from tq.experiments.harness.models import cache_argument
from tq.experiments.harness.own_methods import naming_failures
from tq.experiments.methods import bits_per_value
from tq.kv.models import select_attention
from tq.numerics import check_finite

# A prompt, several tokens in one call, and a decode step. KIVI encodes nothing until it has 128 tokens.
CALLS = (136, 3, 1)


@torch.no_grad()
def prepare_model(model: Any, methods: Iterable[str], make: Callable[[str], Cache]) -> None:
    """Give the model the attention that all methods use, and run the cache that `make` gives for each.

    The plain cache then has that attention too. Otherwise it would have the model's default until the first
    method was made, and its results would depend on the order of the examples.
    """
    select_attention(model)
    config = model.config.get_text_config()
    tokens = min(sum(CALLS), getattr(config, "max_position_embeddings", None) or sum(CALLS))
    ids = torch.arange(tokens, device=model.device)[None] % config.vocab_size
    for name in methods:
        with naming_failures(name, f"run on {type(model).__name__}"):
            cache = make(name)
            for part in ids.split([tokens - sum(CALLS[1:]), *CALLS[1:]], dim=1):
                logits = model(part, use_cache=True, logits_to_keep=1, **cache_argument(model, cache)).logits
                check_finite(logits, "the logits")
            bits_per_value(cache)
