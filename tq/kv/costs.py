"""The bytes that a layer's keys or values will take: the arithmetic of `store`, without the tensors.

The planner and a profile's budget count with this, and the site's calculator is tested against it.
"""

import math
from typing import NamedTuple

from tq.kv.store import SHORT_WINDOW
from tq.kv.window import STEP_BYTES

POSITION_BYTES = 4  # A layer records where each sink stands, as an int64. Keys and values pay half each.


def visible(tokens: int, sliding_window: int | None) -> int:
    """The tokens that the next query can see. Its own completes a sliding window, so one fewer stays."""
    return min(tokens, sliding_window - 1) if sliding_window else tokens


class Cost(NamedTuple):
    """How one sequence's keys are stored in one layer, or its values."""

    heads: int
    dim: int
    itemsize: int  # The bytes of one number of the model's dtype.
    sinks: int  # These three are the recipe's.
    window: int
    window_bits: int | None
    code: float  # The bytes of one token's code over all heads, scales included.
    statistics: int  # The bytes that are kept once.
    group: int = 1  # These two are described in `tq.kv.method`.
    residual: int = 0

    def nbytes(self, tokens: int, sliding_window: int | None = None, spare: bool = False) -> int:
        """What is held after a prompt of `tokens`. With `spare`, the most that the buffers can take."""
        coded = max(tokens - self.residual, 0) // self.group * self.group
        codes = max(coded - (tokens - visible(tokens, sliding_window)), 0)
        window = min(tokens, self.window, sliding_window or tokens)
        copies = max(window, tokens - coded)  # A token that waits for its code is exact.
        if spare and sliding_window:
            codes += self.group  # Only whole groups leave, and not before the step is over.
            codes += max(32, codes // 9)  # This is the slack at which a store shrinks its buffer.
        elif spare:
            codes += max(16, codes // 16)
        if spare and self.window > SHORT_WINDOW:
            copies += window // 16
        exact = self.heads * self.dim * self.itemsize
        copy = self.heads * (self.dim + STEP_BYTES) if self.window_bits else exact
        fixed = self.sinks * (exact + POSITION_BYTES) + self.statistics
        return math.ceil(codes * self.code) + copies * copy + fixed
