"""How fast attention on packed codes is, against the fastest form of each alternative.

On a CPU the model is the book's default. On a GPU it is a random one of Llama-3.1-8B's shape, so that the
run needs no network. Every time in the summary is in seconds, as a median with its quartiles.
"""

from contextlib import suppress
from functools import cached_property
from itertools import groupby
from typing import Any

import torch
from matplotlib.figure import Figure

from tq.experiments.experiment import Experiment
from tq.experiments.harness.cards import total_memory
from tq.experiments.harness.encoders import quiet_fallback
from tq.experiments.harness.models import DEFAULT_MODEL, load_model
from tq.experiments.harness.own_methods import naming_failures
from tq.experiments.harness.settings import Settings
from tq.experiments.harness.table import Table
from tq.experiments.methods import recipe_for
from tq.experiments.speed import machine, report
from tq.experiments.speed.layer import LayerBench
from tq.experiments.speed.model import ModelBench, random_llama
from tq.experiments.speed.plan import plan_for, within
from tq.experiments.speed.summary import summarise


class Speed(Experiment):
    """An example's id is the kind of measurement, then what it varies: `step/4096`, `memory/mse-3`."""

    timed = True

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        if not settings.device.startswith(("cpu", "cuda")):
            raise ValueError(f"speed can time a CPU or a CUDA GPU, not {settings.device}")
        for name in settings.methods:
            if recipe_for(None, name).evict:
                raise ValueError(
                    f"speed cannot take the method {name!r}: it evicts tokens from a prompt, and the caches "
                    "here are filled with random keys and values"
                )
        self.plan = plan_for(settings.scale, settings.device)
        if settings.device.startswith("cuda") and not settings.model:
            memory, itemsize = total_memory(settings.device), settings.torch_dtype.itemsize
            self.plan = within(self.plan, memory, itemsize, len(settings.methods))
        families = groupby(self.plan.recipes, lambda name: name.rstrip("0123456789.-"))
        self.families = {family: list(names) for family, names in families}

    @staticmethod
    def defaults(scale: str) -> dict[str, Any]:
        methods = ("mse-4",) if scale == "smoke" else ("mse-3", "mse-4", "book-3")
        return {"model": None, "methods": methods, "seed": 0, "device": None, "dtype": None}

    def needs(self) -> str:
        return "On a CPU, 8 GB of memory and a 270 MB download. On a GPU, 80 GB for every row; no download."

    @cached_property
    def layer(self) -> LayerBench:
        return LayerBench(self.plan, self.settings)

    @cached_property
    def whole(self) -> ModelBench:
        settings, shape = self.settings, self.plan.random_model
        if settings.model or shape is None:
            model = load_model(settings.model or DEFAULT_MODEL, settings.device, settings.torch_dtype)[0]
        else:
            model = random_llama(shape, settings.device, settings.torch_dtype)
        return ModelBench(self.plan, settings, model)

    def prepare(self) -> None:
        # A card that is too small for the model still times one layer, so `compute` deals with that.
        with torch.no_grad(), quiet_fallback(), suppress(torch.OutOfMemoryError):
            whole = self.whole
            del self.whole  # One layer is timed first, and needs the memory.
            for name in self.settings.methods:
                with naming_failures(name, f"be timed on {type(whole.model).__name__}"):
                    whole.try_method(name)
                with naming_failures(name, f"be timed on one layer of {self.plan.shape}"):
                    self.layer.try_method(name)

    def examples(self) -> list[str]:
        plan = self.plan
        return [
            "check",
            "limits",
            "rotations",
            *(f"step/{length}" for length in plan.step_lengths),
            "naive",
            *(f"recipes/{family}" for family in self.families),
            "model",
            *(f"decode/{length}" for length in plan.decode_lengths),
            *(f"parts/{length}" for length in (plan.decode_lengths[0], plan.decode_lengths[-1])),
            *(f"memory/{name}" for name in (*self.settings.methods, "dynamic")),
            *(f"prefill/{number}" for number in range(plan.prefill_rounds)),
        ]

    def compute(self, example: str) -> Any:
        kind, _, which = example.partition("/")
        measure = {
            "check": lambda: self.layer.check(),
            "limits": lambda: machine.limits(self.plan, self.settings),
            "rotations": lambda: machine.rotations(self.plan, self.settings),
            "step": lambda: self.layer.step(int(which)),
            "naive": lambda: self.layer.naive(),
            "recipes": lambda: self.layer.recipes(self.families[which]),
            "model": lambda: self.whole.describe(),
            "decode": lambda: self.whole.decode(int(which)),
            "parts": lambda: self.whole.parts(int(which)),
            "memory": lambda: self.whole.memory(which),
            "prefill": lambda: self.whole.prefill(int(which)),
        }[kind]
        try:
            with torch.no_grad(), quiet_fallback():
                return measure()
        except torch.OutOfMemoryError:
            return None  # A smaller card keeps the rows that fit, and the summary lists the others.

    def summarise(self, computed: dict[str, Any]) -> dict[str, Any]:
        return summarise(computed, self.plan, self.settings)

    @staticmethod
    def figures(result: dict[str, Any]) -> dict[str, Figure]:
        return report.figures(result)

    @staticmethod
    def tables(result: dict[str, Any]) -> dict[str, Table]:
        return report.tables(result)
