"""The attention function `"tq"`: how a model's call reaches the cache, and what its arguments mean."""

from abc import ABC, abstractmethod
from types import SimpleNamespace
from typing import Any, NoReturn

import torch
from torch import Tensor
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from tq.kv.attention import attend_to_tensors
from tq.kv.scoring import Scoring

NAME = "tq"
READ = {"scaling", "softcap", "s_aux", "position_bias", "is_causal", "position_ids"}
# Models pass their own keywords down to attention. These cannot change its output, and any other is refused.
HARMLESS = {
    *("sliding_window", "cache_position", "token_type_ids"),  # The mask already says this.
    *("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k", "seq_idx"),  # So it does this.
    *("use_cache", "return_dict", "logits_to_keep", "labels", "shift_labels", "num_items_in_batch"),
    *("output_attentions", "output_hidden_states", "output_router_logits"),
}


class Handle(ABC):
    """What a cache's `update` returns in place of keys and values. The model passes it on to `attention`."""

    visible: int  # The tokens that a mask would cover, the new ones included.

    @abstractmethod
    def attend(self, query: Tensor, scoring: Scoring, position_ids: Tensor | None = None) -> Tensor:
        """(batch, query heads, queries, dim) -> (batch, queries, query heads, dim)."""

    @abstractmethod
    def undo(self) -> None:
        """Put the cache back as it was before this forward pass."""

    def _refuse(self, *args: Any) -> NoReturn:
        self.undo()
        raise NotImplementedError(
            "the model used a packed cache's keys as a tensor. Either its attention was changed after the "
            f"cache was made (call model.set_attn_implementation({NAME!r})), or it computes on cached keys "
            "outside the attention function, as latent attention does, which packed codes cannot serve"
        )

    __getitem__ = _refuse

    def __getattr__(self, name: str) -> Any:
        if not name.startswith("_") and hasattr(Tensor, name):
            self._refuse()
        raise AttributeError(name)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> NoReturn:
        inputs = (*args, *(kwargs or {}).values())
        flat = (x for item in inputs for x in (item if isinstance(item, list | tuple) else (item,)))
        next(x for x in flat if isinstance(x, Handle))._refuse()


def attention(
    module: Any, query: Tensor, key: Any, value: Any, attention_mask: Tensor | None, **kwargs: Any
) -> tuple[Tensor, None]:
    """Attend through a handle. With any other cache, or none, this is SDPA wherever SDPA is right."""
    if isinstance(key, Handle):
        return _through_handle(module, query, key, attention_mask, kwargs), None
    if kwargs.get("softcap") is None and kwargs.get("s_aux") is None:
        return sdpa_attention_forward(module, query, key, value, attention_mask, **kwargs)
    scoring = read_arguments(module, query, key.shape[2], attention_mask, kwargs)
    if scoring.mask is None and query.shape[2] > 1:  # A static cache's prompt is followed by empty places.
        key, value = key[:, :, : query.shape[2]], value[:, :, : query.shape[2]]
    return attend_to_tensors(query, key, value, scoring), None


@torch.compiler.disable(reason="a TurboQuantCache runs outside the graph, so it needs fullgraph=False")
def _through_handle(
    module: Any, query: Tensor, step: Any, mask: Tensor | None, kwargs: dict[str, Any]
) -> Tensor:
    try:
        return step.attend(
            query, read_arguments(module, query, step.visible, mask, kwargs), kwargs.get("position_ids")
        )
    except BaseException:
        step.undo()
        raise


def read_arguments(
    module: Any, query: Tensor, tokens: int, mask: Tensor | None, kwargs: dict[str, Any]
) -> Scoring:
    """What a call to the attention function asks for, over so many tokens. No argument is dropped unread."""
    if kwargs.get("dropout"):
        raise NotImplementedError(f"the attention {NAME!r} does not support dropout here: call model.eval()")
    for name in kwargs.keys() - READ - HARMLESS - {"dropout"}:
        if kwargs[name] is not None:
            raise NotImplementedError(
                f"{type(module).__name__} passes attention {name!r}, which tq cannot apply"
            )
    scaling, bias, causal = kwargs.get("scaling"), kwargs.get("position_bias"), kwargs.get("is_causal")
    count, causal = query.shape[2], getattr(module, "is_causal", True) if causal is None else causal
    if mask is None and count > 1 and not causal:
        mask = query.new_ones(1, 1, 1, tokens, dtype=torch.bool)
    elif mask is not None and mask.dtype != torch.bool:
        # A mask of floats is added to the scores. Most hold only zeros and a huge negative number.
        added, mask = mask, mask > -1e4
        if (added := added.where(mask, 0)).any():
            bias = added if bias is None else bias + added
    if mask is not None and mask.shape[2] == 1 < count:
        mask = mask.expand(-1, -1, count, -1)
    if bias is not None:
        bias = bias.broadcast_to(torch.broadcast_shapes(bias.shape, (1, 1, count, 1)))
    scaling = query.shape[3] ** -0.5 if scaling is None else scaling
    return Scoring(scaling, mask, bias, kwargs.get("softcap"), kwargs.get("s_aux"))


def exact_attention(query: Tensor, keys: Tensor, values: Tensor, scoring: Scoring) -> Tensor:
    """The prompt's attention, which reads no codes. Where SDPA can do it, it equals the plain cache's."""
    if not scoring.is_plain:
        return attend_to_tensors(query, keys, values, scoring)
    module = SimpleNamespace(num_key_value_groups=query.shape[1] // keys.shape[1], is_causal=True)
    return sdpa_attention_forward(module, query, keys, values, scoring.mask, scaling=scoring.scaling)[0]
