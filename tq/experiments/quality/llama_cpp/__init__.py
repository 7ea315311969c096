"""llama.cpp's own caches beside our recipes."""

from tq.experiments.quality.llama_cpp.experiment import LlamaCpp

__all__ = ["LlamaCpp"]
