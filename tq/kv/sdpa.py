"""Attention over plain tensors: transformers' SDPA, kept off PyTorch's quadratic path.

Where several query heads share a key head, transformers passes `enable_gqa`. On CUDA only the Flash and
cuDNN kernels take that, and they need 16 bits and compute capability 8. Otherwise, as on a T4, PyTorch holds
every score at once: 32 GiB for 32 heads and 16,384 tokens. Its memory-efficient kernel does run there,
provided that queries and keys have the same number of heads.
"""

from typing import Any

import torch
from torch import Tensor
from transformers.integrations.sdpa_attention import repeat_kv, sdpa_attention_forward


def sdpa(module: Any, query: Tensor, keys: Tensor, values: Tensor, mask: Any, **options: Any) -> Tensor:
    """(batch, query heads, queries, dim) -> (batch, queries, query heads, value dim)."""
    batch, query_heads, count, dim = query.shape
    group = query_heads // keys.shape[1]
    # Given a mask, transformers matches the heads by itself.
    if group == 1 or mask is not None or _has_grouped_kernel(query):
        return sdpa_attention_forward(module, query, keys, values, mask, **options)[0]

    # The calls below pass no module, or transformers would read the size of a group from it.
    if count == 1 and options.get("position_bias") is None:
        # One token sees every key, so a group's heads can pose as the queries of one head, with no copy.
        folded, options["is_causal"] = query.reshape(batch, -1, group, dim), False
        output = sdpa_attention_forward(None, folded, keys, values, None, **options)[0]
        return output.transpose(1, 2).reshape(batch, 1, query_heads, -1)
    if options.get("is_causal") is None:
        options["is_causal"] = getattr(module, "is_causal", True)
    keys, values = repeat_kv(keys, group), repeat_kv(values, group)
    return sdpa_attention_forward(None, query, keys, values, None, **options)[0]


def _has_grouped_kernel(query: Tensor) -> bool:
    if not query.is_cuda:
        return True
    return query.dtype != torch.float32 and torch.cuda.get_device_capability(query.device)[0] >= 8
