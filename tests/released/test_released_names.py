"""The samples, names, arguments and flags of the release's reference, experiments and extending pages."""

import inspect
from importlib import import_module

import matplotlib.pyplot as plt
import pytest
import torch

import tq
from tests.released import cases
from tq.experiments.__main__ import main

REQUIRED = inspect.Parameter.empty
SIGNATURES = {
    "TurboQuantMSE": {"dim": REQUIRED, "bits": REQUIRED, "seed": 0, "rotation": "haar", "scale": "norm"},
    "TurboQuantProd": {"dim": REQUIRED, "bits": REQUIRED, "seed": 0, "sketch": "gaussian"},
    "TrellisQuantizer": {"dim": REQUIRED, "bits": REQUIRED, "seed": 0, "scale": "norm", "states": 32},
    "TurboQuantCache": {"model": REQUIRED, "recipe": "compact-4", "backend": "auto"},
    "Recipe": {
        "keys": "mse-4",
        "values": "mse-4",
        "sinks": 0,
        "window": 0,
        "seed": 0,
        "centre": False,
        "key_scale": None,
        "value_scale": None,
    },
}
NAMES = {
    "tq.baselines.index": "FaissIndex VectorIndex",
    "tq.codebook": "lloyd_max",
    "tq.course": "recorded show slider use_style",
    "tq.experiments.distortion": "Distortion",
    "tq.experiments.experiment": "EXPERIMENTS Experiment",
    "tq.experiments.methods": "make_cache",
    "tq.experiments.runner": "run",
    "tq.experiments.style": "COLOURS",
    "tq.layout": "Layout Stage",
    "tq.viterbi": "level_numbers",
    "tq.kv.recipe": "BOOK NAMES QUANTIZERS",
    "tq.quantizer": "Quantizer",
    "tq.rotation": "haar",
}
EXPERIMENTS = (
    "distortion needle longbench recall index-time quality agreement speed ablation trellis stray-sinks"
)
RECIPES = [
    *(f"{kind}-{bits}" for kind in ("mse", "prod", "trellis") for bits in range(1, 9)),
    *("paper-2.5", "paper-3.5", "turbo3", "turbo4", "book-2", "book-3", "book-4"),
]
CACHES = [*RECIPES, *cases.BASELINES, "quanto-4", "full"]
STEPS = "sinks window centre-after centre scales"
TRIALS = "choose more-for-keys more-for-values more-for-early more-for-late by-frequency"
QUANTIZERS = "mse prod prod-orthogonal unbiased"
INDEXES = "trellis unbiased-centred trellis-centred pq rabitq eden sqtqmse turbovec turbovec-calibrated"
METHODS = {
    "needle": CACHES,
    "longbench": CACHES,
    "quality": [*CACHES, "mse-8/mse-3"],
    "agreement": [*CACHES, "mse-8/mse-3"],
    "ablation": [*CACHES, "mse-8/mse-3", *STEPS.split(), *TRIALS.split()],
    "speed": RECIPES,
    "distortion": QUANTIZERS.split(),
    "recall": [*QUANTIZERS.split(), *INDEXES.split()],
    "index-time": [*QUANTIZERS.split(), *INDEXES.split()],
}


@pytest.mark.parametrize("page", ["reference", "experiments", "extending"])
def test_the_samples_of_a_page_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    source = "\n".join(cases.stored("samples.json")[page])
    source = source.replace("tq.kernels.layout", "tq.layout")  # As CHANGELOG.md says.
    assert "import" in source
    with plt.rc_context(), torch.random.fork_rng():
        torch.manual_seed(0)
        exec(compile(source, f"{page}.md", "exec"), {})
    plt.close("all")
    assert [path.name for path in tmp_path.iterdir()] == (["mine.png"] if page == "experiments" else [])


@pytest.mark.parametrize("name", SIGNATURES)
def test_a_class_takes_the_released_arguments_in_the_released_order(name):
    assert name in tq.__all__
    signature, released = inspect.signature(getattr(tq, name)), SIGNATURES[name]
    first = list(signature.parameters.values())[: len(released)]
    assert [(parameter.name, parameter.default) for parameter in first] == list(released.items())
    signature.bind(*released)
    signature.bind(**released)


@pytest.mark.parametrize("name", ["TurboQuantMSE", "TurboQuantProd", "TrellisQuantizer"])
def test_a_quantizer_takes_the_released_keywords(name):
    quantizer = getattr(tq, name)(dim=16, bits=3)
    codes = quantizer.encode(x=cases.normal("x", 4, 16))
    assert quantizer.decode(codes=codes).shape == (4, 16)
    assert quantizer.inner_product(y=torch.ones(2, 16), codes=codes).shape == (2, 4)


def test_the_cache_has_the_released_members():
    model = cases.model()
    cache = tq.TurboQuantCache(model=model, recipe="mse-3", backend="torch")
    cases.later_logits(model, cache, [9, 1])
    cache.crop(tokens_to_remove=-3)
    assert (cache.get_seq_length(), cache.backend, cache.bits_per_value) == (7, "torch", 4)
    assert model.config._attn_implementation == "tq"
    assert tq.TurboQuantCache(model, "mse-4", backend="numba").backend == "numba"


@pytest.mark.parametrize("module", NAMES)
def test_a_name_imports_from_where_the_pages_say(module):
    assert not [name for name in NAMES[module].split() if not hasattr(import_module(module), name)]


def test_the_files_that_an_index_is_modelled_on_import():
    pytest.importorskip("faiss")
    pytest.importorskip("turbovec")
    import_module("tq.baselines.pq")
    import_module("tq.baselines.turbovec")


def test_a_name_added_to_the_tables_is_a_recipe_and_a_method(monkeypatch):
    from tq.experiments.methods import make_cache
    from tq.kv import recipe

    monkeypatch.setitem(recipe.QUANTIZERS, "even-3", cases.even_3)
    monkeypatch.setitem(recipe.BOOK, "mine", tq.Recipe(keys="even-3", values="mse-3", sinks=4))
    model, released = cases.model(), cases.stored("logits.safetensors")["plain/even-3"]
    for cache in (tq.TurboQuantCache(model, "mine"), make_cache(model, "mine")):
        assert cases.relative_error(cases.later_logits(model, cache, [44, 1, 1, 1, 4, 1]), released) < 1e-3
    cache = make_cache(model, "even-3")
    cases.later_logits(model, cache, [9, 1])
    assert cache.bits_per_value == 4


class Reached(BaseException):
    """The command has accepted its flags, and is about to look at the data."""


@pytest.fixture
def settings_of(monkeypatch, tmp_path):
    """A function from a command line to the settings that its experiment is made with. Nothing is run."""
    from tq.experiments.experiment import find

    def stop(self):
        raise Reached(self.settings)

    def parse(name, *flags):
        monkeypatch.setattr(find(name), "inputs", stop)
        monkeypatch.setattr(find(name), "examples", stop)
        with pytest.raises(Reached) as caught:
            main([name, *flags, "--out", str(tmp_path / "out"), "--traceback"])
        return caught.value.args[0]

    return parse


@pytest.mark.parametrize("name", EXPERIMENTS.split())
def test_an_experiment_takes_its_released_methods(name, settings_of):
    if name in ("recall", "index-time"):
        pytest.importorskip("faiss")
        pytest.importorskip("turbovec")
    flags = ["--methods", ",".join(METHODS[name])] if name in METHODS else []
    settings = settings_of(name, "--scale", "smoke", *flags)
    assert set(METHODS.get(name, ())) <= set(settings.methods)


@pytest.mark.parametrize("scale, dtype", [("smoke", "float32"), ("small", "bfloat16"), ("paper", "float16")])
def test_every_flag_reaches_the_experiment(scale, dtype, settings_of, tmp_path):
    text = tmp_path / "mine.txt"
    text.write_text("Some prose.")
    flags = f"--scale {scale} --dtype {dtype} --methods mse-3 kivi-2,fp8 --seed 2147483647 --device cpu"
    settings = settings_of("quality", *flags.split(), "--data", str(text), "--model", str(tmp_path))
    assert (settings.scale, settings.dtype, settings.device) == (scale, dtype, "cpu")
    assert (settings.seed, settings.data, settings.model) == (2**31 - 1, text, str(tmp_path))
    assert tuple(settings.methods) == ("mse-3", "kivi-2", "fp8")


def test_the_default_scales_are_the_released_ones(settings_of):
    assert (settings_of("distortion").scale, settings_of("speed").scale) == ("smoke", "small")


def test_a_flag_that_does_not_apply_is_refused(tmp_path, capsys):
    assert main(["distortion", "--model", "any", "--out", str(tmp_path)]) == 1
    assert "--model" in capsys.readouterr().err
