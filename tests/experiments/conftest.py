import shutil
import sys
from pathlib import Path

import pytest


@pytest.fixture
def mine(tmp_path, monkeypatch):
    """Work in a folder that holds a reader's `mine.py` and is not on Python's path. Returns that file."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [str(Path(__file__).parents[2]), *filter(None, sys.path)])
    yield Path(shutil.copy(Path(__file__).with_name("own_module.py"), tmp_path / "mine.py"))
    sys.modules.pop("mine", None)
