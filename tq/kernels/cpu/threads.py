"""Compiling the kernels once, and running their tasks on torch's own threads.

A second pool of threads would fight torch's, whose workers spin for a while after each operation. So the
kernels are plain C functions, started by the OpenMP runtime that torch has loaded. Each thread takes the
next task from a shared counter until none is left. A call owns all its memory, so calls can overlap.
"""

import ctypes
from array import array
from typing import Any, NamedTuple

import numpy as np
import torch

from tq.kernels.cpu.attention import attend_task
from tq.kernels.cpu.compilation import c_function, source_digest
from tq.kernels.cpu.encoder import ENCODE_JOB, encode_task
from tq.kernels.cpu.job import ATTEND_JOB
from tq.kernels.cpu.simd import BYTES, LONGS, Floats, Longs, Record, take_ticket, view
from tq.kernels.cpu.tables import ALIGNMENT

ENCODE, ATTEND = range(2)


class Team(NamedTuple):
    """What all threads of one call share. The job's record follows it."""

    threads_started: int
    tasks_started: int
    kind: int
    tasks: int
    scratch: Floats
    scratch_size: int
    shared: Longs


TEAM = Record(Team)
_TEAM_SIZE = TEAM.size


def _compile() -> Any:
    digest = source_digest()

    def work(address: Any) -> None:
        _ = digest  # This makes the digest part of the key in Numba's cache.
        team, counters, job = view(address, TEAM), view(address, LONGS), view(address, BYTES) + _TEAM_SIZE
        scratch = team.scratch + take_ticket(counters) * team.scratch_size
        task = take_ticket(counters + 1)
        while task < team.tasks:
            if team.kind == ENCODE:
                encode_task(view(job, ENCODE_JOB), task, scratch)
            else:
                attend_task(view(job, ATTEND_JOB), task, scratch, team.shared)
            task = take_ticket(counters + 1)

    return c_function(work)


def _find_openmp() -> Any:
    """Looking a symbol up in torch's library also searches those that it links to."""
    start = getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)
    if start is not None:
        start.argtypes, start.restype = (ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint), None
    return start


_WORKER, _PARALLEL = _compile(), _find_openmp()
SMALL_WORK = 2**19  # multiply-adds that one thread finishes in about the time that it takes to wake another


def thread_count(work: int) -> int:
    """All of torch's threads or one: OpenMP would end the spare threads of a smaller team."""
    return torch.get_num_threads() if work > SMALL_WORK and _PARALLEL is not None else 1


def run(kind: int, job: bytes, tasks: int, threads: int, scratch_size: int, shared_size: int = 0) -> None:
    """Each thread gets `scratch_size` floats of its own, and all share `shared_size` zeroed 64-bit words."""
    memory = np.zeros(ALIGNMENT + 4 * threads * scratch_size + 8 * shared_size, np.uint8)
    scratch = ctypes.addressof(ctypes.c_char.from_buffer(memory.data))
    scratch += -scratch % ALIGNMENT
    shared = scratch + 4 * threads * scratch_size
    team = array("q", TEAM.pack(Team(0, 0, kind, tasks, scratch, scratch_size, shared)) + job)
    if threads == 1:
        _WORKER.ctypes(team.buffer_info()[0])
    else:
        _PARALLEL(_WORKER.address, team.buffer_info()[0], threads, 0)
