"""A saved cache and a profile serve their own model, however it is wrapped or stored, and no other."""

import copy
import json

import pytest
import torch
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

import tq
from tests.kv.helpers import feed, relative_error
from tests.tiny import tiny_model, tokens
from tq.kv.identity import MATRICES, Identity

KEYS = "model.layers.1.self_attn.k_proj.weight"


@pytest.fixture
def saved(tmp_path):
    """Saves a cache of a model, and gives a function that says why another model is refused, or None."""

    def save(model):
        feed(model, cache := tq.TurboQuantCache(model, "mse-4", "torch"), tokens(9), 9)
        cache.save(path := tmp_path / f"{len(list(tmp_path.iterdir()))}.safetensors")

        def refusal(other):
            try:
                tq.TurboQuantCache.load(path, other, backend="torch")
            except ValueError as error:
                return str(error)

        return refusal

    return save


def edited(name, change, **options):
    change((model := tiny_model(**options)).get_parameter(name).data)
    return model


def reloaded(model, folder, **options):
    model.save_pretrained(folder)
    return AutoModelForCausalLM.from_pretrained(folder, **options).requires_grad_(False)


def offloaded(model, folder, *names):
    pytest.importorskip("accelerate")
    parts = ("model.embed_tokens", "model.layers.0", "model.layers.1", "model.norm", "model.rotary_emb")
    places = {name: "disk" if name in names else "cpu" for name in (*parts, "lm_head")}
    return reloaded(model, folder, device_map=places, offload_folder=folder / "offloaded")


def adapted(seed=1, name="default", model=None, **options):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(**{"target_modules": ["k_proj", "v_proj"], "init_lora_weights": False} | options)
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        if model is None:
            return peft.get_peft_model(tiny_model(), config, name).eval().requires_grad_(False)
        model.add_adapter(
            adapter_name=name, **{"peft_config" if hasattr(model, "peft_type") else "adapter_config": config}
        )
        return model.eval()


def test_compiling_hides_nothing(saved):
    refusal = saved(tiny_model())
    assert refusal(torch.compile(tiny_model())) is None
    assert "other weights" in refusal(torch.compile(tiny_model(seed=1)))
    compiled = Identity.of(torch.compile(tiny_model()))
    assert compiled.difference(tiny_model()) is None and compiled.difference(tiny_model(seed=1))


@pytest.mark.parametrize(
    "name, change",
    [
        ("model.layers.0.self_attn.k_proj.bias", lambda x: x.add_(0.01)),
        ("model.layers.0.input_layernorm.weight", lambda x: x.mul_(1.02)),
        ("model.layers.0.input_layernorm.weight", lambda x: x[5].mul_(2)),
        ("model.embed_tokens.weight", lambda x: x[5].neg_()),
        (KEYS, lambda x: x[3, 5].add_(0.01)),
        (KEYS, lambda x: x[3].copy_(x[3].flip(0))),
    ],
)
def test_any_edit_makes_another_model(name, change, saved):
    refusal = saved(model := tiny_model(attention_bias=True))
    assert refusal(model) is None
    change(model.get_parameter(name).data)  # Through `data`, torch does not count it as a change.
    assert "other weights" in refusal(model) and saved(model)(model) is None


@pytest.mark.parametrize("changes", [{"rms_norm_eps": 0.1}, {"hidden_act": "gelu"}])
def test_a_setting_that_has_no_weights_counts_too(changes, saved):
    assert f"has {next(iter(changes))} = " in saved(tiny_model())(tiny_model(**changes))


def test_every_16_bit_copy_is_the_same_model(saved):
    models = [tiny_model(dtype=dtype) for dtype in (torch.float32, torch.bfloat16, torch.float16)]
    for refusal in map(saved, models):
        assert [refusal(model) for model in models] == [None] * 3
    assert saved(models[0])(copy.deepcopy(models[1]).float()) is None


def test_offloaded_layers_are_read(saved, tmp_path):
    away = ("model.embed_tokens", "model.layers.1")
    model = offloaded(tiny_model(), tmp_path / "model", *away)
    other = offloaded(edited(KEYS, torch.Tensor.neg_), tmp_path / "other", *away)
    for refusal in (saved(model), saved(tiny_model())):
        assert refusal(model) is refusal(tiny_model()) is None and KEYS in refusal(other)
    assert model.get_parameter(KEYS).is_meta
    cache = tq.TurboQuantCache.load(min(tmp_path.glob("*.safetensors")), model, backend="torch")
    expected = feed(model, tq.TurboQuantCache(model, "mse-4", "torch"), tokens(10), [9, 1])[:, 9:]
    assert relative_error(feed(model, cache, tokens(10)[:, 9:], 1), expected) < 1e-6


def test_weights_that_cannot_be_read_are_no_match(saved):
    (model := tiny_model()).model.layers[1].to("meta")
    assert "no weights in model.layers.1" in saved(tiny_model())(model)
    assert Identity.of(model).difference(model)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("bits", ["load_in_4bit", "load_in_8bit"])
def test_bitsandbytes(bits, saved, tmp_path):
    pytest.importorskip("bitsandbytes")
    options = {"quantization_config": BitsAndBytesConfig(**{bits: True}), "device_map": "cpu"}
    # Doubling a matrix changes only its scales.
    sources = tiny_model(), tiny_model(), edited(KEYS, torch.Tensor.neg_), edited(KEYS, lambda x: x.mul_(2))
    model, again, *others = (reloaded(x, tmp_path / f"model{i}", **options) for i, x in enumerate(sources))
    refusal = saved(model)
    assert refusal(model) is refusal(again) is None and refusal(tiny_model())
    assert all("layers.1.self_attn.k_proj" in refusal(other) for other in others)


def test_an_adapter_counts_by_its_weights_and_scale_while_it_is_on(saved):
    plain, refusal = saved(tiny_model()), saved(model := adapted())
    assert refusal(adapted(name="renamed")) is refusal(adapted(model=tiny_model())) is None
    assert "lora_A" in refusal(adapted(seed=2)) and "scaling" in refusal(adapted(lora_alpha=16))
    assert refusal(tiny_model()) and plain(model)
    with model.disable_adapter():
        assert refusal(model) and plain(model) is None
    assert refusal(adapted(2, "second", model)) is None
    model.set_adapter("second")
    assert refusal(model)


def test_an_old_record_is_checked_as_far_as_it_goes():
    def old(model):
        """What formats 1 and 2 of a cache held."""
        matrices = {name: x.flatten() for name, x in model.named_parameters() if x.ndim > 1}
        weights = {name: x[:: len(x) // 8 | 1].tolist() for name, x in matrices.items()}
        shape = {"head_dim": 16, "sliding_window": None, "parameters": model.num_parameters()}
        return Identity(**json.loads(json.dumps(dict(name="old", dtype="", shape=shape, weights=weights))))

    record = old(torch.compile(tiny_model()))
    assert record.covers == MATRICES and record.difference(tiny_model()) is None
    (unread := tiny_model()).model.layers[1].to("meta")
    assert record.difference(tiny_model(seed=1)) and record.difference(unread)
    assert old(adapted()).difference(adapted()) is None and old(adapted()).difference(adapted(seed=2))
    assert record.difference(adapted())
