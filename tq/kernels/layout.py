"""The names of `tq.layout`, for programs that import them from here."""

from tq.layout import Layout, Stage

__all__ = ["Layout", "Stage"]
