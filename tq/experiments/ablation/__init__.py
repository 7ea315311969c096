"""From Algorithm 1 to `book-3`, one ingredient at a time."""

from tq.experiments.ablation.experiment import Ablation

__all__ = ["Ablation"]
