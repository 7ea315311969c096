"""Decode steps, with their jobs written once and only a few words changed for each token.

A layer's weights push everything else out of the processor's cache, and each Python call that follows then
takes microseconds. On a short context, checking and describing the tensors anew would cost more than the
attention itself.
"""

from array import array
from typing import Any

import torch
from torch import Tensor

from tq.kernels.arguments import Context
from tq.kernels.cpu import threads
from tq.kernels.cpu.encoder import ENCODE_JOB, SCRATCH_ROWS
from tq.kernels.cpu.job import ATTEND_JOB, EXACT
from tq.kernels.cpu.launch import Attention, attend_job, encode_job, start_attention
from tq.kernels.cpu.records import describe_window, head_dim, readable
from tq.kv.history import History

_X, _ROW, _POSITION, _OLD, _NEW = map(ENCODE_JOB.word, ("x", "row", "position", "old_window", "new_window"))
_VALUES = ENCODE_JOB.size // 8  # The values' job follows the keys'.
_QUERY, _FIRST, _LENGTH = map(ATTEND_JOB.word, ("query", "first", "length"))
_RECENT_KEYS, _RECENT_VALUES, _RECENT_START = (
    ATTEND_JOB.word("recent") + EXACT.word(name) for name in ("keys", "values", "start")
)


def _form(x: Tensor) -> tuple[Any, ...]:
    """All that a job assumes of a tensor, but its address."""
    return x.shape, x.stride(), x.dtype, x.is_cpu


class DecodeSteps:
    """Serves a history, and those that `extended` makes from it. Any other change to one drops this object.

    The history has all its sinks. Its window, if any, is full, and has no room to spare.
    """

    def __init__(self, context: Context, keys: Tensor, values: Tensor) -> None:
        self.context = context._replace(recent=None)  # It keeps alive what the jobs point to.
        self.forms, self.window = (_form(keys), _form(values)), context.recent.window if context.recent else 0
        self.words, self.scratch, self.work = array("q"), 0, 0
        self.heads, row = context.keys.indices.shape[:2].numel(), context.length - context.origin
        for side, (x, codes) in enumerate(((keys, context.keys), (values, context.values))):
            if readable(x, head_dim(codes)) is not x or x.shape[:3] != (*keys.shape[:2], 1):
                raise ValueError(f"expected one token with contiguous channels, not {_form(x)}")
            job = encode_job(x, codes, row, context.length)
            if context.recent:
                recent = context.recent.values if side else context.recent.keys
                shape = (*x.shape[:2], self.window, x.shape[3])
                dtype = torch.uint8 if recent.dtype is torch.uint8 else x.dtype
                _, in_bytes = describe_window(recent, shape, dtype, context.recent.centred[side])
                job = job._replace(window=self.window, in_bytes=in_bytes)
            self.words.frombytes(ENCODE_JOB.pack(job))
            self.scratch = max(self.scratch, SCRATCH_ROWS * job.row_stride)
            self.work += self.heads * codes.layout.dim**2
        self.end = context.origin + min(context.keys.indices.shape[2], context.values.indices.shape[2])
        self.attention: tuple[Any, Attention] | None = None  # The query's form and scaling, and their job.

    def extended(self, history: History, keys: Tensor, values: Tensor) -> History | None:
        """A faster `History.extended`, or None if the buffers are full or the tokens have another form."""
        words, length = self.words, history.length
        if length >= self.end or (_form(keys), _form(values)) != self.forms:
            return None
        new = history.copy()
        for store, x, job in ((new.keys, keys, 0), (new.values, values, _VALUES)):
            words[job + _X], words[job + _ROW], words[job + _POSITION] = (
                x.data_ptr(),
                length - store.origin,
                length,
            )
            store.coded, store.recent_start = length + 1, length + 1 - self.window
            if self.window:  # The old history keeps its own window, so that the step can be undone.
                words[job + _OLD], store.recent = store.recent.data_ptr(), torch.empty_like(store.recent)
                words[job + _NEW] = store.recent.data_ptr()
        thread_count = threads.thread_count(self.work)
        threads.run(threads.ENCODE_BOTH, words.tobytes(), 2 * self.heads, thread_count, self.scratch)
        new.length, new.decode_steps = length + 1, self
        return new

    def attend(self, query: Tensor, history: History, first: int, scaling: float) -> Tensor | None:
        """A faster `launch.attend` with no mask, or None for a query of another form than the first one's."""
        if self.attention is None or self.attention[0] != (_form(query), scaling):
            return None
        job, keys = self.attention[1], history.keys
        words = job.words
        words[_QUERY], words[_FIRST], words[_LENGTH] = query.data_ptr(), first, history.length
        if self.window:
            words[_RECENT_KEYS], words[_RECENT_VALUES] = (
                keys.recent.data_ptr(),
                history.values.recent.data_ptr(),
            )
            words[_RECENT_START] = keys.recent_start
        return start_attention(job, query, history.length - first)

    def prepare(self, query: Tensor, context: Context, scaling: float) -> None:
        """Write the job for queries like this one. The context is that of a history from `extended`."""
        if readable(query, head_dim(context.keys)) is query:
            self.attention = (_form(query), scaling), attend_job(query, context, None, scaling)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()  # A copy of the cache has other addresses.
