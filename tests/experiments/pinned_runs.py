"""Half-finished run folders of each protocol, as a reader may have on disk, and how they were made.

`python -m tests.experiments.pinned_runs N` writes those of protocol N. Run it once, with the `tq` that
introduces the protocol. When a test of them fails, mend the code and leave the folders alone.
"""

import json
import shutil
import sys
import tempfile
from pathlib import Path
from unittest.mock import patch

import pytest

from tests.experiments.byte_model import byte_tokenizer
from tests.released.test_released_results import leaves
from tests.tiny import tiny_model
from tq.experiments.needle import experiment as needle
from tq.experiments.runner import run

FIXTURES = Path(__file__).with_name("fixtures")


def run_tiny(name, out, methods="fp8", **flags):
    """A smoke run on a model that has no folder, since a folder's path is part of a run's identity."""
    loaded = tiny_model(vocab_size=256, head_dim=32), byte_tokenizer()
    # The smoke scale's prompts are too short for a tokenizer of single bytes.
    sizes = {"smoke": needle.Size([400, 500], 2, 700, 1)}
    with (
        patch.dict(needle.SIZES, sizes),
        patch(f"tq.experiments.{name}.experiment.load_model", return_value=loaded),
        patch("matplotlib.figure.Figure.savefig"),
    ):
        return run(name, out=out, model="tiny", methods=methods, device="cpu", **flags)


def assert_close(ours, theirs):
    """Two summaries are the same, but for rounding."""
    near = {
        path: pytest.approx(x, rel=0.02, abs=1e-5) if isinstance(x, float) else x
        for path, x in leaves(theirs).items()
    }
    assert leaves(ours) == near


if __name__ == "__main__":
    for name in ("needle", "longbench"):
        folder = FIXTURES / f"{name}-{sys.argv[1]}"
        with tempfile.TemporaryDirectory() as out:
            result = run_tiny(name, out)
            (folder / "examples").mkdir(parents=True)
            shutil.copy(Path(out, "run.json"), folder)
            for path in sorted(Path(out, "examples").iterdir())[::2]:
                shutil.copy(path, folder / "examples")
        folder.with_suffix(".json").write_text(json.dumps(result, separators=(",", ":")) + "\n")
