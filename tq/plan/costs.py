"""The bytes that one layer takes under a recipe: the arithmetic of `tq.kv.store`, without the tensors.

Nothing here knows a method by name. A method's cost is found by running it on a few tokens.
"""

from collections.abc import Callable
from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

from tq.kv.method import asked_for, encode, fit, schedule
from tq.kv.recipe import Recipe, make_methods
from tq.kv.scoring import Scoring
from tq.kv.store import SHORT_WINDOW
from tq.kv.window import STEP_BYTES
from tq.plan.outline import AttentionLayer

POSITION_BYTES = 8  # A layer records where each sink stands, as an int64.


class Cost(NamedTuple):
    """What a layer's keys cost, or its values, over all its heads."""

    code: int  # the bytes of one token's code, scales included
    exact: int  # the bytes of one token's exact copy
    statistics: int  # the bytes kept once for a sequence
    group: int  # these two are described in `tq.kv.method`
    residual: int
    recent: int  # the bytes of one token in the window


def layer_bytes(recipe: Recipe, layer: AttentionLayer, dtype: torch.dtype, tokens: int, spare: bool) -> int:
    """What the layer holds after a prompt of `tokens`. With `spare`, the most that its buffers can take."""
    if recipe.evict and not layer.sliding_window:
        index = asked_for(recipe.evict, layer=layer.index).get("layer", 0)
        tokens = _kept(recipe.evict, layer.heads, layer.widths[0], index, layer.depth, tokens)
    window = min(tokens, recipe.window, layer.sliding_window or tokens)
    total = recipe.sinks * POSITION_BYTES
    for cost in costs(recipe, layer, dtype):
        coded = max(tokens - cost.residual, 0) // cost.group * cost.group
        codes = max(coded - (tokens - layer.visible(tokens)), 0)
        copies = max(window, tokens - coded)  # A token that waits for its code is exact.
        if spare and layer.sliding_window:
            codes += cost.group  # Only whole groups leave, and not before the step is over.
            codes += max(32, codes // 9)  # This is the slack at which `Store.resize` shrinks a buffer.
        elif spare:
            codes += max(16, codes // 16)
        if spare and recipe.window > SHORT_WINDOW:
            copies += window // 16
        total += codes * cost.code + recipe.sinks * cost.exact + copies * cost.recent + cost.statistics
    return total


def costs(recipe: Recipe, layer: AttentionLayer, dtype: torch.dtype) -> tuple[Cost, ...]:
    """The cost of the layer's keys and that of its values. It raises whatever the methods refuse."""
    # Layers of one shape share an answer, unless a method asks which layer it is in.
    by_layer = any(callable(x) and asked_for(x, layer=0) for x in (recipe.keys, recipe.values))
    return _measure(recipe, layer.heads, layer.widths, layer.index if by_layer else 0, dtype)


@lru_cache(maxsize=1024)
def _measure(
    recipe: Recipe, heads: int, widths: tuple[int, int], index: int, dtype: torch.dtype
) -> tuple[Cost, ...]:
    generator, found = torch.Generator().manual_seed(0), []
    no_keys, no_values = (torch.empty(1, heads, 0, width, dtype=dtype) for width in widths)
    for method, width in zip(make_methods(recipe, index, no_keys, no_values), widths, strict=True):
        group, residual = schedule(method)
        positions = torch.arange(max(group, 2))
        x, query = (torch.randn(1, heads, len(positions), n, generator=generator) for n in (width, widths[0]))
        statistics = fit(method, x.to(dtype), positions, query.to(dtype))
        code = encode(method, x, positions, statistics)[:, :, 0].nbytes
        held = sum(statistic.nbytes for statistic in statistics.values())
        exact = heads * width * dtype.itemsize
        recent = heads * (width + STEP_BYTES) if recipe.window_bits else exact
        found.append(Cost(code, exact, held, group, residual, recent))
    return tuple(found)


@lru_cache(maxsize=2**16)
def _kept(evict: Callable[..., Tensor], heads: int, width: int, layer: int, layers: int, tokens: int) -> int:
    """How many of a prompt's tokens `evict` keeps, from the shape of its answer for keys with no values."""
    keys = torch.empty(1, heads, tokens, width, device="meta")
    facts = asked_for(evict, query=keys, scoring=Scoring(1.0), layer=layer, layers=layers)
    try:
        return evict(keys, **facts).shape[2]
    except RuntimeError as error:
        raise NotImplementedError(f"the tokens that evict keeps cannot be counted unseen: {error}") from error
