"""How a fitted cache fares away from its calibration text: on other kinds of text, and at other lengths."""

import json
from functools import cached_property
from importlib.resources import files
from typing import Any

from tq.experiments.data.files import read_text
from tq.experiments.data.sample import sample_text
from tq.experiments.harness.statistics import seeded_interval
from tq.experiments.methods import FULL
from tq.experiments.quality import report
from tq.experiments.quality.documents import Document, Size, opening
from tq.experiments.quality.experiment import Quality, Scores

# Each case's label, its file in data/texts or None for the run's text, its length and its prompt.
CASES = {
    "chat": ("A chat", "chat.json", 2048, 256),
    "short": ("A 16-token prompt", None, 2048, 16),
    "code": ("Rust source", "code.txt", 2048, 256),
    "french": ("French", "french.txt", 2048, 256),
    "long": ("8,000 tokens", None, 8000, 7232),
}


class Transfer(Quality):
    """Each case is one document and is reported apart, so its interval is over its blocks."""

    methods = ("compact-3", "fitted-3 fast-3 compact-2 compact-3")
    flags = "model methods data seed device dtype seeds"
    figure_makers, table_makers = {"transfer": report.by_case}, {"transfer": report.cases_table}

    @cached_property
    def size(self) -> Size:
        return Size(2, 128, 64, block=8) if self.settings.scale == "smoke" else Size(5, 8000, 7232, block=64)

    @cached_property
    def documents(self) -> list[Document]:
        tokenizer, size, documents = self.loaded[1], self.size, []
        for label, name, length, prompt in list(CASES.values())[: size.documents]:
            sources = [files("tq.experiments.data") / "texts" / name] if name else self.inputs()
            text = "".join(map(read_text, sources)) or sample_text()  # type: ignore[arg-type]
            if name == "chat.json" and tokenizer.chat_template:
                text = tokenizer.apply_chat_template(json.loads(text), tokenize=False)
            cut = Size(1, min(length, size.length), min(prompt, size.prompt))
            documents.append(opening(tokenizer, text, f"the text for {label!r}", cut))
        return documents

    def summarise(self, computed: dict[Any, Scores]) -> dict[str, Any]:
        runs: dict[tuple[int, str], list[Scores]] = {}
        for example, scores in computed.items():  # An example of format 1 has all the methods.
            for name, own in scores.get("methods", {example.method: scores}).items():
                runs.setdefault((example.document, name), []).append(own)
        cases: dict[str, Any] = {}
        for (document, name), seeds in runs.items():
            key, (label, _, _, prompt) = list(CASES.items())[document]
            prompt = min(prompt, self.size.prompt)
            sizes = {"prompt": prompt, "tokens": seeds[0].get("tokens") or prompt + seeds[0]["scored"]}
            methods = cases.setdefault(key, {"label": label, **sizes, "methods": {}})["methods"]
            if name != FULL:
                methods[name] = {"bits": seeds[0]["bits"], "kl": seeded_interval([x["kl"] for x in seeds])}
        return {"cases": cases}
