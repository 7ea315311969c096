"""The paper's Table 2: the time to build an index, and to search it."""

from tq.experiments.index_time.experiment import IndexTime

__all__ = ["IndexTime"]
