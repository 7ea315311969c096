"""The paper's Figure 5: recall of nearest-neighbour search."""

from tq.experiments.recall.experiment import Recall

__all__ = ["Recall"]
