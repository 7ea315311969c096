"""Every KV cache that the experiments compare, by name, and what each costs in bits.

A name is one method, or one for keys and one for values, followed by any options:

    mse-3    kivi-3    mine:Mine    mse-8/mine:Mine    mse-3+sinks=4+window=32+centre+key_scale=unbiased
"""

import re
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from transformers import Cache, DynamicCache

from tq.baselines.names import BASELINES, FULL, named_recipe
from tq.baselines.names import EXACT as EXACT
from tq.baselines.quanto import QuantoCache
from tq.experiments.harness.own_methods import check_maker, import_own, is_own
from tq.experiments.profiles import fitted_recipe, is_fitted
from tq.experiments.style import GREY, colour
from tq.kv.cache import TurboQuantCache
from tq.kv.recipe import BOOK, NAMES, Recipe


def _recipe_cache(recipe: Recipe, model: Any, seed: int) -> Cache:
    # The kernels know the named quantizers and a profile's. Asking for PyTorch for the rest spares a warning.
    known = all(isinstance(x, str) or hasattr(x, "check_model") for x in (recipe.keys, recipe.values))
    return TurboQuantCache(model, replace(recipe, seed=seed), "auto" if known else "torch")


QUANTO = "quanto-4"


def is_recipe(name: str) -> bool:
    """False for the few names, such as "full", that stand for another kind of cache or need a model."""
    return not (name in (FULL, QUANTO) or is_fitted(name))


def has_seed(name: str) -> bool:
    """Whether the seed can change what a method stores. A reader's own is taken to use it."""
    sides = name.partition("+")[0].split("/")
    return any(side not in (FULL, QUANTO, *BASELINES) or side == "polarquant" for side in sides)


def parse_recipe(name: str) -> Recipe:
    """The recipe that a name stands for."""
    return named_recipe(name, _own_recipe)


def recipe_for(model: Any, name: str) -> Recipe:
    """The same, for names that may need the model's profile."""
    return fitted_recipe(model, name) if is_fitted(name) else parse_recipe(name)


def _own_recipe(name: str) -> Recipe:
    """The recipe of a reader's `module:name`. Any other name that gets here is refused."""
    if is_fitted(name):
        raise ValueError(
            f"method {name!r} is fitted to the model, so it takes no options and cannot be in a pair"
        )
    if name in (FULL, QUANTO):
        raise ValueError(f"method {name!r} is not a recipe, so it takes no options and cannot be in a pair")
    if not is_own(name):
        raise ValueError(
            f"unknown method {name!r}: choose from {', '.join([FULL, QUANTO, *BASELINES, *BOOK])}, "
            f"fitted-B, fast-B, {NAMES}; or give your own as module:name"
        )
    own = import_own(name)
    if isinstance(own, Recipe):
        return own
    check_maker(name, own)
    return Recipe(own, own)


def check_methods(names: Iterable[str]) -> None:
    """Refuse a name that `make_cache` does not know. It needs no model, so call it before loading one."""
    for name in names:
        if name not in (FULL, QUANTO) and not is_fitted(name):
            parse_recipe(name)


def make_cache(model: Any, name: str, seed: int = 0) -> Cache:
    """An empty cache for the model. `seed` fixes the rotations of the methods that have any."""
    if name == FULL:
        return DynamicCache(config=model.config)
    if name == QUANTO:
        return QuantoCache(model, 4)
    return _recipe_cache(recipe_for(model, name), model, seed)


def bits_per_value(cache: Cache) -> float:
    """All that a cache holds now, scales and exact tokens too, in bits for each number a plain one would."""
    if hasattr(cache, "bits_per_value"):
        return cache.bits_per_value
    held = [getattr(layer, name, None) for layer in cache.layers for name in ("keys", "values")]
    return next((8.0 * x.element_size() for x in held if x is not None and x.numel()), 0.0)


def method_colour(name: str) -> str:
    """A method's colour in the book's style, whatever its options. Those that have none are grey."""
    try:
        return colour("exact" if name == FULL else name.partition("+")[0])
    except KeyError:
        return GREY


def method_label(name: str, width: int = 22) -> str:
    """The name for a figure. A long one is broken into lines, before a slash, a colon or an option."""
    lines = [""]
    for part in re.split(r"(?=[+/:])", name):
        if lines[-1] and len(lines[-1] + part) > width:
            lines.append("")
        lines[-1] += part
    return "\n".join(lines)
