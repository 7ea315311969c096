"""Timing both programs in turns, after a search for llama.cpp's fastest settings with each cache."""

from collections.abc import Callable
from dataclasses import asdict, replace
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import torch

from tq.experiments.harness.clock import speed_up, spread, take_turns
from tq.experiments.harness.settings import Settings
from tq.experiments.llama_cpp.files import State
from tq.experiments.llama_cpp.programs import CACHES, PLAIN, Options, Programs
from tq.experiments.speed.model import WARM_UP, ModelBench
from tq.experiments.speed.plan import CPU, Plan

Turn = Callable[[], float]  # It returns the seconds that a token took.
SMALL = replace(CPU, decode_lengths=(256, 8000), prefill_length=512, rounds=5, steps=16)
SMOKE = replace(CPU, decode_lengths=(48,), prefill_length=64, rounds=2, steps=2)


def options_to_try(cache: str, ubatches: tuple[int, ...]) -> list[Options]:
    """torch's number of threads, and half of it. llama.cpp quantizes values only under flash attention."""
    threads = dict.fromkeys((torch.get_num_threads(), max(torch.get_num_threads() // 2, 1)))
    flash = (True, False) if cache == PLAIN else (True,)
    return [Options(*choice) for choice in product(threads, flash, ubatches)]


class BothPrograms(ModelBench):
    """`decode` and `prompt` are each one example of the experiment."""

    def __init__(self, plan: Plan, settings: Settings, model: Any, programs: Programs) -> None:
        super().__init__(replace(plan, prefill_layers=model.config.num_hidden_layers), settings, model)
        self.programs = programs

    def _race(
        self, ours: dict[str, Turn], theirs: Callable[[str, Options], float], ubatches: tuple[int, ...]
    ) -> dict[str, Any]:
        """The best settings are timed afresh, since the least of several noisy times is too low."""
        tried = {name: {x: theirs(name, x) for x in options_to_try(name, ubatches)} for name in CACHES}
        best = {name: min(times, key=times.__getitem__) for name, times in tried.items()}
        turns = {name: partial(theirs, name, options) for name, options in best.items()} | ours
        return {
            "samples": take_turns(turns, self.plan.rounds),
            "best": {name: asdict(options) for name, options in best.items()},
            "tried": [
                {"cache": name, **asdict(options), "tokens_a_second": float(f"{1 / time:.4g}")}
                for name, times in tried.items()
                for options, time in times.items()
            ],
        }

    def _state(self, cache: str, options: Options, length: int) -> Path:
        path = self.programs.folder / f"{CACHES[cache].type}-{options.flash_attention}-{length}.state"
        if not path.exists():
            self.programs.save_state(cache, options, list(range(9)), path)
            State.read(path).repeated(length).write(path)
        return path

    def decode(self, length: int) -> dict[str, Any]:
        """Neither program prefills the context: ours is random, and llama.cpp's is a few tokens repeated."""
        steps, names = self.plan.steps, (*self.plan.plain, *self.settings.methods)
        caches = {name: self._filled(name, length, WARM_UP + self.plan.rounds * steps) for name in names}
        for name, cache in caches.items():
            self._turn(name, cache, WARM_UP)

        def theirs(cache: str, options: Options) -> float:
            return self.programs.decode(cache, options, self._state(cache, options, length), length, steps)

        ours: dict[str, Turn] = {name: partial(self._turn, name, x, steps) for name, x in caches.items()}
        record = self._race(ours, theirs, (Options.ubatch,))  # One token is a batch of one in any case.
        for path in self.programs.folder.glob("*.state"):
            path.unlink()
        return record | {"backends": {name: caches[name].backend for name in self.settings.methods}}

    def prompt(self, length: int) -> dict[str, Any]:
        """A prompt attends to exact keys and values in our caches, and to quantized ones in llama.cpp's."""
        ids = torch.randint(self.model.config.vocab_size, (1, length), generator=self.generator)

        def turn(name: str) -> float:
            return self._prompt(name, ids) / length

        ours: dict[str, Turn] = {name: partial(turn, name) for name in ("dynamic", *self.settings.methods)}
        for warm_up in ours.values():
            warm_up()
        ubatches = (length // 4, length) if self.settings.sizes != "smoke" else (length,)
        return self._race(ours, partial(self.programs.prefill, length=length), ubatches)


def summarise_race(record: dict[str, Any]) -> dict[str, Any]:
    """Each cache's tokens a second, and its ratio round by round to its own program's fastest plain cache."""
    samples, caches = record["samples"], {}
    for name, times in samples.items():
        caches[name] = {
            "tokens_a_second": spread([1 / time for time in times]),
            "ratio": speed_up(samples, name, [PLAIN] if name in CACHES else CPU.plain),
        }
        if name in CACHES:
            caches[name]["options"] = record["best"][name]
        elif name in record.get("backends", ()):
            caches[name]["backend"] = record["backends"][name]
    return {"caches": caches, "tried": record["tried"]}
