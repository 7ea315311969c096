"""The figures that a run writes are fit for a paper."""

import matplotlib.pyplot as plt
import pytest
from PIL import Image
from pypdf import PdfReader

from tq.course import recorded
from tq.experiments.results import write_report


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("report")
    write_report([recorded("quality")], folder)
    return folder


def test_a_pdf_embeds_truetype_fonts(folder):
    (path,) = folder.glob("*.pdf")
    fonts = [font.get_object() for font in PdfReader(path).pages[0]["/Resources"]["/Font"].values()]
    assert fonts and "/Type3" not in [font["/Subtype"] for font in fonts]
    assert all("/FontFile2" in font["/DescendantFonts"][0]["/FontDescriptor"] for font in fonts)


def test_a_png_has_300_dots_an_inch_and_the_chapters_figures_stay_small(folder):
    (path,) = folder.glob("*.png")
    with Image.open(path) as image:
        assert [round(dots) for dots in image.info["dpi"]] == [300, 300]
    assert plt.rcParams["savefig.dpi"] != 300
