"""KL divergence and perplexity against bits."""

from tq.experiments.quality.experiment import Quality

__all__ = ["Quality"]
