"""Every causal model type, built tiny, with a lossless packed cache against its own eager attention.

`python -m tests.kv.every_model [TYPE ...]` prints one line for each type, and the totals.
"""

import inspect
import io
import sys
import traceback
import warnings
from collections import Counter
from contextlib import contextmanager, redirect_stdout
from copy import deepcopy
from pathlib import Path
from typing import NamedTuple

import torch
import transformers
from transformers.models.auto.configuration_auto import CONFIG_MAPPING
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

import tq
from tests.kv.helpers import lossless_cache

TYPES = sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
RIGHT, REFUSED, SKIPPED, WRONG, CRASHED = "right", "refused", "skipped", "wrong", "crashed"
TOLERANCE = 1e-3  # This is the largest error in one token's logits, as a share of their length.
MOST_NUMBERS = 30_000_000
VOCABULARY, LAYERS, WINDOW = 128, 2, 8
PIECES = [12, 1, 1, 5, 1]  # The prompt alone overfills a sliding window.
PADDING = 3

# A configuration gets each value under whichever of these names it has.
_SMALL = [
    (VOCABULARY, "vocab_size vocab_size_per_layer_input"),
    (64, "hidden_size d_model n_embd embed_dim emb_dim embedding_size word_embed_proj_dim"),
    (64, "input_embedding_size output_embedding_size lru_width"),
    (32, "intermediate_size ffn_dim n_inner d_inner dff decoder_ffn_dim encoder_ffn_dim ffn_hidden_size"),
    (32, "moe_intermediate_size shared_intermediate_size shared_expert_intermediate_size"),
    (32, "moe_shared_expert_intermediate_size intermediate_size_mlp dense_intermediate_size"),
    (32, "expert_ffn_hidden_size prefix_dense_intermediate_size dim_ff"),
    (4, "num_attention_heads n_head n_heads num_heads attention_heads"),
    (4, "decoder_attention_heads encoder_attention_heads swa_num_attention_heads"),
    (2, "num_key_value_heads swa_num_key_value_heads num_global_key_value_heads kv_n_heads"),
    (16, "head_dim swa_head_dim global_head_dim v_head_dim kv_channels d_head dim_head"),
    (16, "kv_lora_rank q_lora_rank o_lora_rank hidden_size_per_layer_input index_head_dim"),
    (8, "qk_rope_head_dim qk_nope_head_dim rotary_dim laurel_rank"),
    (4, "num_experts num_local_experts n_routed_experts moe_num_experts zero_expert_num"),
    (2, "num_experts_per_token num_experts_per_tok moe_topk moe_k top_k_experts index_n_heads o_groups"),
    (1, "n_group topk_group first_k_dense_replace num_dense_layers"),
    (2, "linear_num_key_heads linear_num_value_heads linear_num_heads"),
    (16, "linear_key_head_dim linear_value_head_dim linear_head_dim"),
    (8, "mamba_n_heads mamba_num_heads mamba_d_state ssm_state_size state_size mamba_chunk_size"),
    (16, "mamba_d_head mamba_head_dim"),
    (1, "mamba_n_groups n_groups"),
    (WINDOW, "sliding_window sliding_window_size attention_window_size window_size attention_chunk_size"),
    (WINDOW, "index_topk indexer_budget"),
    (2, "indexer_n_heads indexer_compress_ratio"),
    (1, "indexer_kv_heads"),
    (16, "indexer_head_dim hc_lowrank shared_experts_intermediate_size"),
    (64, "hidden_size_global adapter_in_dim adapter_input_size adapter_out_dim out_hidden_size"),
    (256, "max_position_embeddings n_positions"),
    (True, "is_decoder use_cache use_sliding_window"),
    (1, "max_window_layers"),
    (False, "use_mamba_kernels"),
]
SMALL = {name: value for value, names in _SMALL for name in names.split()}
DEPTHS = (
    "num_hidden_layers",
    "n_layer",
    "n_layers",
    "num_layers",
    "decoder_layers",
    "encoder_layers",
    "depth",
)

# These settings go to a configuration of that model type, whether it is the model's own or a part of it.
_SHARED_KEYS = {
    "num_hidden_layers": 4,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "num_kv_shared_layers": 2,
}
_MIXED = {"layer_types": ["sliding_attention", "full_attention"]}
_ROPE = {"rope_type": "default", "rope_theta": 10_000.0}
OVERRIDES = {
    "bamba": {"attn_layer_indices": [1]},
    "blt": {"encoder_hash_byte_group_vocab": 64},
    "cohere_compass_text": {
        **_MIXED,
        "rope_parameters": {kind: _ROPE | {"mrope_section": [3, 3, 2]} for kind in _MIXED["layer_types"]},
    },
    "dbrx": {"attn_config": {"kv_n_heads": 2, "rope_theta": 10_000.0, "clip_qkv": 8.0}},
    "dory": {
        "num_hidden_layers": 3,
        "layer_types": ["sliding_attention", "full_attention", "full_attention"],
        "n_input_layers": 1,
        "n_recurrent_layers": 1,
        "n_output_layers": 1,
    },
    "dots1": {"n_shared_experts": 1},
    "dots3_note_text": {"head_dim": 16, "per_layer_config": {}},
    "falcon_h1": {"mamba_d_ssm": 128},
    "gemma3n_text": _SHARED_KEYS | {"intermediate_size": 32, "activation_sparsity_pattern": [0.0] * 4},
    "gemma4_text": _SHARED_KEYS | {"global_head_dim": 32},
    "gemma4_unified_text": {"global_head_dim": 32},
    "granitemoehybrid": {"layer_types": ["mamba", "attention"]},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "kolibri1_1": {
        "num_hidden_layers": 2,
        "layer_types": ["sliding_attention", "indexed_attention"],
        "kv_source_layers": [0, 1],
        "index_num_heads": 2,
        "index_num_local_tokens": 2,
        "index_num_sink_tokens": 2,
        "index_compression": 2,
    },
    "lfm2": {"num_hidden_layers": 2, "layer_types": ["conv", "full_attention"], "full_attn_idxs": [1]},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"]},
    "longcat_flash": {"head_dim": 8},
    "mamba2": {"num_heads": 8},
    "minimax_m3_vl_text": {
        "sparse_attention_config": {"sparse_attention_freq": [0, 1]},
        "layer_types": None,
        "index_block_size": 4,
        "index_topk_blocks": 2,
    },
    "musicgen_decoder": {"num_codebooks": 1},
    "musicgen_melody_decoder": {"num_codebooks": 1},
    "recurrent_gemma": {"num_hidden_layers": 3},
    "reformer": {"axial_pos_embds": False, "attn_layers": ["local", "local"]},
    "xmod": {"default_language": "en_XX"},
    "zamba": {"num_hidden_layers": 3, "layers_block_type": ["linear_attention", "hybrid", "hybrid"]},
    "zaya": {"num_experts_per_tok": 1},
}


class Outcome(NamedTuple):
    verdict: str
    detail: str = ""


def small_settings(default):
    """The arguments that make a tiny configuration of the same class as `default`."""
    fields, overrides = default.to_dict(), OVERRIDES.get(default.model_type, {})
    settings = {name: SMALL[name] for name in fields.keys() & SMALL.keys()}
    settings |= {
        name: SMALL[alias]
        for alias, name in default.attribute_map.items()
        if alias in SMALL and name in fields
    }
    if "kv_lora_rank" in fields:  # Latent attention has no grouped queries, and derives its head size.
        settings |= {"num_key_value_heads": 4}
        settings.pop("head_dim", None)
    for name, value in fields.items():
        if name.endswith("token_id") and value is not None:
            if name in ("pad_token_id", "bos_token_id", "eos_token_id"):
                settings[name] = ("pad_token_id", "bos_token_id", "eos_token_id").index(name)
        elif name.startswith("attn_logit_softcap") and value:
            settings[name] = 1.0  # A cap of 50 would change almost no score.

    # A list with an entry for each layer is cut down to one layer of each kind.
    depth = next((fields[name] for name in DEPTHS if isinstance(fields.get(name), int)), None)
    lists = {name: x for name, x in fields.items() if isinstance(x, list | tuple) and len(x) == depth}
    kinds = [repr(row) for row in zip(*lists.values(), strict=True)]
    kept = sorted(kinds.index(kind) for kind in set(kinds))[:4] or [0]
    kept *= LAYERS if len(kept) == 1 else 1
    settings |= {name: len(kept) for name in DEPTHS if isinstance(fields.get(name), int)}
    settings |= {name: [values[index] for index in kept] for name, values in lists.items()}
    if "use_sliding_window" in fields and set(lists.get("layer_types", ())) == {"full_attention"}:
        settings["layer_types"] = ["sliding_attention", *settings["layer_types"][1:]]

    for name in default.sub_configs:
        if isinstance(part := getattr(default, name, None), transformers.PreTrainedConfig):
            settings[name] = small_settings(part) | (
                {"model_type": part.model_type} if part.model_type else {}
            )
    return settings | deepcopy(overrides)


def build(kind):
    """A tiny float32 model of that type, with random weights and eager attention."""
    config_class = CONFIG_MAPPING[kind]
    model_class = getattr(transformers, MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[kind])

    def make():
        if kind.startswith("musicgen"):  # Its causal model takes only the decoder's configuration.
            decoder_class = config_class.sub_configs["decoder"]
            return model_class(decoder_class(**small_settings(decoder_class()), attn_implementation="eager"))
        config = config_class(**small_settings(config_class()))
        return transformers.AutoModelForCausalLM.from_config(
            config, attn_implementation="eager", dtype=torch.float32
        )

    with torch.device("meta"):
        outline = make()
    if (size := sum(x.numel() for x in (*outline.parameters(), *outline.buffers()))) > MOST_NUMBERS:
        name, largest = max(outline.named_parameters(), key=lambda item: item[1].numel())
        raise MemoryError(f"it still has {size:,} numbers, and {name} is {tuple(largest.shape)}")
    with torch.random.fork_rng():
        torch.manual_seed(0)
        model = make().eval().requires_grad_(False)
        for name, weight in model.named_parameters():
            if "sink" in name:
                weight.normal_(1, 1)
            elif weight.ndim > 1 and weight.is_floating_point():
                weight.normal_(0, 0.15)  # This keeps attention far from uniform.
            elif weight.is_floating_point():
                weight.add_(0.1 * torch.randn_like(weight))  # No gate or bias stays at zero.
    return model


def text(length, padded):
    """Two rows of tokens and their mask. Where `padded`, the second row is padded on the left."""
    ids = torch.randint(3, 100, (2, length), generator=torch.Generator().manual_seed(0))
    mask = torch.ones_like(ids)
    if padded:
        ids[1, :PADDING] = mask[1, :PADDING] = 0
    return ids, mask


def needs_mask(model):
    """In transformers 5.15, Moshi's own eager attention sees the future unless it is given a mask."""
    return model.config.model_type == "moshi"


def cache_keyword(model):
    """Newer versions of transformers say `cache`, and their newest models ignore the older name."""
    names = inspect.signature(model.forward).parameters
    return "cache" if "cache" in names and "past_key_values" not in names else "past_key_values"


def returned_cache(output, given):
    """A few models return no cache, and only write to the one that they were given."""
    return output["cache"] if "cache" in output else output.get("past_key_values", given)


def converse(model, cache, padded):
    """A prompt, single steps and a second turn -> the real tokens' logits, and the cache at the end."""
    ids, mask = text(sum(PIECES), padded)
    takes_positions = "position_ids" in inspect.signature(model.forward).parameters
    keyword = cache_keyword(model)
    logits, stop = [], 0
    for size in PIECES:
        start, stop = stop, stop + size
        inputs = {"attention_mask": mask[:, :stop]} if padded or needs_mask(model) else {}
        if padded and takes_positions:
            inputs["position_ids"] = (mask.cumsum(-1) - 1).clamp_min(0)[:, start:stop]
        out = model(input_ids=ids[:, start:stop], use_cache=True, **inputs, **{keyword: cache})
        cache = returned_cache(out, cache)
        logits.append(out.logits)
    return torch.cat(logits, dim=1)[mask.bool()], cache


def generate(model, cache, padded, **settings):
    """Four tokens of greedy decoding -> their logits, and the cache at the end."""
    ids, mask = text(PIECES[0], padded)
    out = model.generate(
        ids,
        attention_mask=mask,
        max_new_tokens=4,
        min_new_tokens=4,
        do_sample=False,
        pad_token_id=0,
        output_logits=True,
        return_dict_in_generate=True,
        **settings,
        **({} if cache is None else {cache_keyword(model): cache}),
    )
    return torch.cat(out.logits), returned_cache(out, cache)


def without_cache(model, padded):
    """One pass over the whole text -> the real tokens' logits."""
    ids, mask = text(sum(PIECES), padded)
    inputs = {"attention_mask": mask} if padded or needs_mask(model) else {}
    return model(input_ids=ids, use_cache=False, **inputs).logits[mask.bool()]


SCENARIOS = {
    "unpadded": (converse, False),
    "padded": (converse, True),
    "generate": (generate, False),
    "padded generate": (generate, True),
}


def describe(error):
    frame = traceback.extract_tb(error.__traceback__)[-1]
    message = " ".join(str(error).split())[:200]
    return f"{type(error).__name__}: {message} ({Path(frame.filename).name}:{frame.lineno})"


def is_refusal(error):
    """Whether tq itself raised `NotImplementedError`, and gave a cause."""
    source = Path(traceback.extract_tb(error.__traceback__)[-1].filename)
    from_tq = source.is_relative_to(Path(tq.__file__).parent)
    return isinstance(error, NotImplementedError) and from_tq and bool(str(error))


def references(model):
    """The logits and the cache's length for each scenario that the model can run, and why others fail."""
    expected, failures = {}, {}
    for name, (run, padded) in SCENARIOS.items():
        try:
            logits, cache = run(model, None, padded)
            if cache is None:
                logits, cache = run(model, transformers.DynamicCache(config=model.config), padded)
            if not logits.isfinite().all() or not logits.std() > 0:
                raise ValueError("its own logits are constant or not finite")
            expected[name] = logits, cache.get_seq_length()
        except Exception as error:
            failures[name] = describe(error)
    for name, padded in (("no cache", False), ("padded, no cache", True)) if expected else ():
        try:
            expected[name] = without_cache(model, padded), 0
        except Exception as error:
            failures[name] = describe(error)
    return expected, failures


def relative_error(logits, expected):
    return float(((logits - expected).norm(dim=-1) / expected.norm(dim=-1)).max())


def check(model, cache, scenario, expected, length):
    """The outcome of one scenario with a packed cache."""
    run, padded = SCENARIOS[scenario]
    logits, returned = run(model, cache, padded)
    if returned is not cache or cache.get_seq_length() != length or not cache.nbytes:
        held = f"it holds {cache.get_seq_length()} of {length} tokens in {cache.nbytes} bytes"
        return Outcome(WRONG, f"the model returned a {type(returned).__name__}; of the packed cache, {held}")
    error = relative_error(logits, expected)
    return Outcome(RIGHT) if error < TOLERANCE else Outcome(WRONG, f"the logits are off by {error:.2%}")


def check_harmless(model, expected):
    """The outcome of the model's own cache, and of none, once a packed cache has been made or refused."""
    found, failures = references(model)
    for name, (logits, _) in expected.items():
        if name in failures:
            return Outcome(CRASHED, f"{name}: {failures[name]}")
        if not (error := relative_error(found[name][0], logits)) < TOLERANCE:
            return Outcome(WRONG, f"{name}: the logits are off by {error:.2%}")
    return Outcome(RIGHT)


def check_use_cache_off(model, cache, length):
    """With `use_cache=False`, `generate` sends the whole text at every step. It must not be stored again."""
    try:
        generate(model, cache, padded=False, use_cache=False)
    except ValueError as error:
        if "use_cache=True" in str(error):
            return Outcome(RIGHT)
        raise
    held = cache.get_seq_length()  # A model may also take the setting at its word, and store nothing.
    return Outcome(RIGHT) if held in (0, length) else Outcome(WRONG, f"it holds {held} of {length} tokens")


@contextmanager
def quiet():
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    try:
        with warnings.catch_warnings(action="ignore"), redirect_stdout(io.StringIO()):
            yield
    finally:
        transformers.logging.set_verbosity(verbosity)


@quiet()
@torch.no_grad()
def compare(kind, make_cache=lossless_cache):
    """The worst outcome of that model type over all the scenarios."""
    try:
        model = build(kind)
    except Exception as error:
        return Outcome(SKIPPED, f"cannot be built: {describe(error)}")
    expected, failures = references(model)  # These come first, since making a cache changes the attention.
    outcomes = {}
    for scenario in (*SCENARIOS, "use_cache=False"):
        try:
            cache = make_cache(model)
            if scenario in expected:
                outcomes[scenario] = check(model, cache, scenario, *expected[scenario])
            elif scenario == "use_cache=False" and "generate" in expected:
                outcomes[scenario] = check_use_cache_off(model, cache, expected["generate"][1])
        except Exception as error:
            refused = is_refusal(error)
            outcomes[scenario] = (
                Outcome(REFUSED, str(error)) if refused else Outcome(CRASHED, describe(error))
            )
    outcomes["its own cache afterwards"] = check_harmless(model, expected)
    # Where the model fails with its own cache too, a refusal still counts and a crash does not.
    for verdict in (WRONG, CRASHED, REFUSED) if expected else (REFUSED,):
        if found := [name for name, outcome in outcomes.items() if outcome.verdict == verdict]:
            where = "" if len(found) >= len(SCENARIOS) else f"[{', '.join(found)}] "
            return Outcome(verdict, where + outcomes[found[0]].detail)
    if not expected:
        return Outcome(SKIPPED, f"cannot run with its own cache: {failures['unpadded']}")
    return Outcome(
        RIGHT, "; ".join(f"its own cache fails at {name}: {why}" for name, why in failures.items())
    )


def main(kinds):
    totals = Counter()
    for kind in kinds or TYPES:
        verdict, detail = compare(kind)
        totals[verdict] += 1
        print(f"{kind:28}{verdict:9}{detail}".rstrip(), flush=True)
    print(", ".join(f"{totals[verdict]} {verdict}" for verdict in (RIGHT, REFUSED, SKIPPED, WRONG, CRASHED)))
    return int(bool(totals[WRONG] or totals[CRASHED]))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
