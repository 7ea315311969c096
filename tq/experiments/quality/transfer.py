"""How a fitted cache fares away from its calibration text: on other kinds of text, and at other lengths."""

import json
from functools import cached_property
from importlib.resources import files
from typing import Any

from matplotlib.figure import Figure

from tq.experiments.data.files import read_text
from tq.experiments.data.sample import sample_text
from tq.experiments.experiment import Result
from tq.experiments.harness.statistics import seeded_interval
from tq.experiments.harness.table import Table
from tq.experiments.methods import FULL
from tq.experiments.quality import report
from tq.experiments.quality.documents import Document, Size, opening
from tq.experiments.quality.experiment import Quality, Scores
from tq.experiments.style import source_label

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

    @classmethod
    def defaults(cls, scale: str) -> dict[str, Any]:
        return {
            flag: x for flag, x in super().defaults(scale).items() if flag not in ("documents", "lengths")
        }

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

    @staticmethod
    def cases(results: tuple[Result, ...]) -> dict[str, report.Rows]:
        """The methods of each case, and of each result if there are several."""
        return {
            case["label"] + f", {source_label(result)}" * (len(results) > 1): case["methods"]
            for result in results
            for case in result["summary"]["cases"].values()
        }

    @classmethod
    def figures(cls, *results: Result) -> dict[str, Figure]:
        return {"transfer": report.by_method(cls.cases(results), {})}

    @classmethod
    def tables(cls, *results: Result) -> dict[str, Table]:
        rows = [
            [label, name, f"{x['bits']:.2f}", report.interval(x["kl"], ".2g")]
            for label, methods in cls.cases(results).items()
            for name, x in methods.items()
        ]
        caption = "Bits are at the text's end. In brackets, 95% intervals over the blocks of one document."
        return {"transfer": Table(["Case", "Method", "Bits per coordinate", "KL"], rows, caption)}

    def upgrade_example(self, name: str, value: Any) -> tuple[Any, Any]:
        case, seed = name.split("/")
        methods = {
            k: {"kl": x, "bits": value["bits"][k], "tokens": value["tokens"]} for k, x in value["kl"].items()
        }
        return self.Example(list(CASES).index(case), FULL, int(seed)), {"methods": methods}

    @classmethod
    def upgrade_summary(cls, result: Result) -> dict[str, Any]:
        return result["summary"]

    def obstacle(self, held: dict[str, Any]) -> str | None:
        return "its texts were scored in blocks of other sizes" if held["format"] == 1 else None
