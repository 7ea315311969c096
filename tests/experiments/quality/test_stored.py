"""Results and run folders of this family as releases wrote them. Mend the code, and leave the files be."""

import json
import shutil
from pathlib import Path

import matplotlib.pyplot as plt
import pytest

from tests.experiments.byte_model import byte_tokenizer
from tests.tiny import tiny_model
from tq.experiments.experiment import find
from tq.experiments.quality import Quality
from tq.experiments.results import read_result
from tq.experiments.runner import open_run, run

FIXTURES = Path(__file__).parents[1] / "fixtures"


@pytest.fixture(autouse=True)
def model(monkeypatch):
    loaded = tiny_model(vocab_size=256, head_dim=64), byte_tokenizer()
    monkeypatch.setattr("tq.experiments.methods.load_model", lambda *arguments: loaded)
    monkeypatch.setattr("matplotlib.figure.Figure.savefig", lambda *args, **kwargs: None)


def kls(summary):
    """Every mean KL in a summary, by the method, case or layer above it."""
    if "layers" in summary:
        return {index: row["kl"]["always"] for index, row in enumerate(summary["layers"])}
    parts = summary.get("cases") or {"": summary.get("quality", summary)}
    rows = {
        (key, name): x
        for key, part in parts.items()
        for name, x in part.get("methods", part.get("caches")).items()
    }
    return {key: row["kl"]["mean"] for key, row in rows.items()}


@pytest.mark.parametrize(
    "name", ["quality-1", "agreement-1", "transfer-1", "stray-sinks-1", "llama-cpp-1", "quality-2"]
)
def test_a_result_and_its_folder_open_with_their_numbers_and_draw_side_by_side(name):
    stored = kls(json.loads((FIXTURES / f"{name}.json").read_bytes())["summary"])
    results = read_result(FIXTURES / f"{name}.json"), open_run(FIXTURES / name)
    assert any(stored.values()) and kls(results[0]["summary"]) == stored
    assert kls(results[1]["summary"]) == pytest.approx(stored, rel=1e-4)
    experiment = find(results[0]["experiment"])
    assert all(table.rows for table in experiment.tables(*results).values())
    assert all(figure.axes[0].has_data() for figure in experiment.figures(*results).values())
    plt.close("all")


@pytest.mark.parametrize("name", ["quality-1", "agreement-1", "llama-cpp-1"])
def test_any_one_example_opens_by_itself(name, tmp_path):
    folder = shutil.copytree(FIXTURES / name, tmp_path / name, ignore=shutil.ignore_patterns("examples"))
    (folder / "examples").mkdir()
    for path in (FIXTURES / name / "examples").iterdir():
        copy = Path(shutil.copy(path, folder / "examples"))
        result = open_run(folder)
        assert result["unfinished"] and find(result["experiment"]).tables(result)
        copy.unlink()


@pytest.mark.parametrize("name", ["quality-1", "quality-2"])
def test_a_folder_goes_on_and_todays_code_computes_what_the_release_did(name, tmp_path, monkeypatch):
    folder = shutil.copytree(FIXTURES / name, tmp_path / name)
    (path,) = (
        x for x in folder.glob("examples/*") if any(y in x.read_text() for y in ("mse-3 +1", '"seed": 1'))
    )
    path.unlink()
    compute, computed = Quality.compute, []
    monkeypatch.setattr(Quality, "compute", lambda self, x: computed.append(x) or compute(self, x))
    result = run("quality", out=folder, model="tiny", methods="mse-3,q4_0", seeds=2, device="cpu")
    assert computed == [(0, "mse-3", 1), (0, "full", 0)]
    assert kls(result["summary"]) == pytest.approx(
        kls(read_result(FIXTURES / f"{name}.json")["summary"]), rel=0.05
    )


def test_a_transfer_folder_of_format_1_is_refused_with_the_reason(tmp_path):
    folder = shutil.copytree(FIXTURES / "transfer-1", tmp_path / "run")
    with pytest.raises(
        ValueError, match="cannot go on, since its texts were scored in blocks of other sizes"
    ):
        run("transfer", out=folder, model="tiny", methods="mse-3", device="cpu")
