"""The caches that the experiments compare: every name of `tq.kv.names`, and a reader's own `module:name`."""

import re
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from transformers import Cache, DynamicCache

from tq.baselines.names import BASELINES
from tq.baselines.quanto import QuantoCache
from tq.experiments.harness.own_methods import own_recipe
from tq.experiments.style import GREY, colour
from tq.kv.cache import TurboQuantCache
from tq.kv.names import EXACT as EXACT
from tq.kv.names import FULL, QUANTO, as_recipe, fitted_budget
from tq.kv.recipe import Recipe


def recipe_for(model: Any, name: str) -> Recipe:
    """The recipe that a name stands for. The model may be None unless the recipe is a fitted one."""
    return as_recipe(name, model, own_recipe)


def check_methods(names: Iterable[str]) -> None:
    """Refuse a name that `make_cache` does not know. It needs no model, so call it before loading one."""
    for name in names:
        if name not in (FULL, QUANTO) and not fitted_budget(name):
            recipe_for(None, name)


def make_cache(model: Any, name: str, seed: int = 0) -> Cache:
    """An empty cache for the model. `seed` fixes the rotations of the methods that have any."""
    if name in (FULL, QUANTO):
        return DynamicCache(config=model.config) if name == FULL else QuantoCache(model, 4)
    recipe = replace(recipe_for(model, name), seed=seed)
    # The kernels know the named quantizers and a profile's. Asking for PyTorch for the rest spares a warning.
    known = all(isinstance(x, str) or hasattr(x, "check_model") for x in (recipe.keys, recipe.values))
    return TurboQuantCache(model, recipe, "auto" if known else "torch")


def has_seed(name: str) -> bool:
    """Whether the seed can change what a method stores. A reader's own is taken to use it."""
    sides = name.partition("+")[0].split("/")
    return any(side not in (FULL, QUANTO, *BASELINES) or side == "polarquant" for side in sides)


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
