"""The names of `tq.viterbi`, for programs that import them from here."""

from tq.viterbi import level_numbers, search, state_count, subset

__all__ = ["level_numbers", "search", "state_count", "subset"]
