"""llama.cpp's caches and our recipes on one model, one text and one CPU.

Each program's caches are measured against its own plain cache, since the two differ in more than the cache:
llama.cpp computes with float16 weights in C, and we with float32 weights in PyTorch.
"""

from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from transformers import Cache

from tq import Recipe, TurboQuantCache
from tq.baselines.ggml import Ggml, RotatedGgml
from tq.experiments.experiment import Experiment
from tq.experiments.harness.clock import spread, take_turns
from tq.experiments.harness.models import DEFAULT_MODEL
from tq.experiments.methods import FULL, recipe_for
from tq.experiments.quality import report
from tq.experiments.quality.documents import Size
from tq.experiments.quality.experiment import Quality, Scores
from tq.experiments.quality.llama_cpp import programs
from tq.experiments.quality.llama_cpp.programs import CACHES, PLAIN, PREFIX
from tq.experiments.speed import plain
from tq.experiments.speed.bench import Bench
from tq.kv.argument import cache_argument
from tq.kv.names import fitted_budget

FLOOR = 16  # llama-perplexity tells apart no logits further than this below the largest.


class Interleaved:
    """A method that sees a key's channels in the order in which llama.cpp holds a Llama's.

    transformers puts the two channels of a RoPE pair half a head apart, and llama.cpp side by side. Other
    channels then share a block of 32, and so a step.
    """

    def __init__(self, kind: type[Ggml], dim: int, seed: int) -> None:
        self.method = kind(dim, seed)

    def encode(self, x: Tensor) -> Tensor:
        return self.method.encode(x.unflatten(-1, (2, -1)).mT.flatten(-2))

    def decode(self, codes: Tensor) -> Tensor:
        return self.method.decode(codes).unflatten(-1, (-1, 2)).mT.flatten(-2)


INTERLEAVED = {
    "q4_0-interleaved": Recipe(partial(Interleaved, Ggml), Ggml),
    "q4_0-rotated-interleaved": Recipe(partial(Interleaved, RotatedGgml), partial(RotatedGgml, keys=False)),
}

# Our copies of llama.cpp's formats are there to be checked against it, and are not timed.
COPIES = (*(name.removeprefix(PREFIX) for name in CACHES if name != PLAIN), *INTERLEAVED)
# The two plain caches' losses may differ by this many nats per token. A wrong conversion costs far more.
CONVERSION_TOLERANCE = 0.02


class LlamaCpp(Quality):
    """The sizes are those of `llama-perplexity -c 2048 --chunks 4`, which scores a window's second half."""

    class Example(NamedTuple):
        document: int = 0
        method: str = ""
        seed: int = 0
        race: str = ""  # In place of the others: "decode", at which all the caches are timed,
        tokens: int = 0  # with so many tokens in the context.

    needs = "llama.cpp on PATH, 4 GB of memory, 1 GB of temporary files and a 275 MB download."
    timed, may_change = True, ("tasks", "seeds")
    methods = ("mse-4 q4_0-rotated", f"mse-4 turbo3 turbo4 book-3 book-4 {' '.join(COPIES)}")
    sizes = {"smoke": Size(1, 128, 64, block=16)} | dict.fromkeys(("small", "paper"), Size(4, 2048, 1024))
    flags, tasks = "model methods seed seeds data dtype tasks", ("quality", "speed")
    figure_makers = {"llama-cpp": report.by_method}
    table_makers = {"llama-cpp": report.table, "llama-cpp-speed": report.races_table}

    @classmethod
    def defaults(cls, scale: str) -> dict[str, Any]:
        return super().defaults(scale) | {"model": DEFAULT_MODEL, "seeds": 1 if scale == "smoke" else 3}

    def check(self) -> None:
        if self.settings.device != "cpu":
            raise ValueError("llama-cpp compares the two programs on a CPU: give --scale small")
        Experiment.check(self)  # `Quality` would refuse the names of `INTERLEAVED`.
        for name in self.settings.methods:
            if name not in (*INTERLEAVED, FULL) and not fitted_budget(name) and recipe_for(None, name).evict:
                raise ValueError(f"llama-cpp takes only recipes that keep every token, and not {name!r}")

    def cache(self, name: str, seed: int = 0) -> Cache:
        if name in INTERLEAVED:
            return TurboQuantCache(self.model, INTERLEAVED[name], "torch")
        return super().cache(name, seed)

    def seeds_of(self, name: str) -> range:
        return range(1) if name in INTERLEAVED else super().seeds_of(name)

    def plain_of(self, name: str) -> str:
        return PLAIN if name in CACHES else FULL

    def prepare(self) -> None:
        list(map(programs.find_program, programs.PROGRAMS))
        programs.check_convertible(self.model.config)
        super().prepare()
        self._folder = TemporaryDirectory(prefix="tq-llama-cpp-")  # It lasts as long as this object.
        self._gguf = Path(self._folder.name, "model.gguf")
        programs.write_gguf(self.model, self._gguf)
        self._build, self._plains = programs.build(self._gguf), dict[int, dict[str, Any]]()

    def examples(self) -> list[Any]:
        """The timed ones come last, since only they need a quiet machine."""
        theirs = [self.Example(document, name) for document in range(self.size.documents) for name in CACHES]
        lengths = (48,) if self.settings.scale == "smoke" else (256, 8000)
        by_task = {
            "quality": sorted(theirs + super().examples(), key=lambda example: example.document),
            "speed": [self.Example(race="decode", tokens=length) for length in lengths],
        }
        return [x for task in by_task if task in (self.settings.tasks or by_task) for x in by_task[task]]

    def compute(self, example: Any) -> Scores:
        if example.race:
            return {"samples": self._race(example.tokens), "build": self._build}
        ids = self.documents[example.document].ids[:-1]
        if example.document not in self._plains:
            self._plains = {example.document: {name: self._predict(ids, name) for name in (PLAIN, FULL)}}
        plains = self._plains[example.document]
        theirs, ours = (facts["perplexity"] for _, facts in plains.values())
        if abs(np.log(theirs / ours)) > CONVERSION_TOLERANCE:
            raise ValueError(
                f"llama.cpp does not compute this model as transformers does: with their plain caches, the "
                f"perplexity of one window is {theirs:.2f} and {ours:.2f}"
            )
        log_q, facts = plains.get(example.method) or self._predict(ids, example.method, example.seed)
        log_p = plains[self.plain_of(example.method)][0]
        return facts | self.by_block(**scores(log_q, log_p, ids[-len(log_q) :])) | {"build": self._build}

    def _predict(self, ids: Tensor, name: str, seed: int = 0) -> tuple[Tensor, Scores]:
        """A cache's log-probabilities for the scored tokens, with its perplexity and its size."""
        if name in CACHES:
            log_q, facts = programs.predict(self._gguf, name, ids.tolist())
            config = self.model.config
            numbers = 2 * config.num_hidden_layers * config.num_key_value_heads * config.head_dim  # a token
            return log_q, facts | {"bits": 8 * facts["bytes"] / facts["tokens"] / numbers}
        log_q = predictions(self.model, cache := self.cache(name, seed), ids)
        loss = -log_q.gather(-1, ids[-len(log_q) :, None]).double().mean()
        return log_q, self.describe(name, cache, 1 + len(ids)) | {"perplexity": float(loss.exp())}

    @torch.no_grad()
    def _race(self, length: int) -> dict[str, list[float]]:
        """Each cache's seconds a token, round by round. llama-bench times its own."""
        steps, rounds = (2, 2) if self.settings.scale == "smoke" else (16, 5)
        bench, turns = Bench(self.model, self.settings.seed), {}
        for name in (*plain.caches("cpu"), *(x for x in self.settings.methods if x not in (*COPIES, FULL))):
            turns[name] = partial(bench.decode, name, bench.filled(name, length, (1 + rounds) * steps), steps)
            turns[name]()  # A warm-up.
        theirs = {name: programs.decode(self._gguf, name, length, steps, rounds) for name in CACHES}
        return theirs | take_turns(turns, rounds)

    def summarise(self, computed: dict[Any, Scores]) -> dict[str, Any]:
        """`Quality`'s summary, each cache's tokens a second in each race, and the builds that ran."""
        scored, races = {}, {}
        for example, value in computed.items():
            if example.race:
                rates = {name: spread(1 / np.array(seconds)) for name, seconds in value["samples"].items()}
                races[f"{example.race}/{example.tokens}"] = rates
            else:
                scored[example] = value
        builds = {repr(x["build"]): x["build"] for x in computed.values() if "build" in x}
        return super().summarise(scored) | {"races": races, "builds": list(builds.values())}


@torch.no_grad()
def predictions(model: Any, cache: Any, ids: Tensor) -> Tensor:
    """As llama-perplexity does: log-probabilities, (scored tokens, vocabulary), in a window's second half.

    Our cache reads a prompt exactly, and llama.cpp's does not. So the prompt here is one token of padding,
    which nothing attends to, and the whole window comes after it. A method that keeps statistics first sees
    the window's first eighth as its prompt, and those tokens are then cropped.
    """
    padded = torch.cat([ids[:1], ids])[None]
    places = torch.arange(-1, len(ids))[None]

    def feed(start: int, stop: int, keep: int = 1) -> Tensor:
        where = {"attention_mask": places[:, :stop] >= 0, "position_ids": places[:, start:stop].clamp(min=0)}
        arguments = where | cache_argument(model, cache)
        return model(padded[:, start:stop], use_cache=True, logits_to_keep=keep, **arguments).logits[0]

    feed(0, 1)
    if isinstance(cache, TurboQuantCache) and any(hasattr(x, "fit") for x in cache.packed[0].methods):
        cache.reset()
        feed(0, 1 + len(ids) // 8)
        cache.crop(-(len(ids) // 8))
    return feed(1, 1 + len(ids), keep=len(ids) - len(ids) // 2)[:-1].float().log_softmax(-1)


def scores(log_q: Tensor, log_p: Tensor, targets: Tensor) -> dict[str, Tensor]:
    """KL(p ‖ q) and the loss under q, for each token. Both are (scored tokens, vocabulary).

    The program's saved predictions have a floor, and its KL leaves out the least likely tokens. Ours are
    treated alike.
    """
    log_q = log_q.maximum(log_q.amax(-1, keepdim=True) - FLOOR)
    kl = (log_p.exp() * (log_p - log_q)).where(log_p > -FLOOR, 0).sum(-1)
    return {"kl": kl, "loss": -log_q.gather(-1, targets[:, None])[:, 0]}
