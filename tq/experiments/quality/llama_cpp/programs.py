"""Writing a Llama model as a GGUF file, running llama.cpp's programs on it, and reading what they report."""

import json
import os
import re
import shutil
import struct
import subprocess
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from tq.experiments.experiment import optional

ROPE_TYPES = ("default", "linear", "llama3")  # These only divide each frequency by a constant.
PROGRAMS = ("llama-perplexity", "llama-bench")
# The programs log from a thread that they do not wait for, so on a busy machine their last lines can be lost
# (llama.cpp's issue 22142). Such a run is repeated.
ATTEMPTS = 30


class CacheType(NamedTuple):
    """A type for both keys and values. llama.cpp rotates only the quantized types."""

    type: str
    rotated: bool


# After the prefix, each quantized cache has the name of our copy of it.
PREFIX = "llama.cpp "
PLAIN = f"{PREFIX}f16"
CACHES = {
    PLAIN: CacheType("f16", False),
    **{f"{PREFIX}{kind}-rotated": CacheType(kind, True) for kind in ("q8_0", "q4_0")},
    **{f"{PREFIX}{kind}": CacheType(kind, False) for kind in ("q8_0", "q4_0")},
}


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
    """Matrices are stored in float16 and vectors in float32, as by llama.cpp's own converter.

    The file's vocabulary is not the model's. Token 17 is spelt "17;", so a text made by `spell` gives
    llama.cpp exactly the tokens that we choose. The file is for measuring, not for chat.
    """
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


def find_program(name: str) -> Path:
    """Where one of `PROGRAMS` is."""
    if not (path := shutil.which(name)):
        raise FileNotFoundError(
            f"{name} is not on PATH. Build llama.cpp from https://github.com/ggml-org/llama.cpp, or run "
            "`micromamba create -p DIR -c conda-forge llama.cpp`, and add the programs' folder to PATH"
        )
    return Path(path)


def call(name: str, cache: str, *arguments: Any) -> subprocess.CompletedProcess[str]:
    """Run a program with this cache, on as many threads as PyTorch has."""
    (kind, rotated), threads = CACHES[cache], torch.get_num_threads()
    # llama.cpp also takes its flags from variables such as LLAMA_ARG_CTX_SIZE, which no result would show.
    environment = {key: value for key, value in os.environ.items() if not key.startswith("LLAMA_")}
    environment |= dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"), str(threads))
    environment |= {} if rotated else {"LLAMA_ATTN_ROT_DISABLE": "1"}
    words = (find_program(name), "-dev", "none", "-ctk", kind, "-ctv", kind, "-t", threads, *arguments)
    done = subprocess.run(
        list(map(str, words)),
        env=environment,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        errors="replace",
    )
    if done.returncode:
        errors = [line for line in done.stderr.splitlines() if re.search("error|failed", line, re.IGNORECASE)]
        raise OSError(
            f"{name} ended with status {done.returncode}: {' '.join(errors[:3]) or done.stderr[-500:]}"
        )
    return done


def _found(pattern: str, log: str, what: str) -> tuple[str, ...]:
    if not (matches := list(re.finditer(pattern, log))):
        raise ValueError(f"llama.cpp did not print {what}. This was tested with its build 9222")
    return matches[-1].groups()


def perplexity(
    model: Path, cache: str, ids: list[int], *arguments: Any, until: str = "Final estimate"
) -> str:
    """What llama-perplexity prints for one window. It wants a text of two, so it is given this one twice."""
    (text := model.with_name("text.txt")).write_text(spell(ids * 2))
    window = ["-f", text, "-c", len(ids), "-b", len(ids), "--chunks", 1, "-fa", "on", "--fit", "off"]
    for _ in range(ATTEMPTS):
        done = call("llama-perplexity", cache, "-m", model, *window, "--verbose", *arguments)
        if until in (printed := done.stdout + done.stderr):
            return printed
    raise ValueError(f"llama-perplexity never printed {until!r}. It ended with: {printed[-300:]}")


def predict(model: Path, cache: str, ids: list[int]) -> tuple[Tensor, dict[str, Any]]:
    """The log-probabilities, (scored tokens, vocabulary), in a window's second half, and what was logged.

    The program saves a row as a float32 step and minimum, and then 16 bits for each token of the vocabulary.
    """
    log = perplexity(model, cache, ids, "--kl-divergence-base", path := model.with_name("predictions"))
    with path.open("rb") as file:
        _, length, vocabulary, _ = struct.unpack("<8s3i", file.read(20))
        if np.fromfile(file, "<i4", length).tolist() != ids:
            raise ValueError("llama.cpp read other tokens than it was given")
        rows = np.fromfile(file, [("scales", "<f4", 2), ("levels", "<u2", vocabulary + vocabulary % 2)])
    if len(rows) != length - 1 - length // 2:
        raise ValueError(f"llama-perplexity saved only {len(rows)} predictions: is the disk full?")
    size, cells = _found(r"llama_kv_cache: size = +([\d.]+) MiB \( *(\d+) cells", log, "its cache's size")
    facts = {
        "perplexity": float(*_found(r"Final estimate: PPL = ([\d.]+)", log, "a perplexity")),
        "bytes": round(float(size) * 2**20),  # It is logged to a hundredth of a MiB.
        "tokens": int(cells),
        "rotated": all(_found(rf"attn_rot_{side} = (\d)", log, "its rotation") == ("1",) for side in "kv"),
    }
    step, least = np.hsplit(rows["scales"], 2)
    return torch.from_numpy(rows["levels"][:, :vocabulary] * step + least), facts


def decode(model: Path, cache: str, length: int, steps: int, rounds: int) -> list[float]:
    """llama-bench's seconds a token after a context of this length, in each round, at its faster setting."""
    flash = "0,1" if cache == PLAIN else "1"  # llama.cpp quantizes values only under flash attention.
    flags = ["-m", model, "-fa", flash, "-d", length, "-p", 0, "-n", steps, "-r", rounds, "-o", "json"]
    trials = json.loads(call("llama-bench", cache, *flags).stdout)
    return [time / 1e9 / steps for time in min(trials, key=lambda trial: trial["avg_ns"])["samples_ns"]]


def build(model: Path) -> dict[str, Any]:
    """Which llama.cpp this is, and the instructions that it was compiled with, such as AVX2."""
    done, log = call(PROGRAMS[0], PLAIN, "--version"), perplexity(model, PLAIN, [0] * 16)
    (version,) = _found(r"version: (.*)", done.stdout + done.stderr, "its version")
    (features,) = _found(r"system_info: .*\bCPU : (.*)", log, "its CPU features")
    return {"version": version.strip(), "cpu_features": re.findall(r"(\w+) = 1\b", features)}
