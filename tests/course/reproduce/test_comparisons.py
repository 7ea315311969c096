"""Every item, drawn from the book's records beside a stand-in for the reader's that never enters the book."""

from copy import deepcopy
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pytest

from tests.test_further_records import gpu_speed
from tq.course import recorded
from tq.course.reproduce import items, sources
from tq.course.reproduce.sources import BOOK, PAPER, YOURS
from tq.experiments import paper
from tq.experiments.harness.table import Table
from tq.experiments.results import read_result
from tq.experiments.runner import run

TESTS = Path(__file__).parents[2]


@pytest.fixture(autouse=True)
def close_figures():
    yield
    plt.close("all")


def yours(experiment):
    if experiment in ("needle", "longbench"):
        return read_result(TESTS / f"experiments/fixtures/{experiment}-2.json")
    if experiment == "speed":
        return gpu_speed(2, out_of_memory=("decode",))
    return read_result(TESTS / f"released/fixtures/results/{experiment}.json")


def draw(name, result):
    item = items.ITEMS[name]
    return item.draw({BOOK: recorded(item.experiment), YOURS: result})


def words(drawn):
    if isinstance(drawn, Table):
        return " ".join(str(cell) for row in drawn.rows for cell in row)
    return " ".join([*(ax.get_title() for ax in drawn.axes), *(x.get_text() for x in drawn.legends[0].texts)])


@pytest.mark.parametrize("is_finished", [True, False])
@pytest.mark.parametrize("name", items.ITEMS)
def test_every_item_labels_its_sources(name, is_finished, monkeypatch):
    shown, experiment = [], items.ITEMS[name].experiment
    monkeypatch.setattr(items, "display", lambda first, *rest: shown.append(first))
    monkeypatch.setattr(items, "show", lambda figure, alt, caption: shown.append(figure))
    items.compare(name, recorded(experiment), yours(experiment) if is_finished else None)
    assert [row[0] for row in shown[0].rows] == [PAPER, BOOK, YOURS][: 2 + is_finished]
    text = words(shown[-1])
    assert BOOK in text and (YOURS in text) == is_finished
    assert ("the paper" in text) == (name not in ("quality", "speed"))


def test_each_panel_of_figure_3_holds_its_own_sources_numbers():
    result = run("distortion", methods="mse")
    quoted, book, mine = (ax.lines[0] for ax in draw("Figure 3", result).axes[3:])
    assert tuple(quoted.get_ydata()) == paper.FIGURE_3B and quoted.get_markerfacecolor() == "none"
    for line, record in ((book, recorded("distortion")), (mine, result)):
        points = record["summary"]["views"][sources.view(record)]["methods"]["mse"]
        assert line.get_ydata() == pytest.approx([np.mean(point["d_mse"]) for point in points])


def test_figure_4_puts_each_score_in_its_methods_row():
    result = yours("needle")
    result["summary"]["needle"]["methods"]["fp8"]["score"]["mean"] = 0.123
    (ax,) = draw("Figure 4", result).axes
    names = [label.get_text() for label in ax.get_yticklabels()]
    found = {line.get_label(): {names[round(y)]: x for x, y in line.get_xydata()} for line in ax.lines}
    assert found[PAPER] == paper.FIGURE_4 and found[YOURS]["fp8"] == 0.123


def test_table_1_keeps_quoted_and_measured_rows_apart():
    result = yours("longbench")
    result["summary"]["methods"]["full"]["columns"]["Average"]["score"] = 12.3
    averages = {(row[0], row[1]): row[-2] for row in draw("Table 1", result).rows}
    assert (averages["full", PAPER], averages["full", YOURS]) == ("50.06", "12.3")
    assert ("fp8", PAPER) not in averages


def cautions(experiment, result):
    return " ".join(sources.cautions({BOOK: recorded(experiment), YOURS: result}))


def test_a_smoke_run_and_a_failed_control_are_not_evidence():
    result = yours("needle")
    assert "**Your run is not evidence:** a smoke run" in cautions("needle", result)
    result["settings"]["scale"] = "gpu"
    assert "**Your run is not evidence:** the plain cache fails" in cautions("needle", result)
    result["summary"]["needle"]["not_evidence"] = None
    assert "Your run is not evidence" not in cautions("needle", result)
    del result["summary"]["needle"]
    assert "left out the task" in cautions("needle", result) and YOURS not in words(draw("Figure 4", result))


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({}, "same set-up as the paper"),
        ({"model": "another/model"}, "the paper.** What differs: model."),
        ({"rows": 3}, "the paper.** What differs: data."),
        ({"data": "DATA"}, "the paper.** What differs: data."),
        ({"scale": "gpu"}, "the paper.** What differs: prompt format."),
    ],
)
def test_only_the_papers_own_set_up_is_comparable_with_it(changes, expected):
    result = yours("longbench")
    result["settings"] |= {"scale": "paper", "model": paper.MODEL, "data": None} | changes
    assert expected in cautions("longbench", result)


@pytest.mark.parametrize(("experiment", "is_timed"), [("quality", False), ("index-time", True)])
def test_other_hardware_matters_only_to_times_and_other_data_always(experiment, is_timed):
    result = deepcopy(recorded(experiment))
    assert "same set-up as the book's record" in cautions(experiment, result)
    result["hardware"]["gpu"] = "Imaginary T4"
    assert ("record.** What differs: hardware." in cautions(experiment, result)) == is_timed
    result["data"] = {"files": ["wiki.test.raw"], "sha256": "0"}
    assert "record.** What differs: data" in cautions(experiment, result)
