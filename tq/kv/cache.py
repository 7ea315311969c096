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
from tq.kv.identity import Identity
from tq.kv.interface import outside_graph
from tq.kv.layer import PackedLayer
from tq.kv.models import select_attention
from tq.kv.names import as_recipe, has_baseline
from tq.kv.recipe import Recipe
from tq.kv.rope import find_rope
from tq.kv.step import Step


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
        self._backend = Backend(backend, next(model.parameters()).device)
        self.waiting: Step | None = None  # A step that cannot store its tokens until it sees their mask.
        self.snapshots: list[tuple[PackedLayer, dict[str, Any]]] = []  # What undoes the current forward pass.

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
        self.packed = [layer for layer in layers if isinstance(layer, PackedLayer)]
        self._empty_layers = {i: deepcopy(x) for i, x in enumerate(layers) if isinstance(x, DynamicLayer)}
        self.is_hybrid = any(isinstance(layer, LinearAttentionCacheLayerMixin) for layer in layers)

        name = type(model).__name__
        if not self.packed:
            raise NotImplementedError(f"{name} has no plain attention layer to pack")
        if self.recipe.evict and all(layer.is_sliding for layer in self.packed):
            raise NotImplementedError(f"{name} has only sliding-window layers: none can evict")
        # The Phi models have another RoPE for texts longer than this. See `__bool__`.
        self._short_context = getattr(config, "original_max_position_embeddings", None) or -1
        self._rope_switches = (getattr(config, "rope_parameters", None) or {}).get("rope_type") == "longrope"
        self._attention = select_attention(model)  # Unpickling this name registers the function.
        self.identity = Identity.of(model)

    @outside_graph
    def update(
        self, key_states: Tensor, value_states: Tensor, layer_idx: int, *args: Any, **kwargs: Any
    ) -> Any:
        """Take new tokens, and return the step through which the attention function reads the layer."""
        layer = self.layers[layer_idx]
        if not isinstance(layer, PackedLayer):
            return super().update(key_states, value_states, layer_idx, *args, **kwargs)
        past, count = layer.get_seq_length(), key_states.shape[-2]
        if self._rope_switches and 0 < past <= self._short_context < past + count:
            raise NotImplementedError(
                f"this model changes its RoPE after {self._short_context} tokens, and must then compute all "
                "its keys again: call reset(), and give it the whole text as the prompt"
            )
        step = Step(self, layer, key_states, value_states)
        try:
            step.begin()
        except BaseException:
            step.undo()
            raise
        return step, step  # The model takes these for its keys and values.

    @property
    def layers(self) -> list[Any]:
        # Someone who calls `update` by hand brings no queries, so tokens that wait for them are stored now.
        if (step := self.waiting) is not None:
            try:
                step.store()
            except BaseException:
                step.undo()
                raise
        return self._layers

    @layers.setter
    def layers(self, layers: list[Any]) -> None:
        self._layers = layers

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
