"""The copies that a reader downloads: every link in one leads somewhere, alone or inside the zip."""

import base64
import posixpath
from pathlib import Path
from urllib.parse import urlsplit
from zipfile import ZipFile

import nbformat
import pytest
from bs4 import BeautifulSoup
from markdown_it import MarkdownIt
from mdit_py_plugins.dollarmath import dollarmath_plugin

from book._ext.standalone import Links, notebook_copy, read_notebook, site_address, write_zip

ROOT = Path(__file__).parents[1]
SITE = "https://owner.github.io/NAME/"
NOTEBOOKS = sorted(
    path.relative_to(ROOT).as_posix()
    for pattern in ("notebooks/*.ipynb", "notebooks/labs/*.ipynb")
    for path in ROOT.glob(pattern)
)
MARKDOWN = MarkdownIt("commonmark").enable("table").use(dollarmath_plugin, double_inline=True)


def shown(notebook):
    """All the Markdown that Jupyter shows, captions included."""
    for cell in notebook.cells:
        if cell.cell_type == "markdown":
            yield cell.source
        for output in cell.get("outputs", []):
            yield output.get("data", {}).get("text/markdown", "")


def rendered(texts):
    return BeautifulSoup("".join(map(MARKDOWN.render, texts)), "html.parser")


def addresses(texts):
    """The targets of the links and images, as a Markdown parser finds them."""
    return [tag.get("href") or tag["src"] for tag in rendered(texts).select("a[href], img")]


def is_relative(address):
    return not urlsplit(address).scheme and not address.startswith("#")


@pytest.mark.parametrize(
    ("baseurl", "repository", "site"),
    [
        ("", "", ""),
        ("", "https://gitlab.com/OWNER/NAME", ""),
        ("", "https://github.com/OWNER/NAME.git", SITE),
        ("", "https://github.com/OWNER/OWNER.github.io", "https://owner.github.io/"),
        ("https://example.org/book", "https://github.com/OWNER/NAME", "https://example.org/book/"),
    ],
)
def test_the_sites_address(baseurl, repository, site):
    assert site_address(baseurl, repository) == site


def test_an_address_with_no_scheme_is_refused():
    with pytest.raises(ValueError, match="html.baseurl"):
        site_address("example.org/book", "")


@pytest.mark.parametrize(
    ("written", "page", "text"),
    [
        ("[Chapter\n3](03_lloyd_max.ipynb)", "notebooks/03_lloyd_max.html", "Chapter\n3"),
        ("[`x[0]` in $[a, b]$](../book/data.md#the-cache)", "book/data.html#the-cache", "`x[0]` in $[a, b]$"),
        ("[its address](../book/running.md#a-books-address)", "book/running.html#a-book-s", "its address"),
        ('[Lab 2](labs/2_qjl.ipynb "A lab")', "book/labs.html", "Lab 2"),
        ('<a href="../slides/tour.html">Slides</a>', "slides/tour.html", "Slides"),
        ("[the code](../tq/quantizer.py)", None, "the code"),
    ],
)
def test_a_link_leads_to_the_site_or_becomes_plain_text(written, page, text):
    def rewritten(site):
        links = Links(ROOT, site, anchors={("book/running.md", "a-books-address"): "a-book-s"})
        return links.rewrite(f"For $5, see {written} or $6.", "notebooks/tour.ipynb")

    assert rewritten("") == f"For $5, see {text} or $6."
    assert rewritten(SITE) == (f"For $5, see [{text}]({SITE}{page}) or $6." if page else rewritten(""))


def test_code_mathematics_and_other_links_stay_as_they_are():
    text = (
        "`f[i](x)`, $E[x](y)$, [a](https://example.org/a.md), [b](#b)\n```\ng[0](a.md)\n```\n$$\n[u](v)\n$$"
    )
    assert Links(ROOT, SITE).rewrite(text, "notebooks/tour.ipynb") == text


def test_an_image_travels_inside_the_copy():
    (address,) = addresses([Links(ROOT).rewrite("![A curve](_static/headline.png)", "book/index.md")])
    kind, encoded = address.split(",")
    assert kind == "data:image/png;base64"
    assert base64.b64decode(encoded) == (ROOT / "book/_static/headline.png").read_bytes()


@pytest.mark.parametrize("name", NOTEBOOKS)
def test_a_download_has_the_notebooks_words_and_code_but_no_slide_and_no_link_to_a_file(name):
    notebook = read_notebook(ROOT / name)
    alone, linked = (notebook_copy(notebook, name, Links(ROOT, site)) for site in ("", SITE))
    nbformat.validate(alone)
    sources = [cell.source for cell in notebook.cells] + ["## Slides"]
    end = next(i for i, source in enumerate(sources) if source.partition("\n")[0] == "## Slides")
    notebook.cells = notebook.cells[:end]
    for copy in (alone, linked):
        assert list(filter(is_relative, addresses(shown(copy)))) == []
        assert rendered(shown(copy)).get_text() == rendered(shown(notebook)).get_text()
        assert [x for x in copy.cells if x.cell_type == "code"][1:] == [
            x for x in notebook.cells if x.cell_type == "code"
        ][1:]
    on_site = [address for address in addresses(shown(linked)) if address.startswith(SITE)]
    assert len(on_site) == sum(map(is_relative, addresses(shown(notebook))))


def broken_links(path):
    """Each relative link in a zip that leads to no file in it, and how many relative links there are."""
    with ZipFile(path) as archive:
        names, links = archive.namelist(), []
        for name in (name for name in names if name.endswith((".md", ".ipynb"))):
            text = archive.read(name).decode()
            texts = [text] if name.endswith(".md") else shown(nbformat.reads(text, as_version=4))
            for address in filter(is_relative, addresses(texts)):
                links.append(posixpath.normpath(f"{posixpath.dirname(name)}/{urlsplit(address).path}"))
    return [link for link in links if link not in names], len(links)


def test_in_a_zip_the_links_to_its_files_stay_and_no_other_is_left(tmp_path):
    names = ["book/labs.md", "book/teaching.md", "notebooks/05_qjl.ipynb", "notebooks/labs/2_qjl.ipynb"]
    write_zip(tmp_path / "book.zip", Links(ROOT, beside=names))
    broken, count = broken_links(tmp_path / "book.zip")
    assert broken == [] and count >= 4
    with ZipFile(tmp_path / "book.zip") as archive:
        assert "](../05_qjl.ipynb)" in archive.read("book/notebooks/labs/2_qjl.ipynb").decode()
