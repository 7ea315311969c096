"""Smoke runs on a tiny random model, as the pinned folders and results were made."""

from pathlib import Path
from unittest.mock import patch

import pytest

from tests.experiments.byte_model import byte_tokenizer
from tests.tiny import tiny_model
from tq.experiments.prompts import needle
from tq.experiments.runner import run

FIXTURES = Path(__file__).parents[1] / "fixtures"
# The smoke scale's prompts are too short for a tokenizer of single bytes.
SIZES = {"smoke": needle.Size((400, 500), 2, 1, 700, 1)}


def run_tiny(name, scale="smoke", out=None, methods="fp8", tokenizer=None, **flags):
    loaded = tiny_model(vocab_size=256, head_dim=32), tokenizer or byte_tokenizer()
    with (
        patch.dict(needle.SIZES, SIZES),
        patch("tq.experiments.methods.load_model", return_value=loaded),
        patch("tq.experiments.harness.memory.AutoConfig.from_pretrained", return_value=loaded[0].config),
        patch("tq.experiments.runner.write_report"),
    ):
        return run(name, scale, out, model="tiny", methods=methods, device="cpu", dtype="float32", **flags)


def leaves(value, path=""):
    """Every number and string in nested JSON, by its path."""
    if not isinstance(value, dict | list):
        return {path: value}
    items = value.items() if isinstance(value, dict) else enumerate(value)
    return {where: leaf for key, item in items for where, leaf in leaves(item, f"{path}/{key}").items()}


def assert_close(ours, theirs):
    """Two summaries are the same but for rounding, wherever both have a number."""
    ours, theirs = leaves(ours), leaves(theirs)
    shared = ours.keys() & theirs.keys()
    assert len(shared) > len(theirs) / 2
    for path in shared:
        x = theirs[path]
        assert ours[path] == (pytest.approx(x, rel=0.02, abs=1e-5) if isinstance(x, float) else x), path
