"""The tour's vector, moved by mouse, finger and keyboard, shows the code that `tq` stores."""

import re
from unittest.mock import patch

import pytest
import torch
from playwright.sync_api import expect

from tests.course.samples import HTML
from tq import TurboQuantMSE
from tq.course.drag import BITS, LONGEST, REACH, SHORTEST, drag_vector

SEED = 2


@pytest.fixture(scope="module")
def html():
    with patch("tq.course.figures.display") as display:
        drag_vector((1.6, 1.2), bits=2, seed=SEED, alt=HTML, caption="")
    return display.call_args_list[0].args[0]["text/html"]


@pytest.fixture
def figure(visit, html):
    """A new page for each test, since Chromium refuses to capture the pointer in a page set a second time."""
    with visit("search.html", width=360) as page:
        page.set_content(f"<!DOCTYPE html>{html}<div style='height: 2000px'></div>")
        yield page
        assert page.faults == []


def numbers(page, name):
    text = page.locator(f"[data-shows='{name}']").inner_text().replace("−", "-")
    return [float(number) for number in re.findall(r"-?[\d.]+", text)]


def pixel(page, x):
    box = page.locator(".tq-drag svg").first.bounding_box()
    half = box["width"] / 2
    return {"x": box["x"] + half * (1 + x[0] / REACH[0]), "y": box["y"] + half * (1 - x[1] / REACH[0])}


def drag(page, x):
    page.mouse.move(**pixel(page, numbers(page, "vector")))
    page.mouse.down()
    page.mouse.move(**pixel(page, x), steps=2)
    page.mouse.up()


def assert_shows_what_tq_stores(page, at, bits):
    assert numbers(page, "vector") == pytest.approx(at, abs=0.03)
    x, quantizer = torch.tensor(numbers(page, "vector")), TurboQuantMSE(2, bits, SEED)
    indices, copy = quantizer.quantize(x)[0].tolist(), quantizer.decode(quantizer.encode(x))
    shown = page.locator("[data-shows=indices]").inner_text()
    assert shown == f"{indices[0]}, {indices[1]} ({indices[0]:0{bits}b} {indices[1]:0{bits}b})"
    assert numbers(page, "reconstruction") == pytest.approx(copy.tolist(), abs=0.0051)
    error = 100 * (x - copy).square().sum() / x.square().sum()
    assert numbers(page, "squared error") == pytest.approx([error.item()], abs=0.0051)


@pytest.mark.parametrize("bits", BITS)
def test_a_dragged_vector_gets_the_code_that_tq_gives_it(figure, bits):
    figure.get_by_role("button", name=f"{bits} bit").click()
    for x in ((1.9, 0.1), (0.2, 0.7), (-1.3, 1.5), (-0.9, -0.4), (0.6, -2.0)):
        drag(figure, x)
        figure.mouse.move(5, 5)  # The button is up, so the vector stays.
        assert_shows_what_tq_stores(figure, x, bits)


def test_a_finger_drags_the_tip_and_a_tap_places_it(figure):
    session = figure.context.new_cdp_session(figure)
    for kind, points in (
        ("touchStart", [(1.6, 1.2)]),
        ("touchMove", [(1, 0)]),
        ("touchMove", [(-1, -1.5)]),
        ("touchEnd", []),
    ):
        session.send(
            "Input.dispatchTouchEvent", {"type": kind, "touchPoints": [pixel(figure, x) for x in points]}
        )
    assert_shows_what_tq_stores(figure, (-1, -1.5), 2)
    vector = figure.locator("[data-shows='vector']")
    before = vector.inner_text()
    figure.touchscreen.tap(**pixel(figure, (-1.2, 1.1)))
    expect(vector).not_to_have_text(before)
    assert_shows_what_tq_stores(figure, (-1.2, 1.1), 2)


def test_the_keyboard_moves_the_tip_and_not_the_page(figure):
    figure.get_by_role("button", name="4 bits").press("Enter")
    for key in ("Tab", "ArrowLeft", "ArrowDown", "ArrowDown", "ArrowDown", "ArrowUp"):
        figure.keyboard.press(key)
    assert_shows_what_tq_stores(figure, (1.5, 1.0), 4)
    assert figure.evaluate("scrollY") == 0


def test_the_tip_stays_in_the_panel_and_off_the_origin(figure):
    for x, length in (((2.7, 2.7), LONGEST), ((0.05, 0.05), SHORTEST)):
        drag(figure, x)
        assert numbers(figure, "length") == pytest.approx([length], abs=0.02)


def test_it_fits_a_phone_and_its_words_stay_text(figure):
    assert figure.evaluate("document.documentElement.scrollWidth") <= 360
    assert figure.get_by_role("group").get_attribute("aria-label") == HTML
    assert figure.locator("img").count() == 0


def test_it_works_in_the_tour(visit):
    with visit("notebooks/tour.html") as page:
        page.get_by_role("application").press("ArrowLeft")  # The theme's key for the previous page.
        assert_shows_what_tq_stores(page, (1.5, 1.2), 2)
