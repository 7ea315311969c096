"""Measuring peak memory on a CPU or a GPU."""

import ctypes
import gc
import re
from pathlib import Path

import torch

_STATUS = Path("/proc/self/status")


def _resident(field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s*(\d+)", _STATUS.read_text())[0])


def settle(device: str) -> int | None:
    """Give back free memory, forget the peak so far, and return the bytes in use.

    On a CPU those are the process's resident pages, whoever allocated them. That needs Linux and its usual
    C library; elsewhere the answer is None.
    """
    gc.collect()
    if device.startswith("cuda"):
        torch.cuda.reset_peak_memory_stats(device)
        return torch.cuda.memory_allocated(device)
    try:
        ctypes.CDLL(None).malloc_trim(0)
        Path("/proc/self/clear_refs").write_text("5")
    except (OSError, AttributeError):
        return None
    return _resident("VmRSS")


def peak_above(level: int | None, device: str) -> int | None:
    """The most bytes in use since the last `settle`, less a level that one returned."""
    if level is None:
        return None
    peak = torch.cuda.max_memory_allocated(device) if device.startswith("cuda") else _resident("VmHWM")
    return max(peak - level, 0)
