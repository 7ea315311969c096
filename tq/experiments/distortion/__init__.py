"""The errors of quantizers on vectors: the paper's Figures 1 to 3, and the trellis against its states."""

from tq.experiments.distortion.experiment import Distortion
from tq.experiments.distortion.trellis import Trellis

__all__ = ["Distortion", "Trellis"]
