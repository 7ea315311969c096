"""The profile behind `fitted-B` and `fast-B`: measured at first use, and kept in the cache folder."""

import hashlib
import math
import sys
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import torch
from filelock import FileLock
from transformers import AutoTokenizer

from tq.files import cache_folder
from tq.kv.identity import name_of
from tq.kv.recipe import Recipe
from tq.profile import measure
from tq.profile.profile import CONTEXT, FORMAT, Profile

BY_HAND = "Call tq.fit(model, tokenizer) yourself, and give the cache that profile's recipe"
# The caches of one recipe share its tables. They are freed with the model.
_RECIPES: WeakKeyDictionary[Any, tuple[Path, Callable[[float, bool], Recipe]]] = WeakKeyDictionary()


def stored_recipe(model: Any, bits: float, fast: bool) -> Recipe:
    """`Profile.recipe` of this model's profile, which is measured first if the cache folder lacks it."""
    path = profile_path(model)
    if model not in _RECIPES or _RECIPES[model][0] != path:
        if not path.exists():
            _measure(model, path)
        try:
            _RECIPES[model] = path, cache(Profile.load(path).recipe)
        except ValueError as error:
            raise ValueError(f"{error}. Delete the file, and the model is measured again") from None
    return _RECIPES[model][1](bits, fast)


def profile_path(model: Any) -> Path:
    """Where the model's profile belongs. Other weights, another dtype or another config give another path.

    It reads every weight once, as a decode step does. Hashing them all would take a hundred times as long,
    so each run of up to 4,096 is first summed as integers, which every device does alike.
    """
    config = {k: x for k, x in model.config.to_dict().items() if k not in ("_name_or_path", "dtype")}
    config.pop("transformers_version", None)
    # A PEFT layer holds all its adapters' weights, whichever are switched on.
    switches = ("active_adapters", "disable_adapters", "scaling")
    tuned = [x for x in model.modules() if hasattr(x, "adapter_layer_names")]
    adapters = [[getattr(layer, name, None) for name in switches] for layer in tuned]
    digest = hashlib.sha256(
        repr([FORMAT, measure.calibration_texts(), sorted(config.items()), adapters]).encode()
    )
    for name, x in model.state_dict().items():
        if x.is_meta or hasattr(x, "__tensor_flatten__"):
            raise ValueError(
                f"a profile is found by the model's weights, and {name} is offloaded or packed. {BY_HAND}"
            )
        integer = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[x.element_size()]
        runs = x.flatten().view(integer).view(-1, math.gcd(x.numel(), 4096))
        # A sum misses a change of order, or of an even number of signs. A sample of the weights sees those.
        summary = torch.cat([runs.sum(1, dtype=integer), runs.flatten()[:: x.numel() // 4096 | 1]])
        digest.update(f"{x.dtype}{x.shape}".encode() + summary.cpu().numpy().tobytes())
    stem = f"{name_of(model).rpartition('/')[2]}-{digest.hexdigest()[:16]}"
    return cache_folder() / "profiles" / f"{stem}.safetensors"


def _measure(model: Any, path: Path) -> None:
    try:
        tokenizer = AutoTokenizer.from_pretrained(model.name_or_path, trust_remote_code=False)
    except (OSError, ValueError) as error:
        raise ValueError(
            f"no tokenizer comes with {name_of(model)}, to measure it with. {BY_HAND}"
        ) from error
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        lock = FileLock(path.with_suffix(".lock")).acquire()  # One process measures, and any others wait.
    except OSError as error:
        raise OSError(
            f"cannot keep a profile ({error}): set TQ_CACHE to a folder that can be written"
        ) from None
    with lock:
        if not path.exists():
            print(f"tq is measuring a profile of {name_of(model)}, which takes minutes.", file=sys.stderr)
            print(f"It does so once, and keeps it in {path}", file=sys.stderr)
            length = CONTEXT if model.num_parameters() < 2e8 else CONTEXT // 2  # This halves the memory.
            measure.fit(model, tokenizer, length=length).save(path)
