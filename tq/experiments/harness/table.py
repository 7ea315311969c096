"""A table, written for a terminal, as Markdown or as LaTeX. A cell stays text in each."""

import re
import textwrap
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

_LATEX = str.maketrans(
    {character: f"\\{character}" for character in "&%$#_{}"}
    | {character: f"{{{character}}}" for character in "[]*"}  # after \\ or a rule they would be arguments
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}"}
    | {"±": r"$\pm$", "×": r"$\times$", "·": r"$\cdot$", "−": "$-$", "≤": r"$\le$", "≥": r"$\ge$"}
)


@dataclass(frozen=True)
class Table:
    """Cells are printed with `str`, so format numbers first. A notebook displays it as Markdown."""

    header: Sequence[str]
    rows: Sequence[Sequence[object]]
    caption: str = ""

    def __post_init__(self) -> None:
        for row in self.rows:
            if len(row) != len(self.header):
                raise ValueError(f"the row {row} has {len(row)} cells, but the header has {len(self.header)}")

    @classmethod
    def of(cls, rows: Sequence[Mapping[str, object]], caption: str = "") -> "Table":
        """From each row's cells by heading. An empty column is left out, as is a "Source" that all share."""
        headings = dict.fromkeys(heading for row in rows for heading in row)
        if len({row.get("Source") for row in rows}) == 1:
            headings.pop("Source", None)
        header = [x for x in headings if any(row.get(x, "") != "" for row in rows)] or ["Nothing is measured"]
        return cls(header, [[row.get(x, "") for x in header] for row in rows], caption)

    def text(self) -> str:
        """Aligned columns, with the caption under them."""
        rows = self._cells(_plain)
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
        return "\n".join([*lines, "", *textwrap.wrap(_plain(self.caption), 100)])

    def markdown(self) -> str:
        """A pipe table, with the caption under it."""
        header, *rows = self._cells(_markdown)
        lines = [f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows)]
        return "\n".join(lines + (["", _markdown(self.caption)] if self.caption else [])) + "\n"

    def latex(self) -> str:
        """A `table` environment. It needs the booktabs package."""
        header, *rows = (" & ".join(row) + r" \\" for row in self._cells(_latex))
        caption = [rf"\caption{{{_latex(self.caption)}}}"] if self.caption else []
        begin = rf"\begin{{tabular}}{{l{'r' * (len(self.header) - 1)}}}"
        body = [begin, r"\toprule", header, r"\midrule", *rows, r"\bottomrule", r"\end{tabular}"]
        return "\n".join([r"\begin{table}", r"\centering", *caption, *body, r"\end{table}"]) + "\n"

    def _cells(self, escape: Callable[[object], str]) -> list[list[str]]:
        return [[escape(cell) for cell in row] for row in (self.header, *self.rows)]

    def _repr_markdown_(self) -> str:
        return self.markdown()


def interval(value: Mapping[str, float] | None, spec: str) -> str:
    """A cell for a mean, with its interval if that has any width."""
    if not value:
        return ""
    mean, low, high = (format(value[key], spec) for key in ("mean", "low", "high"))
    return mean if value["low"] == value["high"] else f"{mean} ({low} to {high})"


def _plain(cell: object) -> str:
    return "".join(filter(str.isprintable, " ".join(str(cell).split())))


def _markdown(cell: object) -> str:
    # Character references, not backslashes: MathJax takes \[ for the start of a formula.
    # An underscore between two letters is no markup, and names such as gov_report stay readable.
    special = r"[\\`*{}\[\]<>|&$~#]|(?<![^\W_])_|_(?![^\W_])"
    return re.sub(special, lambda match: f"&#{ord(match[0])};", " ".join(str(cell).split()))


def _latex(cell: object) -> str:
    return _plain(cell).translate(_LATEX)
