"""`make repository` and the site's own extension, on temporary copies of the book."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import nbformat
import pytest
from nbformat.v4 import new_code_cell, new_markdown_cell, new_notebook

ROOT = Path(__file__).parents[1]
GITHUB = "https://github.com/OWNER/NAME"
DOWNLOAD = "_build/html/_sources/notebooks/page.ipynb"

PLOT = """# @title Plot: a dot
from base64 import b64decode
from IPython.display import Image, Markdown, display
png = "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAAAAAA6fptVAAAACklEQVR4nGNgAAAAAgABSK+kcQAAAABJRU5ErkJggg=="
display(Image(b64decode(png), metadata={"alt": 'A "dot" <here>'}), Markdown("> **Figure 1.1.** A dot."))
display(Markdown("| $d$ |\\n|---|\\n| 64 |"))"""
SLIDE = {"tags": ["remove-cell"], "slideshow": {"slide_type": "slide"}}


@pytest.fixture
def book(tmp_path_factory):
    folder = tmp_path_factory.mktemp("b")  # short, like the addresses that fit in the set-up cell
    for name in ("book/_ext", "book/_static", "notebooks"):
        shutil.copytree(ROOT / name, folder / name)
    for name in ("Makefile", "_config.yml", "book/set_repository.py"):
        shutil.copy(ROOT / name, folder / name)
    return folder


def set_address(book, address):
    command = ["make", "repository", f"URL={address}", f"PYTHON={sys.executable}"]
    return subprocess.run(command, cwd=book, capture_output=True, text=True)


def contents(book):
    return {path: path.read_bytes() for path in [book / "_config.yml", *book.glob("notebooks/**/*.ipynb")]}


def build_one_page(book, figure="1.1", text="See Figure 1.1."):
    """The HTML of a small chapter, executed and built under the book's configuration."""
    # The labs stay. Their blanks would fail the build if it took them for chapters.
    for chapter in book.glob("notebooks/*.ipynb"):
        chapter.unlink()
    cells = [
        new_markdown_cell("# A page's title\n\n<details><summary>Solution</summary>\n\n$x^2$\n\n</details>"),
        new_markdown_cell(f"**Exercise 1.1.** {text}"),
        new_code_cell(PLOT, metadata={"tags": ["hide-input"]}),
        new_code_cell("# @title Solution to Exercise 1.1\nprint(6 * 7)", metadata={"tags": ["hide-cell"]}),
        new_code_cell("import ipywidgets\nprint('<b>reply</b>')\nipywidgets.Button()"),
        new_code_cell("from tq.course import for_scoreboard\nfor_scoreboard(unseen=1 / 7)"),
        new_markdown_cell(f"### Only in the deck: $a<b$\n\n[Figure {figure}]", metadata=SLIDE),
    ]
    kernel = {"name": "python3", "display_name": "Python 3"}
    nbformat.write(new_notebook(cells=cells, metadata={"kernelspec": kernel}), book / "notebooks/page.ipynb")
    (book / "_toc.yml").write_text("format: jb-book\nroot: notebooks/page\n")
    program = Path(sys.executable).with_name("jupyter-book")
    subprocess.run([program, "build", book, "-W", "-n", "--keep-going"], check=True)
    return (book / "_build/html/notebooks/page.html").read_text(encoding="utf-8")


def test_address_changes_one_line_of_each_file_and_can_be_set_again(book):
    before = contents(book)
    assert len(before) > 1
    for address in ("file:///books/turboquant.git", GITHUB):
        assert set_address(book, address + "/").returncode == 0
        for path, text in contents(book).items():
            lines = zip(before[path].splitlines(), text.splitlines(), strict=True)
            (changed,) = (new for old, new in lines if old != new)
            assert f'"{address}"' in changed.decode().replace("\\", "")


@pytest.mark.parametrize(
    "address",
    [
        "",
        "github.com/OWNER/NAME",
        "git@github.com:OWNER/NAME.git",
        "https://user:password@github.com/OWNER/NAME",
        GITHUB + "/tree/main",
        GITHUB + '"; echo "',
        GITHUB + "$(SUFFIX)",
        GITHUB + "E" * 100,
    ],
)
def test_bad_address_is_refused_and_changes_nothing(book, address):
    before = contents(book)
    done = set_address(book, address)
    assert done.returncode != 0 and "Nothing was changed" in done.stderr and "address" in done.stderr
    assert contents(book) == before


def test_broken_notebook_is_named_and_nothing_changes(book):
    (book / "notebooks/99_broken.ipynb").write_text('{"cells": []}')
    before = contents(book)
    assert "99_broken.ipynb" in set_address(book, GITHUB).stderr
    assert contents(book) == before


def test_crlf_and_a_byte_order_mark_give_the_clean_result(book):
    set_address(book, GITHUB).check_returncode()
    clean = contents(book)
    for path, text in clean.items():
        path.write_bytes(b"\xef\xbb\xbf" + text.replace(b"\n", b"\r\n"))
    set_address(book, GITHUB).check_returncode()
    assert contents(book) == clean


def test_page_has_alt_text_named_folds_and_maths_but_no_outside_link_without_an_address(book):
    config = book / "_config.yml"
    config.write_text(re.sub(r'url: ".*"', 'url: ""', config.read_text()))
    html = build_one_page(book)
    assert 'alt="A &quot;dot&quot; &lt;here&gt;"' in html
    assert ">Plotting code<" in html and ">Solution to Exercise 1.1<" in html and "@title" not in html
    assert r"\(x^2\)" in html and r"\(d\)" in html and "<td><p>64</p></td>" in html
    assert "_static/mathjax/tex-chtml.js" in html
    assert re.findall(r'(?:href|src)="(?:https?:)?//[^"]*', html) == []
    assert "&lt;b&gt;reply&lt;/b&gt;" in html and "widget-view+json" not in html
    assert 'href="#figure-1-1">Figure 1.1</a>.' in html and re.search(r'<img [^>]*id="figure-1-1"', html)
    assert "unseen" in html and "0.142857" not in html

    deck = (book / "_build/html/slides/page.html").read_text(encoding="utf-8")
    assert 'href="../slides/page.html"' in html and "Only in the deck" not in html
    assert r"\(a&lt;b\)" in deck and 'alt="A &quot;dot&quot; &lt;here&gt;"' in deck


def test_a_slide_or_a_mention_that_names_something_missing_fails_the_build(book, capfd):
    with pytest.raises(subprocess.CalledProcessError):
        build_one_page(book, figure="1.2", text="Use Lemma 1.7.")
    printed = "".join(capfd.readouterr())
    assert "WARNING: a slide of notebooks/page shows Figure 1.2, which does not exist" in printed
    assert "WARNING: notebooks/page.html: Lemma 1.7 is mentioned, but does not exist" in printed


def test_buttons_appear_and_downloads_link_to_the_site_once_the_address_is_set(book):
    set_address(book, GITHUB + ".git").check_returncode()
    html = build_one_page(book, text="See [the title](page.ipynb#a-pages-title).")
    (link,) = re.findall(r"https://[^)]+", nbformat.read(book / DOWNLOAD, as_version=4).cells[1].source)
    page, anchor = link.split("#")
    assert page == "https://owner.github.io/NAME/notebooks/page.html" and f'id="{anchor}"' in html
    assert f'href="{GITHUB}"' in html
    assert 'href="https://colab.research.google.com/github/OWNER/NAME/blob/main/notebooks/page.ipynb"' in html
