"""The memory planner, under the name by which the chapters import it."""

from tq.experiments.harness.planner import Planner

__all__ = ["Planner"]
