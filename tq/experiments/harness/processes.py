"""The processes that torchrun or `accelerate launch` started for one command. They need share no disk."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist


@dataclass(frozen=True)
class Processes:
    """This process's place among them. The default is a process on its own."""

    rank: int = 0
    count: int = 1

    def gather(self, value: Any) -> list[Any]:
        """Every process's value, in the order of their ranks. It waits for the slowest."""
        if self.count == 1:
            return [value]
        values: list[Any] = [None] * self.count
        try:
            dist.all_gather_object(values, value)
        except RuntimeError as error:  # how Gloo reports a closed connection
            raise ConnectionError(f"another process stopped; the same command resumes: {error}") from error
        return values


@contextmanager
def launched() -> Iterator[Processes]:
    """Meet the other processes, if a launcher started any, and make "cuda" mean this process's own GPU."""
    if int(os.environ.get("WORLD_SIZE", "1")) == 1:
        yield Processes()
        return
    if torch.cuda.is_available():
        torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", "0")) % torch.cuda.device_count())
    # Only small results travel, so Gloo serves GPUs too. One share may end hours after another.
    dist.init_process_group("gloo", timeout=timedelta(days=7))
    try:
        yield Processes(dist.get_rank(), dist.get_world_size())
    finally:
        dist.destroy_process_group()
