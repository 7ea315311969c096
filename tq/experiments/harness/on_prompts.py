"""What `needle`, `longbench` and `ruler` share: an example is a prompt, answered through every cache."""

from abc import abstractmethod
from collections.abc import Sequence
from functools import cached_property
from typing import Any

from tq.experiments import paper
from tq.experiments.experiment import Experiment
from tq.experiments.harness.cards import total_memory
from tq.experiments.harness.evidence import CONTROL
from tq.experiments.harness.memory import Footprint, check_fit, footprint
from tq.experiments.harness.models import DEFAULT_MODEL
from tq.experiments.harness.settings import PROTOCOL, Settings
from tq.experiments.methods import EXACT, FULL, check_methods
from tq.experiments.prompts.side_by_side import SideBySide

Record = dict[str, Any]  # Each field is a fact about the prompt, or a dict with an entry for each method.
LONGEST_REPLY = 512
# Some chat templates make the model reason at length before it answers. Some state today's date, which
# would change a prompt between one day's run and the next. This goes before a template, and stops both.
CHAT_SETTINGS = "{% set enable_thinking = false %}{% macro strftime_now(form) %}28 April 2025{% endmacro %}"


class OnPrompts(Experiment):
    """Beside the methods asked for, it runs the plain cache, a lossless one and a deliberately bad one.

    Protocol 1 has only the first of those. It is kept so that its runs can be finished and repeated.
    """

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        check_methods(settings.methods)
        self.has_controls = settings.protocol > 1
        controls = (EXACT, CONTROL) if self.has_controls else ()
        self.methods = list(dict.fromkeys((FULL, *settings.methods, *controls)))
        self.may_change = ("methods", "rows", "tasks") if self.has_controls else ()

    @staticmethod
    def shared_defaults(scale: str, methods: Sequence[str]) -> dict[str, Any]:
        """The defaults, given the methods that the paper compares."""
        return {
            "model": paper.MODEL if scale == "paper" else DEFAULT_MODEL,
            "methods": (*methods, *(("book-2", "book-3", "book-4") if scale == "small" else ())),
            "data": None,
            "seed": 0,
            "device": None,
            "dtype": "16-bit" if scale == "small" else None,
            "protocol": PROTOCOL,
            "lengths": None,
            "rows": None,
        }

    @abstractmethod
    def answer(self, example: str, methods: list[str], plain_tokens: list[int] | None) -> Record:
        """The record of these methods. `plain_tokens` is what the plain cache wrote, if it has been run."""

    @abstractmethod
    def tokens_of(self, example: str) -> int:
        """About how long the prompt is. It must not need the model or its tokenizer."""

    @cached_property
    def footprint(self) -> Footprint | None:
        return footprint(self.settings)

    def _peak(self, methods: Sequence[str], tokens: int) -> int:
        assert self.footprint
        tokens = min(tokens, self.footprint.context or tokens)
        return self.footprint.peak(tokens, methods, logits=LONGEST_REPLY * len(methods))

    def check_memory(self) -> None:
        """Refuse the run unless every method fits beside the plain cache, on the longest prompt."""
        if self.footprint is None:
            return

        def peak(tokens: int) -> int:
            return max(self._peak([FULL, name], tokens) for name in self.methods[1:] or [FULL])

        longest = max(map(self.tokens_of, self.examples()))
        longest = min(longest, self.footprint.context or longest)
        check_fit(self.settings, peak, longest, has_lengths=self.has_controls)

    def passes(self, example: str, methods: Sequence[str]) -> list[list[str]]:
        """These methods in groups whose caches fit in memory together. Each begins with the plain cache."""
        groups, total, tokens = [[FULL]], total_memory(self.settings.device), self.tokens_of(example)
        for name in methods:
            if self.footprint and len(groups[-1]) > 1 and self._peak([*groups[-1], name], tokens) > total:
                groups.append([FULL])
            groups[-1].append(name)
        return groups

    def compute(self, example: str) -> Record:
        first = self.passes(example, self.methods[1:])[0]
        record = self.answer(example, first, None)
        return record if self.is_finished(record) else self.extend(example, record)

    def is_finished(self, value: Record) -> bool:
        return value["score"].keys() >= set(self.methods)

    def extend(self, example: str, value: Record) -> Record:
        for methods in self.passes(example, [name for name in self.methods if name not in value["score"]]):
            new = self.answer(example, methods, value["plain_tokens"])
            value = {
                field: new[field] | old if isinstance(old, dict) else old for field, old in value.items()
            }
        return value

    def rotation_seed(self, example: str) -> int:
        """Each prompt has rotations of its own, so that a run averages over them."""
        return int(self.rng("rotation", example).integers(2**31))


def measured(run: SideBySide) -> Record:
    """The fields that every record has, once the prompt is answered."""
    by_method = {"bits": run.bits, "kl": run.kl, "answer_kl": run.answer_kl, "read": run.read}
    return {"plain_tokens": run.plain_tokens, **by_method}
