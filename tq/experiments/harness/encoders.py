"""The fastest way to encode a matrix of vectors, for the experiments that time it."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from tq.backends import Backend
from tq.base import Quantizer


@contextmanager
def quiet_fallback() -> Iterator[None]:
    """Hide the warning that PyTorch runs in place of a kernel, for a result that records which one ran."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "tq is using plain PyTorch", RuntimeWarning)
        yield


def find_encoder(
    quantizer: Quantizer, device: torch.device, backend: str = "auto"
) -> tuple[str, Callable[[Tensor], Tensor]]:
    """The name of the backend that serves, and its function from (vectors, dim) float32 to their codes."""
    kernels = Backend(backend, device)
    with quiet_fallback():
        fused = kernels.find("encoder", quantizer, device)
    return (kernels.expected, fused) if fused else ("torch", quantizer.encode_unchecked)
