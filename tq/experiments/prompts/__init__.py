"""Tasks that are prompts and a score. experiment.py answers them, and each command's file makes its own."""

from tq.experiments.prompts.longbench import LongBench
from tq.experiments.prompts.needle import Needle
from tq.experiments.prompts.ruler import Ruler

__all__ = ["LongBench", "Needle", "Ruler"]
