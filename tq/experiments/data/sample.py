"""A text written for this book, so that no chapter needs a data host and no model has memorised it."""

from importlib.resources import files


def sample_text() -> str:
    """About 3,000 tokens of English prose, in which no passage repeats."""
    return files("tq.experiments.data").joinpath("sample.txt").read_text(encoding="utf-8")
