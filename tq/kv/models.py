"""Making a model call the attention function `"tq"` and check its input, with no harm to its other uses."""

import weakref
from typing import Any

from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface, GenerationMixin
from transformers.masking_utils import sdpa_mask

from tq.kv.interface import NAME, attention, outside_graph, uses_keyword

# A model that supports any of these hands all that its attention needs to the attention function.
BACKENDS = ("_supports_sdpa", "_supports_flash_attn", "_supports_flex_attn", "_supports_attention_backend")


class Registration:
    """Making one registers the function `"tq"`, and so does unpickling one in another process."""

    def __init__(self) -> None:
        AttentionInterface.register(NAME, attention)
        AttentionMaskInterface.register(NAME, sdpa_mask)  # Without a mask function, padding is ignored.

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), ()


class _ContinuousBatching:
    """One model's `init_continuous_batching`, which refuses "tq". This restores the earlier attention."""

    def __init__(self, model: Any, earlier: str) -> None:
        self.model, self.earlier = weakref.ref(model), earlier  # `del model` must still free the weights.

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        model: Any = self.model()
        if model.config._attn_implementation == NAME:
            model.set_attn_implementation(self.earlier)
        return type(model).init_continuous_batching(model, *args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.model(), self.earlier)


def _before_forward(model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """A hook on the model, which does nothing unless the model is given a packed cache."""
    for cache in (kwargs.get("past_key_values"), kwargs.get("cache")):
        if cache is not None and hasattr(cache, "packed"):
            _check_continues(model, cache, args[0] if args else kwargs.get("input_ids"), kwargs)
            if getattr(cache.recipe.keys, "needs_positions", False):
                _check_positions(args[0] if args else kwargs.get("input_ids"), kwargs)


@outside_graph
def _check_continues(model: Any, cache: Any, ids: Tensor | None, inputs: dict[str, Any]) -> None:
    """Refuse input that starts a text again. The cache itself sees only keys, so it could not tell."""
    tokens = inputs.get("inputs_embeds") if ids is None else ids
    past = cache.get_seq_length()
    if tokens is None or not past:
        return
    count, mask, positions = tokens.shape[1], inputs.get("attention_mask"), inputs.get("position_ids")
    if inputs.get("use_cache") is False and count == past + 1:
        raise ValueError("pass use_cache=True to generate, or it sends the whole text at every step")
    restarts = isinstance(mask, Tensor) and mask.ndim == 2 and mask.shape[1] < past + count
    # Reading the positions waits for a GPU, which a decode step must not do.
    if mask is None and positions is not None and (count > 1 or positions.is_cpu):
        if positions.shape[:-2] == (1,) and getattr(model.base_model, "rope_deltas", None) is not None:
            positions = positions[0] - model.base_model.rope_deltas[0]  # M-RoPE shifts them after an image.
        restarts = positions.ndim == 2 and int(positions[0, 0]) < past
    if restarts or not count:
        raise ValueError(
            f"the cache holds {past} tokens, and this input does not continue them: its mask is too short, "
            "or its positions start too early. For another prompt, call reset() or make a new cache"
        )


@outside_graph
def _check_positions(ids: Tensor | None, inputs: dict[str, Any]) -> None:
    """Refuse input in which a key's position is not its place in the cache, less the padding on its left."""
    tokens, mask = inputs.get("inputs_embeds") if ids is None else ids, inputs.get("attention_mask")
    # A decode step is not checked, since that waits for a GPU.
    if tokens is None or tokens.shape[1] == 1 or not isinstance(mask, Tensor) or mask.ndim != 2:
        return
    if (mask[:, 1:] < mask[:, :-1]).any() or (inputs.get("position_ids") is None and not mask.all()):
        raise ValueError(
            "this recipe undoes RoPE, so it takes padding only on the left, with position_ids that start at "
            "the first real token, as generate gives them. A recipe with fast=True takes any padding"
        )


def select_attention(model: Any) -> Registration:
    """Make the model call `attention`, or say why it cannot and leave it as it is."""
    name, earlier = type(model).__name__, model.config._attn_implementation
    if model.config.is_encoder_decoder:
        raise NotImplementedError(f"{name} is an encoder-decoder model; only decoders are supported")
    if not any(getattr(model, flag, False) for flag in BACKENDS) or not model._can_set_attn_implementation():
        raise NotImplementedError(f"{name} has attention of its own, which tq cannot replace")
    # A compiled or adapted model wraps the one that generates, and so may a multimodal one.
    generators = [module for module in model.modules() if isinstance(module, GenerationMixin)]
    if not all(generator._supports_default_dynamic_cache() for generator in generators):
        raise NotImplementedError(f"{name} takes only a cache class of its own")
    indexed = {type(module) for module in model.modules() if getattr(module, "indexer", None) is not None}
    if any(uses_keyword(kind, keyword) for kind in indexed for keyword in ("indices", "block_indices")):
        raise NotImplementedError(f"{name} has sparse attention, whose choice of tokens tq cannot apply")
    registration = Registration()
    model.set_attn_implementation(NAME)
    for module in model.modules():
        if hasattr(module, "config"):  # Any part that can look up the name may be pickled alone.
            module._tq_registration = registration
    for generator in generators:
        if _before_forward not in generator._forward_pre_hooks.values():
            generator.register_forward_pre_hook(_before_forward, with_kwargs=True)
        if earlier != NAME:
            generator.init_continuous_batching = _ContinuousBatching(generator, earlier)
    return registration
