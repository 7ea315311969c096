"""The scoreboard as Markdown: tables of verdicts, the evidence for each, and the errata."""

import re
from contextlib import suppress
from pathlib import Path

from book.verdicts import applications, circulation, deployment, distortion, targets
from book.verdicts.errata import ERRATA, Erratum
from book.verdicts.evidence import Evidence, Missing
from book.verdicts.row import NOT_RUN, Finding, Row

PARTS = {
    "The paper's theorems": distortion.THEOREMS,
    "The paper's experiments": distortion.FIGURES + applications.ROWS,
    "Claims in circulation": circulation.ROWS + deployment.ROWS,
    "This book's own targets": targets.ROWS,
}

OPENING = """\
# Scoreboard

<!-- Written by `make scoreboard` from book/results and book/verdicts. Edit those, not this page. -->

What has been claimed for TurboQuant, and what we found. Each line leads to its evidence, and the
[errata](#errata) come last. We ran everything on a CPU, with models smaller than the paper's. A small
model's score is never counted as a reproduction of a large one's.

- **Reproduced**: it holds, by proof, arithmetic or measurement.
- **Reproduced at smaller scale**: the same pattern holds on less data or a smaller model.
- **Differs**: we found something else. On other data or another model, that need not make the claim false.
- **Not run**: we have not tested the claim as it was made."""

DETAILS = """\
Below, figures under *Claimed* are quoted: the paper's from its first arXiv version, and most others
second-hand. Those under *Measured* are read from the [recorded results](experiments.md#the-recorded-results)
or from a chapter's output, with 95% intervals in brackets. The rules and their margins are ours, and were not
fixed before the runs. Each command [fetches its own data](data.md). `OUT` is the folder that it writes, so
give each command another."""


def slug(heading: str) -> str:
    """A heading's anchor, on the site and on GitHub."""
    return re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-")


def assess(row: Row, root: Path) -> tuple[Finding, list[str]]:
    """A row's finding in a checkout, and the commands behind it."""
    evidence = Evidence(root)
    try:
        return row.measure(evidence), list(dict.fromkeys(evidence.commands))
    except Missing as reason:
        return Finding(NOT_RUN, f"Nothing: {reason}."), []


def page(root: Path) -> str:
    summary, details = [], []
    for title, rows in PARTS.items():
        table = [f"| {title} | Verdict |", "|---|---|"]
        details.append(f"## {title}")
        for row in rows:
            finding, commands = assess(row, root)
            verdict = f"**{finding.verdict.capitalize()}** {finding.scope}".strip()
            table.append(f"| [{row.title}](#{slug(row.title)}) | {verdict} |")
            details += [f"### {row.title}", f"{verdict}. {row.note}".strip(), _facts(row, finding)]
            details += ["\n".join(["```bash", *commands, "```"])] if commands else []
        summary.append("\n".join(table))
    errata = "\n".join(f"{n}. {_erratum(erratum, root)}" for n, erratum in enumerate(ERRATA, 1))
    parts = [OPENING, "## Verdicts", *summary, DETAILS, *details, "## Errata", errata]
    return "\n\n".join(parts) + "\n"


def _facts(row: Row, finding: Finding) -> str:
    facts = {
        "Target" if row in targets.ROWS else "Claimed": row.claimed,
        "Measured": finding.measured,
        "On": finding.on,
        "Rule": row.rule,
        "See": f"{_link(*row.section)}.",
    }
    return "\n".join(f"- *{label}:* {text}" for label, text in facts.items() if text)


def _erratum(erratum: Erratum, root: Path) -> str:
    sentences = [f"**{erratum.title}.**", erratum.text]
    if erratum.figures:
        with suppress(Missing):
            sentences.append(erratum.figures(Evidence(root)))
    if erratum.section:
        sentences.append(f"See {_link(*erratum.section)}.")
    return " ".join(sentences)


def _link(notebook: str, heading: str) -> str:
    return f"[Chapter {int(notebook[:2])}, “{heading}”](../notebooks/{notebook}.ipynb#{slug(heading)})"
