import shutil
import sys
import threading
from pathlib import Path

import pytest
from huggingface_hub import constants

from tests.experiments.hosts import Hosts, aim_hub_at
from tq.experiments.fetch import cache, sources


@pytest.fixture(autouse=True)
def no_data_host(monkeypatch, tmp_path_factory):
    """Give each test an empty cache, and let it download data from 127.0.0.1 alone."""
    monkeypatch.setenv("TQ_CACHE", str(tmp_path_factory.mktemp("cache") / "tq"))

    def transfer(file, url, output, pooch, real=cache._transfer):
        if not url.startswith("http://127.0.0.1:"):
            raise ConnectionError("no route")
        real(file, url, output, pooch)

    monkeypatch.setattr(cache, "_transfer", transfer)


@pytest.fixture
def hosts(tmp_path, monkeypatch):
    """A server that stands in for the real hosts. Its `stock` changes the table of sources for one test."""
    for path, file in list(sources.FILES.items()):
        monkeypatch.setitem(sources.FILES, path, file)
    monkeypatch.setattr("pooch.utils.LOGGER.handlers", [])  # Its stream would be an earlier test's.
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
    with Hosts(tmp_path / "hosts") as server:
        aim_hub_at(server.url, monkeypatch)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def mine(tmp_path, monkeypatch):
    """Work in a folder that holds a reader's `mine.py` and is not on Python's path. Returns that file."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [str(Path(__file__).parents[2]), *filter(None, sys.path)])
    yield Path(shutil.copy(Path(__file__).with_name("own_module.py"), tmp_path / "mine.py"))
    sys.modules.pop("mine", None)
