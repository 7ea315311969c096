"""LongBench-E's 13 tasks and how each is scored, to the last digit as the benchmark's own scorer does."""

import re
import string
from collections import Counter
from collections.abc import Callable, Sequence
from typing import NamedTuple

from tq.experiments.experiment import optional

Classes = Sequence[str] | None


def _words(text: str) -> Counter[str]:
    bare = text.lower().translate(str.maketrans("", "", string.punctuation))
    return Counter(re.sub(r"\b(an?|the)\b", " ", bare).split())


def _f1(reply: str, answer: str, classes: Classes) -> float:
    ours, theirs = _words(reply), _words(answer)
    return 2 * (ours & theirs).total() / max(ours.total() + theirs.total(), 1)


def _rouge_l(reply: str, answer: str, classes: Classes) -> float:
    scorer = optional("rouge").Rouge(["rouge-l"])
    try:
        return scorer.get_scores(reply, answer)[0]["rouge-l"]["f"]
    except (ValueError, RecursionError):  # an empty text, or a sentence of a thousand words: both score 0
        return 0.0


def _class_match(reply: str, answer: str, classes: Classes) -> float:
    """One over the number of classes named, if the answer is among them. Parts of its name do not count."""
    named, excused = [], False
    for name in (name for name in classes or () if name in reply):
        # The official scorer deletes from the list it is walking, and so never excuses two in a row.
        excused = not excused and name in answer and name != answer
        if not excused:
            named.append(name)
    return 1 / len(named) if answer in named else 0.0


def _integer_share(reply: str, answer: str, classes: Classes) -> float:
    numbers = re.findall(r"\d+", reply)
    return numbers.count(answer.removeprefix("Paragraph ")) / max(len(numbers), 1)


def _edit_similarity(reply: str, answer: str, classes: Classes) -> float:
    """On the first line with no sign of a comment or a fence, in whole per cent."""
    lines = (line for line in reply.lstrip("\n").split("\n") if not re.search("`|#|//", line))
    return round(optional("rapidfuzz.fuzz").ratio(next(lines, ""), answer)) / 100


class Task(NamedTuple):
    """A task's column of the paper's Table 1, its longest reply in tokens, and its metric."""

    category: str
    new_tokens: int
    metric: Callable[[str, str, Classes], float]


TASKS = {
    "qasper": Task("SingleQA", 128, _f1),
    "multifieldqa_en": Task("SingleQA", 64, _f1),
    "hotpotqa": Task("MultiQA", 32, _f1),
    "2wikimqa": Task("MultiQA", 32, _f1),
    "gov_report": Task("Summarization", 512, _rouge_l),
    "multi_news": Task("Summarization", 512, _rouge_l),
    "trec": Task("Few-shot", 64, _class_match),
    "triviaqa": Task("Few-shot", 32, _f1),
    "samsum": Task("Few-shot", 128, _rouge_l),
    "passage_count": Task("Synthetic", 32, _integer_share),
    "passage_retrieval_en": Task("Synthetic", 32, _integer_share),
    "lcc": Task("Code", 64, _edit_similarity),
    "repobench-p": Task("Code", 64, _edit_similarity),
}
OWN = "own"  # questions that belong to no task of the benchmark
EVERY_TASK = TASKS | {OWN: Task("Other", 32, _f1)}


def score(task: str, reply: str, answers: Sequence[str], classes: Classes = None) -> float:
    """A reply's best score over the reference answers, from 0 to 1."""
    category, _, metric = EVERY_TASK[task]
    reply = reply.lstrip("\n").partition("\n")[0] if category == "Few-shot" else reply
    return max(metric(reply, answer, classes) for answer in answers)
