"""Looking inside a model: the queries, keys and values that reach its attention."""

from typing import Any, NamedTuple

import torch
from torch import Tensor


class AttentionInputs(NamedTuple):
    """One layer's tensors after the position encoding: (heads, tokens, dim), float32, on the CPU."""

    queries: Tensor
    keys: Tensor
    values: Tensor


def attention_inputs(model: Any, input_ids: Tensor) -> list[AttentionInputs]:
    """Run one sequence, (1, tokens), through the model and return what each layer's attention was given."""
    # These take seconds to import, and a chapter or a lab with no model never needs them.
    from transformers import AttentionInterface, AttentionMaskInterface

    def record(module: Any, *inputs: Tensor, seen: list[AttentionInputs], **kwargs: Any) -> Any:
        seen.append(AttentionInputs(*(x[0].float().cpu() for x in inputs[:3])))
        return AttentionInterface()["sdpa"](module, *inputs, **kwargs)

    AttentionInterface.register("tq_record", record)
    AttentionMaskInterface.register("tq_record", AttentionMaskInterface()["sdpa"])
    seen: list[AttentionInputs] = []
    before = model.config._attn_implementation
    model.set_attn_implementation("tq_record")
    try:
        with torch.no_grad():
            model.base_model(input_ids.to(model.device), use_cache=False, seen=seen)
    finally:
        model.set_attn_implementation(before)
    return seen
