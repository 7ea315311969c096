"""Making a transformers model call the attention function `"tq"`, with no harm to its other uses."""

import weakref
from typing import Any

from transformers import AttentionInterface, AttentionMaskInterface
from transformers.masking_utils import sdpa_mask

from tq.kv.interface import NAME, attention

# A model that supports any of these hands all that its attention needs to the attention function.
BACKENDS = ("_supports_sdpa", "_supports_flash_attn", "_supports_flex_attn", "_supports_attention_backend")


class _RegisteredName(str):
    """The name in the model's config. Making one registers the function, and so does unpickling one."""

    def __new__(cls, name: str) -> "_RegisteredName":
        AttentionInterface.register(NAME, attention)
        AttentionMaskInterface.register(NAME, sdpa_mask)  # Without a mask function, padding is ignored.
        return super().__new__(cls, name)


class _ContinuousBatching:
    """Stands in for one model's `init_continuous_batching`, which refuses any attention that it does not
    know. This gives the model its earlier attention back first.
    """

    def __init__(self, model: Any, earlier: str) -> None:
        self.model, self.earlier = weakref.ref(model), earlier  # `del model` must still free the weights.

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        model: Any = self.model()
        if model.config._attn_implementation == NAME:
            model.set_attn_implementation(self.earlier)
        return type(model).init_continuous_batching(model, *args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.model(), self.earlier)


def select_attention(model: Any) -> None:
    """Make the model call `attention`, or say why it cannot and leave it as it is."""
    name, earlier = type(model).__name__, model.config._attn_implementation
    if model.config.is_encoder_decoder:
        raise NotImplementedError(f"{name} is an encoder-decoder model; only decoders are supported")
    if not any(getattr(model, flag, False) for flag in BACKENDS) or not model._can_set_attn_implementation():
        raise NotImplementedError(f"{name} has attention of its own, which tq cannot replace")
    model.set_attn_implementation(_RegisteredName(NAME))
    if earlier != NAME and hasattr(model, "init_continuous_batching"):
        # A compiled or adapted model wraps the real one, on which the method is bound.
        owner = getattr(model.set_attn_implementation, "__self__", model)
        owner.init_continuous_batching = _ContinuousBatching(owner, earlier)
