"""Folders of `needle` and `longbench`: adding methods to them, and going on under their own protocol."""

import json
import shutil

import pytest
import torch

from tests.experiments.pinned_runs import FIXTURES, assert_close, run_tiny
from tests.released.test_released_results import leaves
from tq.experiments.experiment import find
from tq.experiments.harness.settings import resolve

NAMES = ["needle", "longbench"]


@pytest.fixture
def answered(name, monkeypatch):
    """The methods of each example that is computed from here on."""
    calls, answer = [], find(name).answer

    def logged(self, example, methods, plain_tokens):
        calls.append(methods)
        return answer(self, example, methods, plain_tokens)

    monkeypatch.setattr(find(name), "answer", logged)
    return calls


@pytest.mark.parametrize("name", NAMES)
def test_a_finished_run_takes_further_methods(name, answered, tmp_path, monkeypatch):
    together = run_tiny(name, None, "fp8,mse-3")
    first, count = run_tiny(name, tmp_path, "fp8"), len(answered) // 2
    answered.clear()
    monkeypatch.setattr("tq.experiments.runner.commit", lambda: "later")
    added = run_tiny(name, tmp_path, "fp8,mse-3")
    assert answered == [["full", "mse-3"]] * count
    assert_close(added["summary"], together["summary"])
    assert leaves(first["summary"]).items() <= leaves(added["summary"]).items()
    assert [origin["commit"] for origin in added["other_origins"]] == ["later"]
    assert run_tiny(name, tmp_path, "fp8")["summary"] == first["summary"] and len(answered) == count


@pytest.mark.parametrize("name", ["longbench"])
def test_a_folder_takes_more_rows_but_not_other_lengths(name, answered, tmp_path):
    run_tiny(name, tmp_path, rows=1, lengths=100)
    assert run_tiny(name, tmp_path, rows=2, lengths=100)["summary"]["rows"] == {"own": 2}
    assert len(answered) == 2
    for lengths in (None, 200):
        with pytest.raises(ValueError, match=r"lengths: \[100\] there"):
            run_tiny(name, tmp_path, lengths=lengths)


def test_an_edit_to_an_added_method_is_refused(mine, tmp_path):
    run_tiny("longbench", tmp_path / "out")
    run_tiny("longbench", tmp_path / "out", "fp8,mine:Int8")
    mine.write_text(mine.read_text() + "\n# An edit.\n")
    with pytest.raises(ValueError, match="module mine has changed"):
        run_tiny("longbench", tmp_path / "out", "fp8,mine:Int8")


@pytest.mark.parametrize("protocol", [1, 2])
@pytest.mark.parametrize("name", NAMES)
def test_a_pinned_folder_goes_on_under_its_own_protocol(name, protocol, answered, tmp_path, capsys):
    folder = shutil.copytree(FIXTURES / f"{name}-{protocol}", tmp_path / "out")
    kept = len(list(folder.glob("examples/*")))
    with pytest.raises(ValueError, match="other settings"):
        run_tiny(name, folder, protocol=3 - protocol)
    result = run_tiny(name, folder)
    assert len(answered) == {"needle": 5, "longbench": 2}[name] - kept
    assert f"--protocol {protocol}" in result["command"]
    assert ("goes on under protocol 1" in capsys.readouterr().err) == (protocol == 1)
    assert_close(result["summary"], json.loads((FIXTURES / f"{name}-{protocol}.json").read_text())["summary"])


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"rows": 0}, "--rows takes whole numbers"),
        ({"lengths": "4k"}, "--lengths takes whole numbers"),
        ({"lengths": "100,200"}, "one number for --lengths"),
        ({"tasks": "trivia"}, "no task 'trivia'"),
        ({"tasks": "trec"}, "no rows of trec"),
        ({"protocol": 3}, "--protocol must be"),
        ({"protocol": 1, "rows": 2}, "takes no --rows"),
    ],
)
def test_a_bad_size_is_named(flags, message):
    with pytest.raises(ValueError, match=message):
        run_tiny("longbench", None, **flags)


@pytest.mark.parametrize("name", NAMES)
def test_the_small_scale_takes_the_16_bit_type_that_the_device_computes_in(name, monkeypatch):
    monkeypatch.setattr("tq.experiments.harness.settings.checked_device", str)

    def dtype(device, capability=None):
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
        return resolve(name, "small", find(name).defaults("small"), {"device": device}).dtype

    assert [dtype("cpu"), dtype("cuda", (7, 5)), dtype("cuda", (8, 0))] == ["bfloat16", "float16", "bfloat16"]
