"""The paper's Figures 1 to 3: errors of reconstruction and of inner products."""

from tq.experiments.distortion.experiment import Distortion

__all__ = ["Distortion"]
