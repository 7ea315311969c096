"""How far a cache moves a model's predictions: KL from the plain cache, and the loss on the true text."""

from typing import Any

import torch
from torch import Tensor

from tq.experiments.harness.models import cache_argument


@torch.no_grad()
def logits_after_prompt(model: Any, cache: Any, ids: Tensor, prompt: int, piece: int = 2048) -> Tensor:
    """Give the model `ids`, (tokens,), and return its logits for those after the first `prompt`.

    The prompt attends to exact keys and values under every method, so its logits would measure nothing.
    """
    ids, arguments = ids.to(model.device)[None], cache_argument(model, cache)
    model(ids[:, :prompt], use_cache=True, logits_to_keep=1, **arguments)
    pieces = [model(x, use_cache=True, **arguments).logits[0] for x in ids[:, prompt:].split(piece, dim=1)]
    return torch.cat(pieces) if len(pieces) > 1 else pieces[0]


def kl_and_loss(logits: Tensor, plain: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """Logits (tokens, vocabulary) -> for each token, KL(plain ‖ ours) and the loss on `targets`, in nats."""
    kl, loss = [], []
    for ours, theirs, true in zip(logits.split(32), plain.split(32), targets.split(32), strict=True):
        ours, theirs = ours.float().log_softmax(-1), theirs.float().log_softmax(-1)
        kl.append((theirs.exp() * (theirs - ours)).sum(-1))
        loss.append(-ours.gather(-1, true.to(ours.device)[:, None])[:, 0])
    return torch.cat(kl).cpu(), torch.cat(loss).cpu()
