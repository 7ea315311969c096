"""What `--scale gpu` runs on a card of each size. The sizes come from estimates, not from runs on a GPU."""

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


# On the small cards it is time, not memory, that limits the prompts and the rows.
CARDS = (
    Card(70, "ibm-granite/granite-3.3-8b-instruct", 104_000, None),  # An A100 or H100 of 80 GB.
    Card(38, "ibm-granite/granite-3.3-8b-instruct", 48_000, None),  # An A100 of 40 GB.
    Card(20, "HuggingFaceTB/SmolLM3-3B", 32_000, 24),  # An L4.
    Card(14, "HuggingFaceTB/SmolLM3-3B", 16_000, 12),  # A T4.
    Card(0, "HuggingFaceTB/SmolLM2-1.7B-Instruct", 4000, 12),
)


def total_memory(device: str) -> int:
    """The bytes of a GPU, or else of the machine. Free memory is not used, since it varies between runs."""
    if device.startswith("cuda"):
        return torch.cuda.get_device_properties(device).total_memory
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def card_for(device: str) -> Card:
    """The largest row of `CARDS` that this GPU can hold."""
    return next(card for card in CARDS if total_memory(device) >= card.memory * GIB)
