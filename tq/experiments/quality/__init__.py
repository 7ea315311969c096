"""What a cache does to a model's predictions on text.

experiment.py scores the documents that documents.py cuts, and report.py draws the result. Each other file
is a command that chooses its own texts, lengths or names.
"""

from tq.experiments.quality.ablation import Ablation
from tq.experiments.quality.agreement import Agreement
from tq.experiments.quality.experiment import Quality
from tq.experiments.quality.stray_sinks import StraySinks
from tq.experiments.quality.transfer import Transfer

__all__ = ["Ablation", "Agreement", "Quality", "StraySinks", "Transfer"]
