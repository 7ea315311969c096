"""The gpu scale and the estimate of memory, on faked cards. No weights are loaded."""

import re
from types import SimpleNamespace

import pytest
import torch
from transformers import LlamaConfig

from tests.tiny import tiny_model, tokens
from tq.experiments import paper, runner
from tq.experiments.experiment import EXPERIMENTS, find
from tq.experiments.harness import memory
from tq.experiments.harness.models import GIB
from tq.experiments.harness.settings import FLAGS
from tq.experiments.harness.store import Store
from tq.experiments.prompts.side_by_side import SideBySide

CARDS = {"T4": 14.7, "A100": 39.4, "A100 80 GB": 79.2}
# Each model's width, MLP width, layers, query heads, key heads, vocabulary and context.
SHAPES = {
    "HuggingFaceTB/SmolLM3-3B": (2048, 11008, 36, 16, 4, 128256, 65536),
    "ibm-granite/granite-3.3-8b-instruct": (4096, 12800, 40, 32, 8, 49159, 131072),
    paper.MODEL: (4096, 14336, 32, 32, 8, 128256, 131072),
}
FIELDS = (
    *("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads"),
    *("num_key_value_heads", "vocab_size", "max_position_embeddings"),
)


class Reached(BaseException):
    pass


def reach(*arguments):
    raise Reached(*arguments)


@pytest.fixture
def on(monkeypatch, tmp_path):
    """A function from a card and a command to the experiment, made as the runner makes it."""

    def config(name):
        fields = dict(zip(FIELDS, SHAPES[name], strict=True))
        return LlamaConfig(**fields, tie_word_embeddings=name != paper.MODEL)

    monkeypatch.setattr(memory.AutoConfig, "from_pretrained", config)
    monkeypatch.setitem(FLAGS, "device", {"read": str})

    def make(card, name, scale="gpu", **flags):
        properties = SimpleNamespace(total_memory=int(CARDS[card] * GIB))
        monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: properties)
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (7, 5) if card == "T4" else (8, 0))
        monkeypatch.setattr(find(name), "inputs", reach)
        with pytest.raises(Reached) as caught:
            runner.run(name, scale, device="cuda", **flags)
        return caught.value.args[0]

    return make


def fits(experiment, monkeypatch):
    """Prepare the experiment as far as loading its model."""
    monkeypatch.setattr(type(experiment), "loaded", property(reach))
    with pytest.raises(Reached):
        experiment.prepare()


@pytest.mark.parametrize("card", CARDS)
def test_each_cards_own_sizes_fit_it(card, on, monkeypatch):
    needle = on(card, "needle")
    assert needle.footprint and needle.settings.dtype == ("float16" if card == "T4" else "bfloat16")
    lengths = list(map(needle.tokens, needle.examples()))
    assert len(lengths) == 250 and lengths == sorted(lengths)
    fits(needle, monkeypatch)
    fits(on(card, "quality"), monkeypatch)


def test_the_largest_card_has_the_papers_sizes_and_a_flag_overrides_a_cards(on):
    assert on("A100 80 GB", "needle").size == on("A100 80 GB", "needle", "paper").size
    assert on("A100 80 GB", "longbench").settings.rows is None
    for flags, sizes in (({}, ((16_000,), 12)), ({"rows": 3, "lengths": 9000}, ((9000,), 3))):
        settings = on("T4", "longbench", **flags).settings
        assert (settings.lengths, settings.rows) == sizes


@pytest.mark.parametrize("name", [name for name in EXPERIMENTS if name != "llama-cpp"])  # It is for CPUs.
def test_every_experiment_takes_a_device_and_the_gpu_scale(name, on):
    flags = {"methods": "mse"} if name in ("recall", "index-time", "search") else {}
    settings = on("T4", name, **flags).settings
    assert (settings.device, settings.sizes) == ("cuda", "paper") and settings.model != paper.MODEL
    with pytest.raises(ValueError, match="needs a CUDA GPU"):
        runner.run(name, "gpu", device="cpu")


def test_what_cannot_fit_is_refused_before_loading_with_a_flag_that_does_fit(on, monkeypatch):
    with pytest.raises(MemoryError, match=r"estimated .* has 39.4. Give --lengths") as caught:
        fits(on("A100", "needle", "paper"), monkeypatch)
    longest = int(re.search(r"--lengths (\d+)", str(caught.value))[1])
    fits(on("A100", "needle", "paper", lengths=longest), monkeypatch)
    with pytest.raises(MemoryError):
        fits(on("A100", "needle", "paper", lengths=longest + 500), monkeypatch)
    with pytest.raises(MemoryError, match="Give a smaller --model, or --scale gpu"):
        fits(on("T4", "needle", "paper"), monkeypatch)
    with pytest.raises(MemoryError, match="--dtype float16"):
        fits(on("T4", "quality", dtype="float32"), monkeypatch)
    with pytest.raises(ValueError, match="65536 tokens at most"):
        fits(on("T4", "needle", lengths=70_000), monkeypatch)


def test_the_estimate_of_each_cache_is_near_what_it_holds():
    model = tiny_model(head_dim=32, dtype=torch.bfloat16)
    methods = ["exact", "snapkv", "pyramidkv", "kivi-2", "polarquant", "paper-3.5", "book-3", "q4_0"]
    caches = SideBySide(model, methods, tokens(2041)[0].tolist()).caches
    sizes = memory.Footprint(model.config, torch.bfloat16)
    assert sizes.planner.weight_bytes == sum(parameter.nbytes for parameter in model.parameters())
    for name in methods:
        assert 0.98 < sizes.cache(name, 2040) / caches[name].nbytes < 1.1, name


def test_a_folder_from_before_its_experiment_took_a_device_goes_on_only_on_the_cpu(tmp_path):
    (tmp_path / "run.json").write_text('{"format": 1, "experiment": "trellis"}')
    Store(tmp_path).check({"experiment": "trellis", "device": "cpu"}, ())
    with pytest.raises(ValueError, match="device: cpu there, cuda here"):
        Store(tmp_path).check({"experiment": "trellis", "device": "cuda"}, ())
