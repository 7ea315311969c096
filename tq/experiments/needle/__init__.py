"""The paper's Figure 4: finding a sentence in a long prompt."""

from tq.experiments.needle.experiment import Needle

__all__ = ["Needle"]
