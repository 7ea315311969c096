import html
import re

import pytest
from markdown_it import MarkdownIt

from tq.experiments.harness.table import Table


@pytest.mark.parametrize(
    "text", ["<b>x</b> &amp; `y`", "a|b\n*c* _d_ gov_report", r"[a](b) ![c](d) $x$ \| \["]
)
def test_markdown_shows_a_cell_as_it_is(text):
    page = MarkdownIt().enable("table").render(Table(["a", "b"], [[text, 1]]).markdown())
    cell, number = re.findall(r"<td>(.*?)</td>", page)
    assert "<" not in cell and html.unescape(cell) == text.replace("\n", " ") and number == "1"


def test_latex_has_no_command_from_a_cell():
    latex = Table(["a", "b"], [[r"[1] \input{x}", "5% & $_#"]], "a~b^").latex()
    assert r"{[}1{]} \textbackslash{}input\{x\} & 5\% \& \$\_\# \\" in latex.splitlines()
    assert r"\caption{a\textasciitilde{}b\textasciicircum{}}" in latex


def test_a_short_row_is_refused():
    with pytest.raises(ValueError, match="has 1 cells"):
        Table(["a", "b"], [["x"]])
