"""A schematic's panels, as HTML and as the one picture that slides and GitHub show."""

from base64 import b64decode
from io import BytesIO
from unittest.mock import patch

import PIL.Image
import pytest
from bs4 import BeautifulSoup

from tests.course.samples import HTML
from tq.course.schematics import arrow, box, cells, panel, schematic


def opened(text):
    return PIL.Image.open(BytesIO(b64decode(text.rpartition(",")[2]))).convert("RGB")


def test_the_picture_is_the_panels_in_a_row_and_words_stay_text():
    left, right = panel("<b>Left"), panel("Right")
    box(left, (5, 4), (8, 6), "a", "#0000ff")
    arrow(right, (1, 1), (9, 1))
    cells(right, (1, 2), (4, 4), "ab", "#ff0000")
    with patch("tq.course.figures.display") as display:
        schematic(left, right, alt=HTML, caption="Two panels.")
    bundle = display.call_args_list[0].args[0]
    html = BeautifulSoup(bundle["text/html"], "html.parser")
    assert html.div["aria-label"] == HTML and [x["alt"] for x in html("img")] == ["<b>Left", "Right"]
    row, (first, second) = opened(bundle["image/png"]), (opened(x["src"]) for x in html("img"))
    assert row.size == (first.width + second.width, first.height)
    assert row.getpixel((100, 200)) == pytest.approx((191, 191, 255), abs=4)
    assert row.getpixel((first.width + 80, 200)) == pytest.approx((255, 191, 191), abs=4)


def test_no_panels_are_refused():
    with pytest.raises(ValueError, match="one to three"):
        schematic(alt="", caption="")
