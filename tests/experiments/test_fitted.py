"""The methods `fitted-B` and `fast-B`, and the two experiments that were made for them."""

import matplotlib.pyplot as plt
import pytest
from transformers import AutoModelForCausalLM

from tests.experiments.byte_model import save_byte_model
from tq.experiments.data.sample import sample_text
from tq.experiments.experiment import find
from tq.experiments.runner import run


@pytest.fixture
def model(tmp_path, monkeypatch):
    monkeypatch.setenv("TQ_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr("tq.profile.measure.calibration_texts", lambda: [sample_text()[-1100:]])
    return save_byte_model(tmp_path / "model")


def drawn(result):
    experiment = find(result["experiment"])
    (figure,), (table,) = experiment.figures(result).values(), experiment.tables(result).values()
    plt.close(figure)
    return table.rows


def test_a_model_is_measured_once_and_fewer_bits_lose_more(model, monkeypatch, capsys):
    result = run("transfer", model=model, methods="fitted-4,fitted-2,fast-4,compact-3", seeds=2, device="cpu")
    assert capsys.readouterr().err.count("measuring a profile") == 1 and len(drawn(result)) == 8
    for case in result["summary"]["cases"].values():
        four, two = (case["methods"][name] for name in ("fitted-4", "fitted-2"))
        assert 0 < four["kl"]["mean"] < two["kl"]["mean"] and four["bits"] > two["bits"]
    monkeypatch.setattr("tq.profile.measure.fit", None)
    assert (
        run("quality", model=model, methods="fast-3", device="cpu")["summary"]["methods"]["fast-3"]["bits"]
        > 3
    )


def test_two_folders_of_one_name_and_two_dtypes_each_have_their_own_profile(model, tmp_path):
    other = save_byte_model(tmp_path / "other/model", seed=1)
    results = [
        run("quality", model=folder, dtype=dtype, methods="fitted-3", device="cpu")
        for folder, dtype in ((model, "float32"), (other, "float32"), (model, "bfloat16"))
    ]
    named = {result["summary"]["methods"]["fitted-3"]["profile"] for result in results}
    assert len(named) == 3 and named == {path.name for path in tmp_path.glob("cache/profiles/*.safetensors")}


def test_a_run_does_not_go_on_when_its_models_name_has_come_to_mean_other_weights(
    model, tmp_path, monkeypatch
):
    flags = {"out": tmp_path / "out", "model": model, "methods": "mse-4", "device": "cpu"}
    run("quality", **flags)
    next(tmp_path.glob("out/examples/*.json")).unlink()
    other = AutoModelForCausalLM.from_pretrained(save_byte_model(tmp_path / "other", seed=1))
    with monkeypatch.context() as patch, pytest.raises(ValueError, match="model's weights has changed"):
        patch.setattr(AutoModelForCausalLM, "from_pretrained", lambda *args, **options: other)
        run("quality", **flags)
    run("quality", **flags)


def test_decode_times_the_kernels_against_the_best_plain_cache(model):
    result = run("decode", model=model, methods="fitted-3,fast-3", lengths=160, device="cpu")
    (row,) = result["summary"]["decode"]
    assert row["backends"] == {"fitted-3": "numba", "fast-3": "numba"}
    assert row["profile"].endswith(".safetensors") and row["model"] == "model"
