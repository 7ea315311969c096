"""llama-perplexity's protocol, for our caches too: every token is read from codes, and half are scored."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from tq.baselines.ggml import Ggml, RotatedGgml
from tq.kv.argument import cache_argument
from tq.kv.cache import TurboQuantCache
from tq.kv.recipe import Recipe

FLOOR = 16  # llama-perplexity tells apart no logits further than this below the largest.


class Interleaved:
    """A method that sees a key's channels in the order in which llama.cpp holds a Llama's.

    transformers puts the two channels of a RoPE pair half a head apart, and llama.cpp side by side. Other
    channels then share a block of 32, and so a step.
    """

    def __init__(self, kind: type[Ggml], dim: int, seed: int) -> None:
        self.method = kind(dim, seed)

    def encode(self, x: Tensor) -> Tensor:
        return self.method.encode(x.unflatten(-1, (2, -1)).mT.flatten(-2))

    def decode(self, codes: Tensor) -> Tensor:
        return self.method.decode(codes).unflatten(-1, (-1, 2)).mT.flatten(-2)


INTERLEAVED = {
    "q4_0-interleaved": Recipe(partial(Interleaved, Ggml), Ggml),
    "q4_0-rotated-interleaved": Recipe(partial(Interleaved, RotatedGgml), partial(RotatedGgml, keys=False)),
}


@torch.no_grad()
def predictions(model: Any, cache: Any, ids: Tensor) -> Tensor:
    """Log-probabilities, (scored tokens, vocabulary), for the second half of a window, (tokens,).

    Our cache reads a prompt exactly, and llama.cpp's does not. So the prompt here is one token of padding,
    which nothing attends to, and the whole window comes after it. A method that keeps statistics first sees
    the window's first eighth as its prompt, and those tokens are then cropped.
    """
    padded = torch.cat([ids[:1], ids])[None]
    places = torch.arange(-1, len(ids))[None]

    def feed(start: int, stop: int, keep: int = 1) -> Tensor:
        where = {"attention_mask": places[:, :stop] >= 0, "position_ids": places[:, start:stop].clamp(min=0)}
        arguments = where | cache_argument(model, cache)
        return model(padded[:, start:stop], use_cache=True, logits_to_keep=keep, **arguments).logits[0]

    feed(0, 1)
    if isinstance(cache, TurboQuantCache) and any(hasattr(x, "fit") for x in cache.packed[0].methods):
        cache.reset()
        feed(0, 1 + len(ids) // 8)
        cache.crop(-(len(ids) // 8))
    return feed(1, 1 + len(ids), keep=len(ids) - len(ids) // 2)[:-1].float().log_softmax(-1)


def scores(log_q: Tensor, log_p: Tensor, targets: Tensor) -> dict[str, Tensor]:
    """KL(p ‖ q) and the loss under q, for each token. Both are (scored tokens, vocabulary).

    The program's saved predictions have a floor, and its KL leaves out the least likely tokens. Ours are
    treated alike.
    """
    log_q = log_q.maximum(log_q.amax(-1, keepdim=True) - FLOOR)
    kl = (log_p.exp() * (log_p - log_q)).where(log_p > -FLOOR, 0).sum(-1)
    return {"kl": kl, "loss": -log_q.gather(-1, targets[:, None])[:, 0]}
