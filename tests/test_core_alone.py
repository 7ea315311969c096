"""The core needs none of the package's other folders."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
OTHERS = ("kernels", "baselines", "plan", "experiments", "course")

EVERY_RECIPE = """
import warnings
from pathlib import Path
from tq.kv.recipe import BOOK, QUANTIZERS

assert Path(tq.__file__).parent == Path.cwd() / "tq"
for recipe in QUANTIZERS | BOOK:
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", RuntimeWarning)
        cache = tq.TurboQuantCache(model, recipe)
        output = model.generate(**inputs, past_key_values=cache, max_new_tokens=2, min_new_tokens=2)
    assert cache.get_seq_length() == output.shape[1] - 1 and cache.nbytes and cache.backend == "torch"
    assert sum(w.category is RuntimeWarning for w in caught) == 1
    print("ran", recipe)
"""


@pytest.mark.slow
def test_the_readmes_sample_runs_with_every_recipe(tmp_path):
    shutil.copytree(ROOT / "tq", tmp_path / "tq", ignore=shutil.ignore_patterns(*OTHERS, "__pycache__"))
    sample = re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text(encoding="utf-8"), re.DOTALL)[1]
    script = [sys.executable, "-c", sample + EVERY_RECIPE]
    run = subprocess.run(script, cwd=tmp_path, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    assert "The tide comes in" in run.stdout
    assert {"ran mse-1", "ran prod-8", "ran paper-2.5", "ran turbo3", "ran book-4"} <= set(
        run.stdout.splitlines()
    )
