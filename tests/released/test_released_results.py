"""Result files that the release wrote still open with their numbers, and draw."""

import matplotlib.pyplot as plt
import pytest
from matplotlib.axes import Axes

from tests.released import cases
from tq.experiments.experiment import find
from tq.experiments.results import read_result


def leaves(value, path=""):
    """Every number and string in nested JSON, by its path."""
    if not isinstance(value, dict | list):
        return {path: value}
    items = value.items() if isinstance(value, dict) else enumerate(value)
    return {where: leaf for key, item in items for where, leaf in leaves(item, f"{path}/{key}").items()}


@pytest.mark.parametrize("path", sorted(cases.FIXTURES.glob("results/*.json")), ids=lambda path: path.stem)
def test_a_released_result_keeps_its_numbers_and_draws(path):
    stored, result = cases.stored(f"results/{path.name}"), read_result(path)
    assert all(result[key] == stored[key] for key in ("experiment", "settings", "commit", "hardware", "data"))
    stored["summary"].pop("targets", None)  # These were the speed experiment's aims, and not measurements.
    then, now = ({x for x in leaves(r["summary"]).values() if isinstance(x, float)} for r in (stored, result))
    assert len(then) > 20 and then <= now
    experiment = find(result["experiment"])
    try:
        assert any(axes.has_data() for x in experiment.figures(result).values() for axes in x.findobj(Axes))
    finally:
        plt.close("all")
    assert all("tabular" in table.latex() for table in experiment.tables(result).values())
