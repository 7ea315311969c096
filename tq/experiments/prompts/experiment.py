"""Answering prompts through every cache. An example is one prompt, and a task gives a `Question` for it."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import Any, ClassVar, NamedTuple

from matplotlib.figure import Figure

from tq.experiments import paper
from tq.experiments.experiment import Result
from tq.experiments.harness.cards import total_memory
from tq.experiments.harness.memory import Footprint, check_fit, footprint
from tq.experiments.harness.models import DEFAULT_MODEL
from tq.experiments.harness.table import Table
from tq.experiments.methods import EXACT, FULL, make_cache
from tq.experiments.on_model import OnModel, try_methods
from tq.experiments.prompts import report
from tq.experiments.prompts.side_by_side import SideBySide
from tq.experiments.prompts.summary import AVERAGE, CONTROL, Record, compare

LONGEST_REPLY = 512
# Some chat templates make the model reason at length before it answers. Some state today's date, which
# would change a prompt between one day's run and the next. This goes before a template, and stops both.
CHAT_SETTINGS = "{% set enable_thinking = false %}{% macro strftime_now(form) %}28 April 2025{% endmacro %}"


class Question(NamedTuple):
    """A prompt, and the score of a reply to it. Both are lists of tokens."""

    prompt: list[int]
    score: Callable[[list[int]], float]
    limit: int = 0  # The most tokens in a reply.
    is_complete: Callable[[list[int]], bool] = lambda reply: False  # No further token could change the score.
    # If this is given, every cache is sent it, and its reply is its first choice in each token's place.
    right_reply: list[int] | None = None
    is_cut: bool = False  # Whether the prompt was shortened to fit.


class Prompts(OnModel):
    """Beside the methods asked for, it runs the plain cache, a lossless one and a deliberately bad one."""

    tasks: ClassVar[Sequence[str]]  # An `Example` has one of these as its first field, `task`.
    compared: ClassVar[Sequence[str]]  # The default methods.
    may_change: ClassVar[tuple[str, ...]] = ("methods", "rows", "tasks")

    @abstractmethod
    def question(self, example: Any) -> Question:
        """The example's prompt and score."""

    @abstractmethod
    def parts(self, example: Any) -> dict[str, float]:
        """The parts of the summary that it counts in, each with the plain cache's pass mark or 0."""

    def tokens(self, example: Any) -> int:
        """About how long the prompt is. It must not need the model or its tokenizer."""
        return example.length

    def key(self, example: Any) -> str:
        """What the example's random numbers are drawn from, with the seed."""
        return "/".join(map(str, example))

    def text(self, reply: list[int]) -> str:
        """A reply as it is stored."""
        return self.loaded[1].decode(reply, skip_special_tokens=True)

    @classmethod
    def defaults(cls, scale: str) -> dict[str, Any]:
        return dict.fromkeys(("data", "device", "lengths", "rows", "tasks")) | {
            "model": paper.MODEL if scale == "paper" else DEFAULT_MODEL,
            "methods": (*cls.compared, *(("book-2", "book-3", "book-4") if scale == "small" else ())),
            "seed": 0,
            "dtype": "16-bit" if scale == "small" else None,
        }

    def check(self) -> None:
        super().check()
        if unknown := [task for task in self.settings.tasks or () if task not in self.tasks]:
            raise ValueError(f"there is no task {unknown[0]!r}: --tasks takes {', '.join(self.tasks)}")

    def obstacle(self, held: dict[str, Any]) -> str | None:
        is_first_protocol = held["format"] == 1 and held.get("protocol", 1) == 1
        return "it has protocol 1, with other scoring and no controls" if is_first_protocol else None

    @cached_property
    def methods(self) -> list[str]:
        return list(dict.fromkeys((FULL, *self.settings.methods, EXACT, CONTROL)))

    @cached_property
    def footprint(self) -> Footprint | None:
        return footprint(self.settings)

    def _peak(self, methods: Sequence[str], tokens: int) -> int:
        return self.footprint.peak(tokens, methods, LONGEST_REPLY * len(methods)) if self.footprint else 0

    def prepare(self) -> None:
        longest, context = max(map(self.tokens, self.examples())), self.footprint and self.footprint.context
        if context and longest > context:
            raise ValueError(f"the model reads {context} tokens at most, not {longest}: shorten --lengths")
        pairs = [[FULL, name] for name in self.methods[1:]]
        check_fit(self.settings, lambda n: max(self._peak(x, n) for x in pairs), longest)
        try_methods(self.model, self.methods[1:], partial(make_cache, self.model))
        if (tokenizer := self.loaded[1]).chat_template:
            tokenizer.chat_template = CHAT_SETTINGS + tokenizer.get_chat_template()

    def compute(self, example: Any) -> Record:
        return self.extend(example, {})

    def is_finished(self, value: Record) -> bool:
        return value["score"].keys() >= set(self.methods)

    def extend(self, example: Any, value: Record) -> Record:
        # Methods whose caches do not fit in memory together take turns, each turn beside the plain cache.
        turns, memory = [[FULL]], total_memory(self.settings.device)
        for name in (name for name in self.methods[1:] if name not in value.get("score", ())):
            if len(turns[-1]) > 1 and self._peak([*turns[-1], name], self.tokens(example)) > memory:
                turns.append([FULL])
            turns[-1].append(name)
        # Each prompt has rotations of its own, so that a run averages over them.
        question, seed = self.question(example), int(self.rng("rotation", self.key(example)).integers(2**31))
        for methods in turns:
            new = self._answer(question, methods, seed, value.get("plain_tokens"))
            by_method = {key: new[key] | old for key, old in value.items() if isinstance(old, dict)}
            value = (value or new) | by_method
        return value

    def _answer(self, question: Question, methods: list[str], seed: int, plain: list[int] | None) -> Record:
        run = SideBySide(self.model, methods, question.prompt, seed)
        if question.right_reply:
            replies = dict(zip(methods, run.logits(question.right_reply).argmax(-1).tolist(), strict=True))
        else:
            replies = run.generate(question.limit, question.is_complete, plain)
        value: Record = {key: getattr(run, key) for key in ("bits", "answer_kl", "read", "plain_tokens")}
        value["reply"] = {name: self.text(reply) for name, reply in replies.items()}
        value["score"] = {name: question.score(reply) for name, reply in replies.items()}
        return value | {"tokens": len(question.prompt), "at_limit": question.is_cut}

    def summarise(self, computed: dict[Any, Record]) -> dict[str, Any]:
        parts: dict[tuple[str, float], dict[Any, Record]] = {}
        for example in sorted(computed, key=lambda x: (self.tasks.index(x.task), x)):
            for part in self.parts(example).items():
                parts.setdefault(part, {})[example] = computed[example]
        # A folder that is only drawn names no methods, and shows all that it has.
        names = self.methods if self.settings.methods else None
        in_order = sorted(parts, key=lambda part: part[0] == AVERAGE)
        return {name: compare(parts[name, mark], names, mark) for name, mark in in_order}

    @classmethod
    def figures(cls, *results: Result) -> dict[str, Figure]:
        return {f"{results[0]['experiment']}_changes": report.changes_plot(*results)}

    @classmethod
    def tables(cls, *results: Result) -> dict[str, Table]:
        name = results[0]["experiment"]
        stem = "table1" if name == "longbench" else f"{name}_scores"
        scores = report.scores_table(*results, quoted=stem == "table1")
        return {stem: scores, f"{name}_changes": report.changes_table(*results)}
