"""The layers that a cache leaves as transformers made them, such as recurrent ones: counting and saving."""

from copy import copy
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

STATES = ("conv_states", "recurrent_states")
COUNTS = ("cumulative_length", "cumulative_length_linear")  # The tokens seen, where the tensors hold fewer.


def _tensors(layer: Any) -> dict[str, Tensor]:
    held = dict(vars(layer))
    held |= {
        f"{name}.{i}": x for name, item in held.items() if isinstance(item, dict) for i, x in item.items()
    }
    return {name: x for name, x in held.items() if isinstance(x, Tensor)}


def usage(layer: Any) -> tuple[int, int, int]:
    """As `PackedLayer.usage`."""
    tensors = _tensors(layer).values()
    nbytes = sum(x.untyped_storage().nbytes() for x in tensors)
    return nbytes, nbytes - sum(x.nbytes for x in tensors), sum(x.numel() for x in tensors)


def copied(layer: Any) -> Any:
    """A copy that later passes leave alone. They replace keys and values, and change all else in place."""

    def clone(x: Any) -> Any:
        if isinstance(x, dict):
            return {name: item if name in ("keys", "values") else clone(item) for name, item in x.items()}
        return x.clone() if isinstance(x, Tensor) else copy(x)

    twin = copy(layer)
    twin.__dict__ = clone(vars(layer))
    return twin


def check_crop(layer: Any, count: int, length: int) -> None:
    """Refuse to take `count` tokens from a recurrent layer that has not recorded its state at `length`."""
    for i, size in getattr(layer, "conv_kernel_size", {}).items():
        is_lost = size and layer.conv_states[i].shape[-1] < min(size, length) + count
        if layer.recurrent_states[i] is not None:
            is_lost = is_lost or len(getattr(layer, "recurrent_states_history", {}).get(i, ())) < count
        if is_lost or not layer.record_past:
            raise RuntimeError(
                f"a recurrent layer has not recorded its state of {count} tokens ago: call "
                "activate_past_recording() beforehand, or reset() now"
            )


def state(layer: Any) -> tuple[dict[str, int], dict[str, Tensor]]:
    """The layer's counts of tokens, and its tensors."""
    held = {name: x for name, x in _tensors(layer).items() if x.ndim and x.numel()}
    if unknown := [name for name in held if name.partition(".")[0] not in ("keys", "values", *STATES)]:
        raise NotImplementedError(f"a {type(layer).__name__} holds {unknown[0]}, which tq cannot save")
    for i, size in getattr(layer, "conv_kernel_size", {}).items():
        if size:  # While the past is being recorded, the layer holds more or less than the convolution reads.
            held[f"conv_states.{i}"] = pad(held[f"conv_states.{i}"], (size, 0))[..., -size:]
    counts = {name: int(getattr(layer, name)) for name in COUNTS if hasattr(layer, name)}
    return counts, {name: x.to("cpu", copy=True) for name, x in held.items()}


def restore(layer: Any, counts: dict[str, int], held: dict[str, Tensor], dtype: torch.dtype | None) -> None:
    """Fill an empty layer through its own methods, which change less between versions than its attributes."""
    if "keys" in held:
        layer.update(held["keys"].to(dtype), held["values"].to(dtype))
    for name, x in held.items():
        kind, _, i = name.partition(".")
        if kind == "conv_states":
            layer.update_conv_state(x.to(dtype), state_idx=int(i))
        elif kind == "recurrent_states":
            layer.update_recurrent_state(x.to(dtype), state_idx=int(i))
    for name, count in counts.items():
        if hasattr(layer, name):
            now = getattr(layer, name)
            setattr(layer, name, now.fill_(count) if isinstance(now, Tensor) else count)
