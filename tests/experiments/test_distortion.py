import matplotlib.pyplot as plt
import numpy as np
import pytest

from tq.course import recorded
from tq.experiments import paper
from tq.experiments.distortion import experiment as distortion
from tq.experiments.distortion.report import curve
from tq.experiments.runner import run

MAX = np.array([0.3634, 0.1175, 0.03454, 0.009497, 0.002499])  # Max (1960), for a Gaussian


@pytest.fixture(scope="module")
def smoke():
    return run("distortion", device="cpu")


def test_the_errors_are_those_of_the_theory(smoke):
    coarse = np.r_[1, MAX[:-1]]
    assert curve(smoke, "given", "mse", "d_mse").mean(1) == pytest.approx(MAX, rel=0.02)
    expected = {"prod": np.pi / 2 * coarse, "prod-orthogonal": (np.pi / 2 - 1) * coarse}
    for method, values in (expected | {"unbiased": MAX / (1 - MAX)}).items():
        assert 256 * curve(smoke, "centred", method, "d_prod").mean(1) == pytest.approx(values, rel=0.03)


def test_only_algorithm_1_is_biased_and_in_proportion_to_the_inner_product(smoke):
    methods = smoke["summary"]["views"]["given"]["methods"]
    for method, points in methods.items():
        slope = np.polyfit(paper.FIGURE_2_PRODUCTS, [group["mean"] for group in points[1]["groups"]], 1)[0]
        assert slope == pytest.approx(MAX[1] if method == "mse" else 0, abs=0.02)


def test_a_histogram_agrees_with_its_moments(smoke):
    errors = smoke["summary"]["views"]["given"]["methods"]["mse"][0]["errors"]
    centres = (errors["first_bin"] + np.arange(len(errors["counts"])) + 0.5) * errors["step"]
    assert np.average(centres, weights=errors["counts"]) == pytest.approx(errors["mean"], rel=0.01)
    assert 0.998 < sum(errors["counts"]) / (500 * 100 * 2) <= 1


def test_blocks_change_nothing(smoke, monkeypatch):
    monkeypatch.setattr(distortion, "BLOCK", 77)
    blocked = run("distortion", methods="mse", device="cpu")
    for quantity in "d_mse", "d_prod", "bias":
        expected = curve(smoke, "given", "mse", quantity)
        assert curve(blocked, "given", "mse", quantity) == pytest.approx(expected, rel=1e-3)


def test_the_papers_inner_product_errors_are_drawn_only_at_its_width(smoke):
    for result, drawn in (smoke, False), (recorded("distortion"), True):
        figure = distortion.report.figure3(result, "centred")
        assert (
            any(tuple(line.get_ydata()) == paper.FIGURE_3A["mse"] for line in figure.axes[0].lines) == drawn
        )
        plt.close(figure)


def test_the_recorded_run_matches_figure_3_within_5_percent_up_to_4_bits():
    result = recorded("distortion")
    for method, quantity, quoted in (
        ("mse", "d_mse", paper.FIGURE_3B),
        ("prod-orthogonal", "d_prod", paper.FIGURE_3A["prod"]),
    ):
        ours = curve(result, "centred", method, quantity).mean(1)
        assert ours[:4] == pytest.approx(quoted[:4], rel=0.05)


def test_the_recorded_run_can_be_repeated_on_the_real_vectors(data):
    result = recorded("distortion")
    experiment = distortion.Distortion(distortion.Settings("small", methods=("mse",), data=data))
    error = experiment.compute("mse/2/0")["centred"]["d_mse"]
    assert error == pytest.approx(curve(result, "centred", "mse", "d_mse")[1, 0], rel=1e-4)


@pytest.mark.parametrize("vectors, cause", [(np.eye(9), "at least 10"), (np.ones((20, 4)), "the same way")])
def test_data_that_cannot_be_measured_is_refused(tmp_path, vectors, cause):
    np.save(tmp_path / "x.npy", vectors)
    with pytest.raises(ValueError, match=cause):
        run("distortion", data=tmp_path / "x.npy")


def test_nothing_stands_in_for_missing_data_or_an_unknown_method():
    with pytest.raises(OSError, match="could not download.*no route"):
        run("distortion", "small")
    with pytest.raises(ValueError, match="no method 'pq'"):
        run("distortion", methods="pq")
