"""A transformers cache that holds keys and values as packed codes."""

from copy import deepcopy
from typing import Any, Self

import torch
from torch import Tensor
from transformers import Cache, DynamicCache
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer, LinearAttentionCacheLayerMixin

from tq.backends import Backend
from tq.files import FilePath
from tq.kv import saving, stock_layers
from tq.kv.history import History
from tq.kv.identity import Identity
from tq.kv.interface import Handle, exact_attention, outside_graph
from tq.kv.layer import PackedLayer
from tq.kv.models import select_attention
from tq.kv.names import as_recipe, has_baseline
from tq.kv.recipe import Recipe
from tq.kv.rope import find_rope
from tq.kv.scoring import Scoring
from tq.kv.weights import device_of


class TurboQuantCache(Cache):
    """A KV cache of packed codes. Pass it to `generate` or to the model as you would a `DynamicCache`.

    The first call, the prompt, attends to exact keys and values. Every later query reads codes, except for
    the recipe's sinks and window. The constructor selects the attention function `"tq"` on the model; with
    any other cache that function is plain attention.

    Args:
        model: A decoder-only transformers model.
        recipe: A name such as `"mse-4"`, `"book-3"`, `"q8_0/q4_0"` or `"fast-3"`, or a `Recipe`.
        backend: `"numba"` (CPU), `"triton"` (CUDA), `"torch"` (any device and method), or `"auto"`, which
            takes the fastest, and warns once if that is `"torch"`, unless the recipe is a baseline.
    """

    def __init__(self, model: Any, recipe: str | Recipe = "mse-4", backend: str = "auto") -> None:
        if not hasattr(model, "set_attn_implementation"):
            raise TypeError(f"the first argument must be a transformers model, not {type(model).__name__}")
        self.recipe = as_recipe(recipe, model)
        if backend == "auto" and has_baseline(self.recipe):
            backend = "torch"
        for maker in (self.recipe.keys, self.recipe.values):
            if hasattr(maker, "check_model"):
                maker.check_model(model)
        self._backend = Backend(backend, device_of(model))
        # What undoes the current forward pass: by their places, the layers' histories from before it.
        self.before_pass: dict[int, History | None] = {}

        # The stock cache knows which layers slide and which are recurrent. Recurrent layers stay as they
        # are, and so do the layers that attend to an image.
        layers = DynamicCache(config=model.config).layers
        config = model.config.get_text_config(decoder=True)
        cross_attention = getattr(config, "cross_attention_layers", None) or ()
        for index, layer in enumerate(layers):
            if type(layer) in (DynamicLayer, DynamicSlidingWindowLayer) and index not in cross_attention:
                sliding_window = getattr(layer, "sliding_window", None)
                rope = find_rope(model, index) if self.recipe.centre or callable(self.recipe.keys) else None
                layers[index] = PackedLayer(
                    self.recipe, self._backend, index, len(layers), sliding_window, rope
                )
                if cross_attention:  # Such a model asks every layer how many keys of an image it holds.
                    layers[index].keys = torch.empty(0)
        super().__init__(layers=layers)
        self._empty_layers = {i: deepcopy(x) for i, x in enumerate(layers) if isinstance(x, DynamicLayer)}
        self.is_hybrid = any(isinstance(layer, LinearAttentionCacheLayerMixin) for layer in layers)

        name = type(model).__name__
        if not self.packed:
            raise NotImplementedError(f"{name} has no plain attention layer to pack")
        if self.recipe.evict and all(layer.is_sliding for layer in self.packed):
            raise NotImplementedError(f"{name} has only sliding-window layers: none can evict")
        self._last_updated = self.packed[0].index
        # The Phi models have another RoPE for texts longer than this. See `__bool__`.
        self._short_context = getattr(config, "original_max_position_embeddings", None) or -1
        self._rope_switches = (getattr(config, "rope_parameters", None) or {}).get("rope_type") == "longrope"
        self._registration = select_attention(model)  # An unpickled cache needs the function too.
        self.identity = Identity.of(model)

    @outside_graph
    def update(
        self, key_states: Tensor, value_states: Tensor, layer_idx: int, *args: Any, **kwargs: Any
    ) -> Any:
        """Store new tokens, and return the step through which the attention function reads the layer."""
        layer = self.layers[layer_idx]
        if not isinstance(layer, PackedLayer):
            return super().update(key_states, value_states, layer_idx, *args, **kwargs)
        if waiting := self.layers[self._last_updated].waiting:  # Only one layer's tokens ever wait.
            waiting.store()
        self._last_updated = layer_idx
        past, count = layer.get_seq_length(), key_states.shape[-2]
        if self._rope_switches and 0 < past <= self._short_context < past + count:
            raise NotImplementedError(
                f"this model changes its RoPE after {self._short_context} tokens, and must then compute all "
                "its keys again: call reset(), and give it the whole text as the prompt"
            )
        step = Step(self, layer_idx, key_states, value_states, past)
        try:
            step.needs_queries = layer.receive(key_states, value_states)
        except BaseException:
            step.undo()
            raise
        if step.needs_queries:
            layer.waiting = step
        else:
            step.store()
        return step, step  # The model takes these for its keys and values.

    @property
    def packed(self) -> list[PackedLayer]:
        """The layers that hold codes."""
        return [layer for layer in self.layers if isinstance(layer, PackedLayer)]

    @property
    def nbytes(self) -> int:
        """The storage held: codes, exact tokens, statistics, spare capacity and any unpacked layers."""
        return self._usage()[0]

    @property
    def bits_per_value(self) -> float:
        """`nbytes` less the spare capacity, in bits for each number that a plain cache would hold."""
        held, spare, values = self._usage()
        return 8 * (held - spare) / values if values else 0.0

    @property
    def backend(self) -> str:
        """The backend that runs the decode steps. Where layers differ, their backends joined by `+`."""
        return "+".join(sorted({layer.path for layer in self.packed if layer.path})) or self._backend.expected

    def _usage(self) -> tuple[int, int, int]:
        rows = [x.usage() if isinstance(x, PackedLayer) else stock_layers.usage(x) for x in self.layers]
        held, spare, values = map(sum, zip(*rows, strict=True))
        return held, spare, values

    def crop(self, tokens_to_remove: int) -> None:
        """Forget the last tokens: `crop(-5)` removes five."""
        tokens_to_remove = int(tokens_to_remove)
        if tokens_to_remove > 0:
            raise ValueError(f"crop takes a negative number of tokens to remove, not {tokens_to_remove}")
        others = [layer for layer in self.layers if not isinstance(layer, PackedLayer)]
        for layer in self.packed:
            layer.check_crop(tokens_to_remove)
        for layer in others + self.packed:  # Recurrent layers go first, because they may still refuse.
            layer.crop(tokens_to_remove)

    def reset(self) -> None:
        """Forget everything. Unpacked attention layers are replaced, since `reset` may only zero them."""
        super().reset()
        for index, layer in self._empty_layers.items():
            self.layers[index] = deepcopy(layer)

    def save(self, path: FilePath) -> None:
        """Write a safetensors file. If that is interrupted, a file that was already there stays whole."""
        saving.save(self, path)

    @classmethod
    def load(
        cls, path: FilePath, model: Any, recipe: str | Recipe | None = None, backend: str = "auto"
    ) -> Self:
        """The cache that `save` wrote, on the model's device. Another model is refused.

        Args:
            path: The file.
            model: The model that filled the cache, or a copy of it on any device.
            recipe: The same recipe again. It is needed only for a method of your own or a fitted recipe.
            backend: As for the constructor. It need not be the one that filled the cache.
        """
        return saving.load(cls, path, model, recipe, backend)

    def __bool__(self) -> bool:
        # When a text first outgrows a Phi model's short context, its `generate` silently replaces the cache
        # by a plain one, but only `if past_key_values`. So this cache is false while it is that short. It is
        # then kept, and `update` refuses the step if the RoPE really changes.
        return self._short_context < 0 or self.get_seq_length() > self._short_context

    def __repr__(self) -> str:
        return f"TurboQuantCache({self.recipe}, tokens={self.get_seq_length()}, nbytes={self.nbytes})"


class Step(Handle):
    """What `update` hands to the attention function: one layer's new tokens, and how to undo the pass.

    `update` sees neither the queries nor the mask, which tells where the padding is. If the layer needs
    either to store the tokens, they wait here until `attend`.
    """

    needs_queries = False

    def __init__(self, cache: TurboQuantCache, place: int, keys: Tensor, values: Tensor, past: int) -> None:
        self.cache, self.place, self.new_keys, self.new_values = cache, place, keys, values
        self.layer: PackedLayer = cache.layers[place]
        count = keys.shape[-2]
        self.past, self.length = past, past + count  # With no past, this is the prompt.
        self.visible = self.length - self.layer.first_visible(past)
        self.history: Any = None  # What these tokens' queries read, once the tokens are stored.

        # A prompt or a turn may fail in any layer, so each step hands the old histories on to the next.
        # A decode step does not, since they would keep old buffers alive when all layers grow.
        # Nor does a hybrid model's later turn, since its recurrent layers cannot be put back.
        earlier, cache.before_pass, self.before = cache.before_pass, {}, {place: self.layer.history}
        if not past or (count > 1 and not cache.is_hybrid):
            self.before |= {other: history for other, history in earlier.items() if other < place}
            if self.layer is not cache.packed[-1]:
                cache.before_pass = self.before

    def attend(self, query: Tensor, scoring: Scoring) -> Tensor:
        count, mask = query.shape[2], scoring.mask
        fits = mask is None or (len(mask) in (1, len(query)) and count == mask.shape[2] <= mask.shape[3])
        if mask is not None and not fits:
            raise ValueError(f"a mask of shape {tuple(mask.shape)} does not fit {count} queries")
        if self.needs_queries:
            self.store(query, scoring)
        if not self.past:
            return exact_attention(query, self.new_keys, self.new_values, scoring)
        return self.layer.attend(query, self.history, scoring)

    def store(self, query: Tensor | None = None, scoring: Scoring | None = None) -> None:
        """Append the tokens. If they had to be stored without the queries that they need, do it again."""
        if self.history is not None and not self.needs_queries:
            return
        layer = self.layer
        layer.history, layer.waiting = self.before[self.place], None
        try:
            self.history = layer.append(self.new_keys, self.new_values, query, scoring)
        except BaseException:
            self.undo()
            raise
        self.needs_queries &= query is None

    def undo(self) -> None:
        cache = self.cache
        for place, history in self.before.items():
            cache.layers[place].history = history
        self.layer.waiting, cache.before_pass = None, {}
        if not any(layer.is_initialized for layer in cache.packed):
            cache.reset()  # A failed prompt has also passed through the recurrent layers.

    def to(self, *args: Any, **kwargs: Any) -> Self:
        """A layer that shares another's keys and values asks for them on its own device."""
        if self.new_keys.new_empty(0).to(*args, **kwargs).device != self.new_keys.device:
            self.undo()
            raise NotImplementedError("layers that share keys and values must be on the same device")
        return self
