"""Counting what a query reads in compressed form, so that a cache that compressed nothing gets no score.

Logits cannot tell this. In 16 bits, the order of the arithmetic moves them about as far as good codes do.
"""

from typing import Any

from transformers import Cache
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer, LinearAttentionCacheLayerMixin

from tq.baselines.exact import Exact
from tq.kv.layer import PackedLayer


def compressed_tokens(cache: Cache, position: int) -> int:
    """How many held tokens the query at `position` reads from codes or has lost to eviction, in any layer."""
    return max((_in_layer(layer, position) for layer in cache.layers), default=0)


def _in_layer(layer: Any, position: int) -> int:
    is_plain = type(layer) in (DynamicLayer, DynamicSlidingWindowLayer)
    # A layer that shares another's keys and values has no length of its own.
    if is_plain or isinstance(layer, LinearAttentionCacheLayerMixin) or not hasattr(layer, "get_seq_length"):
        return 0
    if not isinstance(layer, PackedLayer) or (history := layer.history) is None:
        return int(layer.get_seq_length())  # Other caches, such as transformers' quantized one, code it all.
    first = max(position + 1 - layer.sliding_window, 0) if layer.sliding_window else 0
    sinks, counts = history.sink_positions[0].tolist(), []
    for store in (history.keys, history.values):
        evicted = 0 if layer.is_sliding else store.origin
        stop = min(store.coded_until(position), position + 1 - store.window, history.length)
        coded = range(0) if isinstance(store.method, Exact) else range(max(first, store.origin), stop)
        counts.append(evicted + len(coded) - sum(sink in coded for sink in sinks))
    return max(counts)
