"""The built site in Chromium, served on the loopback address, with every other request refused."""

import os
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from threading import Thread

import pytest

from book.browser import TYPESET, chromium


class Quiet(SimpleHTTPRequestHandler):
    def log_message(self, *args):
        pass


def pytest_generate_tests(metafunc):
    folder = os.environ.get("TQ_SITE")
    for fixture, patterns in (("page", ["book/*.html", "notebooks/*.html"]), ("deck", ["slides/*.html"])):
        if fixture in metafunc.fixturenames:
            paths = [path for pattern in patterns for path in Path(folder).glob(pattern)] if folder else []
            names = sorted(path.relative_to(folder).as_posix() for path in paths)
            metafunc.parametrize(fixture, names, indirect=True, scope="module")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """The tests of one page share its tab, and so a worker. The others go to the workers file by file."""
    for item in items:
        if item.path.is_relative_to(Path(__file__).parent):
            chosen = item.callspec.params if hasattr(item, "callspec") else {}
            item.add_marker(pytest.mark.xdist_group(chosen.get("page", chosen.get("deck", item.path.name))))


@pytest.fixture(scope="module")
def site():
    if not os.environ.get("TQ_SITE"):
        pytest.skip("`make test-site` runs this on the built site")
    return Path(os.environ["TQ_SITE"]).resolve()


@pytest.fixture(scope="module")
def visit(site):
    """Opens a page of the site. Its `faults` gather console errors, failed requests and outside requests."""
    with (
        ThreadingHTTPServer(("127.0.0.1", 0), partial(Quiet, directory=site)) as server,
        chromium() as browser,
    ):
        Thread(target=server.serve_forever, daemon=True).start()
        origin = f"http://127.0.0.1:{server.server_port}/"

        def visit(name, width=1280):
            page = browser.new_page(viewport={"width": width, "height": 720}, has_touch=True)
            page.set_default_timeout(300_000)
            page.origin, page.faults = origin, []

            def refuse(route):
                page.faults.append(f"outside request: {route.request.url}")
                route.abort()

            page.route(lambda url: not url.startswith(origin), refuse)
            page.on(
                "console", lambda line: line.type in ("error", "warning") and page.faults.append(line.text)
            )
            page.on("pageerror", lambda error: page.faults.append(str(error)))
            page.on("response", lambda reply: reply.status >= 400 and page.faults.append(reply.url))
            page.goto(origin + name)
            page.evaluate(TYPESET)
            return page

        yield visit
        server.shutdown()


@pytest.fixture(scope="module")
def page(visit, request):
    with visit(request.param) as page:
        page.evaluate("document.querySelectorAll('article details').forEach(fold => fold.open = true)")
        yield page


@pytest.fixture(scope="module")
def deck(visit, request):
    with visit(request.param) as page:
        page.wait_for_function("Reveal.isReady()")
        yield page
