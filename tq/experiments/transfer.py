"""How a fitted cache fares away from its calibration text: on other kinds of text, and at other lengths."""

import json
from functools import cached_property, partial
from importlib.resources import files
from pathlib import Path
from typing import Any, NamedTuple

import matplotlib.pyplot as plt
import numpy as np
import torch
from matplotlib.figure import Figure

from tq.experiments import paper
from tq.experiments.data.files import locate, read_text
from tq.experiments.data.sample import sample_text
from tq.experiments.experiment import Experiment
from tq.experiments.harness.cards import Card
from tq.experiments.harness.memory import check_fit, footprint
from tq.experiments.harness.models import DEFAULT_MODEL, load_model
from tq.experiments.harness.reads import codes_read, compressed_tokens
from tq.experiments.harness.scoring import kl_and_loss
from tq.experiments.harness.settings import Settings
from tq.experiments.harness.statistics import seeded_interval
from tq.experiments.harness.table import Table
from tq.experiments.methods import FULL, bits_per_value, check_methods, make_cache, method_label
from tq.experiments.on_model import try_methods
from tq.experiments.prompts.side_by_side import SideBySide


class Case(NamedTuple):
    """The tokens after the `prompt` are scored, up to `length`."""

    label: str
    text: str  # A file in data/texts, or "" for the run's data.
    prompt: int = 256
    length: int = 2048


CASES = {
    "code": Case("Rust source", "code.txt"),
    "french": Case("French", "french.txt"),
    "chat": Case("A chat", "chat.json"),
    "short": Case("A 16-token prompt", "", prompt=16),
    "long": Case("8,000 tokens", "", prompt=7232, length=8000),
}
SMOKE = {"chat": Case("A chat", "chat.json", 64, 128), "short": Case("A 16-token prompt", "", 16, 128)}
BLOCKS = 12  # The bootstrap resamples this many stretches of each text.


class Transfer(Experiment):
    """An example is one case under one seed, through every method's cache."""

    may_change = ("seeds",)

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        check_methods(settings.methods)
        self.methods = [name for name in settings.methods if name != FULL]
        self.cases = SMOKE if settings.scale == "smoke" else CASES

    @staticmethod
    def defaults(scale: str) -> dict[str, Any]:
        model = paper.MODEL if scale == "paper" else DEFAULT_MODEL
        methods = ("compact-3",) if scale == "smoke" else ("fitted-3", "fast-3", "compact-2", "compact-3")
        return {"model": model, "methods": methods, "seed": 0} | dict.fromkeys(
            ("data", "seeds", "device", "dtype")
        )

    @staticmethod
    def on_card(card: Card) -> dict[str, Any]:
        return {"model": card.model}

    def needs(self) -> str:
        return "A 48 GB GPU. Downloads 16 GB of weights, and WikiText-2 unless --data has 8,000 tokens."

    def inputs(self) -> list[Path]:
        if self.settings.data is None and self.settings.scale == "smoke":
            return []
        return locate(self.settings.data, "wikitext2/wiki.test.raw")

    @cached_property
    def loaded(self) -> tuple[Any, Any]:
        return load_model(self.settings.model, self.settings.device, self.settings.torch_dtype)

    def prepare(self) -> None:
        longest, names = max(case.length for case in self.cases.values()), [FULL, *self.methods]
        if sizes := footprint(self.settings):
            check_fit(
                self.settings, lambda n: sizes.peak(n, names, 2048 * len(names)), longest, has_lengths=False
            )
        for case in self.cases.values():
            self._ids(case)
        try_methods(self.loaded[0], self.methods, partial(make_cache, self.loaded[0]))

    def _ids(self, case: Case) -> list[int]:
        tokenizer = self.loaded[1]
        if case.text:
            text = files("tq.experiments.data").joinpath("texts", case.text).read_text(encoding="utf-8")
        else:
            text = "".join(map(read_text, self.inputs()))[: 64 * case.length] or sample_text()
        if case.text.endswith(".json") and tokenizer.chat_template:
            text = tokenizer.apply_chat_template(json.loads(text), tokenize=False)
        ids = tokenizer(text, verbose=False).input_ids[: case.length]
        # Another tokenizer may need fewer tokens for the package's texts, and then all of them are scored.
        if len(ids) < (case.prompt + BLOCKS if case.text else case.length):
            raise ValueError(f"the text has {len(ids):,} tokens, and this scale needs {case.length:,}")
        return ids

    def examples(self) -> list[str]:
        return [f"{case}/{step}" for step in range(self.settings.seeds or 1) for case in self.cases]

    def compute(self, example: str) -> dict[str, Any]:
        name, step = example.split("/")
        case, ids = self.cases[name], self._ids(self.cases[name])
        run = SideBySide(self.loaded[0], self.methods, ids[: case.prompt + 1], self.settings.seed + int(step))
        plain, *others = run.logits(ids[case.prompt + 1 :])
        kls = (kl_and_loss(logits, plain, plain.argmax(-1))[0] for logits in others)
        blocks = [[float(block.mean()) for block in torch.tensor_split(kl, BLOCKS)] for kl in kls]
        bits = {method: bits_per_value(run.caches[method]) for method in self.methods}
        read = {method: compressed_tokens(run.caches[method], len(ids) - 1) > 0 for method in self.methods}
        return {
            "tokens": len(ids),
            "kl": dict(zip(self.methods, blocks, strict=True)),
            "bits": bits,
            "read": read,
        }

    def summarise(self, computed: dict[str, Any]) -> dict[str, Any]:
        codes_read(list(computed.values()), self.methods)
        cases = {}
        for name, case in self.cases.items():
            records = [computed[f"{name}/{step}"] for step in range(self.settings.seeds or 1)]
            methods = {
                method: {
                    "bits": records[0]["bits"][method],
                    "kl": seeded_interval(np.array([record["kl"][method] for record in records])),
                }
                for method in self.methods
            }
            sizes = {"prompt": case.prompt, "tokens": records[0]["tokens"]}
            cases[name] = {"label": case.label, **sizes, "methods": methods}
        return {"cases": cases}

    @staticmethod
    def figures(result: dict[str, Any]) -> dict[str, Figure]:
        cases, (figure, axis) = list(result["summary"]["cases"].values()), plt.subplots()
        for index, name in enumerate(cases[0]["methods"]):
            mean, low, high = (
                np.array([x["methods"][name]["kl"][k] for x in cases]) for k in ("mean", "low", "high")
            )
            rows = np.arange(len(cases)) + 0.5 * (index + 0.5) / len(cases[0]["methods"]) - 0.25
            axis.errorbar(mean, rows, xerr=[mean - low, high - mean], fmt="o", label=method_label(name))
        axis.set_yticks(range(len(cases)), [case["label"] for case in cases])
        axis.set(xlabel="KL (nats per token)", xscale="log", ylim=(len(cases) - 0.5, -0.5))
        figure.legend(loc="outside right upper")
        return {"transfer": figure}

    @staticmethod
    def tables(result: dict[str, Any]) -> dict[str, Table]:
        rows = [
            [
                case["label"],
                name,
                f"{x['bits']:.2f}",
                "{mean:.2g} ({low:.2g} to {high:.2g})".format(**x["kl"]),
            ]
            for case in result["summary"]["cases"].values()
            for name, x in case["methods"].items()
        ]
        caption = f"{result['settings']['model']}. Bits are at the text's end. In brackets, 95% intervals."
        return {"transfer": Table(["Case", "Method", "Bits per coordinate", "KL"], rows, caption)}
