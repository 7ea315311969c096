"""What a cache costs in quality: KL from the plain cache and perplexity, against bits with all counted.

A text is cut into windows. Each opens with a prompt, which every method attends to exactly, and the tokens
after it are scored. An ablation is a subclass that overrides `check` and `cache`, and perhaps `protocol`.
"""

from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from matplotlib.figure import Figure
from torch import Tensor
from transformers import Cache

from tq.experiments import paper
from tq.experiments.data.files import locate, read_text
from tq.experiments.data.sample import sample_text
from tq.experiments.experiment import Experiment
from tq.experiments.harness.cards import Card
from tq.experiments.harness.memory import check_fit, footprint
from tq.experiments.harness.models import DEFAULT_MODEL, load_model
from tq.experiments.harness.reads import compressed_tokens
from tq.experiments.harness.scoring import kl_and_loss, logits_after_prompt
from tq.experiments.harness.settings import Settings
from tq.experiments.harness.statistics import seeded_interval
from tq.experiments.harness.table import Table
from tq.experiments.methods import EXACT, FULL, bits_per_value, check_methods, has_seed, make_cache
from tq.experiments.on_model import try_methods
from tq.experiments.quality import report

METHODS = (
    *("mse-2", "mse-3", "mse-4", "mse-5", "prod-3", "prod-4", "paper-2.5", "paper-3.5", "turbo3", "turbo4"),
    *("kivi-2", "kivi-4", "q4_0", "q8_0", "fp8", "book-2", "book-3", "book-4"),
)


@dataclass(frozen=True)
class Protocol:
    """`windows` of `length` tokens, `stride` apart. Scores after the `prompt` are averaged by `block`."""

    windows: int
    length: int
    prompt: int = 256
    block: int = 128  # The bootstrap resamples blocks, since neighbouring tokens are not independent.
    stride: int = 2048


class Quality(Experiment):
    """A method is any name that `make_cache` knows. The plain cache is always run.

    In 16 bits the lossless cache is run too. Its KL is all rounding, and is the floor under the others'.
    An example is one window under one method and one seed.
    """

    may_change = ("methods", "seeds")

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        floor = () if settings.dtype == "float32" else (EXACT,)
        self.methods = list(dict.fromkeys((FULL, *settings.methods, *floor)))
        for name in self.methods[1:]:
            self.check(name)
        self.seed = settings.seed  # It is that of the example in hand.
        self._plain: dict[int, Tensor] = {}

    @staticmethod
    def defaults(scale: str) -> dict[str, Any]:
        model = paper.MODEL if scale == "paper" else DEFAULT_MODEL
        methods = ("mse-3", "mse-4") if scale == "smoke" else METHODS
        automatic = dict.fromkeys(("device", "dtype"))
        return {"model": model, "methods": methods, "data": None, "seed": 0, "seeds": None, **automatic}

    @staticmethod
    def on_card(card: Card) -> dict[str, Any]:
        return {"model": card.model}

    def needs(self) -> str:
        return "A 24 GB GPU. Downloads 16 GB of weights, and WikiText-2 unless --data has 131,073 tokens."

    def check(self, name: str) -> None:
        """Refuse a method that `cache` cannot make, before any model is loaded."""
        check_methods([name])

    def cache(self, name: str) -> Cache:
        """An empty cache for a method."""
        return make_cache(self.model, name, self.seed)

    @property
    def protocol(self) -> Protocol:
        """Other models score the first half of the default model's first two windows, to save time."""
        if self.settings.sizes == "smoke":
            return Protocol(1, 192, prompt=128, block=16)
        if self.settings.sizes == "paper":
            return Protocol(32, 4096, stride=4096)
        return Protocol(4, 2048) if self.settings.model == DEFAULT_MODEL else Protocol(2, 1024)

    def inputs(self) -> list[Path]:
        if self.settings.data is None and self.settings.sizes == "smoke":
            return []
        return locate(self.settings.data, "wikitext2/wiki.test.raw")

    @cached_property
    def loaded(self) -> tuple[Any, Any]:
        """The model and its tokenizer."""
        return load_model(self.settings.model, self.settings.device, self.settings.torch_dtype)

    @property
    def model(self) -> Any:
        return self.loaded[0]

    @cached_property
    def windows(self) -> Tensor:
        """(windows, length + 1) token ids. The last of each is only ever a target."""
        p, files = self.protocol, self.inputs()
        text = "".join(map(read_text, files)) or sample_text()
        limit = getattr(self.model.config.get_text_config(), "max_position_embeddings", p.length)
        if p.length > limit:
            raise ValueError(f"this scale needs {p.length:,} positions, but the model has {limit:,}")
        tokenizer, needed = self.loaded[1], (p.windows - 1) * p.stride + p.length + 1
        # No text averages 64 characters a token, so the rest of a long file need not be tokenized.
        ids = tokenizer(text[: 64 * needed], add_special_tokens=False, verbose=False).input_ids
        if len(ids) < needed:
            raise ValueError(
                f"the text has {len(ids):,} tokens, and the {self.settings.scale} scale needs {needed:,}"
            )
        # A model that is trained with a first token of its own gets it in every window.
        first = [token for token in tokenizer("").input_ids if token == tokenizer.bos_token_id][:1]
        starts = range(0, p.windows * p.stride, p.stride)
        return torch.tensor([first + ids[start : start + p.length + 1 - len(first)] for start in starts])

    def prepare(self) -> None:
        if sizes := footprint(self.settings):
            # One cache is held at a time, with its logits, the plain cache's, and those of the one before.
            length = self.protocol.length
            check_fit(self.settings, lambda n: sizes.peak(n, [FULL], 3 * n), length, has_lengths=False)
        try_methods(self.model, self.methods[1:], self.cache)

    def examples(self) -> list[str]:
        by_method = [self._examples_of(name) for name in self.methods]
        windows = range(self.protocol.windows)
        return [seed[window] for window in windows for seeds in by_method for seed in seeds]

    def _examples_of(self, name: str) -> list[list[str]]:
        """A method's examples, (seeds, windows). One that has nothing random in it is run once."""
        seeds = (self.settings.seeds or 1) if has_seed(name) else 1
        suffixes = ["", *(f" +{step}" for step in range(1, seeds))]
        return [[f"{window} {name}{end}" for window in range(self.protocol.windows)] for end in suffixes]

    def gathered(self, computed: dict[str, Any], name: str, key: str) -> np.ndarray:
        """One of a method's scores, (seeds, windows, blocks)."""
        return np.array([[computed[example][key] for example in seed] for seed in self._examples_of(name)])

    def compute(self, example: str) -> dict[str, Any]:
        number, name, *step = example.split()
        window, p, self.seed = int(number), self.protocol, self.settings.seed + sum(map(int, step))
        ids, targets = self.windows[window, :-1], self.windows[window, p.prompt + 1 :]
        cache = make_cache(self.model, FULL) if name == FULL else self.cache(name)
        # transformers' QuantizedCache leaves a call's own tokens exact, so it says how many it may be given.
        logits = logits_after_prompt(self.model, cache, ids, p.prompt, getattr(cache, "piece", 2048))
        if name == FULL:
            self._plain = {window: logits}
        elif window not in self._plain:
            self.compute(f"{window} {FULL}")
        plain = self._plain[window]
        is_idle = name not in (FULL, EXACT) and not compressed_tokens(cache, len(ids) - 1)
        if is_idle or cache.get_seq_length() != len(ids):
            raise ValueError(f"{name} kept the whole text exactly or lost tokens: no codes were scored")
        kl, loss = kl_and_loss(logits, plain, targets)
        changed = (logits.argmax(-1) != plain.argmax(-1)).cpu()
        scores = {"kl": kl, "loss": loss, "changed": changed}
        blocks = {key: [_rounded(b.double().mean()) for b in x.split(p.block)] for key, x in scores.items()}
        return {"bits": bits_per_value(cache), **blocks}

    def summarise(self, computed: dict[str, Any]) -> dict[str, Any]:
        """For each method: bits, three means with their intervals, and the (windows, blocks) behind them.

        `perplexity_change` is relative to the plain cache, and `changed` is the share of positions at which
        the likeliest next token is another one. With several seeds the blocks are means over them, and
        `by_seed` has each seed's own figures.
        """
        plain, methods = self.gathered(computed, FULL, "loss").ravel(), dict[str, Any]()
        for name in self.methods:
            blocks = {key: self.gathered(computed, name, key) for key in ("kl", "loss", "changed")}
            kl, loss, changed = (x.reshape(len(x), -1) for x in blocks.values())
            rise: dict[str, Any] = dict(seeded_interval(loss - plain))
            methods[name] = {
                "bits": self.gathered(computed, name, "bits").mean(),
                "kl": seeded_interval(kl),
                "perplexity": np.exp(loss.mean()),
                "perplexity_change": {key: np.expm1(value) for key, value in rise.items()},
                "changed": seeded_interval(changed),
                "blocks": {key: np.vectorize(_rounded)(x.mean(0)) for key, x in blocks.items()},
            }
            if len(kl) > 1:
                rises = np.expm1((loss - plain).mean(1))
                methods[name]["by_seed"] = {"kl": kl.mean(1), "perplexity_change": rises}
        return {"protocol": asdict(self.protocol), "methods": methods}

    @staticmethod
    def figures(result: dict[str, Any]) -> dict[str, Figure]:
        return {"quality": report.against_bits(result["summary"]["methods"])}

    @staticmethod
    def tables(result: dict[str, Any]) -> dict[str, Table]:
        return {"quality": report.table(result)}


def _rounded(score: Any) -> float:
    """Six digits keep a result file small."""
    return float(f"{score:.6g}")
