"""Running the kernels' tasks on torch's own threads.

A second pool of threads would fight torch's, whose workers spin for a while after each operation. So the
kernels are plain C functions, started by the OpenMP runtime that torch has loaded. Each thread takes the
next task from a shared counter until none is left. A call owns all its memory, so calls can overlap.
"""

import ctypes
import struct
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from tq.kernels.cpu.compilation import c_function, source_digest
from tq.kernels.cpu.simd import BYTES, LONGS, Floats, Longs, Record, atomic_increment, view
from tq.kernels.cpu.tables import ALIGNMENT


class Team(NamedTuple):
    """What all threads of one call share. The job's record follows it."""

    threads_started: int  # The threads increment this and the next, so they must be the first two fields.
    tasks_started: int
    kind: int  # Which job it is, for a worker that knows several.
    tasks: int
    scratch: Floats
    scratch_size: int
    shared: Longs


TEAM = Record(Team)
_TEAM_SIZE, _pack_team = TEAM.size, struct.Struct(TEAM.codes).pack


def compile_worker(run_task: Callable[[Team, Any, int, Floats], None]) -> Any:
    """What each thread runs. It calls the kernel `run_task(team, job, task, scratch)` for each task."""
    digest = source_digest()

    def work(address: Any) -> None:
        _ = digest  # This makes the digest part of the key in Numba's cache.
        team, job = view(address, TEAM), view(address, BYTES) + _TEAM_SIZE
        threads_started, tasks_started = view(address, LONGS), view(address, LONGS) + 1
        scratch = team.scratch + atomic_increment(threads_started) * team.scratch_size
        task = atomic_increment(tasks_started)
        while task < team.tasks:
            run_task(team, job, task, scratch)
            task = atomic_increment(tasks_started)

    work.__qualname__ = run_task.__name__ + "_worker"  # Numba names its symbols and files after this.
    return c_function(work)


def _find_openmp() -> Any:
    """OpenMP's function for starting a team of threads, from the libraries that torch links to, or None."""
    start = getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)
    if start is not None:
        start.argtypes, start.restype = (ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint), None
    return start


_PARALLEL = _find_openmp()
# One thread finishes this many multiply-adds in about the time that it takes to wake another.
SMALL_WORK = 2**19


def thread_count(work: int) -> int:
    """The threads to use for `work` multiply-adds.

    It is all of torch's or one, because OpenMP would end the threads that a smaller team leaves out.
    """
    return torch.get_num_threads() if work > SMALL_WORK and _PARALLEL is not None else 1


def run(
    worker: Any, kind: int, job: bytes, tasks: int, threads: int, scratch_size: int, shared_size: int = 0
) -> None:
    """Each thread gets `scratch_size` floats of its own, and all share `shared_size` zeroed 64-bit words."""
    header = _TEAM_SIZE + len(job)
    memory = bytearray(header + ALIGNMENT + 4 * threads * scratch_size + 8 * shared_size)
    address = ctypes.addressof(ctypes.c_char.from_buffer(memory))
    scratch = (address + header + ALIGNMENT) & -ALIGNMENT
    shared = scratch + 4 * threads * scratch_size
    memory[:header] = _pack_team(0, 0, kind, tasks, scratch, scratch_size, shared) + job
    if threads == 1:
        worker.ctypes(address)
    else:
        _PARALLEL(worker.address, address, threads, 0)
