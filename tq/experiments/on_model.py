"""What the experiments on a language model share: loading it, and trying every method on a few tokens."""

from collections.abc import Callable, Iterable
from functools import cached_property
from typing import Any

import torch
from transformers import Cache

from tq.experiments.experiment import Experiment
from tq.experiments.harness.cards import Card
from tq.experiments.harness.models import load_model
from tq.experiments.harness.own_methods import naming_failures
from tq.experiments.methods import bits_per_value, check_methods
from tq.kv.argument import cache_argument
from tq.kv.models import select_attention
from tq.numerics import check_finite

# A prompt, several tokens in one call, and a decode step. KIVI encodes nothing until it has 128 tokens.
CALLS = (136, 3, 1)


class OnModel(Experiment):
    """An experiment whose `--methods` are caches for `--model`."""

    @classmethod
    def on_card(cls, card: Card) -> dict[str, Any]:
        return {"model": card.model}

    def check(self) -> None:
        super().check()
        check_methods(self.settings.methods)

    @cached_property
    def loaded(self) -> tuple[Any, Any]:
        """The model and its tokenizer."""
        return load_model(self.settings.model, self.settings.device, self.settings.torch_dtype)

    @property
    def model(self) -> Any:
        return self.loaded[0]


@torch.no_grad()
def try_methods(model: Any, methods: Iterable[str], make: Callable[[str], Cache]) -> None:
    """Run the cache that `make` gives for each, so that one that cannot work stops the run at once.

    This also gives the model the attention that all methods use. The plain cache would otherwise have
    the model's default until the first method was made, and its results would depend on that order.
    """
    config = model.config.get_text_config()
    select_attention(model)
    tokens = min(sum(CALLS), getattr(config, "max_position_embeddings", None) or sum(CALLS))
    ids = torch.arange(tokens, device=model.device)[None] % config.vocab_size
    for name in methods:
        with naming_failures(name, f"run on {type(model).__name__}"):
            cache = make(name)
            for part in ids.split([tokens - sum(CALLS[1:]), *CALLS[1:]], dim=1):
                logits = model(part, use_cache=True, logits_to_keep=1, **cache_argument(model, cache)).logits
                check_finite(logits, "the logits")
            bits_per_value(cache)
