"""Taking the book away: a notebook or the zip saves from a server and from disk. `make test` runs them."""

from pathlib import Path
from zipfile import ZipFile

import nbformat
import pytest

from tests.test_standalone import NOTEBOOKS, ROOT, broken_links

LABS = sorted(ROOT.glob("notebooks/labs/*.ipynb"))
CHAPTER = "notebooks/02_rotation"


@pytest.fixture(params=["served", "from disk"])
def open_page(request, visit, site):
    with visit("book/labs.html") as page:
        if request.param == "from disk":
            page.unroute_all()
            page.origin = f"{site.as_uri()}/"
            page.route("http*://**", lambda route: route.abort())

        def open_page(name):
            page.goto(page.origin + name)
            return page

        yield open_page


def saved(page, link, folder):
    with page.expect_download(timeout=60_000) as download:
        link.click()
    download.value.save_as(path := folder / download.value.suggested_filename)
    return path


def code(path):
    return [cell for cell in nbformat.read(path, as_version=4).cells if cell.cell_type == "code"]


def test_each_lab_saves_as_the_students_copy_and_has_a_colab_link(open_page, tmp_path):
    page = open_page("book/labs.html")
    for lab in LABS:
        link = page.locator(f"article table a[href$='{lab.name}']").first
        path = saved(page, link, tmp_path)
        assert path.name == lab.name and code(path)[1:] == code(lab)[1:]
        colab = link.locator("xpath=following-sibling::a").get_attribute("href")
        assert colab.startswith("https://colab.research.google.com")


@pytest.mark.parametrize("name", [f"{CHAPTER}.ipynb", "book/labs.md"])
def test_a_pages_download_button_saves_its_source(open_page, site, tmp_path, name):
    page = open_page(str(Path(name).with_suffix(".html")))
    page.locator(".dropdown-download-buttons > button").click()
    path = saved(page, page.locator("a.btn-download-source-button"), tmp_path)
    assert path.name == Path(name).name and path.read_bytes() == (site / "_sources" / name).read_bytes()


def test_every_notebook_is_published_with_the_one_setup_cell_and_its_own_code(site):
    published = {name: code(site / "_sources" / name) for name in NOTEBOOKS}
    (setup,) = {cells[0].source for cells in published.values()}
    assert "WHEEL" in setup and "REPOSITORY" not in setup
    assert [name for name, cells in published.items() if cells[1:] != code(ROOT / name)[1:]] == []


def test_the_whole_book_saves_as_a_zip_whose_links_work(open_page, tmp_path):
    page = open_page(f"{CHAPTER}.html")
    page.locator(".dropdown-download-buttons > button").click()
    path = saved(page, page.get_by_role("link", name="Whole book"), tmp_path)
    with ZipFile(path) as archive:
        names = {name.removeprefix("turboquant/") for name in archive.namelist()}
    assert names >= {*NOTEBOOKS, *(f"book/{page.name}" for page in ROOT.glob("book/*.md"))}
    broken, count = broken_links(path)
    assert broken == [] and count > 200
