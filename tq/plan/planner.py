"""How many bytes a context takes, and the longest context that a budget holds."""

from bisect import bisect_right
from numbers import Integral, Real

import torch
from transformers import PreTrainedConfig

from tq.kv.cache import TurboQuantCache
from tq.kv.names import FULL, as_recipe
from tq.kv.recipe import Recipe
from tq.plan.costs import costs, layer_bytes
from tq.plan.outline import build, cache_contents

Storage = str | Recipe | torch.dtype
LIMIT = 2**40  # tokens


class Planner:
    """The memory of one sequence's cache between steps. A step's temporaries are not counted.

    A `storage` is a `Recipe`, a name such as `"book-3"`, `"q8_0/q4_0"` or `"snapkv"`, or a dtype for a plain
    cache. `"full"` is the model's own dtype. The tokens are taken to be one prompt, which matters only to a
    recipe that evicts. Whatever `TurboQuantCache` refuses, model or recipe, is refused here.

    Args:
        config: A causal language model's config.
        dtype: The type that the model computes in, and so the type of its weights and of exact tokens.

    Attributes:
        model: The model, on the meta device.
        layers: The layers that keep keys and values.
        recurrent_bytes: The state of recurrent layers, which neither grows nor is packed.
        parameters: How many the model has. Tied ones count once, and every expert counts.
        weight_bytes: Their size in `dtype`, even if the config is that of a quantized checkpoint.
        context_limit: The config's `max_position_embeddings`, or None if it has none.
    """

    def __init__(self, config: PreTrainedConfig, dtype: torch.dtype = torch.bfloat16) -> None:
        if not isinstance(config, PreTrainedConfig):
            raise TypeError(f"the first argument must be a transformers config, not {type(config).__name__}")
        self.model, self.dtype = build(config, dtype), dtype
        self.layers, self._states = cache_contents(self.model)
        self.recurrent_bytes = sum(state.nbytes for state in self._states)
        self.parameters = sum(parameter.numel() for parameter in self.model.parameters())
        self.weight_bytes = sum(parameter.nbytes for parameter in self.model.parameters())
        self.context_limit = getattr(config.get_text_config(decoder=True), "max_position_embeddings", None)
        if self.context_limit is not None and self.context_limit < 1:
            raise ValueError(f"max_position_embeddings must be 1 or more, not {self.context_limit}")
        self._accepted: set[Recipe] = set()

    def nbytes(self, tokens: int, storage: Storage, spare: bool = False) -> int:
        """The bytes that `tokens` take: codes, scales, exact tokens, statistics and recurrent states.

        With `spare`, add the most room that a `TurboQuantCache` reserves as it grows: about a sixteenth.
        """
        if not isinstance(tokens, Integral) or tokens < 0:
            raise ValueError(f"tokens must be a whole number, 0 or more, not {tokens!r}")
        tokens, storage, total = int(tokens), self._resolve(storage), self.recurrent_bytes
        if not tokens:
            return 0
        for layer in self.layers:
            if isinstance(storage, torch.dtype):
                total += layer.coordinates(tokens) * storage.itemsize
            elif layer.packable:
                total += layer_bytes(storage, layer, self.dtype, tokens, spare)
            else:
                total += layer.coordinates(tokens) * self.dtype.itemsize
        return total

    def bits_per_value(self, tokens: int, storage: Storage) -> float:
        """`nbytes`, in bits for each number that a plain cache would hold, as a live cache reports it."""
        nbytes = self.nbytes(tokens, storage)
        values = sum(x.coordinates(tokens) for x in self.layers) + sum(x.numel() for x in self._states)
        return 8 * nbytes / values if values else 0.0

    def longest(
        self, budget: float, storage: Storage, spare: bool = False, limit: int | None = None
    ) -> int | float:
        """The most tokens that a cache can grow to in `budget` bytes, up to `limit`.

        With no `limit` it is infinity if the cache stops growing within the budget. Whether the model was
        trained for so long a context is another question: `context_limit` answers it.
        """
        if not isinstance(budget, Real) or not budget >= 0:
            raise ValueError(f"the budget must be a number of bytes, 0 or more, not {budget!r}")
        if limit is not None and (not isinstance(limit, Integral) or limit < 0):
            raise ValueError(f"the limit must be a whole number of tokens, 0 or more, not {limit!r}")
        storage, top = self._resolve(storage), LIMIT if limit is None else min(limit, LIMIT)
        schedules = self._schedules(storage) if isinstance(storage, Recipe) else set()

        def peak(tokens: int) -> int:
            # A cache shrinks when a group of exact tokens is coded, so it may have been larger just before.
            earlier = [tokens - 1 - (tokens - residual) % group for group, residual in schedules]
            return max(self.nbytes(max(n, 0), storage, spare) for n in (tokens, *earlier))

        if peak(top) <= budget:
            return torch.inf if limit is None else top
        return bisect_right(range(top), budget, key=peak) - 1

    def _schedules(self, recipe: Recipe) -> set[tuple[int, int]]:
        """The `group` and `residual` of each method that codes several tokens together."""
        found = (cost for x in self.layers if x.packable for cost in costs(recipe, x, self.dtype))
        return {(cost.group, cost.residual) for cost in found if cost.group > 1}

    def _resolve(self, storage: Storage) -> Recipe | torch.dtype:
        if isinstance(storage, torch.dtype):
            return storage
        if storage == FULL:
            return self.dtype
        recipe = as_recipe(storage) if isinstance(storage, str) else as_recipe(storage)
        if recipe not in self._accepted:
            TurboQuantCache(self.model, recipe, "torch")  # It raises if the recipe does not suit the model.
            self._accepted.add(recipe)
        return recipe
