import os
from pathlib import Path

import pytest
import torch


def pytest_configure(config):
    config.addinivalue_line("markers", "cuda: needs a GPU, and skips without one")
    config.addinivalue_line("markers", "slow: is left out of `make test-quick`")
    config.addinivalue_line("markers", "sweep: tries every case of a kind, and only `make test-all` runs it")


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA GPU")


@pytest.fixture(autouse=True)
def threads_are_restored():
    """The number of threads changes how sums are rounded, and too many slow every later test."""
    before = torch.get_num_threads()
    yield
    after = torch.get_num_threads()
    if after != before:
        torch.set_num_threads(before)
        pytest.fail(f"the test left torch with {after} threads, not {before}")


@pytest.fixture(scope="session")
def data():
    """The folder of real data that TQ_DATA names."""
    if not os.environ.get("TQ_DATA"):
        pytest.skip("set TQ_DATA to a folder of real data to run this test")
    return Path(os.environ["TQ_DATA"])
