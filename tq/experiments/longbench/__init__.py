"""The paper's Table 1: LongBench-E."""

from tq.experiments.longbench.experiment import LongBench

__all__ = ["LongBench"]
