"""How long greedy decoding from a compressed cache writes the same text as from the plain one.

Up to their first difference the two have read the same tokens. So only the plain cache writes, and each
method reads that text in one pass: the first position at which it prefers another token is where it would
have parted. The end-of-text token is a token like any other here, so all texts have one length.
"""

from functools import cached_property, partial
from typing import Any

import numpy as np
import torch

from tq.experiments.methods import FULL
from tq.experiments.quality import report
from tq.experiments.quality.documents import Document, Size
from tq.experiments.quality.experiment import Quality, Scores
from tq.kv.argument import cache_argument


class Agreement(Quality):
    """The first new token comes from the prompt's exact attention under every method, and is not counted."""

    methods = ("mse-3 q8_0", "turbo3 turbo4 book-3 book-4 q8_0")
    sizes = {
        "smoke": Size(2, 80, prompt=64, block=1, stride=512),
        "small": Size(16, 320, block=1, stride=1024),
        "paper": Size(128, 1024, prompt=512, block=1, stride=1024),
    }
    figure_makers = {"agreement": report.agreement}
    table_makers = {"agreement": partial(report.table, columns=report.AGREEMENT)}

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
