"""What `--scale gpu` runs on a small card and on a large one. The sizes are estimates, not from runs."""

import os
from typing import NamedTuple

import torch

GIB = 2**30


class Card(NamedTuple):
    """For a GPU of at least `memory` GiB: an ungated model, the longest prompt, and the rows a task."""

    memory: int
    model: str
    longest: int
    rows: int | None


T4 = Card(0, "HuggingFaceTB/SmolLM3-3B", 16_000, 12)  # Here it is time, not memory, that sets the limits.
LARGE = Card(70, "ibm-granite/granite-3.3-8b-instruct", 104_000, None)  # An A100 or H100 of 80 GB.


def total_memory(device: str) -> int:
    """The bytes of a GPU, or else of the machine. Free memory is not used, since it varies between runs."""
    if device.startswith("cuda"):
        return torch.cuda.get_device_properties(device).total_memory
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def card_for(device: str) -> Card:
    """The preset for this GPU."""
    return LARGE if total_memory(device) >= LARGE.memory * GIB else T4
