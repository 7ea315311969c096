"""No compression at all: the method for tokens that eviction keeps, and a check on the cache itself."""

import torch
from torch import Tensor


class Exact:
    """Each vector's own bytes, in the model's dtype."""

    def __init__(self, dim: int, seed: int, dtype: torch.dtype) -> None:
        self.dtype = dtype

    def encode(self, x: Tensor) -> Tensor:
        return x.to(self.dtype).contiguous().view(torch.uint8)

    def decode(self, codes: Tensor) -> Tensor:
        return codes.view(self.dtype)
