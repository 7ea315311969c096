"""A reader's method on a set of vectors, for the experiments that have no model."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from tq.experiments.harness.own_methods import check_maker, construct, import_own, is_own, naming_failures
from tq.kv import method as protocol
from tq.kv.recipe import Recipe
from tq.numerics import check_finite


def find_maker(name: str) -> Any:
    """The class or function that `module:name` stands for."""
    if "/" in name or "+" in name:
        raise ValueError(f"method {name!r}: pairs and options are for a cache, and this experiment has none")
    maker = import_own(name)
    if isinstance(maker, Recipe):
        raise ValueError(f"method {name!r} is a cache's recipe: name the class that encodes its vectors")
    check_maker(name, maker, bits=4)
    return maker


class OwnQuantizer:
    """The method sees the vectors as the tokens of one head, (1, 1, vectors, dim), as it would in a cache.

    Its constructor is given `bits` if it requires them. Otherwise it is the same at every width.
    """

    bytes_per_vector: int  # The length of a row of codes, known once something has been encoded.

    def __init__(self, name: str, dim: int, bits: int, seed: int) -> None:
        self.name, self.dim, self.work = name, dim, f"store vectors of width {dim}"
        self.statistics: protocol.Statistics = {}
        maker = import_own(name)
        with naming_failures(name, self.work):
            self.method = construct(maker, dim, seed, bits=bits)
            self.group = protocol.schedule(self.method)[0]

    def fit(self, x: Tensor, device: str) -> None:
        """Show all the vectors, (vectors, dim), to a method that has a `fit`."""
        if hasattr(self.method, "fit"):
            x = x.to(device, copy=True)
            with naming_failures(self.name, self.work):
                self.statistics = protocol.fit(self.method, x[None, None], _positions(x))

    def encode(self, x: Tensor) -> Tensor:
        """(vectors, dim) -> (rows, bytes) uint8. Copies of the last vector complete the last group."""
        x = torch.cat((x, x[-1:].expand(-len(x) % self.group, -1)))
        with naming_failures(self.name, self.work):
            codes = protocol.encode(self.method, x[None, None], _positions(x), self.statistics)[0, 0]
        self.bytes_per_vector = codes.shape[1]
        return codes

    def decode(self, codes: Tensor) -> Tensor:
        """The inverse of `encode` -> (rows, dim) float32."""
        shape = (1, 1, len(codes), self.dim)
        with naming_failures(self.name, self.work):
            x = protocol.decode(
                self.method, codes[None, None].clone(), _positions(codes), self.statistics, shape
            )
            check_finite(x, "the decoded vectors")
        return x[0, 0]


def _positions(x: Tensor) -> Tensor:
    return torch.arange(len(x), device=x.device)


def try_own(methods: Iterable[str], dim: int, widths: Iterable[int], device: str = "cpu") -> None:
    """Run the reader's methods among these on a few vectors, so that one that fails does so at once."""
    x = torch.nn.functional.normalize(torch.randn(256, dim, generator=torch.Generator().manual_seed(0)))
    for bits in widths:
        for name in filter(is_own, methods):
            quantizer = OwnQuantizer(name, dim, bits, 0)
            quantizer.fit(x, device)
            quantizer.decode(quantizer.encode(x.to(device)))
