"""A layer's CPU kernels. A decode step reuses the jobs of the step before, with a few words changed.

A layer's weights push everything else out of the processor's cache, and each Python call that follows then
takes microseconds. On a short context, checking and describing the tensors anew would cost more than the
attention itself.
"""

from array import array
from operator import is_
from typing import Any
from weakref import ref

import torch
from torch import Tensor

from tq.backends import LayerTensors
from tq.kernels.cpu import launch, threads
from tq.kernels.cpu.encoder import ENCODE_JOB, SCRATCH_ROWS
from tq.kernels.cpu.job import ATTEND_JOB, EXACT, MASK
from tq.kernels.cpu.records import describe_mask, describe_window, head_dim, readable
from tq.kernels.layer import LayerKernels, plain_mask
from tq.kv.scoring import Scoring

_X, _ROW, _POSITION, _OLD, _NEW = map(ENCODE_JOB.word, ("x", "row", "position", "old_window", "new_window"))
_VALUES = ENCODE_JOB.size // 8  # The values' job follows the keys'.
_QUERY, _FIRST, _LENGTH, _MASK = map(ATTEND_JOB.word, ("query", "first", "length", "mask"))
_RECENT_KEYS, _RECENT_VALUES, _RECENT_START = (
    ATTEND_JOB.word("recent") + EXACT.word(name) for name in ("keys", "values", "start")
)


def _form(x: Tensor) -> tuple[Any, ...]:
    """All that a job assumes of a tensor, but its address."""
    return x.shape, x.stride(), x.dtype, x.is_cpu


class Layer(LayerKernels):
    name = "numba"
    _jobs: dict[Any, Any]  # Each is known by the forms of the tensors that change from step to step.
    _pointed_to: tuple["ref[Tensor]", ...] = ()  # The other tensors, whose addresses are in those jobs.

    def _current_jobs(self, held: LayerTensors) -> dict[Any, Any]:
        """The jobs that still hold. They all go when the cache replaces a tensor to which they point."""
        (keys, values), (key_stats, value_stats) = held.codes, held.statistics
        fixed = (*keys, *values, *key_stats.values(), *value_stats.values(), *held.sinks, held.sink_positions)
        references = tuple(map(ref, fixed))  # While one exists, `ref` gives the same reference again.
        if len(references) != len(self._pointed_to) or not all(map(is_, references, self._pointed_to)):
            self._pointed_to, self._jobs = references, {}
            self._capacity = min(keys[0].shape[2], values[0].shape[2])
        if held.length - held.origin > self._capacity:
            raise ValueError(f"{held.length - held.origin} tokens do not fit in {self._capacity} rows")
        return self._jobs

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.methods, self.layouts)  # A copied cache has other addresses.

    def write_codes(self, keys: Tensor, values: Tensor, held: LayerTensors) -> bool:
        if keys.shape[2] > 1 or not self._write(keys, values, held, None):
            position = held.length - keys.shape[2]
            for side, x in enumerate((keys, values)):
                launch.encode(x, self.codes(held, side), position - held.origin, position)
        return True

    def write_token(
        self, keys: Tensor, values: Tensor, held: LayerTensors, query: Tensor | None, scoring: Scoring | None
    ) -> tuple[Tensor, Tensor] | None:
        if not held.window:
            return held.recent if self._write(keys, values, held, None) else None
        windows = torch.empty_like(held.recent[0]), torch.empty_like(held.recent[1])
        return windows if self._write(keys, values, held, windows) else None

    def _write(
        self, keys: Tensor, values: Tensor, held: LayerTensors, windows: tuple[Tensor, Tensor] | None
    ) -> bool:
        """Encode one token, and fill any new `windows`. It is False for tensors that need converting."""
        jobs, form = self._current_jobs(held), (_form(keys), _form(values), windows is not None)
        if form not in jobs:
            jobs[form] = self._encode_jobs(keys, values, held, windows is not None)
        if jobs[form] is None:
            return False
        (words, tasks, work, scratch), position = jobs[form], held.length - 1
        words[_X], words[_VALUES + _X] = keys.data_ptr(), values.data_ptr()
        words[_POSITION] = words[_VALUES + _POSITION] = position
        words[_ROW] = words[_VALUES + _ROW] = position - held.origin
        if windows:
            words[_OLD], words[_VALUES + _OLD] = map(Tensor.data_ptr, held.recent)
            words[_NEW], words[_VALUES + _NEW] = map(Tensor.data_ptr, windows)
        thread_count = threads.thread_count(work)
        threads.run(launch.WORKER, launch.ENCODE_BOTH, words.tobytes(), tasks, thread_count, scratch)
        return True

    def _encode_jobs(self, keys: Tensor, values: Tensor, held: LayerTensors, moves_window: bool) -> Any:
        """The packed jobs of the key and the value, and their tasks, multiply-adds and scratch space."""
        words, tasks, work, scratch, position = array("q"), 0, 0, 0, held.length - 1
        for side, (x, recent) in enumerate(zip((keys, values), held.recent, strict=True)):
            codes, can_copy = self.codes(held, side), recent.dtype in (torch.uint8, x.dtype)
            if readable(x, head_dim(codes)) is not x or (moves_window and not can_copy):
                return None
            job = launch.encode_job(x, codes, position - held.origin, position)
            if moves_window:
                shape = (*x.shape[:2], held.window, x.shape[3])
                _, in_bytes = describe_window(recent, shape, recent.dtype, held.centred[side])
                job = job._replace(window=held.window, in_bytes=in_bytes)
            words.frombytes(ENCODE_JOB.pack(job))
            tasks, work = tasks + len(x) * job.heads, work + len(x) * job.heads * codes.layout.dim**2
            scratch = max(scratch, SCRATCH_ROWS * job.row_stride)
        return words, tasks, work, scratch

    def attend(self, query: Tensor, held: LayerTensors, first: int, scoring: Scoring) -> Tensor | None:
        tokens, scaling = held.length - first, scoring.scaling
        mask = plain_mask(scoring, tokens)
        if query.shape[2] > 1 or query.stride(3) != 1:
            return launch.attend(query, self.context(held, first), mask, scaling)
        jobs, form = self._current_jobs(held), (_form(query), scaling, mask is None, held.recent[0].shape)
        if form not in jobs:
            context = self.context(held, first)
            jobs[form] = launch.attend_job(readable(query, head_dim(context.keys)), context, mask, scaling)
        job = jobs[form]
        words = job.words
        words[_QUERY], words[_FIRST], words[_LENGTH] = query.data_ptr(), first, held.length
        if held.window:
            words[_RECENT_KEYS], words[_RECENT_VALUES] = map(Tensor.data_ptr, held.recent)
            words[_RECENT_START] = held.recent_start
        if mask is not None:
            words[_MASK : _MASK + MASK.size // 8] = array("q", describe_mask(mask, len(query), 1, tokens))
        return launch.start_attention(job, query, tokens)
