import sys
from dataclasses import replace

import matplotlib.pyplot as plt
import pytest
import torch

from tests.tiny import tiny_model, tokens
from tq.course import recorded
from tq.experiments.harness.models import cache_argument
from tq.experiments.harness.settings import Settings
from tq.experiments.runner import run
from tq.experiments.speed import clock as speed_clock
from tq.experiments.speed import experiment as speed
from tq.experiments.speed import machine as speed_machine
from tq.experiments.speed import model as speed_model
from tq.experiments.speed import plan as speed_plan
from tq.experiments.speed import report as speed_report
from tq.experiments.speed.layer import LayerBench, decode_then_attend, rotate_the_query
from tq.kernels import cpu

SMOKE = speed_plan.plan_for("smoke", "cpu")
SETTINGS = Settings(methods=("mse-4",))


@pytest.fixture(autouse=True)
def no_collections(monkeypatch):
    monkeypatch.setattr(speed_clock.gc, "collect", lambda: 0)  # each takes a good part of a second


def test_a_smoke_run_measures_every_row_that_it_can():
    result = run("speed", device="cpu")
    summary = result["summary"]
    assert summary["check"]["mse-4"]["backend"] == "numba" and not summary["out_of_memory"]
    for row in summary["targets"]:
        ratio = row["speed_up"]
        assert ratio is None if "QuantizedCache" in row["measure"] else 0 < ratio["low"] <= ratio["high"]
    sizes = summary["step"][1]["bytes"]
    assert (sizes["mse-4"], sizes["bfloat16-folded"]) == (2 * 2 * 480 * 34, 2 * 2 * 480 * 128)
    assert summary["memory"]["dynamic"]["content_bytes"] == 2 * 164 * 2 * 64 * 4
    assert all(part["low"] > 0 for row in summary["parts"] for part in row["seconds"].values())
    assert "not run" in speed.Speed.tables(result)["speed_targets"].markdown()
    assert set(speed.Speed.figures(result)) == {"speed_step", "speed_decode", "speed_parts"}
    plt.close("all")


def test_the_gpus_plan_at_a_tiny_size_keeps_the_rows_that_fit(monkeypatch):
    plan, decode = speed_plan.plan_for("smoke", "cuda"), speed_model.ModelBench.decode

    def small_card(self, length):
        if length > 100:
            raise torch.OutOfMemoryError
        return decode(self, length)

    monkeypatch.setattr(speed, "plan_for", lambda scale, device: plan)
    monkeypatch.setattr(speed_model.ModelBench, "decode", small_card)
    result = run("speed", device="cpu", dtype="bfloat16")
    summary = result["summary"]
    assert summary["out_of_memory"] == ["decode/160"] and [row["tokens"] for row in summary["decode"]] == [48]
    first = summary["targets"][0]
    assert (first["must"], first["aim"]) == (1, 2.5) and first["speed_up"]["against"].startswith("bfloat16")
    assert "not run" in speed.Speed.tables(result)["speed_targets"].markdown()


def test_the_chapters_table_has_every_ratio_and_no_target():
    result = recorded("speed")
    rows, methods = result["summary"]["targets"], result["settings"]["methods"]
    rows[0]["speed_up"] = None
    table = speed_report.speed_ups(result)
    assert table.header[1:] == methods
    shown = {
        (measure, name): x for measure, *cells in table.rows for name, x in zip(methods, cells, strict=True)
    }
    assert len(shown) == len(rows)
    for row in rows:
        expected = f"{row['speed_up']['median']:.2f} [" if row["speed_up"] else "not run"
        assert shown[row["measure"], row["method"]].startswith(expected)


def test_the_gpus_model_has_the_size_of_llama_8b():
    model = speed_model.random_llama(speed_plan.LLAMA_8B, "meta", torch.bfloat16)
    assert round(model.num_parameters() / 1e9, 2) == 8.03


def test_contenders_take_turns_and_meet_the_fastest_baseline():
    order = []
    speed_clock.take_turns({name: lambda name=name: order.append(name) for name in "abc"}, 3)
    assert "".join(order) == "abcbcacab"
    samples = {"ours": [1, 2, 10], "slow": [9, 9, 90], "fast": [2, 4, 20]}
    expected = {"median": 2, "low": 2, "high": 2, "against": "fast"}  # the last round's drift cancels
    assert speed_clock.speed_up(samples, "ours", ["slow", "fast", "absent"]) == expected
    assert speed_clock.speed_up(samples, "ours", ["absent"]) is None


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_the_peak_counts_a_temporary_that_is_gone():
    level = speed_clock.settle("cpu")
    if level is None:
        pytest.skip("this system cannot reset a process's peak")
    torch.ones(2**24).sum()
    assert speed_clock.peak_above(level, "cpu") == pytest.approx(2**26, rel=0.2)


def test_all_that_one_layer_times_is_the_same_attention():
    bench = LayerBench(SMOKE, SETTINGS)
    layer = bench._filled("mse-8", 48)
    fused = bench._step(layer)()
    torch.testing.assert_close(decode_then_attend(bench.query, layer.history), fused)
    works, _ = bench._plain(48, ["float32"])
    assert len(works) == 2
    for work in works.values():
        torch.testing.assert_close(work().reshape(fused.shape), fused, atol=0.02, rtol=0)


@pytest.mark.parametrize("name", ["mse-3", "prod-3/prod-2", "trellis-2"])
@pytest.mark.parametrize("backend", ["auto", "torch"])
def test_rotating_the_query_gives_the_caches_attention(name, backend):
    bench = LayerBench(SMOKE, SETTINGS)
    layer = bench._filled(name, 5000, backend)  # It spans two blocks.
    output = rotate_the_query(bench.query, layer.history, bench.scoring.scaling)
    torch.testing.assert_close(output, bench._step(layer)(), atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    "name, ways", [("mse-3", {"torch", "fused"}), ("book-3", {"fused"}), ("mse-3+window=4", {"fused"})]
)
def test_a_way_that_would_compute_something_else_is_not_timed(name, ways):
    samples = LayerBench(SMOKE, Settings(methods=(name,))).naive()["samples"]
    assert samples.keys() == {"decode-then-attend", "float32-folded", "float32-gqa", *ways}


def test_wrong_kernels_are_not_timed(monkeypatch):
    attend = cpu.attend
    monkeypatch.setattr(cpu, "attend", lambda *args: 1.1 * attend(*args))
    with pytest.raises(ValueError, match="numba kernels disagree"):
        LayerBench(SMOKE, SETTINGS).check()


def test_the_plain_caches_agree_in_every_form():
    model, ids, logits = tiny_model(), tokens(9), []
    bench = speed_model.ModelBench(SMOKE, SETTINGS, model)
    for name in SMOKE.plain:
        argument = cache_argument(model, bench._empty(name, 20))
        bench._select(name)
        model(ids[:, :-1], **argument)
        logits.append(model(ids[:, -1:], **argument).logits)
    for other in logits[1:]:
        torch.testing.assert_close(other, logits[0])


def test_a_missing_package_is_recorded_as_not_run(monkeypatch):
    monkeypatch.setitem(speed_model.PACKAGES, "hqq", "no_such_package.inside")
    bench = speed_model.ModelBench(replace(SMOKE, quantized=("hqq",)), SETTINGS, tiny_model())
    record = bench.decode(48)
    assert record["not_run"] == {"hqq": "not installed"} and "hqq" not in record["samples"]


@pytest.mark.parametrize("dim", [64, 128])
def test_the_three_rotations_are_one_rotation(dim):
    x = torch.randn(5, dim, generator=torch.Generator().manual_seed(0))
    dense, *others = (form(x) for form in speed_machine.rotation_forms(dim, "cpu").values())
    torch.testing.assert_close(dense.norm(dim=1), x.norm(dim=1))
    for other in others:
        torch.testing.assert_close(other, dense)


@pytest.mark.parametrize(
    "name, cause",
    [
        ("kivi-9", "unknown method"),
        ("snapkv", "evicts"),
        ("full", "not a recipe"),
        ("quanto-4", "not a recipe"),
    ],
)
def test_a_method_that_cannot_be_timed_is_refused_at_once(name, cause):
    with pytest.raises(ValueError, match=cause) as caught:
        speed.Speed(Settings(methods=(name,)))
    assert repr(name) in str(caught.value)
