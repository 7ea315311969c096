"""Time against the length of the context."""

from tq.experiments.speed.experiment import Speed

__all__ = ["Speed"]
