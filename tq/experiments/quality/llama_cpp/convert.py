"""Writing a Llama model as a float16 GGUF file, which is what llama.cpp reads.

The file's vocabulary is not the model's. Token 17 is spelt "17;", so a text made by `spell` gives llama.cpp
exactly the tokens that we choose, whatever the model's tokenizer. The file is for measuring, not for chat.
"""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from tq.experiments.experiment import optional

ROPE_TYPES = ("default", "linear", "llama3")  # These only divide each frequency by a constant.


def spell(ids: Iterable[int]) -> str:
    """The text that the converted model reads as these tokens."""
    return "".join(f"{token};" for token in ids)


def check_convertible(config: Any) -> None:
    """Refuse a model that llama.cpp's Llama architecture would compute differently."""
    if config.model_type != "llama":
        raise ValueError(f"llama-cpp converts only Llama-architecture models, not {config.model_type!r}")
    if config.hidden_act != "silu":
        raise ValueError(f"llama.cpp's Llama has the activation 'silu', not {config.hidden_act!r}")
    if (kind := config.rope_parameters["rope_type"]) not in ROPE_TYPES:
        raise ValueError(f"llama-cpp converts the RoPE types {', '.join(ROPE_TYPES)}, not {kind!r}")


def interleave(x: Tensor, dim: int) -> Tensor:
    """Reorder (heads * dim, ...). transformers' RoPE pairs channel i with i + dim / 2, ggml's with i + 1."""
    return x.unflatten(0, (-1, 2, dim // 2)).transpose(1, 2).flatten(0, 2)


def write_gguf(model: Any, path: Path) -> None:
    """Matrices are stored in float16 and vectors in float32, as by llama.cpp's own converter."""
    gguf, config = optional("gguf"), model.config
    check_convertible(config)
    dim, base = config.head_dim, config.rope_parameters["rope_theta"]
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_F16)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_key_length(dim)
    writer.add_value_length(dim)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_dimension_count(dim)
    writer.add_rope_freq_base(base)
    writer.add_tokenizer_model("rwkv")  # This tokenizer takes the longest match, and adds no token.
    writer.add_token_list([spell([token]) for token in range(config.vocab_size)])

    if config.rope_parameters["rope_type"] != "default":
        unscaled = base ** -(torch.arange(0, dim, 2) / dim)
        writer.add_tensor("rope_freqs.weight", (unscaled / model.model.rotary_emb.inv_freq).numpy())
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, parameter in model.named_parameters():  # A tied output matrix is left out, as it should be.
        x = interleave(parameter, dim) if ".q_proj." in name or ".k_proj." in name else parameter
        x = x.half() if x.ndim == 2 else x.float()
        writer.add_tensor(names.get_name(name, try_suffixes=(".weight", ".bias")), x.numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
