import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import pytest


@pytest.fixture(scope="module")
def interpreter():
    """Another process, since Triton chooses once, on import, whether it interprets."""
    from tests.kernels.without_gpu import start_interpreter

    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        with pytest.MonkeyPatch.context() as environment:
            environment.setenv("TRITON_INTERPRET", "1")
            pool.submit(start_interpreter).result()
        yield pool


@pytest.fixture(params=["interpreter", pytest.param("cuda", marks=pytest.mark.cuda)])
def run(request):
    """Calls `function(device, ...)` where the kernels can run."""
    if request.param == "cuda":
        return lambda function, **kwargs: function("cuda", **kwargs)
    pool = request.getfixturevalue("interpreter")
    return lambda function, **kwargs: pool.submit(function, "cpu", **kwargs).result()
