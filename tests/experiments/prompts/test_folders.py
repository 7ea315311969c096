"""Run folders and results: adding to them, and opening those that earlier releases stored.

The fixtures `needle-N` and `longbench-N` are of format 1 and protocol N, and `ruler-1` is of format 1.
When a test of them fails, mend the code and leave them alone.
"""

import json
import shutil
from types import SimpleNamespace
from unittest.mock import patch

import matplotlib.pyplot as plt
import pytest
from matplotlib.text import Text

from tests.experiments.prompts.tiny_runs import FIXTURES, SIZES, assert_close, leaves, run_tiny
from tq.experiments.experiment import find
from tq.experiments.prompts import experiment, needle
from tq.experiments.results import read_result
from tq.experiments.runner import open_run, run

NAMES = ["needle", "longbench"]
RELEASED = FIXTURES.parents[1] / "released/fixtures/results"
OLD = ["needle-1", "needle-2", "longbench-1", "longbench-2", "ruler-1"]


@pytest.fixture
def answered(monkeypatch):
    """The methods of each prefill from here on."""
    calls, real = [], experiment.SideBySide
    monkeypatch.setattr(experiment, "SideBySide", lambda *given: calls.append(given[1]) or real(*given))
    return calls


def drawn(*results):
    """Make every figure, and return the text of every table."""
    kind = find(results[0]["experiment"])
    for figure in kind.figures(*results).values():
        plt.close(figure)
    return [table.text() for table in kind.tables(*results).values()]


@pytest.mark.parametrize("name", NAMES)
def test_a_finished_run_takes_further_methods(name, answered, tmp_path):
    together = run_tiny(name, methods="fp8,mse-3")["summary"]
    first, count = run_tiny(name, out=tmp_path)["summary"], len(answered) // 2
    answered.clear()
    added = run_tiny(name, out=tmp_path, methods="fp8,mse-3")["summary"]
    assert answered == [["full", "mse-3"]] * count
    assert_close(added, together)
    assert leaves(first).items() <= leaves(added).items()
    assert run_tiny(name, out=tmp_path)["summary"] == first and len(answered) == count


def test_a_folder_takes_more_rows_but_not_other_lengths_and_draws_all_that_it_has(answered, tmp_path):
    run_tiny("longbench", out=tmp_path, rows=1, lengths=100, methods="mse-3")
    assert run_tiny("longbench", out=tmp_path, rows=2, lengths=100)["summary"]["Average"]["prompts"] == 2
    assert len(answered) == 3
    with pytest.raises(ValueError, match=r"lengths: \[100\] there"):
        run_tiny("longbench", out=tmp_path, lengths=200)
    result = open_run(tmp_path)
    assert result["summary"]["Average"]["methods"]["mse-3"]["scores"] == [0, None]
    assert all("mse-3 (on some prompts)" in text for text in drawn(result))


def test_methods_that_do_not_fit_together_take_turns(answered, monkeypatch):
    together = run_tiny("longbench", methods="fp8,mse-3")
    answered.clear()
    three_fit = SimpleNamespace(context=None, peak=lambda tokens, methods, logits: len(methods))
    monkeypatch.setattr(experiment, "footprint", lambda settings: three_fit)
    monkeypatch.setattr(experiment, "total_memory", lambda device: 3)
    apart = run_tiny("longbench", methods="fp8,mse-3")
    assert answered == [["full", "fp8", "mse-3"], ["full", "exact", "mse-1"]] * 2
    assert_close(apart["summary"], together["summary"])


@pytest.mark.parametrize(("name", "missing"), [("needle", 2), ("longbench", 1)])
def test_a_folder_of_protocol_2_goes_on_to_the_result_that_it_would_have_had(
    name, missing, answered, tmp_path
):
    result = run_tiny(name, out=shutil.copytree(FIXTURES / f"{name}-2", tmp_path / "out"))
    assert len(answered) == missing and "protocol" not in result["command"]
    assert_close(result["summary"], read_result(FIXTURES / f"{name}-2.json")["summary"])


@pytest.mark.parametrize(
    ("name", "reason"), [("needle", "protocol 1"), ("longbench", "protocol 1"), ("ruler", "random numbers")]
)
def test_a_folder_that_would_get_other_examples_is_refused(name, reason, tmp_path):
    folder = shutil.copytree(FIXTURES / f"{name}-1", tmp_path / "out")
    with pytest.raises(ValueError, match=f"cannot go on, since .*{reason}"):
        run(name, out=folder, model="tiny", methods="fp8", device="cpu")


@pytest.mark.parametrize("stem", OLD)
def test_every_finished_example_of_an_old_folder_opens_and_draws(stem):
    with patch.dict(needle.SIZES, SIZES):
        result = open_run(FIXTURES / stem)
    parts = [part for name, part in result["summary"].items() if name in ("needle", "keys", "Average")]
    assert sum(part["prompts"] for part in parts) == len(list(FIXTURES.glob(f"{stem}/examples/*")))
    assert all(part["methods"]["fp8"]["codes_read"] == part["prompts"] for part in parts)
    whole, lacks = read_result(FIXTURES / f"{stem}.json"), stem in ("needle-1", "longbench-1")
    assert all(("lacks the controls" in " ".join(text.split())) == lacks for text in drawn(result, whole))
    if stem == "ruler-1":  # That folder is finished.
        assert_close(result["summary"], whole["summary"])


@pytest.mark.parametrize(
    "path", [*(FIXTURES / f"{x}.json" for x in OLD), *(RELEASED / f"{x}.json" for x in NAMES)], ids=range(7)
)
def test_an_old_result_keeps_every_number(path):
    old, new = (leaves(x["summary"]) for x in (json.loads(path.read_text()), read_result(path)))
    assert {x for x in old.values() if isinstance(x, float)} <= set(new.values())


def test_the_released_results_have_their_numbers_in_todays_places():
    needles, bench = (read_result(RELEASED / f"{name}.json") for name in NAMES)
    assert needles["summary"]["keys"]["methods"]["snapkv"]["change"]["mean"] == -0.71875
    assert needles["summary"]["needle"]["cells"] == list(range(20))
    parts = {name: part["methods"]["kivi-2"] for name, part in bench["summary"].items()}
    assert [round(x["score"]["mean"], 2) for x in parts.values()] == [6.96, 3.14, 13.91, 7.74]
    assert parts["Summarization"]["scores"] == [8.82, 1.19, 2.53, 0]
    assert all("lacks the controls" in " ".join(x.split()) for x in drawn(needles) + drawn(bench))


def test_a_result_of_format_2_opens_and_is_what_today_computes():
    pinned = read_result(FIXTURES / "needle-format-2.json")
    assert pinned["format"] == 2 and drawn(pinned)
    assert_close(run_tiny("needle")["summary"], pinned["summary"])


@pytest.mark.parametrize("stem", ["needle-2", "longbench-2"])
def test_a_models_name_is_drawn_as_text(stem):
    result = read_result(FIXTURES / f"{stem}.json")
    result["settings"]["model"] = "cost$5_vs_$10"
    assert all("cost$5_vs_$10" in text for text in drawn(result))
    for figure in find(result["experiment"]).figures(result).values():
        figure.draw_without_rendering()  # A formula that does not parse would raise here.
        assert any(text.get_text().startswith(r"cost\$5_vs_\$10") for text in figure.findobj(Text))
        plt.close(figure)
