"""llama.cpp's caches and our recipes on one model, one text and one CPU.

Each program's caches are measured against its own plain cache, since the two differ in more than the cache:
llama.cpp computes with float16 weights in C, and we with float32 weights in PyTorch.
"""

from dataclasses import replace
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch
from matplotlib.figure import Figure
from torch import Tensor
from transformers import Cache

from tq.experiments.harness.cards import Card
from tq.experiments.harness.encoders import quiet_fallback
from tq.experiments.harness.models import DEFAULT_MODEL
from tq.experiments.harness.reads import compressed_tokens
from tq.experiments.harness.settings import Settings
from tq.experiments.harness.statistics import seeded_interval
from tq.experiments.harness.table import Table
from tq.experiments.llama_cpp import report, timing
from tq.experiments.llama_cpp.convert import check_convertible, write_gguf
from tq.experiments.llama_cpp.files import read_predictions
from tq.experiments.llama_cpp.programs import (
    CACHES,
    PLAIN,
    PREFIX,
    PROGRAMS,
    Options,
    Programs,
    find_program,
    parse_perplexity,
)
from tq.experiments.llama_cpp.scoring import INTERLEAVED, predictions, scores
from tq.experiments.methods import EXACT, FULL, bits_per_value, recipe_for
from tq.experiments.quality.experiment import Protocol, Quality
from tq.kv.cache import TurboQuantCache

TASKS = ("quality", "speed")
# Our copies of llama.cpp's formats are there to be checked against it, and are not timed.
COPIES = (*(name.removeprefix(PREFIX) for name in CACHES if name != PLAIN), *INTERLEAVED)
METHODS = ("mse-4", "turbo3", "turbo4", "book-3", "book-4", *COPIES)
# The two plain caches' losses may differ by this many nats per token. A wrong conversion costs far more.
CONVERSION_TOLERANCE = 0.02


class LlamaCpp(Quality):
    """An example is one window under one cache and seed, or one race: `decode/8000`, `prefill/512`."""

    timed = True
    may_change = ("tasks", "seeds")

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        if settings.device != "cpu":
            raise ValueError("llama-cpp compares the two programs on a CPU: give --scale small")
        self.tasks = settings.tasks or TASKS
        if unknown := [task for task in self.tasks if task not in TASKS]:
            raise ValueError(f"llama-cpp has no task {unknown[0]!r}: choose from {', '.join(TASKS)}")
        self.plan = timing.SMOKE if settings.sizes == "smoke" else timing.SMALL
        self._latest_plain: dict[str, tuple[int, Tensor, dict[str, Any]]] = {}

    @staticmethod
    def defaults(scale: str) -> dict[str, Any]:
        methods, seeds = (("mse-4", "q4_0-rotated"), 1) if scale == "smoke" else (METHODS, 3)
        model = {"model": DEFAULT_MODEL, "dtype": None}
        return {**model, "methods": methods, "data": None, "seed": 0, "seeds": seeds, "tasks": None}

    @staticmethod
    def on_card(card: Card) -> dict[str, Any]:
        return {}

    def needs(self) -> str:
        return "llama.cpp on PATH, 4 GB of memory, 1 GB of temporary files and a 275 MB download."

    def check(self, name: str) -> None:
        if name not in INTERLEAVED and recipe_for(None, name).evict:
            raise ValueError(f"llama-cpp takes only recipes that keep every token, and not {name!r}")

    def cache(self, name: str) -> Cache:
        if name in INTERLEAVED:
            return TurboQuantCache(self.model, INTERLEAVED[name], "torch")
        return super().cache(name)

    @property
    def protocol(self) -> Protocol:
        """That of `llama-perplexity -c 2048 --chunks 4`. `prompt` is the half that is not scored."""
        return Protocol(1, 128, 64, block=16) if self.settings.sizes == "smoke" else Protocol(4, 2048, 1024)

    @cached_property
    def programs(self) -> Programs:
        """llama.cpp on the converted model, whose folder lasts as long as this object."""
        self._folder = TemporaryDirectory(prefix="tq-llama-cpp-")
        write_gguf(self.model, path := Path(self._folder.name, "model.gguf"))
        return Programs(path)

    @cached_property
    def build(self) -> dict[str, Any]:
        return self.programs.build()

    def prepare(self) -> None:
        for name in PROGRAMS:
            find_program(name)
        check_convertible(self.model.config)
        super().prepare()

    def _examples_of(self, name: str) -> list[list[str]]:
        by_seed = super()._examples_of(name)
        return by_seed[:1] if name in CACHES or name in INTERLEAVED else by_seed

    def examples(self) -> list[str]:
        """The timed ones come last, since only they need a quiet machine."""
        rows = [row for name in (*CACHES, *self.methods) for row in self._examples_of(name)]
        by_task = {
            "quality": [row[window] for window in range(self.protocol.windows) for row in rows],
            "speed": [
                *(f"decode/{n}" for n in self.plan.decode_lengths),
                f"prefill/{self.plan.prefill_length}",
            ],
        }
        return [example for task in TASKS if task in self.tasks for example in by_task[task]]

    def compute(self, example: str) -> dict[str, Any]:
        kind, _, length = example.partition("/")
        if kind in ("decode", "prefill"):
            self._latest_plain.clear()
            timed = tuple(name for name in self.settings.methods if name not in (*COPIES, FULL))
            bench = timing.BothPrograms(
                self.plan, replace(self.settings, methods=timed), self.model, self.programs
            )
            with torch.no_grad(), quiet_fallback():
                return (bench.decode if kind == "decode" else bench.prompt)(int(length)) | {
                    "build": self.build
                }
        number, _, rest = example.partition(" ")
        name, _, step = rest.partition(" +")
        window, self.seed = int(number), self.settings.seed + int(step or 0)
        plain = PLAIN if name in CACHES else FULL
        log_p, facts = self._plain_predictions(window, plain)
        log_q, facts = (log_p, facts) if name == plain else self._predict(window, name)
        if name == FULL:
            self._check_conversion(window)
        return facts | scores(log_q, log_p, self._targets(window), self.protocol.block)

    def _targets(self, window: int) -> Tensor:
        return self.windows[window, self.protocol.prompt + 1 : -1]

    def _plain_predictions(self, window: int, name: str) -> tuple[Tensor, dict[str, Any]]:
        if self._latest_plain.get(name, (None,))[0] != window:
            self._latest_plain[name] = (window, *self._predict(window, name))
        return self._latest_plain[name][1:]

    def _check_conversion(self, window: int) -> None:
        theirs, ours = (self._plain_predictions(window, name)[1]["perplexity"] for name in (PLAIN, FULL))
        if abs(np.log(theirs / ours)) > CONVERSION_TOLERANCE:
            raise ValueError(
                f"llama.cpp does not compute this model as transformers does: with their plain caches, the "
                f"perplexity of one window is {theirs:.2f} and {ours:.2f}"
            )

    def _predict(self, window: int, name: str) -> tuple[Tensor, dict[str, Any]]:
        """A cache's log-probabilities for the scored tokens, with its perplexity and its size."""
        ids, config = self.windows[window, :-1], self.model.config
        numbers = 2 * config.num_hidden_layers * config.num_key_value_heads * config.head_dim  # a token
        if name in CACHES:
            path, options = self.programs.folder / "predictions", Options(torch.get_num_threads())
            log = self.programs.perplexity(name, options, ids.tolist(), "--kl-divergence-base", path)
            facts, (read, log_q) = parse_perplexity(log), read_predictions(path)
            if read != ids.tolist():
                raise ValueError("llama.cpp read other tokens than it was given")
            return log_q, facts | {
                "bits": 8 * facts["bytes"] / facts["tokens"] / numbers,
                "build": self.build,
            }
        log_q = predictions(self.model, cache := self.cache(name), ids)
        if name not in (FULL, EXACT) and not compressed_tokens(cache, len(ids)):
            raise ValueError(f"{name} kept the whole text exactly: no codes were scored")
        loss = -log_q.gather(-1, self._targets(window)[:, None]).double().mean()
        bits, tokens = bits_per_value(cache), cache.get_seq_length()
        held = getattr(cache, "nbytes", round(bits / 8 * tokens * numbers))
        return log_q, {"perplexity": float(loss.exp()), "bytes": held, "tokens": tokens, "bits": bits}

    def summarise(self, computed: dict[str, Any]) -> dict[str, Any]:
        """Each task that was run, with the builds of llama.cpp that ran it. There is normally one."""

        def builds(records: Any) -> list[dict[str, Any]]:
            return list({repr(x["build"]): x["build"] for x in records if "build" in x}.values())

        summary: dict[str, Any] = {"weights": {"llama.cpp": "float16", "tq": self.settings.dtype}}
        races = {example: record for example, record in computed.items() if "samples" in record}
        if "quality" in self.tasks:
            summary["quality"] = {
                "builds": builds(x for example, x in computed.items() if example not in races),
                "protocol": {"windows": self.protocol.windows, "length": self.protocol.length},
                "caches": {name: self._quality(computed, name) for name in (*CACHES, *self.methods)},
            }
        if "speed" in self.tasks:
            by_race = {example: timing.summarise_race(record) for example, record in races.items()}
            summary["speed"] = {"builds": builds(races.values()), "races": by_race}
        return summary

    def _quality(self, computed: dict[str, Any], name: str) -> dict[str, Any]:
        kl, loss = (self.gathered(computed, name, key) for key in ("kl", "loss"))
        rise = loss - self.gathered(computed, PLAIN if name in CACHES else FULL, "loss")
        change: dict[str, Any] = dict(seeded_interval(rise.reshape(len(rise), -1)))
        first = computed[self._examples_of(name)[0][0]]
        return {key: first[key] for key in ("bits", "bytes", "tokens", "rotated") if key in first} | {
            "kl": seeded_interval(kl.reshape(len(kl), -1)),
            "kl_by_seed": kl.mean((1, 2)),
            "kl_blocks": kl.mean(0).round(8),
            "perplexity": np.exp(np.log(self.gathered(computed, name, "perplexity")).mean()),
            "perplexity_change": {key: np.expm1(value) for key, value in change.items()},
        }

    @staticmethod
    def figures(result: dict[str, Any]) -> dict[str, Figure]:
        return report.figures(result)

    @staticmethod
    def tables(result: dict[str, Any]) -> dict[str, Table]:
        return report.tables(result)
