"""Choosing a device and a model that suits it, and loading that model."""

import os
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from tq.kv.argument import cache_argument as cache_argument

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
BLOCK = 512  # This many rows of a weight are upcast at a time, so no float32 copy of the model is made.
GIB = 2**30
Loaded = tuple[Any, Any]  # A model and its tokenizer.


def pick_device() -> str:
    """`"cuda"` where there is a GPU, else `"cpu"`."""
    return "cuda" if torch.cuda.is_available() else "cpu"


def pick_dtype(device: str | torch.device) -> torch.dtype:
    """float32 on a CPU. On a GPU, the 16-bit type that its hardware computes in."""
    if torch.device(device).type != "cuda":
        return torch.float32
    # A T4 (capability 7.5) says that it supports bfloat16, but only emulates it.
    return torch.bfloat16 if torch.cuda.get_device_capability(device)[0] >= 8 else torch.float16


class Card(NamedTuple):
    """For a GPU of at least `memory` GiB: an ungated model, the longest prompt, and the rows a task.

    `--scale gpu` runs these. The sizes are estimates, not from runs.
    """

    memory: int
    model: str
    longest: int
    rows: int | None


T4 = Card(0, "HuggingFaceTB/SmolLM3-3B", 16_000, 12)  # Here it is time, not memory, that sets the limits.
LARGE = Card(70, "ibm-granite/granite-3.3-8b-instruct", 104_000, None)  # An A100 or H100 of 80 GB.


def total_memory(device: str) -> int:
    """The bytes of a GPU, or else of the machine. Free memory is not used, since it varies between runs."""
    if device.startswith("cuda"):
        return torch.cuda.get_device_properties(device).total_memory
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def card_for(device: str) -> Card:
    """The preset for this GPU."""
    return LARGE if total_memory(device) >= LARGE.memory * GIB else T4


def load_model(name: str, device: str | torch.device, dtype: torch.dtype, causal: bool = True) -> Loaded:
    """A causal language model or else an encoder, frozen, and its tokenizer, from the Hub or a folder."""
    # transformers takes seconds to import, and the experiments on vectors seldom need it.
    from transformers import AutoModel, AutoModelForCausalLM, AutoTokenizer
    from transformers.utils import logging

    logging.disable_progress_bar()
    kind, wanted = (AutoModelForCausalLM, "a causal language model") if causal else (AutoModel, "an encoder")
    try:
        tokenizer = AutoTokenizer.from_pretrained(name)
        # Weights in any other format are pickles, which can run code.
        model = kind.from_pretrained(name, dtype=dtype, use_safetensors=True)
    except OSError as error:
        raise OSError(
            f"could not load the model {name!r}. If it is gated, accept its licence on huggingface.co and "
            f"run `hf auth login`. If the Hub is out of reach, give a local folder. The cause: {error}"
        ) from error
    except MemoryError:
        raise
    except Exception as error:  # The readers of damaged weights, configs and tokenizers share no class.
        raise OSError(
            f"could not load the model {name!r}: its files are damaged, or are not those of {wanted}. "
            f"The cause: {type(error).__name__}: {error}"
        ) from error
    upcast_where_faster(model.to(device))
    return model.eval().requires_grad_(False), tokenizer


class UpcastLinear(nn.Linear):
    """A linear layer that keeps 16-bit weights and multiplies in float32.

    Without AVX-512, PyTorch multiplies 16-bit matrices one dot product at a time, at a tenth of float32's
    speed. Both ways sum in float32 and round once, so upcasting changes only the order of the sums.
    """

    def forward(self, x: Tensor) -> Tensor:
        if x.numel() <= self.in_features or x.device.type != "cpu":  # One token is as fast without.
            return super().forward(x)
        weights, wide = self.weight.split(BLOCK), x.float()
        biases = [None] * len(weights) if self.bias is None else self.bias.float().split(BLOCK)
        blocks = [linear(wide, w.float(), b).to(x.dtype) for w, b in zip(weights, biases, strict=True)]
        return torch.cat(blocks, dim=-1)


def upcast_where_faster(model: nn.Module) -> None:
    """Make the model's 16-bit linear layers upcast, if their processor has no 16-bit arithmetic."""
    if torch.backends.cpu.get_cpu_capability() != "AVX2":
        return
    for layer in model.modules():
        if type(layer) is nn.Linear and layer.weight.is_cpu and layer.weight.element_size() == 2:
            layer.__class__ = UpcastLinear
