"""Which tokens a cache holds, so that it can refuse another text. Keys and values alone would not show it."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from tq.kv.identity import EMBEDDINGS, Identity

UNKNOWN = -1  # The token came from an old file, or through `update` by hand.


def as_ids(tokens: Tensor) -> Tensor:
    """A call's ids, (batch, tokens) int32. In place of an embedding stands a hash of it, below `UNKNOWN`."""
    if tokens.ndim == 2:
        return tokens.to(torch.int32, copy=True)
    bits = tokens.detach().flatten(2).bfloat16().view(torch.int16)
    factors = torch.arange(1, 2 * bits.shape[2], 2, dtype=torch.int32, device=bits.device) ** 3
    return -2 - ((bits * factors).sum(2, dtype=torch.int32) & (2**30 - 1))


def secret_of(model: Any) -> bytes:
    """The key to the ids in a file: the signs of some embeddings, which a 16-bit copy has too."""
    return np.signbit(Identity.of(model, EMBEDDINGS).weights.get("weight", [])).tobytes()


@dataclass(frozen=True)
class Text:
    """The ids of a cache's first tokens. Any tokens after them are unknown."""

    ids: Tensor | None = None  # (batch, tokens) int32
    # A file keeps only a digest of the tokens whose codes were dropped. Between each edge and the next, all
    # of a row's ids are such a digest.
    edges: tuple[int, ...] = (0,)

    def extended(self, past: int, ids: Tensor) -> Self:
        """With more ids, from position `past` on."""
        old = ids[:, :0] if self.ids is None else self.ids.to(ids.device)
        if old.shape[1] != past:
            old = pad(old, (0, past - old.shape[1]), value=UNKNOWN)
        return type(self)(torch.cat((old, ids), dim=1), self.edges)

    def mapped(self, function: Callable[[Tensor], Tensor]) -> Self:
        return self if self.ids is None else replace(self, ids=function(self.ids))

    def shared_with(self, prompt: Tensor, embed: Callable[[Tensor], Tensor]) -> int | None:
        """How many tokens a prompt of ids or embeddings shares with the text. None if it differs nowhere."""
        if self.ids is None or len(self.ids) % len(prompt):  # The layers refuse another batch size.
            return None
        given = as_ids(prompt[:, : self.ids.shape[1]]).to(self.ids.device)
        given = _digested(given, self.edges).repeat_interleave(len(self.ids) // len(given), 0)  # For beams.
        held = self.ids[:, : given.shape[1]]
        same = (held == given) | (held == UNKNOWN)
        # Where one side has an id and the other an embedding, the id is embedded too.
        mixed = ~same & ((held < 0) != (given < 0))
        mixed[:, : self.edges[-1]] = False
        if mixed.any():
            embedded = embed(held.maximum(given)[mixed][None].long())
            same[mixed] = as_ids(embedded)[0].to(held.device) == held.minimum(given)[mixed]
        return None if same.all() else int(same.all(0).byte().argmin())

    def stored(self, secret: bytes, dropped: int) -> tuple[dict[str, Any], dict[str, Tensor]]:
        """The header's entry and the tensor for a file, which has no codes for the first `dropped` tokens.

        The first layer's codes give the text away to anyone who has the model, and so may the ids. To anyone
        else they must not, so they are enciphered.
        """
        if self.ids is None:
            return {}, {}
        ids, edges = self.ids.cpu(), self.edges
        if (dropped := min(dropped, ids.shape[1])) > edges[-1]:
            ids, edges = _digested(ids, (edges[-1], dropped)), (*edges, dropped)
        digest = _digest(ids, secret)
        return {"edges": edges, "digest": digest}, {"text": ids ^ _key_stream(secret, digest, ids.shape)}

    @classmethod
    def restored(cls, state: dict[str, Any], stored: Tensor, secret: bytes) -> Self:
        ids = stored ^ _key_stream(secret, state["digest"], stored.shape)
        if _digest(ids, secret) != state["digest"]:
            raise ValueError("the text in this cache's file cannot be read with this model's embeddings")
        return cls(ids, tuple(state["edges"]))


def _digest(ids: Tensor, secret: bytes = b"") -> str:
    return hashlib.sha256(secret + ids.cpu().numpy().tobytes()).hexdigest()


def _key_stream(secret: bytes, digest: str, shape: torch.Size) -> Tensor:
    """Noise to add to the ids. Their digest makes it differ from one text to the next."""
    stream = hashlib.shake_256(secret + digest.encode()).digest(4 * shape.numel())
    return torch.frombuffer(bytearray(stream), dtype=torch.int32).view(shape)


def _digested(ids: Tensor, edges: tuple[int, ...]) -> Tensor:
    ids = ids.clone()
    for start, stop in pairwise(edges):
        for row in ids[:, start:stop]:
            row[:] = UNKNOWN if (row == UNKNOWN).any() else int(_digest(row)[:8], 16) >> 1
    return ids
