"""How many bytes a context takes, and the longest context that a budget holds, from a model's config alone.

Configs name their sizes in dozens of ways. So the model is built on torch's meta device, which has shapes
and no memory, and given one token. What its cache then holds says what every layer stores.
"""

from bisect import bisect_right
from copy import deepcopy
from dataclasses import dataclass
from functools import lru_cache
from numbers import Integral, Real
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, Cache, PreTrainedConfig
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer, LinearAttentionCacheLayerMixin
from transformers.utils import logging

from tq.kv.method import encode, fit, schedule
from tq.kv.recipe import Recipe, as_recipe, make_methods

Storage = str | Recipe | torch.dtype
LIMIT = 2**40  # tokens
GROWING = ("keys", "values")


@dataclass(frozen=True)
class AttentionLayer:
    """What one layer keeps of each token."""

    heads: int
    widths: tuple[int, int]  # of a key and of a value
    sliding_window: int | None
    packable: bool  # not if it is recurrent too: `TurboQuantCache` leaves such a layer as it is


class Planner:
    """The memory of one sequence's cache between steps. Weights and a step's temporaries are not counted.

    Args:
        config: A causal language model's config.
        dtype: The type that the model computes in, and so the type of exact tokens.

    Attributes:
        layers: The layers that keep keys and values.
        recurrent_bytes: The state of recurrent layers, which neither grows nor is packed.
        weight_bytes: The model's parameters.
    """

    def __init__(self, config: PreTrainedConfig, dtype: torch.dtype = torch.bfloat16) -> None:
        if not isinstance(config, PreTrainedConfig):
            raise TypeError(f"the first argument must be a transformers config, not {type(config).__name__}")
        self.dtype, self.recurrent_bytes = dtype, 0
        self.layers: list[AttentionLayer] = []
        self.weight_bytes, cache = _weights_and_cache(config, dtype)
        for layer in cache.layers:
            packable = type(layer) in (DynamicLayer, DynamicSlidingWindowLayer)
            keys = getattr(layer, "keys", None)
            if isinstance(layer, LinearAttentionCacheLayerMixin):
                self.recurrent_bytes += sum(
                    _nbytes(x) for name, x in vars(layer).items() if name not in GROWING
                )
            elif not packable and isinstance(layer, DynamicLayer):
                raise NotImplementedError(f"the planner cannot count a {type(layer).__name__}")
            if keys is not None:
                widths, window = (
                    (keys.shape[3], layer.values.shape[3]),
                    getattr(layer, "sliding_window", None),
                )
                self.layers.append(AttentionLayer(keys.shape[1], widths, window, packable))

    def nbytes(self, tokens: int, storage: Storage, spare: bool = False) -> int:
        """The bytes that `tokens` take under a recipe, or as plain numbers of a dtype.

        With `spare`, add the most room that a `TurboQuantCache` reserves as it grows: about a sixteenth.
        """
        if not isinstance(tokens, Integral) or tokens < 0:
            raise ValueError(f"tokens must be a whole number, 0 or more, not {tokens!r}")
        storage = storage if isinstance(storage, torch.dtype) else as_recipe(storage)
        if not tokens:
            return 0
        return self.recurrent_bytes + sum(self._layer(x, int(tokens), storage, spare) for x in self.layers)

    def longest(self, budget: float, storage: Storage, spare: bool = False) -> int | float:
        """The most tokens that fit in `budget` bytes, or infinity if the cache stops growing within it.

        Whether the model was trained for so long a context is another question.
        """
        if not isinstance(budget, Real) or not budget >= 0:
            raise ValueError(f"the budget must be a number of bytes, 0 or more, not {budget!r}")
        tokens = bisect_right(range(LIMIT + 1), budget, key=lambda n: self.nbytes(n, storage, spare)) - 1
        return torch.inf if tokens == LIMIT else tokens

    def _layer(self, layer: AttentionLayer, tokens: int, storage: Recipe | torch.dtype, spare: bool) -> int:
        # The next query's own token completes a sliding window, so one fewer is kept.
        kept = min(tokens, layer.sliding_window - 1) if layer.sliding_window else tokens
        numbers = layer.heads * sum(layer.widths)
        if isinstance(storage, torch.dtype):
            return kept * numbers * storage.itemsize
        if not layer.packable:
            return kept * numbers * self.dtype.itemsize
        if spare and layer.sliding_window:
            kept += 1 + max(32, (kept + 1) // 9)  # the slack at which `Store.resize` shrinks a buffer
        elif spare:
            kept += max(16, kept // 16)
        exact = storage.sinks + min(tokens, storage.window, layer.sliding_window or tokens)
        if spare and storage.window >= 64:
            exact += min(tokens, storage.window) // 16
        total = exact * numbers * self.dtype.itemsize + 8 * storage.sinks  # and the sinks' positions
        row, statistics = _method_bytes(storage, layer, self.dtype)
        return total + kept * row + statistics


@lru_cache(maxsize=256)
def _method_bytes(recipe: Recipe, layer: AttentionLayer, dtype: torch.dtype) -> tuple[int, int]:
    """The bytes of one token's codes and of a sequence's statistics, found by encoding two tokens."""
    generator, positions = torch.Generator().manual_seed(0), torch.arange(2)
    keys, values = (
        torch.randn(1, layer.heads, 2, width, generator=generator).to(dtype) for width in layer.widths
    )
    row = held = 0
    for method, x in zip(make_methods(recipe, 0, keys, values), (keys, values), strict=True):
        if recipe.evict or schedule(method) != (1, 0):
            raise NotImplementedError(
                "the planner cannot count a recipe that drops tokens or codes them late"
            )
        statistics = fit(method, x, positions)
        row += encode(method, x.float(), positions, statistics)[:, :, 0].nbytes
        held += sum(statistic.nbytes for statistic in statistics.values())
    return row, held


def _weights_and_cache(config: PreTrainedConfig, dtype: torch.dtype) -> tuple[int, Cache]:
    """The bytes of the model's parameters, and its cache after one token."""
    config = deepcopy(config)
    config.get_text_config(decoder=True).pad_token_id = None  # or GPT-2 looks for it among the tokens
    with torch.device("meta"), torch.no_grad():
        # Experts are otherwise chosen by looking at values, and meta tensors have none.
        options = {"dtype": dtype, "attn_implementation": "eager", "experts_implementation": "batched_mm"}
        model = AutoModelForCausalLM.from_config(config, **options).eval()
        verbosity = logging.get_verbosity()
        logging.set_verbosity_error()  # its advice on faster kernels is idle when nothing is computed
        try:
            output = model(torch.zeros(1, 1, dtype=torch.long), use_cache=True)
        except (RuntimeError, NotImplementedError) as error:
            raise NotImplementedError(
                f"{type(model).__name__} cannot run without weights: {error}"
            ) from error
        finally:
            logging.set_verbosity(verbosity)
    caches = [x for x in output.values() if isinstance(x, Cache) and hasattr(x, "layers")]
    if not caches:
        raise NotImplementedError(f"{type(model).__name__} returns no decoder-only cache to count")
    return sum(parameter.nbytes for parameter in model.parameters()), caches[0]


def _nbytes(states: Any) -> int:
    held = states.values() if isinstance(states, dict) else [states]
    return sum(x.nbytes for x in held if isinstance(x, Tensor))
