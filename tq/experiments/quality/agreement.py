"""How long greedy decoding from a compressed cache writes the same text as from the plain one.

Up to their first difference the two have read the same tokens. So only the plain cache writes, and each
method reads that text in one pass: the first position at which it prefers another token is where it would
have parted. The end-of-text token is a token like any other here, so all texts have one length.
"""

from functools import cached_property
from statistics import median_low
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
import torch
from matplotlib.figure import Figure

from tq.experiments.experiment import Result
from tq.experiments.methods import FULL, method_colour, method_label
from tq.experiments.quality.documents import Document, Size
from tq.experiments.quality.experiment import Quality, Scores
from tq.experiments.quality.report import interval
from tq.experiments.style import colour, source_label
from tq.kv.argument import cache_argument


class Agreement(Quality):
    """The first new token comes from the prompt's exact attention under every method, and is not counted."""

    methods = ("mse-3 q8_0", "turbo3 turbo4 book-3 book-4 q8_0")
    sizes = {
        "smoke": Size(2, 80, prompt=64, block=1, stride=512),
        "small": Size(16, 320, block=1, stride=1024),
        "paper": Size(128, 1024, prompt=512, block=1, stride=1024),
    }
    columns = {
        "Median tokens identical": lambda x: f"{median_low(x['agreed'])} of {x['tokens']}",
        "Texts identical to the end": lambda x: f"{x['agreed'].count(x['tokens'])} of {len(x['agreed'])}",
        "Choices changed": lambda x: interval(x["changed"], ".1%"),
    }

    @cached_property
    @torch.no_grad()
    def documents(self) -> list[Document]:
        """Prompts from the text, each followed by what the model writes with the plain cache."""
        model, prompt, written = self.model, self.size.prompt, []
        for batch in torch.stack([x.ids[:prompt] for x in super().documents]).split(16):
            # Not `generate`, which would apply the model's own settings, such as a penalty on repeats.
            parts, cache = [batch.to(model.device)], cache_argument(model, self.cache(FULL))
            for _ in range(self.size.length + 1 - prompt):
                parts.append(model(parts[-1], use_cache=True, logits_to_keep=1, **cache).logits.argmax(-1))
            written += [Document(ids, prompt) for ids in torch.cat(parts, dim=1).cpu()]
        return written

    def summarise(self, computed: dict[Any, Scores]) -> dict[str, Any]:
        """Each method also has how many tokens of each text `agreed`, seed after seed."""
        summary = super().summarise(computed)
        for name, row in summary["methods"].items():
            runs = sorted((x for x in computed if x.method == name), key=lambda x: (x.seed, x.document))
            row["agreed"] = [(np.cumsum(computed[x]["changed"]) == 0).sum() for x in runs]
            row["tokens"] = self.size.length - self.size.prompt
            del row["blocks"]  # Here a block is one token.
        summary["methods"].pop(FULL, None)
        return summary

    @classmethod
    def figures(cls, *results: Result) -> dict[str, Figure]:
        """The dotted lines are what independent changes at each method's measured rate would give."""
        names = list(dict.fromkeys(name for result in results for name in result["summary"]["methods"]))
        shape, size = (len(results), len(names) or 1), (8, 0.8 + 1.8 * len(results))
        figure, axes = plt.subplots(*shape, figsize=size, sharey=True, squeeze=False)
        for result, panels in zip(results, axes, strict=True):
            for name, row in result["summary"]["methods"].items():
                counts = np.arange(row["tokens"] + 1)
                axis, identical = panels[names.index(name)], np.array(row["agreed"])[:, None] >= counts
                axis.step(counts, identical.mean(0), color=method_colour(name), lw=2)
                axis.plot(counts, (1 - row["changed"]["mean"]) ** counts, ":", color=colour("theory"), lw=1.2)
                axis.set(title=method_label(name), ylim=(-0.03, 1.03))
            panels[0].set_ylabel(f"{source_label(result)}\n" * (len(results) > 1) + "share still identical")
        figure.supxlabel("tokens written", fontsize="medium")
        return {"agreement": figure}

    @classmethod
    def upgrade_summary(cls, result: Result) -> dict[str, Any]:
        summary = super().upgrade_summary(result)
        methods = {name: row | {"tokens": summary["tokens"]} for name, row in summary["methods"].items()}
        return summary | {"intervals": "documents", "methods": methods}
