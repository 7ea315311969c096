"""The tour's figure where no script runs. tests/site/test_drag.py drags it in a browser."""

from unittest.mock import patch

import pytest
from bs4 import BeautifulSoup

from tq.course.drag import drag_vector


def test_without_scripts_it_is_one_picture_and_no_control():
    with patch("tq.course.figures.display") as display:
        drag_vector((1, 1), bits=4, seed=0, alt="An arrow.", caption="")
    bundle = display.call_args_list[0].args[0]
    (picture,) = BeautifulSoup(bundle["text/html"], "html.parser").div.find_all()
    assert picture["alt"] == "An arrow." and picture["src"].endswith(bundle["image/png"])


@pytest.mark.parametrize(
    ("start", "bits"), [((0, 0), 2), ((3, 0), 2), ((float("nan"), 1), 2), ((1, 1, 1), 2), ((1, 1), 5)]
)
def test_an_opening_that_it_cannot_draw_is_refused(start, bits):
    with pytest.raises(ValueError, match="must be"):
        drag_vector(start, bits=bits, seed=0, alt="", caption="")
